"""The client's loops: find duplicates and shards, merge gradients, and spread pulled rows out.

All the parts of a call are laid end to end. `route` gives each id a *cell*: the shard that it goes
to, its row among that shard's ids of the same part, and how often it occurs (0 for a repeat).
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.kernels.hashing import bucket, hash_id
from ps.kernels.jit import BOOL, F32, I64, VOID, inline, kernel, reads, writes
from ps.kernels.routing.grouping import I32, USES, Words, find_firsts
from ps.kernels.unsafe.pointers import address_of, floats_at, ints_at, lanes_beyond, prefetch

# The columns of `rules`, which has a row per part. ROWS is 0 for a table.
WIDTH, ROWS, HOME, MERGE = range(4)
KEEP, SUM, MEAN = range(3)  # values of MERGE
SHARD, ROW, OCCURRENCES = range(3)  # the columns of `cells`
# The columns of `sources`, which are addresses. BOUNDS is 0 unless the values have a row per bag.
VALUES, BOUNDS, FACTORS = range(3)

_AHEAD = 16
_STREAM_AHEAD = 8192  # bytes; the CPU's own prefetcher stops at every page


def _vector_move(lanes: int, add: bool) -> Any:
    """Rows are too short for the loops that the compiler vectorises by itself."""

    def typer(_context: Any, _target: Any, _source: Any, _factor: Any, _bound: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            vector = ir.VectorType(ir.FloatType(), lanes)
            target, source = (builder.inttoptr(a, vector.as_pointer()) for a in arguments[:2])
            value = builder.load(source, align=4, typ=vector)
            one = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
            spread = ir.VectorType(ir.IntType(32), lanes)(None)
            value = builder.fmul(value, builder.shuffle_vector(one, one, spread))
            if add:
                value = builder.fadd(builder.load(target, align=4, typ=vector), value)
            builder.store(value, target, align=4)
            return lanes_beyond(builder, value, arguments[3])

        return I64(I64, I64, F32, I32), generate

    return intrinsic(typer)


def _row_move(add: bool) -> Any:
    line, quarter, one = (_vector_move(lanes, add) for lanes in (16, 4, 1))

    def move(target: int, source: int, size: int, factor: np.float32, bound: int) -> int:
        """Not 0 if it wrote a value beyond `bound`. Finding out is free where that is ignored."""
        done = beyond = 0
        while done + 64 <= size:
            beyond |= line(target + done, source + done, factor, bound)
            done += 64
        while done + 16 <= size:
            beyond |= quarter(target + done, source + done, factor, bound)
            done += 16
        while done < size:
            beyond |= one(target + done, source + done, factor, bound)
            done += 4
        return beyond

    move.__qualname__ = "add_row" if add else "copy_row"  # numba names the code after it
    return inline(move)


_copy_row, _add_row = _row_move(add=False), _row_move(add=True)


@kernel([I64(reads(F32)), I64(reads(I64)), I64(reads(types.uint8))])
def address(array: NDArray[Any]) -> int:
    """Several times quicker than `array.ctypes.data`."""
    return address_of(array)  # type: ignore[no-any-return]


@kernel(
    I64(
        reads(I64), reads(I64), reads(I64, 2), reads(I32),
        writes(I32), writes(I32, 2), writes(I64, 2), writes(I64, 2), writes(I64),
    ),
    uses=USES,
)  # fmt: skip
def route(
    ids: Ints,
    counts: Ints,
    rules: Ints,
    owners: Words,
    table: Words,
    cells: Words,
    sent: Ints,
    starts: Ints,
    ordered: Ints,
) -> int:
    """Fill `cells`, and `ordered` with the ids to send, by shard and then by part.

    `sent[shard, part]` of them begin at `starts[shard, part]`. Returns the position of an id that
    is out of range, or -1.
    """
    shards, start = len(sent), 0
    sent[:] = 0
    for part in range(len(counts)):
        rows, home, merging = rules[part, ROWS], rules[part, HOME], rules[part, MERGE] != KEEP
        stop = start + counts[part]
        # A loop for each stage is quicker than one for all, whose steps would wait on each other.
        wanted, hashes, mine = ids[start:stop], ordered[start:stop], cells[start:stop]
        for i in range(len(wanted)):
            hashes[i] = hash_id(wanted[i])
        for i in range(len(wanted)):
            if rows == 0:
                mine[i, SHARD] = owners[np.uint64(bucket(np.uint64(hashes[i])))]
            elif 0 <= wanted[i] < rows:
                mine[i, SHARD] = home if home >= 0 else ((wanted[i] + 1) * shards - 1) // rows
            else:
                return start + i
            mine[i, ROW] = i
        if merging:
            find_firsts(wanted, hashes, table, mine[:, ROW])
        for i in range(len(wanted)):
            # Unsigned, which spares the test for indices that count from the end.
            first, to = np.uint32(mine[i, ROW]), np.uint32(mine[i, SHARD])
            taken = sent[to, part]
            mine[i, ROW], mine[i, OCCURRENCES] = taken, 0
            mine[i, ROW] = mine[first, ROW]
            mine[first, OCCURRENCES] += 1
            sent[to, part] = taken + (first == i)
        start = stop
    start = 0
    for shard in range(shards):
        for part in range(len(counts)):
            starts[shard, part] = start
            start += sent[shard, part]
    start = 0
    for part in range(len(counts)):
        for i in range(start, start + counts[part]):
            cell = np.uint64(i)
            place = starts[np.uint32(cells[cell, SHARD]), part] + cells[cell, ROW]
            ordered[np.uint64(place)] = ids[cell]
        start += counts[part]
    return -1


@inline
def _cell_address(cells: Words, i: int, bases: Ints, size: int) -> int:
    cell = np.uint64(i)
    return bases[np.uint32(cells[cell, SHARD])] + cells[cell, ROW] * size  # type: ignore[no-any-return]


@inline
def _next_part(bases: Ints, sent: Ints, part: int, size: int) -> None:
    for shard in range(len(bases)):
        bases[shard] += sent[shard, part] * size


@kernel(
    BOOL(
        reads(I64), reads(I64, 2), reads(I32, 2), reads(I64, 2),
        reads(F32), reads(I64, 2), writes(I64),
    )
)  # fmt: skip
def merge(
    counts: Ints, rules: Ints, cells: Words, sent: Ints, limits: Floats, sources: Ints, bases: Ints
) -> bool:
    """Add each part's rows into the shards' buffers at `bases`.

    Where a part has bags, each id takes its bag's row, times its own factor if there are any.
    Returns whether any sum along the way was NaN or beyond its part's limit.
    """
    start = beyond = 0
    for part in range(len(counts)):
        size, stop = 4 * rules[part, WIDTH], start + counts[part]
        source, bound = sources[part, VALUES] - size, np.float32(limits[part]).view(np.int32)
        bounds, factors = sources[part, BOUNDS], sources[part, FACTORS]
        bag, end = 0, start  # The ids before `end` take the row at `source`.
        for i in range(start, stop):
            while i == end:
                bag, source = bag + 1, source + size
                end = start + (ints_at(bounds)[bag] if bounds else bag)
                for line in range(0, min(size, 512), 64):
                    prefetch(source + _STREAM_AHEAD + line)
            if i + _AHEAD < stop:
                ahead = _cell_address(cells, i + _AHEAD, bases, size)
                for line in range(0, min(size, 512), 64):
                    prefetch(ahead + line)
            target = _cell_address(cells, i, bases, size)
            factor = floats_at(factors)[i - start] if factors else np.float32(1)
            if cells[i, OCCURRENCES]:
                beyond |= _copy_row(target, source, size, factor, bound)
            else:
                beyond |= _add_row(target, source, size, factor, bound)
        if rules[part, MERGE] == MEAN:
            for i in range(start, stop):
                if cells[i, OCCURRENCES] > 1:
                    row = floats_at(_cell_address(cells, i, bases, size))
                    for j in range(rules[part, WIDTH]):
                        row[j] /= np.float32(cells[i, OCCURRENCES])
        _next_part(bases, sent, part, size)
        start = stop
    return beyond != 0


@kernel(VOID(reads(I64), reads(I64, 2), reads(I32, 2), reads(I64, 2), I64, writes(I64)))
def expand(counts: Ints, rules: Ints, cells: Words, sent: Ints, target: int, bases: Ints) -> None:
    """Copy a row per id from the shards' replies at `bases` to the address `target`."""
    start = 0
    for part in range(len(counts)):
        size, stop = 4 * rules[part, WIDTH], start + counts[part]
        for i in range(start, stop):
            if i + _AHEAD < stop:
                ahead = _cell_address(cells, i + _AHEAD, bases, size)
                for line in range(0, min(size, 512), 64):
                    prefetch(ahead + line)
            _copy_row(target, _cell_address(cells, i, bases, size), size, np.float32(1), 0)
            target += size
        _next_part(bases, sent, part, size)
        start = stop


@kernel(VOID(reads(I64), reads(I64, 2), reads(I32, 2), reads(I64, 2), writes(I64), writes(I64)))
def locate(counts: Ints, rules: Ints, cells: Words, sent: Ints, bases: Ints, out: Ints) -> None:
    """Find the address of each id's row in the shards' replies at `bases`."""
    start = 0
    for part in range(len(counts)):
        size, stop = 4 * rules[part, WIDTH], start + counts[part]
        for i in range(start, stop):
            out[np.uint64(i)] = _cell_address(cells, i, bases, size)
        _next_part(bases, sent, part, size)
        start = stop
