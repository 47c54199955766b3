"""A model server that follows a cluster, on real sockets."""

import threading
import time
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ps
from ps.client import pieces
from ps.client.session import ClientOptions
from ps.connection import open_session
from ps.serving import copies, server
from ps.serving.follower import Follower
from ps.serving.model import Model
from ps.shard import changes
from ps.tables import journal, listing
from ps.transport.addresses import split_address
from tests import training
from tests.cluster.support import in_thread, wait_until
from tests.local import LocalCluster
from tests.serving.support import assert_caught_up, catch_up, follow, reader_of, weights
from tests.training import IDS, counter, ones


def shards(client, key):
    return sum(shard[key] for shard in client.status()["shards"])


class ByHand:
    """A follower that takes a round only when it is told to."""

    def __init__(self, cluster, **options):
        session = open_session([cluster.address], ClientOptions(), cluster.read_token, None)
        self.model = Model()
        self.follower = Follower(session, self.model, time, **options)
        self.follower.start()

    def catch_up(self):
        since = time.monotonic()
        while self.follower.caught_up_at < since:
            self.follower._round_due_at = 0
            self.follower.step()
            assert self.follower.status()["error"] is None

    def pull(self, name, ids):
        store = self.model.catalog.get(name).store
        store.read(np.asarray(ids), out := np.empty(len(ids) * store.spec.width, np.float32))
        return out.tolist()


@pytest.fixture
def by_hand(cluster):
    made = []
    yield lambda **options: made.append(ByHand(cluster, **options)) or made[-1]
    for one in made:
        one.follower.close()


def test_it_follows_every_kind_of_write_on_every_transport(
    cluster, client, transport, tmp_path, monkeypatch
):
    monkeypatch.setattr(server, "open_session", partial(open_session, transport=transport))
    training.create(client)
    training.train(client, range(2))
    client.save(tmp_path)
    with follow(cluster) as served, reader_of(served, transport=transport) as reader:
        for change in (
            lambda: training.train(client, range(2, 8)),
            lambda: client.delete("adam", IDS[::2]),
            lambda: client.assign("half", IDS[:9], np.ones((9, 5))),
            lambda: client.assign("split", [3, 69_999], np.ones((2, 4))),
            lambda: client.assign("lars", None, np.ones((9, 2, 2))),
            lambda: client.alter("each", max_rows=20),
            lambda: (counter(client), client.push(ones(IDS))),
            lambda: client.drop("mean", "scalar"),
            lambda: client.restore(tmp_path, names=["adam", "lars"]),
            lambda: client.restore(tmp_path, names=["storm"], rename={"storm": "copy"}),
            lambda: (client.drop("count"), counter(client), client.push(ones(IDS[:5]))),
        ):
            change()
            assert_caught_up(reader, client)
        status = reader.status()
        assert status["gaps"] == 0  # None of this has called for a copy of what was there.
        for name, about in client.status()["parameters"].items():
            assert [status["parameters"][name][k] for k in ("step", "rows")] == [
                about[k] for k in ("step", "rows")
            ]


def test_it_follows_synchronous_rounds(cluster):
    with follow(cluster) as served, cluster.connect(mode="sync", workers=1) as client:
        training.create(client)
        catch_up(served)
        training.train(client, range(4))
        with reader_of(served) as reader:
            assert_caught_up(reader, client)


def test_it_carries_on_through_restarts_scaling_and_rollbacks(monkeypatch):
    monkeypatch.setattr(listing, "PAGE_IDS", 40)
    monkeypatch.setattr(copies, "BATCH_BYTES", 500)
    monkeypatch.setattr(copies, "MERGED_IDS", 10)
    monkeypatch.setattr(changes, "MOST_RUNS", 3)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 200_000)
    with LocalCluster(2, durability="checkpoint") as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(2))
        cluster.compact()
        with follow(cluster) as served, reader_of(served) as reader:
            training.train(client, range(2, 5))
            assert_caught_up(reader, client)
            before = weights(reader)
            cluster.restart(1)  # It has no log, and goes back three steps.
            cluster.wait()
            with pytest.warns(ps.LostPushWarning):
                client.erase()
            assert_caught_up(reader, client)
            assert len(weights(reader)["adam"]) < len(before["adam"])
            for count in (3, 1):
                client.scale(count)
                training.train(client, [count])
                assert_caught_up(reader, client)
            cluster.stop_coordinator()
            client.delete("adam", IDS[:200])
            wait_until(lambda: not reader.contains("adam", IDS[:200]).any())
            cluster.start_coordinator()
            assert_caught_up(reader, client)


