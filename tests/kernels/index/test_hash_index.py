"""The index against a dict, and what it refuses."""

import re

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.kernels.index import hash_index, loops
from ps.kernels.index.hash_index import BYTES_PER_ROW, HashIndex
from ps.kernels.index.loops import MISSING, REJECTED
from ps.layout import BUCKETS, mix
from tests.kernels.backends import ints
from tests.shared import ROOT

ALL = np.ones(BUCKETS, np.bool_)
ids = st.lists(st.integers(-40, 40) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=40)

# The first and last of these have their homes at the two ends of an index, where probes wrap.
BY_HOME = np.argsort(mix(np.arange(20_000, dtype=np.uint64)).astype(np.uint32))
UNIVERSES = {
    "even": BY_HOME[::50].copy(),
    "crowded at the end": BY_HOME[-400:],
    "crowded at both ends": np.concatenate([BY_HOME[:150], BY_HOME[-150:], BY_HOME[150:-150:200]]),
}


def add(index, batch, tag=0):
    slots = index.find(batch, ALL)
    index.reserve(len(index) + int((slots < 0).sum()))
    index.insert(batch, slots, tag)
    return slots


def holding(count):
    index = HashIndex()
    add(index, np.arange(count))
    return index


def is_growing(index):
    return bool(index._descriptor[loops.OLD_SIZE])


def state(index):
    found = index.find(np.arange(100), ALL)
    return index.capacity, index.ids.tolist(), index.tags.tolist(), found.tolist()


@given(st.lists(st.tuples(st.booleans(), ids), max_size=25))
def test_the_index_behaves_like_a_set(changes):
    index, expected = HashIndex(), set()
    universe = np.array([*range(-40, 41), -(2**63), 2**63 - 1])
    for adding, listed in changes:
        batch = np.array(listed, np.int64)
        if adding:
            slots = add(index, batch)
            index.tags[slots] = ~batch
            expected |= set(listed)
        else:
            slots = index.find(batch, ALL)
            doomed = np.unique(slots[slots >= 0])
            index.remove(doomed, index.movers(doomed))
            expected -= set(listed)
        slots = index.find(universe, ALL)
        assert set(universe[slots >= 0].tolist()) == expected
        assert len(index) == len(expected)
        assert (index.ids[slots[slots >= 0]] == universe[slots >= 0]).all()
        assert (index.tags == ~index.ids).all()


class Modelled:
    """An index, beside a dict from id to slot that is put through the same changes."""

    def __init__(self, universe):
        self.universe, self.index, self.slots = universe, HashIndex(), {}

    def add(self, batch):
        expected = [self.slots.setdefault(id_, len(self.slots)) for id_ in batch.tolist()]
        assert add(self.index, batch).tolist() == expected

    def remove(self, batch):
        doomed = sorted({self.slots.pop(id_) for id_ in batch.tolist() if id_ in self.slots})
        last = sorted((slot, id_) for id_, slot in self.slots.items() if slot >= len(self.slots))
        self.slots.update((id_, gap) for (_, id_), gap in zip(last, doomed, strict=False))
        self.index.remove(ints(*doomed), self.index.movers(ints(*doomed)))

    def reserve(self, batch):
        self.index.reserve(self.index.capacity + len(batch) * (self.index.capacity < 1000))

    def resize(self, batch):
        self.index.resize(len(self.slots) + len(batch))

    def check(self):
        expected = [self.slots.get(id_, MISSING) for id_ in self.universe.tolist()]
        assert self.index.find(self.universe, ALL).tolist() == expected
        assert self.index.ids.tolist() == sorted(self.slots, key=self.slots.get)


@given(
    st.sampled_from(list(UNIVERSES)),
    st.integers(0, 300),
    st.lists(
        st.tuples(
            st.sampled_from(["add"] * 5 + ["remove", "remove", "reserve", "resize"]),
            st.sampled_from([0, 1, 2, 3, 8, 60]),
        ),
        max_size=40,
    ),
    st.integers(0, 2**32),
)
def test_slots_are_those_of_a_dict_through_growth_removal_and_shrinking(name, start, changes, seed):
    rng, model = np.random.default_rng(seed), Modelled(UNIVERSES[name])
    model.add(rng.permutation(model.universe)[:start])  # This leaves it full, about to grow.
    for change, count in changes:
        getattr(model, change)(rng.choice(model.universe, count))
        model.check()


