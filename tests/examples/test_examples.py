import os
import re
import socket
import subprocess
import sys

import pytest

from tests.local import LocalCluster
from tests.shared import ROOT
from tests.train.support import shardwell, write_shop

EXAMPLES = ROOT / "examples"


def losses(command, **environment):
    """The losses that the workers printed, by step."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    found = {}
    for step, loss in re.findall(r"step (\d+): loss (\d+\.\d{4})", done.stdout):
        found.setdefault(int(step), []).append(float(loss))
    return found


@pytest.mark.ray
def test_the_numpy_worker():
    run = ["-m", "ps", "run", "--shards", "2", "--workers", "2", "--", sys.executable]
    found = losses([*run, EXAMPLES / "numpy_worker.py"])
    assert len(found[300]) == 2 and max(found[300]) < 0.05 < 1 < max(found[0])


@pytest.mark.ray
@pytest.mark.long
def test_nearest_neighbours_improve_while_the_model_trains():
    command = [sys.executable, EXAMPLES / "nearest_neighbours.py"]
    printed = subprocess.check_output(command, text=True, timeout=240)
    found = [float(value) for value in re.findall(r"precision ([\d.]+)", printed)]
    assert found[-1] > found[0] + 0.4  # Chance is 0.01, and the end about 0.95.


def test_dlrm():
    with LocalCluster() as cluster:
        found = losses([EXAMPLES / "dlrm.py"], SHARDWELL_ADDRESS=cluster.address)
    assert found[150][0] < 0.5  # the numbers alone reach no lower than 0.6


def test_the_ddp_hybrid_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with LocalCluster() as cluster, cluster.connect() as client:
        found = losses(
            [*torchrun, EXAMPLES / "ddp_hybrid.py"],
            SHARDWELL_ADDRESS=cluster.address,
            GLOO_SOCKET_IFNAME="lo",
        )
        held = client.status()["parameters"]
    assert {name: each["step"] for name, each in held.items()} == {"history": 101}
    assert len(found[100]) == 2 and max(found[100]) < 0.1


def test_two_tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    write_shop(tmp_path / "log.csv", 4000, columns="click,buy,user,item")
    path = EXAMPLES / "two_tasks.py"
    model = f"{path.parent.name}.{path.stem}:Experts"
    words = "--test", tmp_path / "log.csv", "--label", "click,buy", "--model", model, "--json"
    labels = shardwell("train", tmp_path / "log.csv", *words).json["labels"]
    assert min(labels["click"]["auc"], labels["buy"]["auc"]) > 0.8


def test_every_example_is_run_above():
    source = (ROOT / "tests/examples/test_examples.py").read_text()
    assert all(f'EXAMPLES / "{path.name}"' in source for path in EXAMPLES.glob("*.py"))
