"""Creating takes bounded memory, and the same work however much exists."""

import json
import tracemalloc

import numpy as np
import pytest

import ps
from ps import limits
from ps.coordinator import catalog_pages, upload
from ps.protocol.messages import Message
from ps.protocol.v1.ps_pb2 import Create, Request
from ps.storage.fs.local import LocalFolder
from tests.local import LocalCluster
from tests.simulator.cluster import Cluster
from tests.simulator.world import World
from tests.training import counter

SGD = ps.Sgd(lr=1.0, ema=ps.Ema(0.5))
VALUES = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)


def ask(client, payload=VALUES[:0], **fields):
    spec = {"name": "w", "kind": "parameter", "shape": VALUES.shape, "optimizer": None}
    request = Request(create=Create(spec=json.dumps(spec), split_bytes=0, **fields))
    message = Message(request.SerializeToString(), payload.reshape(-1).view(np.uint8))
    return client._directory.coordinator.call(message, client._session.deadline()).reply


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 700)
    monkeypatch.setenv("SHARDWELL_SPLIT_BYTES", "0")


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_a_value_in_pieces_arrives_whole_and_survives_restarts(small_pieces, durability, transport):
    ids = np.arange(500) % 450  # The last of a repeated id wins.
    with (
        LocalCluster(3, durability=durability) as cluster,
        cluster.connect(transport=transport) as client,
    ):
        client.create_parameter("spread", VALUES, optimizer=ps.Sgd(lr=1.0))
        client.create_parameter("whole", VALUES, optimizer=SGD)
        client.create_table("table", 3, optimizer=SGD, rows=(ids, VALUES))
        ask(client, VALUES)  # A released worker sends it all at once.
        for index in range(3):
            cluster.restart(index)
        for name in ("spread", "whole", "w"):
            assert (client.pull(name) == VALUES).all()
        assert (client.pull("whole", source="ema") == VALUES).all()
        assert (client.pull("table", ids[50:]) == VALUES[50:]).all()


def test_first_rows_in_pieces_make_the_same_table_as_in_one(monkeypatch):
    ids = np.arange(500) % 450
    with LocalCluster(2) as cluster, cluster.connect() as client:
        for name in ("one", "many"):
            rows = {"rows": (ids, VALUES), "init": ps.Zeros()}
            client.create_table(name, 3, optimizer=SGD, max_rows=200, **rows)
            monkeypatch.setattr(limits, "PIECE_BYTES", 700)
        for source in ("weights", "ema"):
            one, many = client.pull_many({"one": ids, "many": ids}, source=source).values()
            assert one.any() and (one == many).all()


def test_a_coordinator_that_dies_in_a_create_leaves_nothing_behind():
    world = World(0)

    def story():
        cluster = Cluster(world, "run", 2, "/state")
        client = cluster.connect("creator")
        assert ask(client, id="a").next_row == 0
        assert cluster.stores("w")
        world.scheduler.kill(cluster.coordinator)
        world.scheduler.sleep(5)
        assert not cluster.stores("w")

    world.run(story)


def test_creators_that_died_in_the_queue_do_not_hold_it_up():
    world = World(0)

    def story():
        cluster = Cluster(world, "run", 1, "/state")
        client, start = cluster.connect("survivor"), world.scheduler.start_process
        doomed = [start(n, lambda n=n: ask(cluster.connect(n), id=n)) for n in "abcdefgh"]
        world.scheduler.sleep(2)
        for process in doomed:
            world.scheduler.kill(process)
        with pytest.raises(ps.UnavailableError, match="another client to send"):
            counter(cluster.connect("impatient", timeout=3.0))
        counter(client)
        assert world.scheduler.now < 20

    world.run(story)


def test_a_creator_that_stops_halfway_leaves_nothing(monkeypatch):
    monkeypatch.setattr(upload, "_PATIENCE", 1.0)
    with LocalCluster(2) as cluster, cluster.connect() as client:
        assert ask(client, id="a").next_row == 0
        assert ask(client, VALUES[:100], id="a").next_row == 100
        counter(client)  # It waits its turn.
        assert [shard["bytes"] for shard in client.status()["shards"]] == [0, 0]
        client.create_parameter("w", -VALUES, optimizer=None)
        assert not ask(client, VALUES[100:], id="a", first_row=100).HasField("next_row")
        assert (client.pull("w") == -VALUES).all()


@pytest.mark.parametrize(
    ("piece", "cause"),
    [
        (VALUES[:2] * np.nan, "NaN"),
        (VALUES.ravel()[:7], "payload"),
        (np.tile(VALUES, 2), "payload"),
    ],
)
def test_a_bad_piece_is_refused_and_leaves_nothing(piece, cause):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        ask(client, id="a")
        with pytest.raises(ps.InvalidError, match=cause):
            ask(client, piece, id="a")
        assert not client.parameters()
        assert [shard["bytes"] for shard in client.status()["shards"]] == [0, 0]


def test_nobody_holds_a_copy_of_a_large_value(monkeypatch):
    """The shards' own rows are mapped memory, which `tracemalloc` does not see."""
    monkeypatch.setattr(limits, "PIECE_BYTES", 1 << 19)
    value = np.ones((8192, 1024), np.float32)
    with LocalCluster(2) as cluster, cluster.connect() as client:
        tracemalloc.start()
        try:
            client.create_parameter("w", value, optimizer=None)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < value.nbytes / 2
        assert (client.pull("w") == 1).all()


def test_a_create_writes_as_much_with_many_names_as_with_few(monkeypatch, tmp_path):
    monkeypatch.setattr(catalog_pages, "PAGE_ENTRIES", 8)
    write, written, costs = LocalFolder.write, [], []

    def counting(folder, name, parts, **options):
        written.append(sum(map(len, parts)))
        write(folder, name, parts, **options)

    with LocalCluster(2, state_dir=tmp_path) as cluster, cluster.connect() as client:
        monkeypatch.setattr(LocalFolder, "write", counting)
        for number in range(160):
            client.create_parameter(f"w{number:03}", [number], optimizer=SGD)
            if number % 8 == 7:
                costs.append(sum(written))
                written.clear()
        assert costs[-1] < 1.5 * costs[0]
        client.scale(1)  # This gives half of them another home.
        assert len(list(tmp_path.glob("catalog-*"))) == 20
    (theirs := tmp_path / "catalog-items.json").touch()
    with LocalCluster(2, state_dir=tmp_path) as cluster, cluster.connect() as client:
        values = client.pull_many(dict.fromkeys(client.parameters()))
        assert [value.item() for value in values.values()] == [*range(160)]
    theirs.unlink()  # It is still there.
    next(tmp_path.glob("catalog-*")).unlink()
    with pytest.raises(ps.StorageError, match=r"catalog-.* is missing"):
        LocalCluster(2, state_dir=tmp_path)
