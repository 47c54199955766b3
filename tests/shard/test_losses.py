"""Without a log, a shard that dies loses pushes. Somebody is always told."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ps
from ps.coordinator import push_summary
from ps.storage.wal.log import SnapshotWriter
from tests.local import LocalCluster
from tests.training import counter, ones

IDS = np.arange(200)
MODES = [pytest.param({}, id="async"), pytest.param({"mode": "sync", "workers": 1}, id="sync")]


@contextlib.contextmanager
def heard():
    """The messages of the warnings from all threads."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages.extend(str(each.message) for each in caught if each.category is ps.LostPushWarning)


def crash(cluster, index):
    restarts = cluster.coordinator.status()["shards"][index]["restarts"]
    cluster.restart(index)
    while cluster.coordinator.status()["shards"][index]["restarts"] == restarts:
        cluster.wait()


def totals(client, *keys):
    shards = client.status()["shards"]
    return [sum(shard[key] for shard in shards) for key in keys]


@pytest.fixture
def cluster():
    with LocalCluster(2, durability="checkpoint") as cluster:
        with cluster.connect() as client:
            counter(client)
        yield cluster


@pytest.mark.parametrize("options", MODES)
def test_a_scaling_makes_earlier_pushes_safe(cluster, options):
    with heard() as messages, cluster.connect(**options) as client:
        for _ in range(5):
            client.push(ones(IDS))
        client.scale(3)
        crash(cluster, 0)
        client.push(ones(IDS))
        assert (client.pull("count", IDS) == 6).all()
        assert totals(client, "lost_pushes", "rollbacks") == [0, 0]
    assert not messages


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("shards", [1, 3])
def test_a_scaling_does_not_hide_a_loss_before_it(cluster, options, shards, transport):
    with cluster.connect(transport=transport, **options) as client:
        for _ in range(5):
            client.push(ones(IDS))
        crash(cluster, 1)
        client.scale(shards)
        with heard() as messages:
            client.push(ones(IDS))
            client.push(ones(IDS))
        assert [message[:38] for message in messages] == ["shard 1 restarted without the last 5 o"]
        assert {*client.pull("count", IDS).flat} == {2, 7}
        assert totals(client, "lost_pushes", "rollbacks") == [5, 1]


def test_a_scaling_whose_snapshot_fails_is_given_up_and_hides_nothing(cluster, monkeypatch):
    def fail(*_):
        raise ps.LimitError("cannot write: No space left on device")

    with cluster.connect() as client:
        client.push(ones(IDS))
        with monkeypatch.context() as patch:
            patch.setattr(SnapshotWriter, "commit", fail)
            with pytest.raises(ps.LimitError, match="No space left"):
                client.scale(3)
            client.push(ones(IDS))
        assert (len(cluster.shards), client.status()["scaling"]) == (2, False)
        crash(cluster, 1)
        with pytest.warns(ps.LostPushWarning, match="shard 1 .* last 2 "):
            client.push(ones(IDS))
        client.scale(3)
        assert {*client.pull("count", IDS).flat} == {1, 3}


def test_a_worker_that_slept_through_many_scalings_is_told_that_nobody_knows(cluster, monkeypatch):
    monkeypatch.setattr(push_summary, "KEPT_VERSIONS", 1)
    monkeypatch.setattr(push_summary, "KEPT_SUMMARIES", 0)
    with cluster.connect() as client:
        client.push(ones(IDS))
        client.scale(1)
        client.scale(2)
        with pytest.warns(ps.LostPushWarning, match="cannot tell.*rollbacks"):
            client.push(ones(IDS))


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("ending", ["save", "close"])
def test_a_worker_that_pushes_no_more_hears_too(cluster, options, ending, tmp_path):
    with heard() as messages, cluster.connect(**options) as client:
        for _ in range(3):
            client.push(ones(IDS))
        crash(cluster, 1)
        cluster.stop_coordinator()  # This breaks the client's idle link to it.
        cluster.start_coordinator()
        with pytest.warns(ps.LostPushWarning, match="shard 1 .* last 3 "):
            client.save(tmp_path) if ending == "save" else client.close()
        if ending == "save":
            client.push(ones(IDS))
            assert totals(client, "lost_pushes") == [3]
    assert not messages  # It hears only once.


def test_the_status_tells_of_a_loss_after_all_workers_have_gone(cluster, tmp_path):
    with cluster.connect() as worker:
        worker.push(ones(IDS))
    with cluster.connect() as client:
        for _ in range(2):  # The second restart loses nothing more.
            crash(cluster, 1)
            assert [shard["rollbacks"] for shard in client.status()["shards"]] == [0, 1]
        client.save(tmp_path)
        crash(cluster, 0)
        crash(cluster, 1)
        assert [shard["rollbacks"] for shard in client.status()["shards"]] == [0, 1]


def test_every_worker_hears_of_lost_rounds(cluster):
    clients = [cluster.connect(mode="sync", rank=rank, workers=3) for rank in range(3)]
    with heard() as messages, ThreadPoolExecutor(3) as pool:
        for round_ in range(6):
            if round_ == 4:
                crash(cluster, 1)
            list(pool.map(lambda client: client.push(ones(IDS)), clients))
        list(pool.map(ps.Client.close, clients))
    assert [message[:37] for message in messages] == ["shard 1 restarted without the last 4 "] * 3


def test_a_staged_gradient_that_dies_with_its_shard_is_reported(cluster):
    early, late = (cluster.connect(mode="sync", rank=rank, workers=2) for rank in range(2))
    with heard() as messages, early, late:
        waiting = early.push_async(ones(IDS))
        while not cluster.shards[0]._registration.shard._leaders[""]._ready:
            assert not waiting.done()
        crash(cluster, 1)
        late.push(ones(IDS))
        waiting.result()
        assert {*late.pull("count", IDS).flat} == {0.5, 1}
    assert [message[:37] for message in messages] == ["shard 1 restarted without the last 1 "]


def test_finishing_a_push_does_not_vouch_for_a_shard_that_died_after_taking_it(cluster):
    client = cluster.connect(timeout=0.5)
    client.push(ones(IDS))
    client._session._sender._is_risky = lambda _: False  # so that shard 0 is not spared
    cluster.stop(1, save=True)
    with pytest.raises(ps.UnavailableError, match="Do not repeat"):
        client.push(ones(IDS))
    client._session.options = replace(client._session.options, timeout=60)
    cluster.start(1)
    crash(cluster, 0)
    client.pull("count", IDS)  # It learns of both new incarnations.
    with pytest.warns(ps.LostPushWarning, match="shard 0 .* last 2 "):
        client.close()


def test_a_push_after_a_scaling_does_not_wait_for_the_coordinator(cluster):
    with cluster.connect() as client:
        client.push(ones(IDS))
        crash(cluster, 1)
        client.scale(3)
        cluster.stop_coordinator()
        client.push(ones(IDS))
        cluster.start_coordinator()
        with pytest.warns(ps.LostPushWarning, match="shard 1 .* last 1 "):
            client.close()


def test_closing_says_that_it_gives_up_a_half_applied_push(cluster):
    client = cluster.connect(timeout=0.5)
    client.push(ones(IDS))
    client._session._sender._is_risky = lambda _: False  # so that shard 0 is not spared
    cluster.stop(1)
    with pytest.raises(ps.UnavailableError, match="Do not repeat"):
        client.push(ones(IDS))
    with pytest.warns(ps.LostPushWarning, match=r"'count'\) is applied on shards \[0\].*shard 1"):
        client.close()
