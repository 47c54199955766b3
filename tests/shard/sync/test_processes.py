"""Groups of real worker processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.local import LocalCluster
from tests.training import counter

IDS = np.arange(100)


@contextlib.contextmanager
def workers(cluster, arguments, **environment):
    environment = {
        "SHARDWELL_ADDRESS": cluster.address,
        "WORLD_SIZE": len(arguments),
        **environment,
    }
    with contextlib.ExitStack() as stack:
        started = []
        for rank, given in enumerate(arguments):
            process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("worker.py"), *given.split()],
                env=os.environ | {k: str(v) for k, v in {**environment, "RANK": rank}.items()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append(process)
        for process in started:
            assert process.stdout.readline() == b"connected\n"
        yield started


def release(processes):
    for process in processes:
        process.stdin.close()


def test_uneven_workers_all_finish():
    # Nobody may need the timeout, which is longer than the wait below.
    with LocalCluster(2, worker_timeout=600) as cluster, cluster.connect() as client:
        counter(client, dim=3)
        with workers(cluster, ["10", "7", "0"], SHARDWELL_MODE="sync") as started:
            release(started)
            assert [process.wait(100) for process in started] == [0, 0, 0]
        assert (client.pull("count", IDS) == [7 / 2 + 3, 7 / 2, 0]).all()
        assert client.state("count")["step"] == 10


@pytest.mark.parametrize(("doom", "counted"), [("stage", 2), ("ready", 3), ("apply", 3)])
def test_all_shards_agree_on_a_worker_killed_in_a_round(doom, counted):
    timeout = 3
    with LocalCluster(3, worker_timeout=timeout) as cluster, cluster.connect() as client:
        counter(client, dim=2)
        with workers(cluster, ["6", f"6 {doom}"], SHARDWELL_MODE="sync") as (survivor, victim):
            while client.status()["group"]["ranks"] != [0, 1]:  # the first may have timed out
                time.sleep(0.05)
            release([survivor, victim])
            assert victim.wait(100) == -signal.SIGKILL
            assert survivor.wait(timeout + 20) == 0  # well within its own timeout of 60 s
        assert (client.pull("count", IDS) == [counted / 2 + 6 - counted, counted / 2]).all()


def test_the_staleness_bound_holds():
    with LocalCluster(2) as cluster:
        slow = cluster.connect(max_staleness=2, rank=2, workers=3)
        counter(slow, dim=3)
        with workers(cluster, ["12", "12"], SHARDWELL_MAX_STALENESS=2, WORLD_SIZE=3) as fast:
            release(fast)
            for pushes in range(6):
                # Each is let through up to 2 ahead, and then waits in its next push.
                while (seen := slow.pull("count", IDS)[:, :2]).min() < pushes + 3:
                    time.sleep(0.01)
                time.sleep(0.1)
                seen = slow.pull("count", IDS)[:, :2]
                assert (seen == pushes + 3).all()
                slow.push({})
            assert slow.status()["group"]["staleness"] <= 3
            slow.close()
            assert [process.wait(100) for process in fast] == [0, 0]
