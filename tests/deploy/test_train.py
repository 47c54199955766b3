"""`shardwell train --ray-address` on three hosts."""

import json

import pytest
from sklearn.metrics import log_loss

from tests.cluster.support import wait_until
from tests.deploy.hosts import Network
from tests.deploy.tools import DEPLOY
from tests.train.support import scores_in, write_shop

pytestmark = [pytest.mark.ray, pytest.mark.long]

# It lies only in the folder that the command is run in.
MODEL = """
import os, socket
from examples.two_tasks import Experts

class Net(Experts):
    def train(self, mode=True):
        print("on", socket.gethostname())
        return super().train(mode)

    def forward(self, inputs):
        if os.path.exists("crash") and os.environ.get("RANK") == "2":
            os.kill(os.getpid(), 9)
        return super().forward(inputs)
"""


@pytest.mark.timeout(600)
def test_a_users_two_task_model_trains_across_hosts():
    with Network(3) as network:
        network.build()
        head, *others = network.hosts
        head.ssh(f"{DEPLOY}/node.sh head")
        token = head.ssh(f"{DEPLOY}/node.sh token").stdout.strip()
        for host in others:
            host.ssh(f"RAY_AUTH_TOKEN={token} {DEPLOY}/node.sh join {head.ip}")
        folder = network.folder
        (folder / "mine.py").write_text(MODEL)
        write_shop(folder / "train.csv", 20_000)
        cells = write_shop(folder / "test.csv", 2000, seed=1)

        def train(words, code=0):
            flags = "--label click,buy --weight weight --numeric price --model mine:Net --json"
            flags += " --ray-address auto --nodes 3 --workers 3 --shards 3"
            return head.ssh(f"cd {folder}; shardwell train {words} {flags}", code=code)

        done = train("train.csv --test test.csv --gauc user --out model")
        result = json.loads(done.stdout)
        assert all(f"] on {host.name}" in done.stderr for host in network.hosts)
        assert result["examples"] == 20_000 and result["staleness"]["max"] > 0
        predict = f"cd {folder}; shardwell predict model test.csv --model mine:Net"
        scores = scores_in(others[0].ssh(predict).stdout)
        for name, figures in result["labels"].items():
            own = scores[f"probability_{name}"]
            loss = log_loss(cells[name], own, sample_weight=cells["weight"])
            assert loss == pytest.approx(figures["logloss"], abs=1e-6) and figures["auc"] > 0.8

        again = json.loads(train("test.csv --init-from model --out next").stdout)
        assert "embedding" in again["init_from"]["kept"] and not again["init_from"]["afresh"]

        for host in (head, others[0]):
            write_shop(host.disk / "own.csv", 100)
        refused = train(f"{network.disk}/own.csv", code=2).stderr
        assert f"on {others[1].name}: {network.disk}/own.csv cannot be read there" in refused
        refused = train(f"train.csv --out {network.disk}/model", code=2).stderr
        assert "a folder that all hosts share" in refused and "Epoch" not in refused
        (folder / "crash").touch()
        assert "worker 2 was killed" in train("train.csv", code=1).stderr

        def workers():
            lines = [line for host in network.hosts for line in host.command_lines()]
            return [line for line in lines if "ps.train.worker" in line]

        wait_until(lambda: not workers(), 30)
        assert [host.strays() for host in network.hosts] == [0, 0, 0]
