"""The choice of nodes and GPUs, on made-up nodes and against a model of Ray's allocator."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.cluster.placement import Node, Placeholder, gpu_share, place, request_order
from ps.errors import DeviceError, LaunchError


def nodes(*resources):
    return [Node(f"n{i}", f"host{i}", i == 0, each, each) for i, each in enumerate(resources)]


def ids(chosen):
    return [allocation.node.id for allocation in chosen]


def grant(cards, allocations):
    """Ray's rule (`TryAllocate` in its source): a share goes to the fullest card on which it fits.

    `cards` has the free ten-thousandths of each node's cards, and is changed.
    """
    placeholders = []
    for step in request_order(allocations):
        wanted = step if isinstance(step, Placeholder) else allocations[step]
        free, share = cards[wanted.node.id], round(wanted.need["GPU"] * 10_000)
        _, card = min((left, card) for card, left in enumerate(free) if left >= share)
        free[card] -= share
        if wanted is step:
            placeholders.append((free, card, share))
    for free, card, share in placeholders:
        free[card] += share


@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 40))
def test_shards_spread_evenly_also_when_more_are_added(hosts, first, more):
    cluster = nodes(*[{"CPU": 1}] * hosts)
    held = place("shard", [{}] * first, cluster)
    load = Counter(ids(held + place("shard", [{}] * more, cluster, held)))
    counts = [load[node.id] for node in cluster]
    assert sum(counts) == first + more and max(counts) - min(counts) <= 1


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 3), st.integers(1, 20))
def test_it_fails_exactly_when_there_is_no_room(cpus, need, shards):
    cluster = nodes(*[{"CPU": each} for each in cpus])
    room = sum(each // need for each in cpus)
    if shards > room:
        with pytest.raises(LaunchError, match=f"room for {room} of {shards} new shards"):
            place("shard", [{"CPU": need}] * shards, cluster)
    else:
        load = Counter(ids(place("shard", [{"CPU": need}] * shards, cluster)))
        assert all(load[node.id] * need <= node.total["CPU"] for node in cluster)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 50))
def test_the_default_gpu_share_always_fits(gpus, shards):
    cluster = nodes(*[{"CPU": 1, "GPU": each} for each in gpus])
    share = gpu_share(cluster, shards)
    assert int(1 / share) * sum(gpus) >= shards  # A card holds a whole number of shards.
    assert (share == 1) == (shards <= sum(gpus))
    assert len(place("shard", [{"GPU": share}] * shards, cluster)) == shards


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.sampled_from([0.1, 0.25, 0.3333, 0.4, 0.5, 0.7, 1]),
    st.lists(st.integers(1, 7), min_size=1, max_size=5),
)
def test_shares_spread_over_ray_s_cards_until_none_fits(gpus, share, batches):
    cluster = nodes(*[{"CPU": 1, "GPU": each} for each in gpus])
    cards = {node.id: [10_000] * node.total["GPU"] for node in cluster}
    held, room = [], sum(gpus) * int(1 / share)
    for count in batches:
        if len(held) + count > room:
            with pytest.raises(LaunchError, match=f"room for {room - len(held)} of {count} new"):
                place("shard", [{"GPU": share}] * count, cluster, held)
            continue
        allocations = place("shard", [{"GPU": share}] * count, cluster, held)
        grant(cards, allocations)
        held += allocations
        loads = [round((1 - left / 10_000) / share) for each in cards.values() for left in each]
        assert sum(loads) == len(held) and max(loads) - min(loads) <= 1


def test_shards_keep_off_the_cards_of_other_jobs():
    cluster = [Node("n0", "host0", True, {"GPU": 4}, {"GPU": 2.5})]
    cards = {"n0": [0, 5000, 10_000, 10_000]}
    grant(cards, place("shard", [{"GPU": 0.25}] * 2, cluster))
    assert cards["n0"] == [0, 5000, 7500, 7500]


def test_a_worker_needs_whole_cards_and_shards_share_the_rest():
    cluster = nodes({"CPU": 1, "GPU": 4})
    shards = place("shard", [{"GPU": 0.25}] * 3, cluster)
    with pytest.raises(LaunchError, match="needs 2 GPU, but host0 has 1 GPU left in whole cards"):
        place("worker", [{"GPU": 2}], cluster, shards)
    workers = place("worker", [{"GPU": 2}], cluster)
    assert gpu_share(cluster, 4, workers) == 0.5
    shards = place("shard", [{"GPU": 0.25}] * 4, cluster, workers)
    assert Counter(allocation.cards for allocation in shards + workers) == {
        (0, 1): 1,
        (2,): 2,
        (3,): 2,
    }


def test_the_default_gpu_share_ignores_the_cards_of_a_head_without_cpus():
    assert gpu_share(nodes({"GPU": 1}, {"CPU": 1, "GPU": 1}), 2) == 0.5


def test_cpu_shards_leave_the_gpu_node_to_those_that_need_it():
    cluster = nodes({"CPU": 1}, {"CPU": 1, "GPU": 1})
    assert ids(place("shard", [{"CPU": 1}, {"CPU": 1, "GPU": 1}], cluster)) == ["n0", "n1"]


def test_a_head_without_cpus_is_left_alone():
    assert ids(place("shard", [{}] * 2, nodes({}, {"CPU": 1}))) == ["n1", "n1"]


def test_the_error_names_what_is_missing_and_where():
    cluster = nodes({"CPU": 8, "memory": 3 << 30})
    with pytest.raises(LaunchError, match="needs 2 GiB of memory, but host0 has 1 GiB of memory"):
        place("shard", [{"CPU": 1, "memory": 2 << 30}] * 2, cluster)
    with pytest.raises(DeviceError, match="Ray finds none"):
        place("shard", [{"GPU": 0.5}], cluster)
