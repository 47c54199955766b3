"""The CPU backend's loops that do not depend on the rule."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ps.arrays import Bytes, Doubles, Floats, Ints
from ps.kernels.jit import BOOL, F32, F64, I64, VOID, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import (
    address_of,
    copy_bytes,
    floats_at,
    ints_at,
    prefetch,
    uint16s_at,
)

_AHEAD = 16  # Rows are prefetched this many slots before their use.


def _call_at(_context: Any, *arguments: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * (len(arguments) - 1))
        address, *rest = (builder.extract_value(values[0], i) for i in range(len(arguments)))
        builder.call(builder.inttoptr(address, kind.as_pointer()), rest)

    return types.void(types.StarArgTuple.from_types(arguments)), generate


call_at: Any = intrinsic(_call_at)  # It takes a generated loop's address, then its arguments.


@inline
def all_within(numbers: Ints, start: int, stop: int) -> bool:
    """Whether all lie from `start` up to `stop`. It has no early exit, so that it vectorises."""
    outside = 0
    for i in range(len(numbers)):
        outside += int(np.uint64(numbers[i] - start) >= np.uint64(stop - start))
    return outside == 0


@kernel(BOOL(reads(types.uint8), reads(I64), reads(I64), reads(F32), reads(I64), I64, I64))
def run_tables(
    tables: Bytes, counts: Ints, slots: Ints, values: Floats, noise: Ints, start: int, stop: int
) -> bool:
    """Run each table's loop on those of its slots that lie from `start` to `stop` in the call.

    `tables` has descriptors of equal length. A gather's loops write to `values`. Returns False,
    with nothing done, if the arrays are shorter than `counts` says.
    """
    length = len(tables) // len(counts)
    rows = size = 0
    for i in range(len(counts)):
        if counts[i] < 0:
            return False
        rows += counts[i]
        size += counts[i] * ints_at(address_of(tables) + i * length)[1]
    if rows > len(slots) or size > len(values) or 0 < len(noise) < rows:
        return False
    row = at = 0
    for i in range(len(counts)):
        table = address_of(tables) + i * length
        loop, width = ints_at(table)[0], ints_at(table)[1]
        first, last = max(row, start), min(row + counts[i], stop)
        if first < last:
            call_at(
                loop,
                table,
                address_of(slots) + 8 * first,
                address_of(values) + 4 * (at + (first - row) * width),
                address_of(noise) + 8 * first,
                last - first,
            )
        row += counts[i]
        at += counts[i] * width
    return True


@kernel(VOID(reads(types.uint8), reads(F32), I64, I64))
def run_dense(table: Bytes, values: Floats, start: int, stop: int) -> None:
    """Run a table's `dense_loop` on the weights from `start` up to `stop`."""
    here = address_of(table)
    call_at(ints_at(here)[0], here, start, address_of(values) + 4 * start, start, stop - start)


@kernel(
    VOID(
        reads(types.uint8), reads(I64), reads(F32, 2), reads(I64),
        reads(I64), reads(I64), reads(F32), BOOL, I64, I64,
    )
)  # fmt: skip
def run_groups(
    table: Bytes,
    slots: Ints,
    values: Floats,
    noise: Ints,
    bounds: Ints,
    members: Ints,
    weights: Floats,
    mean: bool,
    start: int,
    stop: int,
) -> None:
    """Run a table's `groups_loop` on the slots from `start` up to `stop`."""
    here = address_of(table)
    call_at(
        ints_at(here)[0],
        here,
        address_of(slots) + 8 * start,
        address_of(values),
        address_of(noise) + 8 * start,
        stop - start,
        address_of(bounds) + 8 * start,
        address_of(members),
        address_of(weights),
        np.int64(mean),
    )


@kernel(VOID(I64, I64, BOOL, I64, I64, reads(I64), reads(F32)))
def blend(
    column: int, weights: int, is_bfloat16: bool, width: int, rows: int, slots: Ints, keep: Floats
) -> None:
    """`Rows.blend`, where `column` and `weights` are the addresses of so many `rows`."""
    if len(keep) != 1 and len(keep) != len(slots):
        raise ValueError("`keep` must have one number, or one for each slot")
    if not all_within(slots, 0, rows):
        raise ValueError("a slot is beyond the capacity of its rows")
    size = 2 if is_bfloat16 else 4
    for i in range(len(slots)):
        later = slots[min(i + _AHEAD, len(slots) - 1)] * width
        for j in range(0, min(width, 128), 16):
            prefetch(column + 4 * (later + j))
            prefetch(weights + size * (later + j))
        kept = keep[i if len(keep) > 1 else 0]
        if kept == 1:
            continue
        average = floats_at(column + 4 * slots[i] * width)
        source, rest = weights + size * slots[i] * width, np.float32(1) - kept
        for j in range(width):
            if is_bfloat16:
                w = np.uint32(uint16s_at(source)[j] << 16).view(np.float32)
            else:
                w = floats_at(source)[j]
            average[j] = w if kept == 0 else kept * average[j] + rest * w


@kernel(VOID(I64, I64, I64, reads(I64), reads(I64)))
def move(column: int, row_bytes: int, rows: int, sources: Ints, targets: Ints) -> None:
    """`Rows.move` for one column, which has so many `rows` at that address."""
    within = all_within(sources, 0, rows) and all_within(targets, 0, rows)
    if len(sources) != len(targets) or not within:
        raise ValueError("each source needs a target, and both must be within the capacity")
    for i in range(len(sources)):
        later = column + targets[min(i + _AHEAD, len(targets) - 1)] * row_bytes
        for offset in range(0, min(row_bytes, 512), 64):
            prefetch(later + offset)
        copy_bytes(column + targets[i] * row_bytes, column + sources[i] * row_bytes, row_bytes)


@kernel(VOID(reads(F32, 2), writes(F64)))
def square_sums(values: Floats, sums: Doubles) -> None:
    width = values.shape[1]
    for i in range(len(values)):
        row = floats_at(address_of(values) + 4 * i * width)
        a = b = c = d = np.float64(0)  # Four chains keep the adder busy.
        for j in range(0, width - 3, 4):
            a += np.float64(row[j]) ** 2
            b += np.float64(row[j + 1]) ** 2
            c += np.float64(row[j + 2]) ** 2
            d += np.float64(row[j + 3]) ** 2
        for j in range(width - width % 4, width):
            a += np.float64(row[j]) ** 2
        sums[i] = (a + b) + (c + d)
