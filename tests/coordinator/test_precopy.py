"""Scaling copies rows while writes go on, and purges afterwards what it has left behind."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import ps
from ps.coordinator import resharding
from ps.coordinator.copying import Copier
from ps.protocol.control import GetStatus
from ps.shard import exporting, service
from ps.tables import store
from tests import training
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.scans import contents, scanned
from tests.serving.support import catch_up, follow, reader_of
from tests.training import counter, ones

IDS = np.arange(600)


@pytest.fixture
def scale(monkeypatch):
    """Scales in batches of a few rows, and calls one of the `actions` after each.

    They run on the coordinator's working thread, so a write that had to wait for the move would
    never return. It fails unless the pre-copy lasts for all of them.
    """
    precopy, fetch, waiting, failures = Copier.precopy, Copier._fetch, [], []

    def in_small_batches(copier):
        with monkeypatch.context() as patch:
            patch.setattr(store, "MOVE_BYTES", 1000)
            precopy(copier)

    def fetch_and_act(copier, sources, awaited, *, final):
        outcomes = fetch(copier, sources, awaited, final=final)
        if waiting and not final and not any(reply.trouble for *_, reply in outcomes):
            try:
                waiting.pop(0)()
            except Exception as error:
                failures.append(error)
        return outcomes

    def scale_with(cluster, shards, actions):
        waiting[:] = actions
        with cluster.connect() as operator:
            operator.scale(shards)
        if failures:
            raise failures[0]
        assert not waiting

    monkeypatch.setattr(Copier, "precopy", in_small_batches)
    monkeypatch.setattr(Copier, "_fetch", fetch_and_act)
    monkeypatch.setattr(exporting, "FLOOR_BYTES", 0)
    monkeypatch.setattr(exporting, "IDLE_SECONDS", 0.0)  # This turns the throttle off.
    return scale_with


@pytest.fixture
def purge(monkeypatch):
    """Leftovers stay until this event is set, and `scale` does not wait for that."""
    allowed, purge_some = threading.Event(), service.purge_some
    monkeypatch.setattr(service, "purge_some", lambda *a: allowed.is_set() and purge_some(*a))
    monkeypatch.setattr(resharding, "AwaitPurge", GetStatus)
    return allowed


def held(cluster, shard, name="count"):
    """Counts the rows that a shard has in memory, whether or not they are its own."""
    return len(cluster.shards[shard]._registration.shard._parameters.stores[name])


def rows(client, name="count"):
    return client.status()["parameters"][name]["rows"]


@pytest.mark.parametrize(
    ("durability", "before", "after", "restarted"),
    [("fsync", 2, 3, None), ("checkpoint", 1, 2, 0), ("log", 2, 1, 0)],
    ids=["no restart", "the source restarts", "the taker restarts"],
)
def test_training_during_the_copy_changes_no_bit(
    undisturbed, scale, durability, before, after, restarted
):
    """The model has admission, eviction, averages and fixed-shape parameters."""
    with LocalCluster(before, durability=durability) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(4))
        actions = [lambda step=step: training.train(client, [step]) for step in range(4, 10)]
        if restarted is not None:
            actions.insert(4, lambda: cluster.restart(restarted))
            actions.insert(2, cluster.compact)
        scale(cluster, after, actions)
        training.train(client, range(10, 12))
        assert not training.differences(training.everything(client), undisturbed)


@pytest.mark.parametrize("restart", [False, True])
def test_rows_that_are_deleted_after_their_copy_stay_deleted(scale, restart):
    """A source that restarts forgets what it has sent, and so which deletions it owes."""
    with LocalCluster(1) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))

        def delete():
            assert held(cluster, 1) > 0 and rows(client) == len(IDS)
            client.delete("count", IDS[:200])
            client.push(ones(IDS[:20]))
            client.assign("count", IDS[20:40], np.full((20, 1), 7))
            if restart:
                cluster.restart(0)

        scale(cluster, 2, [lambda: None, delete])
        expected = dict.fromkeys([*range(20), *range(200, 600)], 1) | dict.fromkeys(
            range(20, 40), 7
        )
        assert scanned(client, "count") == {id_: [value] for id_, value in expected.items()}


def test_incoming_rows_neither_count_for_max_rows_nor_are_evicted(scale):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        for name in ("count", "twin"):
            client.create_table(name, 1, optimizer=ps.Sgd(lr=1.0), max_rows=500)
            client.push(ones(IDS, name))
        later = np.arange(1000, 1090).reshape(3, 30)
        for ids in later:
            client.push(ones(ids, "twin"))
        expected = scanned(client, "twin").keys()
        client.drop("twin")

        def push(ids):
            client.push(ones(ids))
            assert held(cluster, 0) > 250  # That is its share of the cap.

        scale(cluster, 1, [lambda ids=ids: push(ids) for ids in later])
        assert scanned(client, "count").keys() == expected


def test_writes_are_frozen_only_for_what_has_changed_since_the_copy(monkeypatch):
    sent, export = {False: 0, True: 0}, exporting.Exporter.export

    def counted(exporter, taker, number, move):
        data = export(exporter, taker, number, move)
        sent[move is not None] += len(data)
        return data

    with LocalCluster(1) as cluster, cluster.connect() as client:
        counter(client, dim=256)
        client.push(ones(IDS, dim=256))
        freeze = resharding.freeze

        def push_and_freeze(*arguments):
            client.push(ones(IDS[:20], dim=256))
            return freeze(*arguments)

        monkeypatch.setattr(exporting.Exporter, "export", counted)
        monkeypatch.setattr(resharding, "freeze", push_and_freeze)
        with cluster.connect() as operator:
            operator.scale(2)
        assert sent[False] > 250 * 1024 and 1024 < sent[True] < 20 * 1024
        assert client.pull("count", IDS)[:, 0].tolist() == [2] * 20 + [1] * 580


def test_a_move_gives_way_to_a_push_that_needs_the_memory_of_its_rows(scale):
    """A row takes 46 bytes, so a shard has room for 434, and each has about 300."""
    with (
        LocalCluster(2, memory_limit=20_000) as cluster,
        cluster.connect() as client,
        ThreadPoolExecutor(1) as background,
    ):
        counter(client)
        client.push(ones(IDS))
        writer, pushes = cluster.shards[0]._registration.shard._writer, []

        def crowd():
            pushes.append(background.submit(client.push, ones(np.arange(600, 800))))
            wait_until(lambda: writer.crowded_attempt is not None)

        with pytest.raises(ps.LimitError, match="beside the new rows of pushes"):
            scale(cluster, 1, [lambda: None, crowd])
        pushes[0].result()
        assert scanned(client, "count") == {id_: [1] for id_ in range(800)}
        assert held(cluster, 0) + held(cluster, 1) == 800


def test_nothing_sees_the_rows_that_a_move_has_left_behind(purge, tmp_path):
    with LocalCluster(1) as cluster, cluster.connect() as client, ThreadPoolExecutor(1) as saver:
        client.create_table("count", 1, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros(), max_rows=800)
        client.push(ones(IDS))
        client.scale(2)
        client.delete("count", IDS[:100])
        client.push(ones(IDS[100:400]))  # With its leftovers, shard 0 is far above its cap of 400.
        expected = {id_: [2 if id_ < 400 else 1] for id_ in range(100, 600)}
        assert held(cluster, 0) > 500 == rows(client)
        assert scanned(client, "count") == expected
        assert client.contains("count", IDS).tolist() == [False] * 100 + [True] * 500
        with follow(cluster) as server, reader_of(server) as reader:
            catch_up(reader)
            assert scanned(reader, "count") == expected
        before, saving = contents(client), saver.submit(client.save, tmp_path / "saved")
        wait([saving], 0.1)
        purge.set()
        saving.result()
        assert contents(ps.load(tmp_path / "saved")) == before == contents(client)
        assert held(cluster, 0) + held(cluster, 1) == 500


def test_leftovers_do_not_come_back_with_their_buckets_or_from_a_snapshot(purge):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))
        client.scale(2)
        client.delete("count", IDS[:300])
        assert held(cluster, 0) > 400
        cluster.compact()
        cluster.restart(0)
        client.scale(1)
        assert scanned(client, "count") == {id_: [1] for id_ in range(300, 600)}
