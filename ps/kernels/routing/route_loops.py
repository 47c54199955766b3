"""The compiled loops behind `Route`, which checks their arguments. Nothing else may call them.

All the parts of a call are laid end to end. `route` gives each id a *cell*: the shard that it goes
to, its row among that shard's ids of the same part, and how often it occurs (0 for a repeat).
`rules` is a `RoutingRules.matrix`, and `bases` is a `ShardBuffers.cursors`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ps.arrays import Floats, Ints
from ps.kernels.grouping import I32, Words, check_parts, find_firsts
from ps.kernels.hashing import bucket, hash_id
from ps.kernels.jit import BOOL, F32, I64, VOID, inline, kernel, reads, writes
from ps.kernels.routing.rules import KEEP, MEAN, MERGE, ROW_BOUNDS, WIDTH
from ps.kernels.unsafe.pointers import address_of, floats_at, ints_at, lanes_beyond, prefetch

SHARD, ROW, OCCURRENCES = range(3)  # These are the columns of `cells`.

_AHEAD = 16
_STREAM_AHEAD = 8192  # This is in bytes. The CPU's own prefetcher stops at every page.


def _vector_move(lanes: int, add: bool) -> Any:
    """Returns an intrinsic that scales so many floats, and copies or adds them to a target.

    Rows are too short for the loops that the compiler vectorises by itself.
    """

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
    """Returns a helper that does the same for a whole row of `size` bytes."""
    line, quarter, one = (_vector_move(lanes, add) for lanes in (16, 4, 1))

    def move(target: int, source: int, size: int, factor: np.float32, bound: int) -> int:
        """Returns 0 unless it wrote a value beyond `bound`. An ignored result costs nothing."""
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

    move.__qualname__ = "add_row" if add else "copy_row"  # numba names the code after it.
    return inline(move)


_copy_row, _add_row = _row_move(add=False), _row_move(add=True)


@inline
def _row_owner(bounds: Ints, row: int) -> int:
    """Returns the shard that holds a row, by a binary search of `Layout.row_bounds`."""
    shard, candidates = 0, len(bounds) - 1
    while candidates > 1:
        half = candidates >> 1
        shard += half if bounds[np.uint64(shard + half)] <= row else 0
        candidates -= half
    return shard


@kernel(
    I64(
        reads(I64), reads(I64), reads(I64, 2), reads(I32),
        writes(I32), writes(I32, 2), writes(I64, 2), writes(I64, 2), writes(I64),
    ),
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
    """Fills `cells`, and `ordered` with the ids to send, by shard and then by part.

    `sent[shard, part]` of them begin at `starts[shard, part]`. Returns the position of an id that
    is out of range, or -1.
    """
    if len(counts) != len(rules) or check_parts(len(ids), counts, table) != len(ids):
        raise ValueError("there must be a count for each part, and they must add up to the ids")
    shards, start = len(sent), 0
    sent[:] = 0
    for part in range(len(counts)):
        bounds, merging = rules[part][ROW_BOUNDS:], rules[part, MERGE] != KEEP
        rows = bounds[shards]  # It is 0 for a table.
        stop = start + counts[part]
        # A loop for each stage is quicker than one for all, whose steps would wait on each other.
        wanted, hashes, mine = ids[start:stop], ordered[start:stop], cells[start:stop]
        for i in range(len(wanted)):
            hashes[i] = hash_id(wanted[i])
        for i in range(len(wanted)):
            if rows == 0:
                mine[i, SHARD] = owners[np.uint64(bucket(np.uint64(hashes[i])))]
            elif 0 <= wanted[i] < rows:
                mine[i, SHARD] = _row_owner(bounds, wanted[i])
            else:
                return start + i
            mine[i, ROW] = i
        if merging:
            find_firsts(wanted, hashes, table, mine[:, ROW])
        for i in range(len(wanted)):
            # An unsigned index spares numba's test for indices that count from the end.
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
        reads(F32), reads(I64), writes(I64),
    ),
)  # fmt: skip
def merge(
    counts: Ints, rules: Ints, cells: Words, sent: Ints, limits: Floats, sources: Ints, bases: Ints
) -> bool:
    """Adds each part's rows into the shards' buffers at `bases`.

    `sources` has three addresses for each part: those of its values, of its bags' bounds and of its
    ids' factors, with 0 for what it lacks. Where a part has bags, each id takes its bag's row,
    times its own factor. Returns whether any sum along the way was NaN or beyond its part's limit.
    """
    if len(limits) < len(counts):
        raise ValueError("there must be a limit for each part")
    start = beyond = 0
    for part in range(len(counts)):
        size, stop = 4 * rules[part, WIDTH], start + counts[part]
        source, bound = sources[3 * part] - size, np.float32(limits[part]).view(np.int32)
        bounds, factors = sources[3 * part + 1], sources[3 * part + 2]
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


@kernel(
    VOID(reads(I64), I64, reads(I64, 2), reads(I32, 2), reads(I64, 2), writes(I64), writes(F32)),
)
def expand(
    counts: Ints, parts: int, rules: Ints, cells: Words, sent: Ints, bases: Ints, out: Floats
) -> None:
    """Copies a row for each id of the first `parts` parts from the replies at `bases` to `out`."""
    start, target = 0, address_of(out)
    for part in range(parts):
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


@kernel(
    VOID(reads(I64), I64, reads(I64, 2), reads(I32, 2), reads(I64, 2), writes(I64), writes(I64)),
)
def locate(
    counts: Ints, first: int, rules: Ints, cells: Words, sent: Ints, bases: Ints, out: Ints
) -> None:
    """Lists where each id's row is in the replies at `bases`, for the parts from `first` on."""
    start = skipped = 0
    for part in range(len(counts)):
        size, stop = 4 * rules[part, WIDTH], start + counts[part]
        if part < first:
            skipped = stop
        else:
            for i in range(start, stop):
                out[np.uint64(i - skipped)] = _cell_address(cells, i, bases, size)
        _next_part(bases, sent, part, size)
        start = stop