def test_ids_that_wrap_around_survive_the_release_of_the_old_entries():
    """They fill several pages at the front, behind the sweep, and more of them keep coming."""
    rng, model = np.random.default_rng(0), Modelled(BY_HOME)
    model.add(np.concatenate([BY_HOME[-1000:], BY_HOME[2000:-2000:5]]))
    for batch in rng.permutation(BY_HOME[-1400:-1000]).reshape(-1, 20):
        model.add(batch)
        model.remove(rng.choice(BY_HOME, 20))
        model.check()
    assert model.index._released and not is_growing(model.index)


def test_an_insert_moves_entries_in_proportion_to_its_new_ids():
    index, moved = holding(100_000), [0]
    index.reserve(100_001)
    while is_growing(index):
        moved.append(int(index._descriptor[loops.MOVED]))
        add(index, np.arange(len(index), len(index) + 100))
    assert moved[1] == 0 and np.diff(moved).max() < 2000
    assert len(index) < 110_000
    assert (index.find(np.arange(len(index)), ALL) == np.arange(len(index))).all()


def test_the_docs_state_the_bytes_that_the_budget_charges():
    stated = re.findall(
        r"(\d+)\s+bytes\s+a\s+row for the index", (ROOT / "docs/tables.md").read_text()
    )
    assert stated == [str(BYTES_PER_ROW)]


def test_memory_stays_within_the_budget_while_it_grows():
    process, index, batch = psutil.Process(), HashIndex(), 20_000
    empty = process.memory_info().rss
    index.reserve(100 * batch)
    for start in range(0, 112 * batch, batch):
        add(index, np.arange(start, start + batch))
        if start >= 100 * batch:
            # Each of the three arrays may have a huge page that is only partly in use.
            assert process.memory_info().rss - empty < len(index) * BYTES_PER_ROW + (8 << 20)
    assert not is_growing(index)


def test_reserved_rows_are_inserted_without_mapping_memory(monkeypatch):
    index = holding(1000)
    index.reserve(1001)
    monkeypatch.delattr(hash_index.Arena, "resize")
    for id_ in range(1000, index.capacity):
        add(index, ints(id_))
    assert len(index) == 1500


@pytest.mark.parametrize("failing", [0, 1], ids=["entries", "records"])
def test_running_out_of_memory_changes_nothing(monkeypatch, failing):
    index, calls, resize = holding(50), iter(range(9)), hash_index.Arena.resize
    add(index, ints(50))
    before = state(index)
    assert is_growing(index)
    monkeypatch.setattr(
        hash_index.Arena, "resize", lambda a, n: resize(a, 1 << 60 if next(calls) == failing else n)
    )
    with pytest.raises(MemoryError):
        index.reserve(10_000)
    assert state(index) == before


def test_a_full_index_refuses_the_whole_insert():
    index, batch = holding(14), np.arange(10, 60)
    before, slots = state(index), index.find(batch, ALL)
    with pytest.raises(ValueError, match="room for 16 rows and would hold 60"):
        index.insert(batch, slots, 0)
    assert state(index) == before and (slots == index.find(batch, ALL)).all()


def test_only_distinct_new_ids_need_room():
    index, slots = holding(14), ints(MISSING, MISSING, REJECTED, MISSING, MISSING)
    index.insert(ints(20, 3, 99, 21, 20), slots, 0)
    assert slots.tolist() == [14, 3, REJECTED, 15, 14]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.insert(ints(70, 71), ints(MISSING), 0), "2 ids cannot have 1 slots"),
        (lambda index: index.resize(9), "10 rows cannot have a capacity of 9"),
        (lambda index: index.resize(-1), "capacity of -1"),
        (lambda index: index.reserve(2**31 + 1), "the most is 2,147,483,648"),
        (lambda index: index.touch(ints(0, 10), 5, 0), "beyond the last row"),
        (lambda index: index.movers(ints(10)), "below 10"),
        (lambda index: index.remove(ints(10), ints()), "below 10"),
        (lambda index: index.remove(ints(-1), ints(9)), "below 10"),
        (lambda index: index.remove(ints(2, 1), ints(8, 9)), "sorted"),
        (lambda index: index.remove(ints(1, 1), ints(8, 9)), "distinct"),
        (lambda index: index.remove(ints(1), ints()), "not the rows"),
        (lambda index: index.remove(ints(1), ints(5)), "not the rows"),
        (lambda index: index.find(ints(1), ALL[1:]), "each bucket"),
        (lambda index: index.find(ints(1, 77), ~ALL), "id 77 belongs to another shard"),
        (lambda index: index.ids.fill(0), "read-only"),
    ],
)
def test_a_bad_call_changes_nothing(call, message):
    index = holding(10)
    before = state(index)
    with pytest.raises(ValueError, match=message):
        call(index)
    assert state(index) == before
