"""`shardwell run`."""

import json
import os
import signal
import sys

import pytest

from ps.cli.run import _workers_namespace
from tests.cluster.support import SHARDWELL, alive, family, last_json, shardwell, started

WORKER = """
import json, os, sys
import numpy as np, ps

with ps.connect() as client:
    client.create_parameter("w", np.zeros(()), optimizer=ps.Sgd(lr=1.0))
    client.push({"w": np.array(-1.0 - client.rank)})
    seen = {"w": float(client.pull("w")), "cwd": os.getcwd(), "argv": sys.argv[1:]}
print(json.dumps(seen | {k: v for k, v in os.environ.items() if "TOKEN" not in k}))
sys.stderr.write("no newline at the end")
"""

UNEVEN = """
case $RANK in
  0) sleep 1; kill -9 $$ ;;
  1) trap 'echo asked to stop; exit 0' TERM; sleep "$0" & wait; echo finished ;;
esac
"""


def lines_of(rank, text):
    return [line[4:] for line in text.splitlines() if line.startswith(f"[{rank}] ")]


@pytest.mark.ray
def test_workers_train_together_with_their_environment(tmp_path):
    (tmp_path / "train.py").write_text(WORKER)
    flags = ["--shards", 2, "--workers", 3, "--mode", "sync", "--env", "EXTRA=a=b", "--json"]
    flags += ["--namespace", "exp1"]
    command = [sys.executable, "train.py", "--shards", "a b"]
    done = shardwell("run", *flags, "--", *command, cwd=tmp_path, env=os.environ | {"MINE": "1"})
    assert last_json(done) == {"exit_code": 0, "workers": [0, 0, 0]}
    seen = [json.loads(*lines_of(rank, done.stdout)) for rank in range(3)]
    for rank, worker in enumerate(seen):
        expected = {
            "w": 2.0,  # This is the mean of 1, 2 and 3.
            "cwd": str(tmp_path),
            "argv": ["--shards", "a b"],
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": "3",
            "LOCAL_WORLD_SIZE": "3",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": seen[0]["MASTER_PORT"],
            "SHARDWELL_MODE": "sync",
            "SHARDWELL_NAMESPACE": "exp1",
            "HOME": os.environ["HOME"],
            "EXTRA": "a=b",
            "MINE": "1",
        }
        assert {name: worker[name] for name in expected} == expected
        assert {name for name in worker if name.startswith("RAY_")} <= set(os.environ)
        assert lines_of(rank, done.stderr) == ["no newline at the end"]


@pytest.mark.ray
@pytest.mark.parametrize(
    ("flags", "seconds", "words"), [([], 200, "asked to stop"), (["--keep-going"], 5, "finished")]
)
def test_a_failed_worker_gives_the_exit_code(flags, seconds, words):
    done = shardwell("run", "--workers", 2, *flags, "bash", "-c", UNEVEN, seconds, code=137)
    assert lines_of(1, done.stdout) == [words]
    assert "worker 0 exited with 137" in done.stderr


@pytest.mark.ray
def test_workers_fail_when_the_actor_that_runs_them_is_lost():
    done = shardwell("run", "bash", "-c", "sleep 1; kill -9 $PPID; sleep 200", code=1)
    assert lines_of(0, done.stderr) == ["lost with its node"]


@pytest.mark.ray
def test_lines_arrive_at_once_and_a_signal_ends_everything():
    worker = "echo $SHARDWELL_MAX_STALENESS; setsid sleep 200 & sleep 200"
    with started(*SHARDWELL, "run", "--max-staleness", 2, "--", "bash", "-c", worker) as run:
        assert run.stdout.readline() == "[0] 2\n"
        processes = family(run.pid)
        run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 143
        assert not alive(processes)


def test_workers_are_where_the_restored_model_is(monkeypatch):
    monkeypatch.setenv("SHARDWELL_NAMESPACE", "exp1")
    assert _workers_namespace(None, restores=False) == "exp1"
    assert _workers_namespace("exp2", restores=False) == "exp2"
    assert _workers_namespace(None, restores=True) == "default"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["no-such-program"], "no-such-program is not a program"),
        (["--workers", "0", "true"], "--workers must be from 1 to 2,048"),
        (["--mode", "synch", "true"], "--mode must be one of 'async', 'warmup', 'sync'"),
        (["--mode", "sync", "--max-staleness", "1", "true"], "is for --mode async"),
        (["--env", "SURELY_NOT_SET", "true"], "a variable that is set"),
        (["--restore", "a", "--namespace", "b", "true"], "--restore fills the default namespace"),
    ],
)
def test_bad_arguments_get_one_line(arguments, words):
    (line,) = shardwell("run", *arguments, code=2).stderr.splitlines()
    assert line.startswith("shardwell: ") and words in line
