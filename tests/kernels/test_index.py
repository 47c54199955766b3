import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ps.kernels.index.hash_index import HashIndex
from ps.kernels.unsafe.arena import Arena
from ps.layout import BUCKETS

ALL = np.ones(BUCKETS, np.bool_)
ids = st.lists(st.integers(-40, 40) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=40)


@given(st.lists(st.tuples(st.booleans(), ids), max_size=25))
def test_the_index_behaves_like_a_set(changes):
    index, expected = HashIndex(), set()
    universe = np.array([*range(-40, 41), -(2**63), 2**63 - 1])
    for adding, listed in changes:
        batch = np.array(listed, np.int64)
        slots = index.find(batch, ALL)
        if adding:
            index.reserve(len(index) + int((slots < 0).sum()))
            index.insert(batch, slots, 0)
            index.tags[slots] = ~batch
            expected |= set(listed)
        else:
            doomed = np.unique(slots[slots >= 0])
            index.remove(doomed, index.movers(doomed))
            expected -= set(listed)
        slots = index.find(universe, ALL)
        assert set(universe[slots >= 0].tolist()) == expected
        assert len(index) == len(expected)
        assert (index.ids[slots[slots >= 0]] == universe[slots >= 0]).all()
        assert (index.tags == ~index.ids).all()


def test_an_arena_keeps_its_bytes_through_growth_and_through_a_refusal():
    arena = Arena(100)
    arena.bytes[:] = 7
    arena.resize(64 << 20)
    try:
        arena.resize(1 << 60)
    except MemoryError:
        assert len(arena.bytes) == 64 << 20
    else:
        raise AssertionError("an exabyte was mapped")
    assert (arena.bytes[:100] == 7).all() and not arena.bytes[100:9000].any()
