"""Pulls beside pulls and pushes, and pushes that share a sync, with real threads and sockets."""

import contextlib
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ps
from ps.arrays import NO_BYTES
from ps.protocol.locks import ReadWriteLock
from ps.protocol.v1.ps_pb2 import Parts, Push, Reply, Request
from ps.shard import commands
from ps.shard.group_commit import GroupCommit
from ps.shard.pushes import PushHandler
from ps.storage.fs.local import LocalFile
from ps.storage.wal.segments import SegmentWriter
from ps.tables.parameter_store import ParameterStore
from tests import training
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.training import counter, ones

IDS = np.arange(50)
PATIENCE = 30  # Only a test that fails waits for so many seconds.


class Gate:
    """Holds up the next call of a method until it is opened, and can make a later one fail."""

    def __init__(self, monkeypatch, owner, method, then_raise=None):
        self.reached, self._open, calls = threading.Event(), threading.Event(), []
        original = getattr(owner, method)

        def held(*arguments):
            calls.append(None)
            if len(calls) == 1:
                self.reached.set()
                assert self._open.wait(PATIENCE)
            elif len(calls) == 2 and then_raise:
                raise then_raise
            return original(*arguments)

        monkeypatch.setattr(owner, method, held)

    def open(self):
        self._open.set()


def shard_of(cluster):
    return cluster.shards[0]._registration.shard


def figures(client):
    return client.status()["shards"][0]


def as_one_group(cluster, monkeypatch, calls, failure=None):
    """Runs the calls while another push is in its sync, so that they queue up in this order."""
    with cluster.connect() as first, ThreadPoolExecutor(1 + len(calls)) as pool:
        counter(first, "first")
        queue = shard_of(cluster)._pushes._group_commit._queue
        gate = Gate(monkeypatch, LocalFile, "sync", failure)
        ahead = pool.submit(first.push, ones([0], "first"))
        assert gate.reached.wait(PATIENCE)
        futures = []
        for call in calls:
            futures.append(pool.submit(call))
            wait_until(lambda: len(queue) == 1 + len(futures))
        gate.open()
        ahead.result()
        return [future.exception() or future.result() for future in futures]


@contextlib.contextmanager
def clients_of(cluster, count, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(cluster.connect(**options)) for _ in range(count)]


def pushes(clients, gradients):
    return [lambda c=c, g=g: c.push(g) for c, g in zip(clients, gradients, strict=True)]


def test_pulls_run_beside_one_another(monkeypatch, transport):
    with LocalCluster(1) as cluster, clients_of(cluster, 3, transport=transport) as clients:
        counter(clients[0])
        clients[0].push(ones(IDS))
        gather, meeting = ParameterStore.gather, threading.Barrier(3, timeout=PATIENCE)
        monkeypatch.setattr(ParameterStore, "gather", lambda *a: (meeting.wait(), gather(*a)))
        with ThreadPoolExecutor(3) as pool:
            assert all((r == 1).all() for r in pool.map(lambda c: c.pull("count", IDS), clients))


@pytest.mark.parametrize(
    ("owner", "method"),
    [(commands, "prepare"), (LocalFile, "write"), (LocalFile, "sync")],
    ids=["checks", "record", "sync"],
)
def test_a_push_holds_up_no_pull_and_shows_in_none_until_it_is_durable(monkeypatch, owner, method):
    with LocalCluster(1, durability="fsync") as cluster, clients_of(cluster, 2) as (one, other):
        counter(one)
        one.push(ones(IDS))
        gate = Gate(monkeypatch, owner, method)
        pushing = one.push_async(ones(IDS))
        assert gate.reached.wait(PATIENCE)
        assert (other.pull("count", IDS) == 1).all() and not pushing.done()
        gate.open()
        pushing.result()
        assert (other.pull("count", IDS) == 2).all()


