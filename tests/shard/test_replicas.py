"""Copies of shards on real sockets. The simulator has the races, and `tests/deploy` the hosts."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import ps
from ps.coordinator import repair
from ps.shard import compaction
from ps.shard.replication import newcomer, primary, shortage
from ps.storage.wal.log import WriteAheadLog
from ps.tables import update
from ps.tables.parameter_store import ParameterStore
from tests import training
from tests.local import LocalCluster


def until(condition):
    give_up = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.02)
    return result


def copies(client, index=0):
    """Lists a shard's copies, the primary first."""
    return client.status()["shards"][index]["replicas"]


def await_level(client, wanted):
    def is_level():
        states = ([one["state"] for one in s["replicas"]] for s in client.status()["shards"])
        return all(each == ["serving"] * wanted for each in states)

    until(is_level)


def push(client, ids=(1, 2)):
    client.push(training.ones(np.array(ids), "items"))


def counting(cluster, **options):
    client = cluster.connect(**options)
    training.counter(client, "items")
    return client


@pytest.mark.parametrize(
    ("transport", "durability", "replicas"),
    [("grpc", "log", 3), ("tcp", "fsync", 2), ("shm", "checkpoint", 2)],
)
def test_each_copy_in_turn_leads_with_the_same_bits(undisturbed, transport, durability, replicas):
    with (
        LocalCluster(2, replicas=replicas, durability=durability) as cluster,
        cluster.connect(transport=transport) as client,
    ):
        training.create(client)
        for step in range(0, 12, 4):
            training.train(client, range(step, step + 2))
            await_level(client, replicas)
            deposed = [copies(client, index)[0]["copy"] for index in range(2)]
            for index, number in enumerate(deposed):
                cluster.stop(index, number)
            training.train(client, range(step + 2, step + 4))
            for index, number in enumerate(deposed):
                assert copies(client, index)[0]["copy"] != number
                cluster.start(index, copy=number)
        assert training.differences(training.everything(client), undisturbed) == []
        assert [shard["failovers"] for shard in client.status()["shards"]] == [3, 3]


def test_rounds_go_on_when_their_leader_is_lost():
    with LocalCluster(2, replicas=2) as cluster, counting(cluster) as client:
        halfway = threading.Barrier(2, lambda: cluster.stop(0, copies(client)[0]["copy"]))

        def work(rank):
            with cluster.connect(mode="sync", workers=2, rank=rank) as worker:
                for step in range(6):
                    if step == 3:
                        halfway.wait(60)
                    push(worker, range(50))

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))
        assert (client.pull("items", np.arange(50)) == 6).all()


def test_a_copy_that_stays_away_is_rebuilt_while_pushes_go_on(monkeypatch, tmp_path):
    monkeypatch.setattr(repair, "LOST_SECONDS", 0.5)
    monkeypatch.setattr(repair, "_STALL_SECONDS", 1.5)
    ids = np.arange(50_000)
    with LocalCluster(1, replicas=2, state_dir=tmp_path) as cluster, counting(cluster) as client:
        push(client, ids)
        cluster.stop(0, 1)
        pushes = 1

        def is_replaced():
            nonlocal pushes
            push(client, ids)
            pushes += 1
            return [(c["copy"], c["state"]) for c in copies(client)][1:] == [(2, "serving")]

        until(is_replaced)
        assert sorted(p.name for p in tmp_path.glob("shard-*")) == ["shard-0000", "shard-0000.2"]
        cluster.stop(0)
        assert (client.pull("items", ids) == pushes).all()


def test_too_few_copies_warn_by_default(monkeypatch):
    monkeypatch.setattr(shortage, "_WARNING_SECONDS", 0.0)
    with LocalCluster(1, replicas=2) as cluster, counting(cluster) as client:
        cluster.stop(0, 1)
        with pytest.warns(ps.FewReplicasWarning, match="shard 0") as caught:
            until(lambda: push(client) or len(caught))
        shard = client.status()["shards"][0]
        assert (shard["short"], shard["copies"], shard["shares_host"]) == (True, 1, False)


