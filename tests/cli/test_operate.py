"""`shardwell up`, `status`, `scale` and `down`."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import ps
from ps.cli import options
from ps.cluster import up_files
from tests.cluster.support import (
    SHARDWELL,
    Adam,
    alive,
    family,
    last_json,
    shardwell,
    started,
    undisturbed,
    wait_until,
)
from tests.cluster.test_metrics import samples, scrape
from tests.deploy.tools import call
from tests.local import LocalCluster

TORCHRUN_WORKER = """
import numpy as np, ps

with ps.connect(mode="sync") as client:
    client.create_parameter("mean", np.zeros(2), optimizer=ps.Sgd(lr=1.0))
    client.push({"mean": np.full(2, -1.0 - client.rank)})
"""


@pytest.fixture
def state(tmp_path):
    folder = tmp_path / "state"
    yield folder
    if up_files.is_up(folder):
        shardwell("down", "--state-dir", folder, "--no-save")


@pytest.mark.ray
def test_from_up_to_down(state, tmp_path):
    up = last_json(shardwell("up", "--shards", 2, "--state-dir", state, "--json"))
    token = Path(up["token_file"]).read_text()
    assert "in use" in shardwell("up", "--state-dir", state, code=1).stderr

    with ps.connect(up["address"]) as client:
        run = Adam(client)
        run.step()
        scaled = last_json(shardwell("scale", "--shards", 1, "--state-dir", state, "--json"))
        assert (scaled["before"], scaled["shards"]) == (2, 1)
        run.step()
    status = last_json(shardwell("status", "--address", up["address"], "--json"))
    assert (len(status["shards"]), status["parameters"]["items"]["step"]) == (1, 2)
    metrics = samples(scrape(up["metrics_address"], token)[1])
    assert metrics["shardwell_parameter_steps_total", "items"] == 2

    (tmp_path / "worker.py").write_text(TORCHRUN_WORKER)
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    variables = os.environ | {"SHARDWELL_ADDRESS": up["address"]}
    call(*torchrun, *rendezvous, "--nproc-per-node", 2, tmp_path / "worker.py", env=variables)

    failed = shardwell("down", "--state-dir", state, "--path", tmp_path / "worker.py/x", code=1)
    assert "still up" in failed.stderr and up_files.is_up(state)
    processes = [psutil.Process(up["pid"]), *family(up["pid"])]
    down = last_json(shardwell("down", "--address", up["address"], "--json"))
    wait_until(lambda: not alive(processes), 5)
    assert not Path(up["token_file"]).exists()
    assert "no cluster is up" in shardwell("down", "--state-dir", state, code=2).stderr
    with LocalCluster(1, restore=down["checkpoint"]) as restored, restored.connect() as run.client:
        assert run.bits() == undisturbed(2)
        np.testing.assert_array_equal(run.client.pull("mean"), 1.5)


@pytest.mark.ray
@pytest.mark.long
def test_in_the_foreground_with_mutual_tls_a_signal_keeps_even_unlogged_pushes(state, tls):
    config = state.with_name("cluster.yaml")
    files = {"ca": tls.ca, "cert": tls.cert, "key": tls.key, "mutual": True}
    config.write_text(json.dumps({"state_dir": "state", "durability": "checkpoint", "tls": files}))
    with started(*SHARDWELL, "up", "--config", config, "--foreground", "--json") as process:
        up = json.loads(process.stdout.readline())
        with ps.connect(up["address"], tls=tls) as client:
            run = Adam(client)
            run.step()
        assert "1 of 1 shards serving" in shardwell("status", "--state-dir", state).stdout
        assert scrape(up["metrics_address"], up_files.token(state), tls)[0] == 200
        processes = family(process.pid)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        assert not alive(processes)
    settings = options.launch_config({"config": None, "state_dir": state}).settings
    assert (settings.durability, settings.tls) == ("checkpoint", tls)
    with LocalCluster(1, state_dir=str(state)) as resumed, resumed.connect() as run.client:
        assert run.bits() == undisturbed(1)


def test_down_leaves_alone_what_up_did_not_start():
    with LocalCluster(1) as cluster, cluster.connect() as client:
        assert "did not start" in shardwell("down", "--address", cluster.address, code=2).stderr
        assert client.status()["shards"][0]["state"] == "serving"


def test_status_shows_names_as_text_and_keeps_watching():
    names = ["[bold red]a[/]", "b\x1b]0;title\x07", "c\nshard 9", ":smile:"]
    with LocalCluster(2) as cluster, cluster.connect() as client:
        for name in names:
            client.create_table(name, 3, optimizer=ps.Sgd(lr=1.0))
        text = shardwell("status", "--address", cluster.address).stdout
        assert "2 of 2 shards serving" in text and "\x1b" not in text
        assert all(ascii(name)[1:-1] in text for name in names)
        watch = ["status", "--address", cluster.address, "--watch", "--interval", 0.1, "--json"]
        with started(*SHARDWELL, *watch) as watching:
            assert "later" not in json.loads(watching.stdout.readline())["parameters"]
            client.create_table("later", 1, optimizer=None)
            wait_until(lambda: "later" in json.loads(watching.stdout.readline())["parameters"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["up"], "give --state-dir"),
        (["up", "--config", "absent.yaml"], "cannot read absent.yaml"),
        (["status"], "name the cluster"),
        (["status", "--address", "127.0.0.1:1", "--state-dir", "a"], "not both"),
        (["scale", "--shards", "2", "--state-dir", "a\x1b[2J"], r"no cluster is up in a\x1b[2J"),
    ],
)
def test_bad_arguments_get_one_line(arguments, words):
    (line,) = shardwell(*arguments, code=2).stderr.splitlines()
    assert line.startswith("shardwell: ") and words in line


def test_help_lists_every_command_and_loads_nothing_heavy():
    done = call(sys.executable, "-X", "importtime", "-m", "ps", "--help")
    commands = ["train", "predict", "export", "up", "down", "status", "run", "scale", "checkpoint"]
    commands += ["scan", "contains", "delete", "erase", "alter", "drop", "restore"]
    assert set(commands) <= set(done.stdout.split())
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "ray", "numba", "grpc", "pyarrow"}
