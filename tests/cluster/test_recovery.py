"""kill -9 and scaling on real Ray, while workers train."""

import contextlib
import random
import sys
import time

import numpy as np
import pytest

import ps
from tests.cluster import counter
from tests.cluster.support import (
    Adam,
    in_thread,
    kill_coordinator,
    kill_shard,
    started,
    undisturbed,
    wait_until,
)

pytestmark = pytest.mark.ray
KILLS = [3, pytest.param(20, marks=[pytest.mark.long, pytest.mark.timeout(900)])]


def kill_at_random(cluster, kills, seed):
    """The first three hit three processes. A kill may fall into the last one's recovery."""
    chance = random.Random(seed)
    victims = chance.sample([0, 1, None], 3) + chance.choices([0, 1, None], k=kills - 3)
    with ps.connect(cluster.address) as client:
        for victim in victims:
            time.sleep(chance.uniform(0.1, 2.0))
            if victim is None:
                client.status()  # This waits until there is a coordinator to kill.
                kill_coordinator(cluster)
            else:
                kill_shard(client, victim)
    return victims


def assert_restarted(client, victims):
    status = client.status()
    assert status["restarts"] == victims.count(None)
    for shard in status["shards"]:
        assert (shard["restarts"], shard["lost_pushes"]) == (victims.count(shard["index"]), 0)


@pytest.mark.parametrize("kills", KILLS)
def test_adam_ends_bit_identical_after_kills(kills):
    with ps.launch(2, snapshot_every=1.5) as cluster, ps.connect(cluster.address) as client:
        run = Adam(client)
        killing = in_thread(kill_at_random, cluster, kills, 1)
        run.run_during(killing)
        bits = run.bits()
        assert_restarted(client, killing.result())
    assert bits == undisturbed(run.steps)


@pytest.mark.parametrize("kills", KILLS)
def test_four_workers_sum_exactly_through_kills(kills):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(ps.launch(2))
        command = (sys.executable, counter.__file__, cluster.address)
        workers = [stack.enter_context(started(*command)) for _ in range(4)]
        assert [worker.stdout.readline() for worker in workers] == ["pushing\n"] * 4
        victims = kill_at_random(cluster, kills, 2)
        total = sum(int(worker.communicate(timeout=150)[0]) for worker in workers)
        client = stack.enter_context(ps.connect(cluster.address))
        np.testing.assert_array_equal(client.pull("counts", counter.IDS), total)
        assert client.state("counts", counter.IDS)["step"] == total
        assert_restarted(client, victims)


@pytest.mark.long
def test_scaling_two_to_four_to_three_is_bit_identical():
    def resize(client):
        for shards in (4, 3):
            time.sleep(0.3)
            client.scale(shards)
            assert [each["state"] for each in client.status()["shards"]] == ["serving"] * shards

    with ps.launch(2) as cluster, ps.connect(cluster.address) as client:
        run = Adam(client)
        with ps.connect(cluster.address) as operator:
            run.run_during(in_thread(resize, operator))
        bits = run.bits()
        assert min(shard["rows"] for shard in client.status()["shards"]) > 0
    assert bits == undisturbed(run.steps)


def test_scaling_survives_kills_in_the_middle():
    def resize(cluster, operator, watcher):
        for shards, kill in (
            (4, lambda: kill_coordinator(cluster)),
            (3, lambda: kill_shard(watcher, 1)),
        ):
            scaling = in_thread(operator.scale, shards)
            while not watcher.status()["scaling"]:
                assert not scaling.done(), scaling.result()
            kill()
            scaling.result()
            wait_until(lambda: not watcher.status()["scaling"])
            assert len(watcher.status()["shards"]) == shards

    with ps.launch(2) as cluster, ps.connect(cluster.address) as client:
        run = Adam(client)
        ballast = np.arange(300_000)  # These rows make the move last long enough to be hit.
        client.create_table("ballast", 64, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())
        values = np.repeat(ballast.astype(np.float32)[:, None], 64, axis=1)
        client.assign("ballast", ballast, values)
        with ps.connect(cluster.address) as operator, ps.connect(cluster.address) as watcher:
            run.run_during(in_thread(resize, cluster, operator, watcher))
        bits = run.bits()
        np.testing.assert_array_equal(client.pull("ballast", ballast), values)
        assert client.status()["parameters"]["ballast"]["rows"] == len(ballast)
    assert bits == undisturbed(run.steps)
