from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.cluster.placement import Node, gpu_share, place
from ps.errors import DeviceError, LaunchError


def nodes(*resources):
    return [Node(f"n{i}", f"host{i}", i == 0, each, each) for i, each in enumerate(resources)]


def ids(chosen):
    return [node.id for node in chosen]


@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 40))
def test_shards_spread_evenly_also_when_more_are_added(hosts, first, more):
    cluster = nodes(*[{"CPU": 1}] * hosts)
    load = Counter(ids(place("shard", [{}] * first, cluster, {})))
    load.update(ids(place("shard", [{}] * more, cluster, load)))
    counts = [load[node.id] for node in cluster]
    assert sum(counts) == first + more and max(counts) - min(counts) <= 1


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 3), st.integers(1, 20))
def test_it_fails_exactly_when_there_is_no_room(cpus, need, shards):
    cluster = nodes(*[{"CPU": each} for each in cpus])
    room = sum(each // need for each in cpus)
    if shards > room:
        with pytest.raises(LaunchError, match=f"room for {room} of {shards} new shards"):
            place("shard", [{"CPU": need}] * shards, cluster, {})
    else:
        load = Counter(ids(place("shard", [{"CPU": need}] * shards, cluster, {})))
        assert all(load[node.id] * need <= node.total["CPU"] for node in cluster)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 50))
def test_the_default_gpu_share_always_fits(gpus, shards):
    cluster = nodes(*[{"CPU": 1, "GPU": each} for each in gpus])
    share = gpu_share(cluster, shards)
    assert int(1 / share) * sum(gpus) >= shards  # whole shards to a card
    assert (share == 1) == (shards <= sum(gpus))
    assert len(place("shard", [{"GPU": share}] * shards, cluster, {})) == shards


def test_cpu_shards_leave_the_gpu_node_to_those_that_need_it():
    cluster = nodes({"CPU": 1}, {"CPU": 1, "GPU": 1})
    assert ids(place("shard", [{"CPU": 1}, {"CPU": 1, "GPU": 1}], cluster, {})) == ["n0", "n1"]


def test_a_head_without_cpus_is_left_alone():
    assert ids(place("shard", [{}] * 2, nodes({}, {"CPU": 1}), {})) == ["n1", "n1"]


def test_the_error_names_what_is_missing_and_where():
    cluster = nodes({"CPU": 8, "memory": 3 << 30})
    with pytest.raises(LaunchError, match="needs 2 GiB of memory, but host0 has 1 GiB of memory"):
        place("shard", [{"CPU": 1, "memory": 2 << 30}] * 2, cluster, {})
    with pytest.raises(DeviceError, match="Ray finds none"):
        place("shard", [{"GPU": 0.5}], cluster, {})
