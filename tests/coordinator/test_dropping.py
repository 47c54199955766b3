"""`drop`, and the workers that still have the old declaration."""

from unittest import mock

import numpy as np
import pytest

import ps
from ps.protocol import dropped
from ps.protocol.messages import Wait
from ps.protocol.v1.ps_pb2 import Create, Request
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.scans import contents, scanned
from tests.training import counter, ones

SPEC = '{"name": "t", "kind": "table", "shape": [1], "optimizer": null}'
IDS = np.arange(60)
BAGS = ps.Bags(IDS.reshape(3, 20))


def test_a_drop_frees_the_memory_and_the_name():
    many = np.arange(5000)
    with LocalCluster(2, memory_limit=1 << 20) as cluster, cluster.connect() as client:
        client.create_parameter("w", [1.0], optimizer=None)
        counter(client, dim=64)
        client.push(ones(many, dim=64))
        counter(client, "next", 64)
        with pytest.raises(ps.LimitError):
            client.push(ones(many, "next", 64))
        client.drop("count", "w", "count")
        assert [shard["bytes"] for shard in client.status()["shards"]] == [0, 0]
        client.push(ones(many, "next", 64))
        counter(client, dim=3)
        client.create_table("w", 2, optimizer=None)
        client.push(ones([7], dim=3))
        cluster.stop_coordinator()
        cluster.start_coordinator()
        cluster.restart(0)
        assert scanned(client, "count") == {7: [1, 1, 1]} and client.state("count")["step"] == 1
        assert sorted(client.parameters()) == ["count", "next", "w"]


def test_a_drop_with_an_unknown_name_drops_nothing(connect):
    counter(client := connect())
    for names, message in (
        (("count", "cuont"), "did you mean"),
        ((["count"],), "name"),
        (("",), ""),
    ):
        with pytest.raises(ps.InvalidError, match=message or None):
            client.drop(*names)
    assert [*client.parameters()] == ["count"]


CALLS = [
    lambda worker: worker.push(ones(IDS, dim=16)),
    lambda worker: worker.push(ones(IDS, dim=16) | ones(IDS, "other")),
    lambda worker: worker.push({"count": ps.BagGradient(BAGS, np.ones((3, 16)))}),
    lambda worker: worker.push_async(ones(IDS, dim=16)).result(),
    lambda worker: worker.push_pull(ones(IDS, dim=16), {"count": IDS}),
    lambda worker: worker.assign("count", IDS, np.ones((60, 16))),
    lambda worker: worker.delete("count", [1000]),
    lambda worker: worker.pull("count", IDS),
    lambda worker: worker.pull("count", BAGS),
    lambda worker: worker.contains("count", IDS),
    lambda worker: worker.state("count"),
    lambda worker: worker.scan("count"),
    lambda worker: worker.alter("count", max_rows=1),
    lambda worker: worker.drop("count"),
]


@pytest.mark.parametrize(("transport", "dim"), [("grpc", None), ("tcp", 16), ("shm", 5)])
def test_an_old_declaration_never_reaches_the_new_table(connect, transport, dim):
    operator, workers = connect(), [connect(transport=transport) for _ in CALLS]
    counter(operator, "other")
    for worker in workers:
        counter(worker, dim=16)
        worker.push_pull(ones(IDS, dim=16), {"count": IDS})
        worker.pull("count", BAGS)
    operator.drop("count")
    if dim:
        counter(operator, dim=dim)
        operator.push(ones([1000], dim=dim))
    before = contents(operator)
    for worker, call in zip(workers, CALLS, strict=True):
        for _ in range(2):  # The first call learns of the drop, and the second knows of it.
            with pytest.raises(ps.InvalidError, match=r"'count' has been dropped|no table or p"):
                call(worker)
    assert contents(operator) == before
    for worker in workers:
        counter(worker, dim=dim or 2)
        worker.push(ones([0], dim=dim or 2))
    assert operator.pull("count", [0])[0, 0] == len(workers)


def test_neither_a_staged_push_nor_those_queued_behind_it_reach_the_new_table(
    connect, shared_cluster
):
    operator = connect()
    first, second = (connect(mode="sync", rank=rank, workers=2) for rank in range(2))
    counter(first)
    futures = [first.push_async(ones(IDS)) for _ in range(3)]
    states = [node._registration.shard._state for node in shared_cluster.shards.values()]
    wait_until(
        lambda: all(
            (staging := state.stagings.get(operator.namespace)) and staging.bytes
            for state in states
        )
    )
    operator.drop("count")
    counter(operator)
    counter(second)
    counter(first)
    for future in futures:
        with pytest.raises(ps.InvalidError, match="'count' has been dropped"):
            future.result()
    for future in [worker.push_async(ones([5])) for worker in (first, second)]:
        future.result()
    assert scanned(operator, "count") == {5: [1]} and operator.state("count")["step"] == 1


def test_pushes_count_once_while_other_names_come_and_go(connect):
    operator, worker = connect(), connect()
    counter(worker)
    pushes = 0
    for _ in range(4):
        counter(operator, "brief")
        futures = [worker.push_async(ones(IDS)) for _ in range(30)]
        operator.drop("brief")
        operator.alter("count", max_age=1000 + pushes)
        pushes += len([future.result() for future in futures])
    assert scanned(operator, "count") == {id_: [pushes] for id_ in IDS}
    assert operator.state("count")["step"] == pushes


def test_an_old_worker_is_refused_once_its_dropped_names_are_forgotten():
    early = dropped.with_names({}, ["first"], 2)
    late = dropped.with_names(early, map(str, range(1024)), 5)
    assert dropped.barred(early, 1) == {"first"}
    with pytest.raises(ps.ConflictError, match="connect again"):
        dropped.barred(late, dropped.stamped(2, early, 1))
    assert len(dropped.barred(late, 2)) == 1024 and not dropped.barred(late, 0)


def test_no_name_can_collide_with_what_a_restore_loads(shared_cluster):
    with shared_cluster.connect() as client, pytest.raises(ps.InvalidError, match="reserved"):
        counter(client, "\0~\0count")


def test_a_name_is_created_again_though_nobody_collected_its_first_creation():
    with LocalCluster(1) as cluster, cluster.connect() as client:
        queue = cluster.coordinator._coordinator._operations

        def held_too_long(key, operation, *_, **__):
            """The client's repeat then finds the name in the catalog, and asks no further."""
            wait_until(lambda: operation.run is None)
            raise Wait("it is still being created")

        create = Request(create=Create(spec=SPEC))  # It has no version, as in the first release.
        with mock.patch.object(queue, "outcome", held_too_long):
            client._ask(create)
        client.drop("t")
        assert client._ask(create).reply.created


def test_a_late_repeat_of_a_create_does_not_bring_a_dropped_name_back():
    with LocalCluster(1) as cluster, cluster.connect(namespace="n") as client:
        unaware = cluster.connect(namespace="n")
        known = client._directory.view.layout.version
        create = Request(create=Create(spec=SPEC, known_version=known))
        client._ask(create)
        client.drop("t")
        with pytest.raises(ps.ConflictError, match="dropped after"):
            client._ask(create)
        assert client.parameters() == {}
        with unaware:
            unaware.create_table("t", 2, optimizer=None)
        assert client.parameters()["t"]["shape"] == [2]
