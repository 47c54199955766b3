"""Copies of dense tensors, which are bound by the memory's bandwidth.

An ordinary store first reads the line that it overwrites. A streaming one does not, and a tensor
of `_STREAM_FROM` values would hardly stay in the cache until its reader came.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ps.arrays import Floats, Ints, aligned_floats
from ps.kernels.jit import BOOL, F32, I64, VOID, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, floats_at, lanes_beyond, prefetch

_STREAM_FROM = 1 << 20
_LANES = 16  # This many values fill a cache line.
_AHEAD = 4096  # The source is prefetched this many bytes ahead.


def copy(values: Floats, out: Floats) -> None:
    """Copy between flat arrays of one length, which are either apart or the very same memory."""
    if len(values) < _STREAM_FROM:
        out[:] = values
    elif len(out) != len(values):
        raise ValueError(f"{len(values):,} values do not fit an array of {len(out):,}")
    elif not np.may_share_memory(values, out):
        _copy(values, out, np.inf, True)


def copy_exceeds(values: Floats, out: Floats, limit: float) -> bool:
    """Copy to the start of `out` and return `wire.exceeds`, reading `values` only once."""
    return _copy(values, out, limit, len(values) >= _STREAM_FROM)


def columns(values: Floats, bounds: list[int]) -> list[Floats]:
    """Copy a matrix's columns from each of `bounds` up to the next into an array of their own."""
    if any(start > stop for start, stop in pairwise([0, *bounds, values.shape[1]])):
        raise ValueError(f"{bounds} do not cut a matrix of {values.shape[1]} columns")
    count = len(values)
    out = aligned_floats(1, values.size)[0]
    if values.strides[1] == 4 and len(bounds) > 2:
        _columns(values, np.array(bounds), out, values.size >= _STREAM_FROM)
    else:
        for start, stop in pairwise(bounds):
            out[count * start : count * stop].reshape(count, stop - start)[:] = values[
                :, start:stop
            ]
    return [out[count * a : count * b].reshape(count, b - a) for a, b in pairwise(bounds)]


def _type_stream_line(_context: Any, _target: Any, _source: Any, _limit: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(32), _LANES)
        target, source = (builder.inttoptr(a, line.as_pointer()) for a in arguments[:2])
        bits = builder.load(source, align=4, typ=line)
        streaming = builder.module.add_metadata([line.element(1)])
        builder.store(bits, target, align=64).set_metadata("nontemporal", streaming)
        return lanes_beyond(builder, bits, arguments[2])

    return I64(I64, I64, types.int32), generate


def _type_fence(_context: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


# This copies a cache line to an aligned address, and returns its `lanes_beyond` the limit.
_stream_line: Any = intrinsic(_type_stream_line)
_fence: Any = intrinsic(_type_fence)  # Streaming stores are not ordered without a fence.


@kernel(BOOL(reads(F32), writes(F32), F32, BOOL))
def _copy(values: Floats, out: Floats, limit: float, stream: bool) -> bool:
    if len(out) < len(values):
        raise ValueError("the values do not fit the array that they are copied to")
    count, bound = len(values), np.float32(limit).view(np.int32)
    source, target = address_of(values), address_of(out)
    start = stop = beyond = 0
    if stream and target % 4 == 0:
        start = min(-target % 64 // 4, count)
        stop = count - (count - start) % _LANES
        for at in range(4 * start, 4 * stop, 64):
            prefetch(source + at + _AHEAD)
            beyond |= _stream_line(target + at, source + at, bound)
        _fence()
    largest = np.int32(0)
    for first, last in ((0, start), (stop, count)):
        rest, into = values[first:last], out[first:last]
        for i in range(len(rest)):
            into[i] = value = np.float32(rest[i])
            largest = max(largest, np.int32(value.view(np.int32) & 0x7FFFFFFF))
    return bool(beyond or largest > bound)


@kernel(VOID(types.Array(F32, 2, "A", readonly=True), reads(I64), writes(F32), BOOL))
def _columns(values: Floats, bounds: Ints, out: Floats, stream: bool) -> None:
    for row in range(len(values)):
        for part in range(len(bounds) - 1):
            start, width = bounds[part], bounds[part + 1] - bounds[part]
            source = address_of(values) + row * values.strides[0] + 4 * start
            target = address_of(out) + 4 * (len(values) * start + row * width)
            if stream and target % 64 == 0 and width % _LANES == 0:
                for at in range(0, 4 * width, 64):
                    prefetch(source + at + _AHEAD)
                    _stream_line(target + at, source + at, np.int32(0))
            else:
                for j in range(width):
                    floats_at(target)[j] = floats_at(source)[j]
    _fence()