def test_below_min_replicas_writes_are_refused_and_pulls_go_on():
    with LocalCluster(1, replicas=2, min_replicas=2) as cluster, counting(cluster) as client:
        push(client)
        cluster.stop(0, 1)
        until(lambda: client.pull("items", [1]) == 1 and cluster.members(0) == [0])
        with (
            cluster.connect(timeout=1) as impatient,
            pytest.raises(ps.UnavailableError, match="1 of the 2 copies that min_replicas"),
        ):
            push(impatient, [7])
        assert not client.contains("items", [7]).any()
        cluster.start(0, copy=1)
        push(client)
        assert client.pull("items", [1]) == 2


def test_a_folder_is_relaunched_with_other_numbers_of_copies(undisturbed, tmp_path):
    for step, replicas in zip(range(0, 12, 4), (1, 3, 1), strict=True):
        with (
            LocalCluster(1, replicas=replicas, state_dir=tmp_path) as cluster,
            cluster.connect() as client,
        ):
            training.create(client)
            training.train(client, range(step, step + 4))
            await_level(client, replicas)
            until(lambda n=replicas: len([*tmp_path.glob("shard-*")]) == n)
            found = training.everything(client)
    assert training.differences(found, undisturbed) == []


def test_erase_and_scale_reach_every_copy(tmp_path):
    secret = np.float32([[0.123456]])
    with LocalCluster(1, replicas=2, state_dir=tmp_path) as cluster, counting(cluster) as client:

        def holders():
            files = (file for file in tmp_path.glob("shard-*/*"))
            return {file.parent.name for file in files if secret.tobytes() in file.read_bytes()}

        client.assign("items", [999], secret)
        assert len(holders()) == 2
        client.delete("items", [999])
        client.erase()
        assert not holders()
        push(client, range(100))
        client.scale(2)
        for index in range(2):
            cluster.stop(index, copies(client, index)[0]["copy"])
        assert (client.pull("items", np.arange(100)) == 1).all()


def test_without_a_log_a_save_makes_every_copy_durable(tmp_path):
    """Otherwise the next increment would lack the rows that a rollback has changed."""
    with (
        LocalCluster(1, replicas=2, durability="checkpoint") as cluster,
        counting(cluster) as client,
    ):
        push(client)
        client.save(tmp_path / "base")
        cluster.stop(0)
        assert client.pull("items", [1]) == 1
        cluster.restart(0, 1)
        assert client.pull("items", [1]) == 1


def test_a_backups_slow_snapshot_holds_pushes_with_the_reason_and_lets_pulls_go_on(monkeypatch):
    monkeypatch.setattr(compaction, "LEAST_LOG", 1 << 20)
    ones, may_write = np.ones((2048, 1024), np.float32), threading.Event()
    with LocalCluster(1, replicas=2) as cluster, counting(cluster) as client:
        client.create_parameter("w", 0 * ones, optimizer=ps.Sgd(1.0))
        compactor = cluster.copies[0, 1]._registration.shard._compactor
        until(lambda: compactor.idle and not compactor.due())
        monkeypatch.setattr(compactor, "work", partial(_once_set, may_write, compactor.work))
        with cluster.connect(timeout=1.5) as impatient:
            with pytest.raises(ps.UnavailableError, match="a backup's snapshot is catching up"):
                for _ in range(8):
                    impatient.push({"w": ones})
            assert impatient.pull("items", [1]) == 0
            may_write.set()
        push(client)
        assert cluster.members(0) == [0, 1]


def _once_set(event, function):
    return event.wait(60) and function()


def test_a_shard_above_its_memory_limit_gets_a_new_backup():
    with (
        LocalCluster(1, replicas=2, durability="checkpoint") as cluster,
        counting(cluster) as client,
    ):
        push(client, range(100_000))
        cluster.settings = replace(cluster.settings, memory_limit=1 << 20)
        cluster.restart(0, 1)
        push(client)
        await_level(client, 2)


