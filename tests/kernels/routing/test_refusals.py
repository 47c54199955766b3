"""A wrong caller of the routing loops gets an exception, and no memory is touched."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps.bags import Bags, Feature, unchecked_bags
from ps.kernels import grouping
from ps.kernels.backend import Groups
from ps.kernels.routing.bags import weight_gradients
from ps.kernels.routing.buffers import ShardBuffers
from ps.kernels.routing.route import Route, RowOutOfRange
from ps.kernels.routing.rules import KEEP, SUM, BucketOwners, PartRule, RoutingRules
from ps.kernels.routing.sharded_bags import BagSurvey, ShardedBags
from ps.layout import BUCKETS, SPREAD, Layout

WIDTH = 4
OWNERS = BucketOwners(Layout.even(2))
# The first part is a table, and the second a parameter with 10 rows.
RULES = RoutingRules(OWNERS, [PartRule(WIDTH, 0, SPREAD, SUM), PartRule(WIDTH, 10, SPREAD, KEEP)])
IDS, COUNTS = np.array([5, 6, 7, 8, 5, 9, 0, 9, 9]), [6, 3]
LIMITS = np.full(2, 1e3, np.float32)
BAGS = Bags(IDS[6:], [0, 1])


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*shape):
    return np.zeros(shape, np.float32)


def scratch(ids=9):
    return np.empty(grouping.table_size(ids), np.int32)


def read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


# Each makes a wrong array out of a right one.
SPOILED = {
    "short": (ValueError, lambda array: array[:-1]),
    "float16": (TypeError, lambda array: array.astype(np.float16)),
    "strided": (TypeError, lambda array: np.repeat(array, 2)[::2]),
    "reversed": (TypeError, lambda array: array[::-1]),
    "a matrix": (TypeError, lambda array: array[:, None]),
    "an address": (TypeError, lambda array: array.ctypes.data),
}
spoiled = pytest.mark.parametrize(("error", "spoil"), SPOILED.values(), ids=SPOILED)

# Each has 3 ids, and would lead a loop past the end of some array.
BROKEN_BAGS = {
    "bounds past the ids": (ints(0, 1, 4), None),
    "bounds short of the ids": (ints(0, 1, 2), None),
    "falling bounds": (ints(0, 9, 3), None),
    "bounds from below zero": (ints(-5, 1, 3), None),
    "too few weights": (ints(0, 1, 3), floats(2)),
}
broken_bags = pytest.mark.parametrize(("bounds", "weights"), BROKEN_BAGS.values(), ids=BROKEN_BAGS)


@pytest.fixture
def route():
    return Route(RULES, IDS, COUNTS, scratch())


@pytest.fixture
def buffers(route):
    assert all(route.sizes)
    return {shard: floats(size) for shard, size in enumerate(route.sizes)}


@pytest.fixture
def sources():
    return [(floats(count * WIDTH) + 1, None) for count in COUNTS]


def test_the_arguments_that_the_other_tests_spoil_are_right(route, buffers, sources):
    assert route.merge(sources, LIMITS, buffers) == -1
    table, parameter = route.expand(buffers, 2)
    assert table[::WIDTH].tolist() == [2, 1, 1, 1, 2, 1] and (parameter == 1).all()
    out = floats(2, WIDTH)
    route.pool(buffers, [[Feature(BAGS, out)]])
    assert out[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("owners", [(0,) * (BUCKETS - 1), (2,) * BUCKETS, (-1,) * BUCKETS, ()])
def test_a_map_that_names_no_shard_for_some_bucket(owners):
    with pytest.raises(ValueError, match="buckets"):
        BucketOwners(Layout(1, 2, owners))


@pytest.mark.parametrize(
    "change",
    [{"width": 0}, {"width": 2**60}, {"rows": -1}, {"rows": 2**62}, {"home": 2}, {"merge": 3}],
    ids=str,
)
def test_an_impossible_rule(change):
    with pytest.raises(ValueError, match="cannot route"):
        RoutingRules(OWNERS, [PartRule(WIDTH, 10, 0, SUM)._replace(**change)])


@pytest.mark.parametrize("counts", [[6, 4], [6, 2], [10, -1], [9], [6, 3, 0], [2**63 - 1] * 2])
def test_counts_that_are_not_those_of_the_ids(counts):
    with pytest.raises(ValueError, match="count"):
        Route(RULES, IDS, counts, scratch(20))


def test_ids_or_scratch_memory_that_do_not_fit():
    with pytest.raises(ValueError, match="scratch"):
        Route(RULES, IDS, COUNTS, scratch(6)[:-1])
    with pytest.raises(TypeError):
        Route(RULES, IDS.astype(np.int32), COUNTS, scratch())


@pytest.mark.parametrize("row", [-1, 10, 2**63 - 1])
def test_a_row_that_a_parameter_lacks(row):
    with pytest.raises(RowOutOfRange) as refusal:
        Route(RULES, ints(row, row), [1, 1], scratch())
    assert (refusal.value.part, refusal.value.row) == (1, row)


@spoiled
def test_a_wrong_buffer_for_a_shard(route, buffers, sources, error, spoil):
    wrong = buffers | {1: spoil(buffers[1])}
    with pytest.raises(error):
        route.merge(sources, LIMITS, wrong)
    assert not any(buffer.any() for buffer in buffers.values())
    with pytest.raises(error):
        route.expand(wrong, 2)
    with pytest.raises(error):
        route.pool(wrong, [[Feature(BAGS, floats(2, WIDTH))]])


def test_a_missing_or_read_only_buffer(route, buffers, sources):
    with pytest.raises(ValueError, match="shard 1 needs"):
        route.merge(sources, LIMITS, {0: buffers[0]})
    with pytest.raises(ValueError, match="shard 0 needs"):
        route.expand({1: buffers[1]}, 1)
    with pytest.raises(TypeError):
        route.merge(sources, LIMITS, buffers | {1: read_only(buffers[1])})
    assert not buffers[0].any()


@spoiled
def test_wrong_values_or_limits(route, buffers, sources, error, spoil):
    with pytest.raises(error):
        route.merge([sources[0], (spoil(sources[1][0]), None)], LIMITS, buffers)
    with pytest.raises(error):
        route.merge([sources[0], (spoil(floats(2 * WIDTH)), BAGS)], LIMITS, buffers)
    with pytest.raises((TypeError, ValueError)):
        route.merge(sources, spoil(LIMITS), buffers)
    assert not any(buffer.any() for buffer in buffers.values())


def test_the_wrong_number_of_parts(route, buffers, sources):
    with pytest.raises(ValueError, match="longer"):
        route.merge(sources[:1], LIMITS, buffers)
    for parts in (-1, 3):
        with pytest.raises(ValueError, match="there are 2 parts"):
            route.expand(buffers, parts)
    with pytest.raises(ValueError, match="there are 2 parts"):
        route.pool(buffers, [[], [], []])


@broken_bags
def test_bags_that_contradict_themselves(route, buffers, sources, bounds, weights):
    bags = unchecked_bags(ints(0, 9, 9), bounds, weights)
    for call in (
        lambda: route.merge([sources[0], (floats(2 * WIDTH), bags)], LIMITS, buffers),
        lambda: route.pool(buffers, [[Feature(bags, floats(2, WIDTH))]]),
        lambda: ShardedBags(BagSurvey(OWNERS, bags, 1)),
        lambda: grouping.transposed(Groups(bounds, bags.ids, weights), 10),
    ):
        with pytest.raises(ValueError, match=r"bounds|weights"):
            call()


def test_features_that_do_not_fit_their_part(route, buffers):
    for bags, out in [
        (BAGS, floats(2, WIDTH + 1)),
        (BAGS, floats(1, WIDTH)),
        (Bags(IDS[5:], [0, 1]), floats(2, WIDTH)),
    ]:
        with pytest.raises(ValueError, match="the bags of part 1"):
            route.pool(buffers, [[Feature(bags, out)]])
    for out in (np.zeros((2, WIDTH), np.int32), read_only(floats(2, WIDTH))):
        with pytest.raises(TypeError):
            route.pool(buffers, [[Feature(BAGS, out)]])


@spoiled
def test_a_wrong_reply_of_partial_bags(error, spoil):
    bags, out = ShardedBags(BagSurvey(OWNERS, Bags(IDS, [0, 6]), 1)), floats(2, WIDTH)
    replies = {s: floats(len(sizes) * WIDTH) + 1 for s, (_, sizes, _) in enumerate(bags.keys)}
    with pytest.raises(error):
        ShardedBags.add_up([(bags, out)], replies | {1: spoil(replies[1])})
    with pytest.raises(ValueError, match="needs"):
        ShardedBags.add_up([(bags, out), (bags, out)], replies)
    assert not out.any()
    ShardedBags.add_up([(bags, out)], replies)
    assert out.sum() == sum(reply.sum() for reply in replies.values())


def test_matrices_that_do_not_fit_partial_bags():
    bags = ShardedBags(BagSurvey(OWNERS, BAGS, 1))
    others = ShardedBags(BagSurvey(BucketOwners(Layout.even(3)), BAGS, 1))
    replies = dict.fromkeys(range(3), floats(100))
    with pytest.raises(ValueError, match="a row for each bag"):
        ShardedBags.add_up([(bags, floats(1, WIDTH))], replies)
    with pytest.raises(ValueError, match="the same shards"):
        ShardedBags.add_up([(bags, floats(2, WIDTH)), (others, floats(2, WIDTH))], replies)
    with pytest.raises(ValueError, match="rows for 2 bags"):
        bags.copy_rows(floats(1, WIDTH), 0, floats(100))


def test_buffers_keep_their_arrays_alive():
    arrays = {0: floats(8)}
    alive, buffers = weakref.ref(arrays[0]), ShardBuffers(arrays, [8], True)
    arrays.clear()
    assert alive() is not None
    del buffers
    assert alive() is None


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_outside_its_array(index):
    with pytest.raises(ValueError, match="index"):
        grouping.transposed(Groups(ints(0, 2), ints(0, index)), 3)
    with pytest.raises(ValueError, match="index"):
        weight_gradients(floats(3, WIDTH), ints(0, index), ints(0, 2), floats(1, WIDTH))
    with pytest.raises(ValueError, match="bounds"):
        weight_gradients(floats(3, WIDTH), ints(0, 1), ints(0, index), floats(1, WIDTH))


def test_parts_that_do_not_fit_a_search_for_repeats():
    for counts in (ints(6, 4), ints(-1, 3)):
        with pytest.raises(ValueError, match="counts"):
            grouping.first_repeat(IDS, counts, scratch(20))
    with pytest.raises(ValueError, match="scratch"):
        grouping.first_repeat(IDS, ints(6, 3), scratch(6)[:-1])


def test_many_threads_can_group_ids_at_once():
    def check(seed):
        ids = np.random.default_rng(seed).integers(0, 5000, 20_000)
        _, firsts, counts = np.unique(ids, return_index=True, return_counts=True)
        repeat = np.setdiff1d(np.arange(len(ids)), firsts)[0]
        for _ in range(10):
            found, places = grouping.distinct(ids)
            assert np.array_equal(found, ids[np.sort(firsts)])
            by_id = grouping.transposed(Groups(ints(0, len(ids)), places), len(found))
            assert np.array_equal(np.diff(by_id.bounds), counts[np.argsort(firsts)])
            assert grouping.first_repeat(ids, ints(len(ids)), scratch(len(ids))) == repeat

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(4)))