@pytest.mark.parametrize("durability", ["checkpoint", "fsync"])
def test_no_pull_sees_part_of_a_push(transport, durability):
    """Each push adds 1 to the same rows of two tables and a parameter, and makes a table grow."""
    watched, steps = np.arange(3000), 25
    with (
        LocalCluster(1, durability=durability) as cluster,
        clients_of(cluster, 4, transport=transport) as clients,
        ThreadPoolExecutor(4) as pool,
    ):
        counter(clients[0], "a", 16)
        counter(clients[0], "b", 16)
        clients[0].create_parameter("w", np.zeros((500, 16)), optimizer=ps.Sgd(lr=1.0))

        def write(worker):
            for step in range(steps):
                new = 10_000 + 2000 * (2 * step + worker) + np.arange(2000)
                gradients = ones(np.concatenate([watched, new]), "a", 16) | ones(watched, "b", 16)
                clients[worker].push(gradients | {"w": -np.ones((500, 16))})

        def read(client):
            seen = [0]
            while seen[-1] < 2 * steps:
                rows = client.pull_many({"a": watched, "b": watched, "w": None})
                (count,) = np.unique(np.concatenate(list(rows.values())))
                seen.append(count)
            return seen

        readers = [pool.submit(read, client) for client in clients[2:]]
        list(pool.map(write, range(2)))
        for reader in readers:
            assert reader.result() == sorted(reader.result())


def test_pushes_that_share_a_sync_give_the_bits_of_the_same_pushes_in_turn(monkeypatch, transport):
    """Some tables admit and evict, so the earlier pushes move the rows of the later ones."""
    steps = range(1, 8)
    with LocalCluster(1) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(8))
        expected = training.everything(client)
    with (
        LocalCluster(1, durability="fsync") as cluster,
        clients_of(cluster, len(steps), transport=transport) as clients,
    ):
        training.create(clients[0])
        training.train(clients[0], [0])
        before = figures(clients[0])
        calls = pushes(clients, map(training.gradients, steps))
        assert as_one_group(cluster, monkeypatch, calls) == [None] * len(steps)
        after = figures(clients[0])
        # The other two syncs are those of the first client's table and push.
        assert [after[key] - before[key] for key in ("pushes", "log_syncs")] == [8, 3]
        assert not training.differences(training.everything(clients[0]), expected)
        cluster.restart(0)
        assert not training.differences(training.everything(clients[0]), expected)


def test_a_failed_sync_refuses_its_whole_group_and_nothing_else(monkeypatch):
    with LocalCluster(1, durability="fsync") as cluster, clients_of(cluster, 3) as clients:
        counter(clients[0])
        calls, failure = pushes(clients, [ones(IDS)] * 3), ps.StorageError("the disk failed")
        outcomes = as_one_group(cluster, monkeypatch, calls, failure)
        assert [type(outcome) for outcome in outcomes] == [ps.StorageError] * 3
        assert (clients[0].pull("count", IDS) == 0).all()
        clients[1].push(ones(IDS))
        cluster.restart(0)
        assert (clients[0].pull("count", IDS) == 1).all()
        assert clients[0].pull("first", [0]) == 1


def fail_call(monkeypatch, owner, method, number, error):
    original, calls = getattr(owner, method), itertools.count(1)

    def failing(*arguments, **options):
        if next(calls) == number:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, failing)


@pytest.mark.parametrize(
    ("owner", "method", "error", "refused"),
    [
        (PushHandler, "_answer_grouped", MemoryError(), 0),
        (GroupCommit, "_write_one", MemoryError(), 0),
        (SegmentWriter, "write", ps.StorageError("the disk failed"), 1),
    ],
    ids=["reply", "between records", "record"],
)
def test_a_failure_in_the_middle_of_a_group_harms_no_other_push(
    monkeypatch, owner, method, error, refused
):
    with LocalCluster(1, durability="fsync") as cluster, clients_of(cluster, 4) as clients:
        counter(clients[0])
        counter(clients[0], "first")
        fail_call(monkeypatch, owner, method, 3, error)  # The first call is for the push ahead.
        outcomes = as_one_group(cluster, monkeypatch, pushes(clients, [ones(IDS)] * 4))
        assert [type(outcome) for outcome in outcomes if outcome] == [ps.StorageError] * refused
        assert (clients[0].pull("count", IDS) == 4 - refused).all()
        cluster.restart(0)
        assert (clients[0].pull("count", IDS) == 4 - refused).all()


