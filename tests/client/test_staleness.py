"""What the shards report of the staleness of pushes, and the warm-up on real sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ps
from ps.cluster.metrics import exposition
from tests import training
from tests.local import LocalCluster


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(1) as single:
        yield single


@pytest.fixture
def other(cluster, client, name):
    training.counter(client, name)
    with cluster.connect() as connected:
        yield connected


def staleness_of(client, gradients):
    """Pushes, and returns what the shard has made of it, or None if it was not counted."""
    before = client.status()["shards"][0]["staleness"]
    client.push(gradients)
    after = client.status()["shards"][0]["staleness"]
    return after["sum"] - before["sum"] if after["count"] > before["count"] else None


def test_it_counts_the_updates_between_a_pull_and_its_push(cluster, client, other, name):
    assert staleness_of(client, training.ones([1], name)) is None
    client.pull(name, [1])
    assert staleness_of(client, training.ones([1], name)) == 0
    client.push_pull(training.ones([1], name), {name: [2]})
    with cluster.connect(namespace="elsewhere") as stranger:
        training.counter(stranger, name)
        for pusher in (other, stranger, other, other):
            pusher.push(training.ones([5], name))
    assert staleness_of(client, training.ones([2], name)) == 3
    status = client.status()
    count = status["shards"][0]["staleness"]["count"]
    assert f'shardwell_shard_staleness_count{{shard="0"}} {count}.0' in exposition(status).decode()


def test_a_prefetched_batch_counts_from_its_own_pull(client, other, name):
    client.pull(name, [1])
    client.pull(name, [2])
    assert staleness_of(client, training.ones([1], name)) == 0
    client.pull(name, [3])
    assert staleness_of(client, training.ones([2], name)) == 1


def test_the_older_of_the_dense_layers_and_the_rows_counts(client, other, name):
    client.create_parameter(f"{name}.w", np.zeros(2), optimizer=ps.Sgd(1.0))
    client.pull(f"{name}.w")
    other.push(training.ones([5], name))
    client.pull(name, [1])
    assert staleness_of(client, training.ones([1], name) | {f"{name}.w": np.ones(2)}) == 1


def test_a_pull_from_before_a_restart_is_not_counted(cluster, client, other, name):
    client.pull(name, [1])
    cluster.restart(0)
    client.state(name)  # This waits for the shard.
    assert staleness_of(client, training.ones([1], name)) is None


def test_the_first_steps_of_a_warm_up_are_taken_one_at_a_time(cluster, transport, name, other):
    barrier, seen = threading.Barrier(4), []

    def work(rank):
        with cluster.connect(mode="warmup", workers=4, rank=rank, transport=transport) as client:
            client._session.warmup._note_duration = lambda _: None  # No turn gets any shorter.
            client._session.warmup._seconds = 10.0
            barrier.wait()
            for _ in range(60):
                seen.append(client.pull(name, [1]).item())
                client.push(training.ones([1], name))
            return client._session.warmup.active

    with ThreadPoolExecutor(4) as pool:
        active = list(pool.map(work, range(4)))
    assert seen[:25] == list(range(25)) and not all(active)
    assert other.pull(name, [1]).item() == 240


def test_a_warm_up_needs_the_number_of_workers(cluster):
    with pytest.raises(ps.InvalidError, match="needs workers="):
        cluster.connect(mode="warmup")


def test_a_reader_takes_no_turns(cluster, name, other):
    with cluster.connect(mode="warmup", workers=4, token=cluster.read_token) as reader:
        assert reader.pull(name, [1]).item() == 0
