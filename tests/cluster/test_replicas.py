"""Copies that are killed, frozen or merely busy on a private Ray, while workers train.

SHARDWELL_TEST_FAULTS is the number of kills and freezes in the long test, and
SHARDWELL_TEST_BUSY_MB the size of the table that the busy machine saves.
"""

import contextlib
import math
import os
import random
import sys
import threading
import time
import urllib.request

import numpy as np
import psutil
import pytest

import ps
from tests.cluster import counter
from tests.cluster.support import (
    Adam,
    alive,
    family,
    in_thread,
    started,
    undisturbed,
    wait_until,
)

pytestmark = pytest.mark.ray
FAULTS = int(os.environ.get("SHARDWELL_TEST_FAULTS", 200))
BUSY_MB = int(os.environ.get("SHARDWELL_TEST_BUSY_MB", 1000))
ROLES = ("primary", "backup")
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


def level(client):
    shards = client.status()["shards"]
    return all(each["state"] == "serving" and not each["short"] for each in shards) and shards


def copy_processes(cluster, client, role=None):
    """Returns the running processes of the level copies, which are surely this cluster's."""
    ours = {process.pid: process for process in alive(family(cluster._supervisor.process.pid))}
    copies = (copy for shard in client.status()["shards"] for copy in shard["replicas"])
    return [
        ours[copy["pid"]]
        for copy in copies
        if copy["state"] == "serving" and copy["pid"] in ours and role in (None, copy["role"])
    ]


def freeze(process, seconds):
    with contextlib.suppress(psutil.NoSuchProcess):  # It may be retired meanwhile.
        process.suspend()
        time.sleep(seconds)
        process.resume()


def harm(cluster, faults, seed):
    """One fault in five falls into the recovery from the last. A long freeze retires the copy."""
    chance = random.Random(seed)
    with ps.connect(cluster.address) as client:
        for _ in range(faults):
            if chance.random() < 0.8:
                wait_until(lambda: level(client), pause=0.2)
            time.sleep(chance.uniform(0, 0.5))
            victim = chance.choice(wait_until(lambda: copy_processes(cluster, client)))
            if chance.random() < 0.5:
                victim.kill()
            else:
                freeze(victim, 14 if chance.random() < 0.05 else chance.uniform(0.1, 4))
        return wait_until(lambda: level(client), pause=0.2)


class SyncPair:
    """Two synchronous workers, whose every round adds the mean of 1 and 3 to each row."""

    def __init__(self, address):
        self._rounds, self._last = [0, 0], math.inf
        self._address, self._ready = address, threading.Barrier(3)
        self._workers = [in_thread(self._work, rank) for rank in range(2)]
        self._ready.wait(60)

    def finish(self):
        self._last = max(self._rounds) + 10
        for worker in self._workers:
            counts, step = worker.result(150)
            np.testing.assert_array_equal(counts, 2 * self._last)
            assert step == self._last

    def _work(self, rank):
        options = {"mode": "sync", "rank": rank, "workers": 2, "namespace": "sync", "timeout": 120}
        gradient = ps.GradientSlice(counter.IDS, np.full((len(counter.IDS), 4), -1.0 - 2 * rank))
        with ps.connect(self._address, **options) as client:
            counter.create(client)
            self._ready.wait(60)
            while self._rounds[rank] < self._last:
                client.push({"counts": gradient})
                self._rounds[rank] += 1
                assert (client.pull("counts", counter.IDS) == 2 * self._rounds[rank]).all()
                time.sleep(0.01)
            return client.pull("counts", counter.IDS), client.state("counts", counter.IDS)["step"]