def test_a_refused_group_is_not_left_to_the_garbage_collector(monkeypatch):
    built, make = weakref.WeakSet(), commands.ApplyPush.__init__
    monkeypatch.setattr(commands.ApplyPush, "__init__", lambda c, *a: built.add(c) or make(c, *a))
    with LocalCluster(1, durability="fsync") as cluster, cluster.connect() as client:
        counter(client)
        monkeypatch.setattr(SegmentWriter, "write", mock.Mock(side_effect=ps.LimitError))
        gc.disable()
        try:
            with pytest.raises(ps.LimitError):
                client.push(ones(IDS))
            assert not built
        finally:
            gc.enable()


def test_a_record_with_an_unknown_action_is_not_replayed_as_another():
    with LocalCluster(1) as cluster:
        header = Request(push=Push(action=77, client="c", number=1)).SerializeToString()
        with pytest.raises(ps.StorageError, match="unknown action 77"):
            commands.decode(header, NO_BYTES, shard_of(cluster)._state)


def test_a_repeat_in_the_same_group_is_applied_once(monkeypatch):
    with LocalCluster(1, durability="fsync") as cluster, cluster.connect() as client:
        counter(client)
        push = Push(client="twice", number=1, parts=Parts(names=["count"], counts=[1]))
        header = client._directory.view.headers[0] + Request(push=push).SerializeToString()
        payload = np.frombuffer(np.float32([-1, 0]).tobytes() + np.int64(7).tobytes(), np.uint8)

        def send():
            return Reply.FromString(shard_of(cluster).handle(header, payload, None)[0]).status

        assert as_one_group(cluster, monkeypatch, [send, send]) == [Reply.OK] * 2
        assert client.pull("count", [7]) == 1


def test_a_group_cannot_give_a_parameter_both_kinds_of_first_gradient(monkeypatch):
    with LocalCluster(1, durability="fsync") as cluster, clients_of(cluster, 2) as clients:
        clients[0].create_parameter("w", np.zeros((4, 2)), optimizer=ps.DecayAdagrad(0.1))
        gradients = [{"w": np.ones((4, 2))}, {"w": ps.GradientSlice([1], np.ones((1, 2)))}]
        outcomes = as_one_group(cluster, monkeypatch, pushes(clients, gradients))
        (refusal,) = filter(None, outcomes)
        assert isinstance(refusal, ps.InvalidError) and "keep to one kind" in str(refusal)
        cluster.restart(0)
        assert clients[0].state("w")["step"] == 1


@pytest.mark.parametrize(("shift", "refused"), [(0, 0), (1000, 1)], ids=["same ids", "other ids"])
def test_the_memory_limit_counts_each_new_row_of_a_group_once(monkeypatch, shift, refused):
    limit = 70_000  # There is room for one push's 1,000 rows, and not for 2,000.
    with (
        LocalCluster(1, durability="fsync", memory_limit=limit) as cluster,
        clients_of(cluster, 2) as clients,
    ):
        counter(clients[0])
        gradients = [ones(np.arange(1000)), ones(np.arange(1000) + shift)]
        outcomes = as_one_group(cluster, monkeypatch, pushes(clients, gradients))
        assert [type(outcome) for outcome in outcomes if outcome] == [ps.LimitError] * refused
        assert figures(clients[0])["bytes"] <= limit


def test_a_waiting_writer_goes_before_later_readers():
    lock, order = ReadWriteLock(), []

    def write():
        lock.acquire_write()
        order.append("writer")
        lock.release_write()

    def read():
        lock.acquire_read()
        order.append("reader")
        lock.release_read()

    lock.acquire_read()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(write)
        wait_until(lock._turnstile.locked)
        reading = pool.submit(read)
        wait_until(lambda: reading.running() or reading.done())
        order.append("first reader")
        lock.release_read()
    assert order == ["first reader", "writer", "reader"]