def test_it_serves_on_when_the_cluster_is_gone_and_never_follows_another(tmp_path):
    with LocalCluster(1, state_dir=tmp_path, token="same") as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))
        served, expected = follow(cluster, token="same"), weights(client)
    again = {"token": "same", "port": split_address(cluster.address)[1]}
    with served, reader_of(served) as reader:
        wait_until(lambda: reader.status()["error"])
        assert reader.status()["lag_seconds"] > 1 and weights(reader) == expected
        with LocalCluster(1, **again):
            wait_until(lambda: "another cluster" in reader.status()["error"])
            assert weights(reader) == expected
        with LocalCluster(2, state_dir=tmp_path, **again) as back, back.connect() as client:
            client.push(ones(IDS[:7]))
            assert_caught_up(reader, client)
            assert reader.status()["error"] is None


def test_the_cost_grows_with_what_changed_and_not_with_the_table(client, by_hand):
    counter(client, dim=16)
    client.push(ones(np.arange(50_000), dim=16))
    client.create_parameter("big", np.zeros((50_000, 16)), optimizer=ps.Sgd(1.0))
    one = by_hand()
    before = shards(client, "bytes_out")
    for _ in range(20):
        client.push(ones(np.arange(100), dim=16) | ones(np.arange(100), "big", 16))
    one.catch_up()
    assert one.pull("count", [7]) == client.pull("count", [7])[0].tolist()
    assert one.pull("big", [7]) == [20] * 16
    # Each push is 8 bytes for an id, and each row comes once. A table has 3.2 MB.
    assert shards(client, "bytes_out") - before < 2 * (20 * 100 * 8 + 100 * 64) + 10_000


def test_a_frozen_follower_costs_bounded_memory_and_then_none(client, by_hand, monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 20_000)
    counter(client)
    client.push(ones(IDS))
    assert shards(client, "journal_bytes") == 0
    frozen, live, sizes = by_hand(), by_hand(), []
    for _ in range(30):
        client.push(ones(IDS))
        live.catch_up()
        sizes.append(shards(client, "journal_bytes"))
    assert 30_000 < max(sizes) <= 2 * 20_000 and live.follower.status()["gaps"] == 0
    client.delete("count", IDS[:100])
    for _ in range(30):
        client.push(ones(IDS[100:]))
    assert shards(client, "journal_bytes") == 0
    frozen.catch_up()
    assert frozen.follower.status()["gaps"] == 2
    assert frozen.pull("count", IDS) == client.pull("count", IDS)[:, 0].tolist()


def test_a_copy_afresh_serves_meanwhile_and_a_rollback_comes_at_one_instant(
    cluster, client, by_hand, monkeypatch, tmp_path
):
    monkeypatch.setattr(copies, "BATCH_BYTES", 200)
    counter(client)
    client.create_parameter("w", [0.0], optimizer=ps.Sgd(1.0))
    client.push(ones(IDS) | {"w": [1.0]})
    client.save(tmp_path)
    one = by_hand(interval=1e-9)  # Each round copies only a little.
    unit = one.pull("count", [0])[0]

    def states():
        since, seen = time.monotonic(), []
        while one.follower.caught_up_at < since:
            one.follower.step()
            seen.append(({row / unit for row in one.pull("count", IDS)}, -one.pull("w", [0])[0]))
        assert len(seen) > 10
        return seen

    client.push(ones(IDS) | {"w": [1.0]})
    client.scale(3)
    seen = states()
    assert all(rows <= {1, 2} for rows, _ in seen) and seen[-1] == ({2}, 2)
    client.restore(tmp_path)
    *before, last = states()
    assert before == [({2}, 2)] * len(before) and last == ({1}, 1)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_no_row_is_torn_and_dense_layers_change_together(dtype):
    ids, stop = np.arange(300), threading.Event()
    with LocalCluster(1) as cluster, cluster.connect() as client:
        counter(client, dim=512)
        for name in "ab":
            client.create_parameter(name, np.zeros(5000), optimizer=ps.Sgd(1.0))

        def train():
            while not stop.is_set():
                client.push(ones(ids, dim=512) | dict.fromkeys("ab", np.ones(5000)))
                client.delete("count", np.random.default_rng().choice(ids, 20))

        with follow(cluster, dtype=dtype, interval=0.001) as served, reader_of(served) as reader:
            trainer, steps = in_thread(train), set()
            try:
                while len(steps) < 30 and not trainer.done():
                    found = reader.pull_many({"count": ids, "a": None, "b": None})
                    assert (found["count"] == found["count"][:, :1]).all()
                    (step,) = {*found["a"], *found["b"]}
                    steps.add(step)
            finally:
                stop.set()
            trainer.result()