def test_a_shutdown_lets_a_push_under_way_finish_and_saves(monkeypatch, tmp_path):
    options, growing = {"durability": "checkpoint", "state_dir": tmp_path}, threading.Event()
    with LocalCluster(1, **options) as cluster, counting(cluster, timeout=1) as client:
        push(client)
        shard, reserve = cluster.shards[0]._registration.shard, ParameterStore.reserve

        def slowly(*arguments):
            growing.set()
            time.sleep(0.7)
            reserve(*arguments)

        with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
            patch.setattr(ParameterStore, "reserve", slowly)
            pushed = pool.submit(push, client, range(10, 5000))
            assert growing.wait(60)
            shard.replica.close()
            assert not shard.finished
            pushed.result()
    with LocalCluster(1, **options) as cluster, cluster.connect() as client:
        assert client.pull("items", [1, 10]).tolist() == [[1], [1]]


def test_a_handover_under_load_restarts_no_copy():
    ids, done = np.arange(100_000), threading.Event()
    with LocalCluster(1, replicas=2) as cluster, counting(cluster) as client:
        coordinator = cluster.coordinator._coordinator

        def record():
            return coordinator._state_file.state.shard_record(0)

        def work():
            with cluster.connect() as worker:
                return next(n for n in itertools.count(1) if push(worker, ids) or done.is_set())

        with ThreadPoolExecutor(2) as pool:
            pushes, epochs = [pool.submit(work) for _ in range(2)], []
            for heir in (1, 0, 1):
                epochs.append([copy.epoch for copy in record().copies])
                coordinator._repairer._hand_over(0, record(), heir)
                until(lambda: record().endpoint and len(record().members) == 2)
            done.set()
        assert client.pull("items", [0]) == sum(one.result() for one in pushes)
        # A backup that happens to report just then may still refuse the write under way.
        epochs.append([copy.epoch for copy in record().copies])
        assert sum(old != new for old, new in itertools.pairwise(epochs)) <= 1


def test_a_copy_is_rebuilt_however_long_the_queue_of_pushes(monkeypatch):
    monkeypatch.setattr(primary, "_HOLD_SECONDS", 0.1)
    apply, done = update.apply_gradients, threading.Event()
    with (
        LocalCluster(1, replicas=2, durability="checkpoint") as cluster,
        counting(cluster) as client,
    ):
        monkeypatch.setattr(update, "apply_gradients", lambda *a: time.sleep(0.04) or apply(*a))

        def work():
            with cluster.connect() as worker:
                while not done.is_set():
                    push(worker)

        with ThreadPoolExecutor(8) as pool:
            workers = [pool.submit(work) for _ in range(8)]
            try:
                cluster.stop(0, 1)
                until(lambda: cluster.members(0) == [0])
                cluster.start(0, copy=1)
                until(lambda: len(cluster.members(0)) == 2)
            finally:
                done.set()
        assert [worker.exception() for worker in workers] == [None] * 8
        assert client.status()["shards"][0]["failovers"] == 0


def test_a_newcomer_whose_disk_is_full_says_so(monkeypatch):
    with (
        LocalCluster(1, replicas=2, durability="checkpoint") as cluster,
        counting(cluster) as client,
    ):
        push(client, range(1000))
        cluster.stop(0, 1)
        healthy, refused = cluster.shards[0]._registration.shard._wal, threading.Event()
        reserve, load = WriteAheadLog.reserve, newcomer.load_chunk

        def full(log, size, essential=False):
            if log is not healthy and not essential:
                refused.set()
                raise ps.LimitError("the disk is full")
            reserve(log, size, essential=essential)

        monkeypatch.setattr(WriteAheadLog, "reserve", full)
        monkeypatch.setattr(newcomer, "load_chunk", lambda *a: refused.wait(60) and load(*a))
        cluster.start(0, copy=1)
        until(lambda: push(client) or copies(client)[-1]["error"] == "the disk is full")


def test_the_only_node_cannot_be_drained():
    with LocalCluster(1) as cluster, cluster.connect() as client:
        with pytest.raises(ps.NotFoundError, match=r"no node 'other'; its nodes are 127\.0\.0\.1"):
            client.drain("other")
        with pytest.raises(ps.ConflictError, match="would leave 0 nodes"):
            client.drain("localhost")
        assert not client.status()["hosts"][0]["drained"]
