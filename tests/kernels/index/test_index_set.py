"""One call over several indexes."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps.kernels.index.index_set import IndexSet, RowRange
from ps.kernels.index.loops import MISSING
from ps.kernels.index.tags import GENERATION_SHIFT, STEP_SHIFT
from tests.kernels.backends import ints
from tests.kernels.index.test_hash_index import ALL, add, holding, is_growing


def test_it_keeps_its_members_alive_and_follows_their_growth():
    table = holding(3)
    indexes = IndexSet([RowRange(10, 5), table, holding(2)])
    add(table, np.arange(100, 5000))
    del table
    gc.collect()
    slots, missing, total = indexes.find(ints(2, 3, 1), ints(14, 10, 100, 7, 2, 1), ALL)
    assert (slots.tolist(), missing.tolist(), total) == ([4, 0, 3, MISSING, 2, 1], [0, 1, 0], 1)


def test_the_total_names_the_first_id_that_does_not_belong():
    indexes = IndexSet([RowRange(10, 5), holding(3)])
    assert indexes.find(ints(2, 0), ints(10, 15), ALL)[2] == -1 - 1
    assert indexes.find(ints(1, 0), ints(9), ALL)[2] == -1 - 0
    assert indexes.find(ints(1, 3), ints(10, 2, 50, 51), ~ALL)[2] == -1 - 2


def test_touch_tags_the_rows_of_tables():
    table = holding(3)
    IndexSet([RowRange(0, 9), table]).touch(ints(1, 3), ints(8, 2, MISSING, 2), ints(4, 6), 5)
    assert table.tags.tolist() == [0, 0, 6 << STEP_SHIFT | 5 << GENERATION_SHIFT | 2]


@pytest.mark.parametrize("counts", [(2,), (1, 1, 0), (1, 0), (2, 1), (3, -1), (-(2**63), 2)])
def test_counts_must_fit(counts):
    indexes = IndexSet([holding(3), RowRange(0, 3)])
    with pytest.raises(ValueError, match="count"):
        indexes.find(ints(*counts), ints(0, 1), ALL)
    with pytest.raises(ValueError, match="count"):
        indexes.touch(ints(*counts), ints(0, 1), ints(1, 1), 0)


@pytest.mark.parametrize(("slots", "steps"), [((0, 3), (1, 1)), ((0, 2), (1,))])
def test_a_bad_touch_tags_nothing(slots, steps):
    table = holding(3)
    with pytest.raises(ValueError, match=r"beyond the last row|one step for each"):
        IndexSet([table, holding(3)]).touch(ints(1, 1), ints(*slots), ints(*steps), 0)
    assert not table.tags.any()


def test_threads_find_at_once_in_an_index_that_stopped_growing_halfway():
    table = holding(50_000)
    add(table, np.arange(50_000, 52_000))
    indexes, before = IndexSet([table]), table._descriptor.tolist()

    def look_up(seed):
        ids = np.random.default_rng(seed).integers(0, 60_000, 30_000)
        slots, _, _ = indexes.find(ints(len(ids)), ids, ALL)
        return (slots == np.where(ids < 52_000, ids, MISSING)).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(look_up, range(16)))
    assert is_growing(table) and table._descriptor.tolist() == before