def test_it_takes_some_names_of_one_namespace(cluster, client):
    with cluster.connect(namespace="exp") as other:
        for one in (client, other):
            counter(one)
            counter(one, "more")
        with follow(cluster, namespace="exp", names=["count"]) as served:
            client.push(ones(IDS))
            other.push(ones(IDS[:3]) | ones(IDS, "more"))
            catch_up(served)
            for namespace in ("exp", "default"):
                with reader_of(served, namespace=namespace) as reader:
                    assert [*reader.parameters()] == ["count"]
                    assert reader.contains("count", IDS).sum() == 3
            with pytest.raises(ps.NotFoundError, match="has the namespace 'exp', not 'else'"):
                reader_of(served, namespace="else")
            with pytest.raises(ps.InvalidError, match="follow the cluster itself"):
                ps.serve(follow=served.address)
        with pytest.raises(ps.NotFoundError, match="did you mean 'count'"):
            follow(cluster, names=["cuont"])


def test_its_token_can_never_write_to_the_cluster(cluster):
    with follow(cluster) as served:
        assert served.token == cluster.read_token
    with ps.serve(follow=cluster.address) as served:  # It finds the token that can write.
        assert served.token != cluster.token
        for token in (served.token, cluster.token, None):
            ps.connect(served.address, token=token).close()
    with follow(cluster, client_token="own") as served:
        assert served.token == "own"
        with pytest.raises(ps.AuthError):
            ps.connect(served.address, token=cluster.read_token)
    with pytest.raises(ps.AuthError):
        follow(cluster, token="wrong")
    with pytest.raises(ps.InvalidError, match="client_token can write"):
        follow(cluster, token=cluster.token, client_token=cluster.token)


_CALLS = st.tuples(
    st.sampled_from(["push", "delete", "catch up", "overflow"]),
    st.lists(st.integers(-20, 20), min_size=1, max_size=30),
)


@settings(max_examples=25)
@given(st.lists(_CALLS, max_size=12))
def test_any_writes_leave_it_equal(cluster, client, calls):
    client.create_table("t", 2, optimizer=ps.Sgd(1.0), max_rows=24, max_age=5)
    one, every = ByHand(cluster), np.arange(-20, 21)
    for call, ids in [*calls, ("catch up", [])]:
        if call == "push":
            client.push(ones(ids, "t", 2))
        elif call == "delete":
            client.delete("t", ids)
        elif call == "overflow":
            cluster.shards[len(ids) % 2]._registration.shard._context.journal.close()
        else:
            one.catch_up()
            assert one.pull("t", every) == client.pull("t", every).ravel().tolist()
            assert len(one.model.catalog.get("t").store) == client.contains("t", every).sum()
    one.follower.close()
    client.drop("t")


def test_with_a_long_interval_it_reads_the_ids_in_time_and_the_rows_late(
    client, by_hand, monkeypatch
):
    monkeypatch.setattr(journal, "MOST_BYTES", 10_000)
    counter(client)
    one = by_hand(interval=3600)
    one.follower.step()
    for _ in range(20):
        client.push(ones(IDS))
        assert 0 < one.follower.step() <= 0.5
    assert one.follower.status()["gaps"] == 0 and one.pull("count", [0]) == [0]
    one.catch_up()
    assert one.pull("count", [0]) == [20]
