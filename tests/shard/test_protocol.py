"""The servers as other people's clients meet them."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ps
from ps.arrays import aligned_bytes
from ps.protocol.moves import Freeze
from ps.protocol.payloads import pack_rows
from ps.protocol.v1.ps_pb2 import Apply, Bags, Create, Decision, Parts, Pull, Push, Reply, Request
from tests import training
from tests.local import LocalCluster
from tests.shared import ROOT


def test_a_client_generated_from_the_proto_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("ps.tables.listing.PAGE_IDS", 2)  # Its scan then takes several pages.
    generator = {**os.environ, "PYTHONPATH": f"{sys.prefix}/protoc"}
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos/ps/v1", "ps.proto"]
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run(command + outputs, env=generator, check=True)
    with LocalCluster(3) as cluster, cluster.connect() as client:
        printed = subprocess.check_output(
            [sys.executable, Path(__file__).with_name("foreign_client.py"), cluster.address],
            input=cluster.token,
            env={**os.environ, "PYTHONPATH": str(tmp_path)},
            text=True,
        )
        # Adagrad's first step is the rate, against the sign of the summed gradient.
        rows, pooled = json.loads(printed)
        assert rows == {str(i): 10.5 if i == 3 else 9.5 for i in range(-10, 10)}
        assert pooled == [10 * (1 + 2 + 3 + 4), 0, 10.5 * 0.5 + 10 * -1]  # That push had lr=0.
        assert client.state("foreign", [20, 21, 22, 23])["h"].tolist() == [[4], [9], [36], [64]]
        assert client.state("foreign", [3, -7, 0])["h"].tolist() == [[4.25], [9], [1]]


class Probe:
    """Hands requests straight to a shard and a coordinator."""

    def __init__(self, cluster, client):
        self.cluster, self.client = cluster, client
        self.before = training.everything(client)

    def ask(self, request, payload=b"", coordinator=False):
        body = request if isinstance(request, bytes) else request.SerializeToString()
        data = aligned_bytes(len(payload))
        data[:] = np.frombuffer(bytes(payload), np.uint8)
        if coordinator:
            head, _ = self.cluster.coordinator._coordinator.handle(body, data, aligned_bytes)
        else:
            header = self.client._directory.view.headers[0]
            head, _ = self.cluster.shards[0]._registration.handle(
                header + body, data, aligned_bytes
            )
        return Reply.FromString(head)

    def check_unchanged(self):
        assert not training.differences(training.everything(self.client), self.before)


@pytest.fixture(scope="module")
def probe():
    with LocalCluster(2) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(3))
        yield Probe(cluster, client)


def push(name, ids, values, **options):
    parts = Parts(names=[name], counts=[len(ids)])
    request = Request(push=Push(**{"client": "other", "number": 1, "parts": parts, **options}))
    return request, pack_rows(np.array(values, np.float32), np.array(ids, np.int64))


def bag_keys(name, ids, sizes, weights=None, listed=()):
    """Laid out by hand, as the .proto says."""
    entry = Bags(name=name, ids=len(ids), bags=len(sizes), weighted=weights is not None)
    arrays = np.array(ids, "i8"), np.array(sizes, "u4"), np.array(weights or [], "f4")
    keys = b"".join(array.tobytes() for array in arrays)
    return Parts(names=listed, counts=[0] * len(listed), bags=[entry]), keys + bytes(-len(keys) % 8)


def bag_push(name, ids, sizes, values, weights=None, listed=(), **options):
    parts, keys = bag_keys(name, ids, sizes, weights, listed)
    request = Request(push=Push(client="other", number=1, parts=parts, **options))
    data = np.array(values, "f4").tobytes()
    return request, data + bytes(-len(data) % 8) + keys


def bag_pull(name, ids, sizes, weights=None, **options):
    parts, keys = bag_keys(name, ids, sizes, weights)
    return Request(pull=Pull(parts=parts, **options)), keys


MINE, FOREIGN = 3, 0  # ids on shard 0 and on shard 1 of two


@pytest.mark.parametrize(
    ("request_and_payload", "message"),
    [
        (push("mean", [MINE], [np.nan]), "NaN"),
        (push("mean", [MINE], [np.nan], action=Push.STAGE, round=1), "NaN"),
        (push("mean", [MINE], [np.inf], action=Push.ASSIGN), "infinity"),
        (push("adam", [MINE, MINE], [1.5e19] * 14), "beyond"),
        (push("mean", [MINE, FOREIGN], [1, 1]), "another shard"),
        (push("split", [69_999], [1] * 4), "out of range"),
        (push("split", [-1], [1] * 4), "out of range"),
        (push("mean", [MINE], [1, 1, 1]), "payload"),
        (push("storm", [MINE], [1] * 3), "square_sums"),
        (push("mean", [MINE], [1], lr={"mean": np.nan}), "rate"),
        (push("mean", [MINE], [1], client=""), "client"),
        (push("mean", [MINE], [1], dense_rows=["mean"]), "is a table"),
        (push("nothing", [MINE], [1]), "nothing called"),
        (bag_push("mean", [MINE], [2], [1]), "add up to 2, but there are 1 ids"),
        (bag_push("mean", [MINE], [2**32 - 1, 2], [1, 1]), "add up to 4,294,967,297"),
        (bag_push("mean", [MINE], [], []), "add up to 0"),
        (bag_push("mean", [MINE], [1], [np.nan]), "NaN"),
        (bag_push("mean", [MINE], [1, 0], [1, np.inf]), "infinity"),
        (bag_push("mean", [MINE], [1], [np.nan], action=Push.STAGE, round=1), "NaN"),
        (bag_push("mean", [MINE], [1], [1], [np.inf]), "weights of the bags of 'mean'"),
        (bag_push("mean", [MINE], [1], [1e10], [1e10]), "beyond"),
        (bag_push("adam", [MINE, MINE], [2], [1.5e19] * 7), "beyond"),
        (bag_push("adam", [MINE] * 2, [2], [1.5e19] * 7, action=Push.STAGE, round=1), "beyond"),
        (bag_push("mean", [MINE, FOREIGN], [2], [1]), "another shard"),
        (bag_push("mean", [MINE], [1], [1, 1, 1]), "payload"),
        (bag_push("mean", [MINE], [1], [1], listed=["mean"]), "twice"),
        (bag_push("mean", [MINE], [1], [1], action=Push.ASSIGN), "cannot be assigned"),
        (bag_push("mean", [MINE], [1], [1], dense_rows=["mean"]), "is a table"),
        (bag_push("storm", [MINE], [1], [1] * 3), "square_sums"),
        (bag_push("split", [0], [1], [1] * 4), "not a table"),
        (bag_push("nothing", [MINE], [1], [1]), "nothing called"),
        (bag_pull("mean", [MINE], [3]), "add up to 3"),
        (bag_pull("mean", [MINE], [1], [np.nan]), "weights of the bags"),
        (bag_pull("mean", [FOREIGN], [1]), "another shard"),
        (bag_pull("mean", [MINE], [1], column="w"), "no bags"),
        ((Request(pull=Pull(parts=Parts(bags=[Bags(name="mean", bags=2**63)]))), b""), "limit"),
        ((Request(pull=Pull(parts=Parts(bags=[Bags(name="mean", ids=2**63)]))), b""), "fewer"),
        ((Request(pull=Pull(parts=Parts(names=["mean"], counts=[2**63]))), b""), "limit"),
        ((Request(pull=Pull(parts=Parts(whole=["mean"]))), b""), "needs ids"),
        ((Request(pull=Pull(parts=Parts(whole=["split"] * 2))), b""), "twice"),
        ((Freeze(version=1).encode("guess").body, b""), "own processes"),
        ((Request(), b""), "does not take"),
        ((b"\xff\xff", b""), "not a valid"),
    ],
)
def test_a_shard_checks_for_itself(probe, request_and_payload, message):
    reply = probe.ask(*request_and_payload)
    assert reply.status in (Reply.INVALID, Reply.NOT_FOUND, Reply.LIMIT)
    assert message in reply.message
    probe.check_unchanged()


names = st.lists(st.sampled_from([*training.TABLES, *training.PARAMETERS, ""]), max_size=3)
counts = st.lists(st.sampled_from([0, 1, 2, 3, 2**31, 2**61, 2**64 - 1]), max_size=3)
sizes = st.sampled_from([0, 1, 2, 2**31, 2**64 - 1])
entries = st.builds(
    Bags,
    name=st.sampled_from([*training.TABLES, "split", ""]),
    ids=sizes,
    bags=sizes,
    weighted=st.booleans(),
)
parts = st.builds(
    Parts, names=names, counts=counts, whole=names, bags=st.lists(entries, max_size=2)
)
pulls = st.builds(
    Pull, parts=parts, encoding=st.integers(0, 3), column=st.sampled_from(["", *"whz"])
)
pushes = st.builds(
    Push,
    action=st.sampled_from([Push.STAGE, Push.CHECK, 9]),
    client=st.just("fuzz"),
    number=st.integers(0, 9),
    parts=parts,
    encoding=st.integers(0, 3),
    round=st.integers(0, 9),
    then_pull=st.none() | pulls,
)
applies = st.builds(Apply, decision=st.just(Decision()), then_pull=pulls)
requests = st.one_of(
    st.builds(Request, pull=pulls),
    st.builds(Request, push=pushes),
    st.builds(Request, apply=applies),
)


def test_no_malformed_request_upsets_a_shard(probe):
    @settings(max_examples=400)
    @given(requests | st.binary(max_size=30), st.sampled_from([0, 4, 8, 16, 24, 64]), st.randoms())
    def check(request, size, random):
        reply = probe.ask(request, random.randbytes(size))
        assert reply.status != Reply.INTERNAL, reply.message

    check()
    probe.check_unchanged()


def test_bags_of_the_right_length_are_served_or_refused_by_name(probe):
    numbers = st.sampled_from([0.0, 1.0, -2.0, 1e19, 3e38, np.nan])

    @settings(max_examples=300)
    @given(st.data(), st.lists(st.sampled_from([MINE] * 8 + [FOREIGN]), max_size=4), st.booleans())
    def check(data, ids, weighted):
        cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)), max_size=2)))
        sizes = np.diff([0, *cuts, len(ids) + data.draw(st.sampled_from([0, 0, 0, 1]))])
        weights = [data.draw(numbers) for _ in ids] if weighted else None
        values = [data.draw(numbers) for _ in sizes]
        staged = bag_push(
            "mean", ids, sizes, values, weights, action=Push.STAGE, round=next(rounds)
        )
        fit = sum(sizes) == len(ids) and FOREIGN not in ids and np.isfinite(weights or []).all()
        assert (probe.ask(*bag_pull("mean", ids, sizes, weights)).status == Reply.OK) == fit
        terms = np.repeat(values, sizes) * (weights or 1) if fit else np.nan
        fit = fit and np.isfinite(values).all() and (abs(terms) < 1.8e19).all()
        assert probe.ask(*staged).status == (Reply.OK if fit else Reply.INVALID)

    rounds = itertools.count(10)
    check()
    probe.check_unchanged()


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["table", "Sgd", "x"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "lr", "std"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def test_no_malformed_spec_upsets_the_coordinator(probe):
    good = probe.client.parameters()["mean"]

    @settings(max_examples=300)
    @given(st.sampled_from([key for key in good if key != "name"] + ["other"]), junk)
    def check(key, value):
        request = Request(create=Create(spec=json.dumps({**good, key: value})))
        reply = probe.ask(request, coordinator=True)
        assert reply.status in (Reply.OK, Reply.INVALID, Reply.CONFLICT), reply.message

    check()
    assert probe.client.parameters()["mean"] == good


def test_the_number_of_parameters_is_limited(probe, monkeypatch):
    monkeypatch.setattr(ps.limits, "PARAMETERS", len(probe.client.parameters()))
    with pytest.raises(ps.LimitError, match="at most"):
        training.counter(probe.client, "one more")


def test_a_long_catalog_takes_several_views(probe, monkeypatch):
    monkeypatch.setattr("ps.protocol.view._PAGE", 2)
    with probe.cluster.connect() as client:
        assert list(client.parameters()) == [*training.TABLES, *training.PARAMETERS]
