"""Memory that is remapped to grow, and given back in parts."""

import mmap

import psutil
import pytest

from ps.kernels.unsafe.arena import Arena


def test_an_arena_keeps_its_bytes_through_growth_and_through_a_refusal():
    arena = Arena(100)
    arena.bytes[:] = 7
    arena.resize(64 << 20)
    with pytest.raises(MemoryError):
        arena.resize(1 << 60)
    with pytest.raises(ValueError, match="cannot have -1 bytes"):
        arena.resize(-1)
    assert len(arena.bytes) == 64 << 20
    assert (arena.bytes[:100] == 7).all() and not arena.bytes[100:9000].any()


def test_a_release_spares_the_pages_that_it_covers_only_in_part():
    page = mmap.PAGESIZE
    arena = Arena(5 * page)
    arena.bytes[:] = 7
    arena.bytes[page - 1 : 3 * page + 1] = 0
    before = arena.bytes.tobytes()
    assert arena.release(page - 1, 3 * page + 1) == 3 * page
    assert arena.bytes.tobytes() == before
    with pytest.raises(ValueError, match="not in an arena"):
        arena.release(0, 5 * page + 1)


def test_a_release_gives_memory_back():
    arena = Arena(32 << 20)
    arena.bytes[:] = 0
    before = psutil.Process().memory_info().rss
    arena.release(0, 32 << 20)
    assert before - psutil.Process().memory_info().rss > 28 << 20
