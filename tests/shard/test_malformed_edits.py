"""Scans, deletions and edits that no client of ours would send."""

import json

import numpy as np
import pytest

from ps.layout import BUCKET_HASHES
from ps.protocol.v1.ps_pb2 import (
    Alter,
    Bags,
    Drop,
    ListIds,
    Parts,
    Push,
    ReadRows,
    Reply,
    Request,
    Restore,
)
from tests.shard.test_protocol import FOREIGN, MINE, probe  # noqa: F401


def keys(*ids):
    return np.array(ids, np.int64).tobytes()


def listing(name="adam", buckets=(0,), first_hash=0):
    return Request(list_ids=ListIds(name=name, buckets=buckets, first_hash=first_hash))


def reading(name="adam", columns=("w",)):
    return Request(read_rows=ReadRows(name=name, columns=columns))


def deletion(client="other", **parts):
    return Request(push=Push(action=Push.DELETE, client=client, number=1, parts=Parts(**parts)))


def altering(settings, id_=None, **options):
    payload = settings if isinstance(settings, bytes) else json.dumps(settings).encode()
    id_ = repr((settings, options))[-64:] if id_ is None else id_
    return Request(alter=Alter(id=id_, **options)), payload


TO_A_SHARD = [
    (listing("nothing"), b"", "nothing"),
    (listing("split"), b"", "is for tables"),
    (listing(buckets=[]), b"", "rising buckets"),
    (listing(buckets=[0, 0]), b"", "rising buckets"),
    (listing(buckets=[0, 2**32 - 1]), b"", "rising buckets"),
    (listing(buckets=range(4096)), b"", "of this shard"),
    (listing(first_hash=BUCKET_HASHES), b"", "first_hash"),
    (listing(first_hash=2**64 - 1), b"", "first_hash"),
    (reading("nothing"), keys(MINE), "nothing"),
    (reading("split"), keys(MINE), "is for tables"),
    (reading(columns=["w", "q"]), keys(MINE), "no 'q'"),
    (reading(), keys(MINE)[:7], "payload"),
    (reading(), keys(MINE, FOREIGN), "another shard"),
    (deletion(names=["adam"], counts=[2]), keys(MINE), "payload"),
    (deletion(names=["adam"], counts=[1]), keys(MINE, MINE), "payload"),
    (deletion(names=["adam"]), keys(MINE), "counts"),
    (deletion(names=["adam"], counts=[2]), keys(MINE, FOREIGN), "another shard"),
    (deletion(names=["adam", "adam"], counts=[1, 1]), keys(MINE, MINE), "twice"),
    (deletion(names=["adam", "nothing"], counts=[1, 1]), keys(MINE, MINE), "nothing"),
    (deletion(names=["adam", "split"], counts=[1, 1]), keys(MINE, 0), "is for tables"),
    (deletion(whole=["adam"]), b"", "table"),
    (deletion(bags=[Bags(name="adam", ids=1, bags=1)]), keys(MINE, 1), "no bags"),
    (deletion("", names=["adam"], counts=[1]), keys(MINE), "client"),
    (Request(namespace="~", read_rows=reading().read_rows), keys(MINE), "namespace|nothing"),
]
GOOD = {"adam": {"max_rows": 1}}
TO_THE_COORDINATOR = [
    (*altering(b""), "JSON|object"),
    (*altering(b"\xff"), "JSON"),
    (*altering(b"[" * 100_000), "JSON"),
    (*altering([]), "object"),
    (*altering({"adam": 1}), "object"),
    (*altering(GOOD, ""), "id"),
    (*altering(GOOD, "x" * 65), "id"),
    (*altering(GOOD, created={"adam": 999}), "created anew"),
    (*altering(GOOD | {"nothing": {}}), "nothing"),
    (*altering(GOOD | {"mean": {"shape": [2]}}), "cannot be altered"),
    (*altering(GOOD | {"mean": {"namespace": "x"}}), "cannot be altered"),
    (*altering(GOOD | {"mean": {"max_rows": "1"}}), "max_rows"),
    (*altering(GOOD | {"mean": {"evict": []}}), "evict"),
    (*altering(GOOD | {"mean": {"optimizer": 3}}), "optimizer"),
    (*altering(GOOD | {"mean": {"optimizer": {"type": "Nadam"}}}), "Nadam"),
    (*altering(GOOD | {"mean": {"optimizer": {"type": "Adam"}}}), "reset_state"),
    (Request(drop=Drop(names=["adam"])), b"", "id"),
    (Request(drop=Drop(id="d", names=["adam"], created={"adam": 999})), b"", "created anew"),
    (Request(namespace="~", drop=Drop(id="e", names=["adam"])), b"", "namespace"),
    (Request(namespace="default", drop=Drop(id="f", names=["adam"])), b"", "empty"),
    (Request(restore=Restore(id="r")), b"", "path"),
]


@pytest.mark.parametrize("coordinator", [False, True])
def test_each_is_refused_and_changes_nothing(probe, coordinator):  # noqa: F811
    for request, payload, message in TO_THE_COORDINATOR if coordinator else TO_A_SHARD:
        while (reply := probe.ask(request, payload, coordinator)).status == Reply.WAIT:
            pass
        assert reply.status in (Reply.INVALID, Reply.NOT_FOUND, Reply.CONFLICT), (request, reply)
        assert any(word in reply.message for word in message.split("|")), (request, reply)
    probe.check_unchanged()


def test_a_late_repeat_of_a_drop_or_a_deletion_does_nothing(probe):  # noqa: F811
    client = probe.client

    def create():
        client.create_table("brief", 1, optimizer=None, rows=([MINE], [[1]]))

    create()
    for expected in (False, True):
        assert probe.ask(deletion(names=["brief"], counts=[1]), keys(MINE)).status == Reply.OK
        assert client.contains("brief", MINE) == expected
        client.assign("brief", [MINE], [[1]])
    for expected in (False, True):
        request = Request(drop=Drop(id="once", names=["brief"]), wait_seconds=30)
        assert probe.ask(request, coordinator=True).status == Reply.OK
        assert ("brief" in client.parameters()) == expected
        create()
        probe.cluster.stop_coordinator()
        probe.cluster.start_coordinator()
        probe.cluster.wait()
