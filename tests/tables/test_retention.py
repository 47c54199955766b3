"""Admission, eviction and the memory budget."""

import numpy as np
import pytest

import ps
from ps.layout import Layout
from tests.local import LocalCluster
from tests.training import counter, ones


def table(client, **options):
    client.create_table("count", 1, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros(), **options)


def rows(client):
    return client.status()["parameters"]["count"]["rows"]


def test_an_id_gets_a_row_with_its_third_push():
    with LocalCluster(2) as cluster, cluster.connect() as client:
        table(client, min_count=3)
        ids = np.arange(2000)
        for expected in (0, 0, 1, 2):
            client.push(ones(ids))
            client.push(ones(np.random.default_rng().integers(10**6, 10**18, 500)))
            assert (client.pull("count", ids) == expected).all()
        assert rows(client) == 2000


def test_a_push_counts_once_even_with_no_dedup():
    with LocalCluster(2) as cluster, cluster.connect() as client:
        each = ps.Sgd(lr=1.0, dedup=None)
        client.create_table("count", 1, optimizer=each, init=ps.Zeros(), min_count=2)
        for expected in (0, 1):
            client.push(ones([5, 5, 6, 5, 5]))
            assert client.pull("count", [5, 6]).tolist() == [[4 * expected], [expected]]


def test_a_new_id_can_enter_a_table_full_of_frequent_ones():
    with LocalCluster(1) as cluster, cluster.connect() as client:
        table(client, max_rows=64, evict="lfu")
        for ids in [np.arange(64)] * 2 + [[100, 101]] * 5:
            client.push(ones(ids))
        assert (client.pull("count", [100, 101]) == 5).all()


def test_a_table_that_ages_out_gives_its_memory_back():
    with LocalCluster(1, durability="checkpoint") as cluster, cluster.connect() as client:
        client.create_table("count", 256, optimizer=ps.Sgd(lr=1.0), max_age=40)
        for step in range(40):  # 80 MB
            client.push(ones(np.arange(2000) + 2000 * step, dim=256))
        full = client.status()["shards"][0]["resident_bytes"]
        for _ in range(40):
            client.push(ones([0], dim=256))
        assert rows(client) == 1
        assert client.status()["shards"][0]["resident_bytes"] < full - 60e6


def test_a_refused_round_leaves_a_late_worker_free():
    with LocalCluster(2, memory_limit=200_000) as cluster:
        with cluster.connect(mode="sync", workers=1) as early:
            counter(early)
            early.create_parameter("w", np.zeros(3), optimizer=ps.DecayAdagrad(beta1=0.5))
            early.push(ones([1]))
        with cluster.connect(mode="sync", workers=1) as late:
            skewed = np.flatnonzero(Layout.even(2).owners_of(np.arange(20_000)))  # for shard 1
            with pytest.raises(ps.LimitError, match="memory_limit") as refusal:
                late.push({**ones(skewed), "w": ps.GradientSlice([0], [1.0])})
            assert "in part" not in str(refusal.value)
            late.push({**ones([1]), "w": np.ones(3)})
            assert late.pull("count", 1).item() == 2


def test_the_counts_do_not_fill_up():
    with LocalCluster(1) as cluster, cluster.connect() as client:
        table(client, min_count=2, counters=1 << 20)
        for start in range(0, 3_000_000, 100_000):  # each id once, and three times the counters
            client.push(ones(np.arange(start, start + 100_000)))
        assert rows(client) < 0.02 * 3_000_000


def test_rows_leave_by_age_and_start_afresh():
    with LocalCluster(2) as cluster, cluster.connect() as client:
        client.create_table("count", 1, optimizer=ps.Adagrad(lr=1), init=ps.Constant(5), max_age=3)
        client.push(ones([1, 2]))
        for expected in (6, 6, 5):
            client.push(ones([2]))
            assert client.pull("count", 1).item() == expected
        assert rows(client) == 1
        client.push(ones([1]))  # as if it had been pulled before its eviction
        assert client.pull("count", 1).item() == 6
        assert client.state("count", [1, 2])["h"].tolist() == [[1], [4]]