def test_a_backup_takes_over_from_a_killed_primary():
    with (
        ps.launch(1, replicas=2, min_replicas=2, metrics_port=0) as cluster,
        ps.connect(cluster.address) as client,
    ):
        run = Adam(client)
        run.step()
        (primary,), (backup,) = (copy_processes(cluster, client, role) for role in ROLES)
        primary.kill()
        run.step()
        (shard,) = wait_until(lambda: level(client))
        assert (shard["pid"], shard["failovers"], shard["shares_host"]) == (backup.pid, 1, True)
        request = urllib.request.Request(
            f"http://{cluster.metrics_address}/metrics",
            headers={"Authorization": f"Bearer {cluster.token}"},
        )
        metrics = urllib.request.urlopen(request).read().decode()
        assert 'shardwell_copy_primary{copy="1",shard="0"} 1.0' in metrics
        processes, bits = family(cluster._supervisor.process.pid), run.bits()
    assert not alive(processes)
    assert bits == undisturbed(run.steps)


@pytest.mark.long
@pytest.mark.timeout(300 + 20 * FAULTS)
def test_kills_and_freezes_of_random_copies_lose_nothing():
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(ps.launch(2, replicas=2))
        command = (sys.executable, counter.__file__, cluster.address)
        workers = [stack.enter_context(started(*command)) for _ in range(2)]
        assert [worker.stdout.readline() for worker in workers] == ["pushing\n"] * 2
        pair = SyncPair(cluster.address)
        client = stack.enter_context(ps.connect(cluster.address, timeout=120))
        run, harming = Adam(client), in_thread(harm, cluster, FAULTS, 3)
        while not harming.done():
            run.step()
            time.sleep(0.02)  # This bounds the length of the undisturbed run.
        shards = harming.result()
        pair.finish()
        total = sum(int(worker.communicate(timeout=150)[0]) for worker in workers)
        np.testing.assert_array_equal(client.pull("counts", counter.IDS), total)
        assert [shard["lost_pushes"] for shard in shards] == [0, 0]
        bits = run.bits()
    assert bits == undisturbed(run.steps)
    print(f"{FAULTS} faults, {sum(shard['failovers'] for shard in shards)} failovers")


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_busy_machine_a_long_save_and_a_large_push_cause_no_failover(tmp_path):
    def members(client):
        shards = client.status()["shards"]
        return [
            (shard["failovers"], [(c["copy"], c["pid"], c["state"]) for c in shard["replicas"]])
            for shard in shards
        ]

    def toil(address):
        ids = np.arange(BUSY_MB * 2**20 // 512)  # A row has 256 bytes, and as many of state.
        with ps.connect(address, timeout=300) as client:
            client.create_table("large", 64, optimizer=ps.Adagrad(lr=0.1))
            for turn in range(2):
                client.push({"large": ps.GradientSlice(ids, np.ones((len(ids), 64), np.float32))})
                client.save(tmp_path / f"saved-{turn}")

    state = tmp_path / "state"
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(ps.launch(2, replicas=2, state_dir=state))
        client = stack.enter_context(ps.connect(cluster.address, timeout=300))
        run, before = Adam(client), members(client)
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.enter_context(started(sys.executable, "-c", SPIN))
        began = (state / "logs/coordinator.log").read_text()
        run.run_during(in_thread(toil, cluster.address))
        assert wait_until(lambda: level(client)) and members(client) == before
        # A backup that was dropped and has rejoined shows only here.
        assert "WARNING" not in (state / "logs/coordinator.log").read_text().removeprefix(began)


@pytest.mark.long
def test_a_folder_is_relaunched_with_other_numbers_of_replicas(tmp_path):
    run = None
    for given, replicas in (1, 1), (2, 2), (None, 2), (1, 1), (None, 1), (3, 3):
        options = {"state_dir": tmp_path} | ({"replicas": given} if given else {})
        with ps.launch(2, **options) as cluster, ps.connect(cluster.address) as client:
            run = run or Adam(client)
            run.client = client
            shards = level(client)
            assert [len(shard["replicas"]) for shard in shards] == [replicas] * 2
            assert [shard["shares_host"] for shard in shards] == [replicas > 1] * 2
            run.step()
            if replicas > 1:
                copy_processes(cluster, client, "primary")[0].kill()
                run.step()
                wait_until(lambda: level(client))
            bits = run.bits()
        assert len(list(tmp_path.glob("shard-*"))) == 2 * replicas
    assert bits == undisturbed(run.steps)