@pytest.mark.parametrize(("evict", "survivor"), [("lru", "recent"), ("lfu", "frequent")])
def test_a_cap_evicts_the_least_valuable(evict, survivor):
    groups = {"frequent": np.arange(600), "recent": np.arange(1000, 1600)}
    with LocalCluster(2) as cluster, cluster.connect() as client:
        table(client, max_rows=1000, evict=evict)
        for _ in range(3):
            client.push(ones(groups["frequent"]))
        for half in np.split(groups["recent"], 2):
            client.push(ones(half))
        assert 950 <= rows(client) <= 1000
        assert (client.pull("count", groups[survivor]) == (3 if evict == "lfu" else 1)).all()


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_eviction_under_a_cap_replays_exactly(evict, tmp_path):
    def run(disturb):
        with LocalCluster(2) as cluster, cluster.connect() as client:
            table(client, max_rows=300, evict=evict, min_count=2, max_age=9)
            rng = np.random.default_rng(0)
            for step in range(40):
                client.push(ones(rng.zipf(1.1, 300) % 2000))
                if disturb and step % 13 == 5:
                    cluster.restart(step % 2)
            evicted = sum(shard["evicted_rows"] for shard in client.status()["shards"])
            assert evicted > 0
            return client.pull("count", np.arange(2000))

    assert (run(disturb=True) == run(disturb=False)).all()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_full_shard_refuses_the_push_for_all(mode):
    with LocalCluster(3, memory_limit=200_000) as cluster:
        client = cluster.connect(mode=mode, workers=1)
        counter(client)
        with pytest.raises(ps.LimitError, match=r"'count'.*memory_limit"):
            for pushes in range(100):
                ids = np.arange(1000) + 1000 * pushes
                client.push(ones(ids))
        status = client.status()
        assert all(150_000 < shard["bytes"] <= 200_000 for shard in status["shards"])
        assert (rows(client), client.state("count")["step"]) == (1000 * pushes, pushes)
        assert not client.pull("count", ids).any()
        client.push(ones(np.arange(1000)))  # rows that exist still train
        assert (client.pull("count", np.arange(1000)) == 2).all()
        with pytest.raises(ps.LimitError, match="'big'"):
            client.create_parameter("big", np.zeros(10**6), optimizer=None)
        client.scale(4)
        client.push(ones(ids))
        assert (client.pull("count", ids) == 1).all()
        client.close()


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_cap_spares_what_a_call_wrote_among_assigned_rows(evict):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        table(client, max_rows=1000, evict=evict)
        *assigned, pushed = np.arange(5000).reshape(-1, 100)
        for ids in assigned:
            client.assign("count", ids, np.ones((100, 1)))
            assert client.pull("count", ids).all()
        client.push(ones(pushed))
        assert client.pull("count", pushed).all()
        assert rows(client) <= 1000


@pytest.mark.parametrize("min_count", [8, 50, 255])
def test_the_smallest_sketch_that_is_accepted_admits_on_time(min_count):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        if min_count > 8:
            with pytest.raises(ps.InvalidError, match=f"at least {32_768 * min_count}"):
                table(client, min_count=min_count, counters=32_768 * min_count - 1)
        table(client, min_count=min_count, counters=32_768 * min_count)
        for _ in range(min_count):
            client.push(ones([7]))
        assert client.pull("count", 7).item() == 1


def test_empty_pushes_age_a_table_that_is_full():
    with LocalCluster(1, memory_limit=100_000) as cluster, cluster.connect() as client:
        table(client, max_age=3)
        client.push(ones(np.arange(2000)))
        for _ in range(3):
            with pytest.raises(ps.LimitError, match="max_rows"):
                client.push(ones(np.arange(2000, 4000)))
            client.push(ones([]))
        client.push(ones(np.arange(2000, 4000)))
        assert rows(client) == 2000


def test_neither_scaling_nor_restoring_passes_the_budget(tmp_path):
    with LocalCluster(2, memory_limit=100_000) as cluster, cluster.connect() as client:
        table(client)
        client.push(ones(np.arange(3500)))
        with pytest.raises(ps.LimitError, match="moved rows"):
            client.scale(1)
        assert client.pull("count", np.arange(3500)).all()
        client.save(tmp_path)
    with pytest.raises(ps.LimitError, match="restore on more shards"):
        LocalCluster(1, memory_limit=100_000, restore=tmp_path)
