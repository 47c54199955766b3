"""Sums of groups of rows: the one loop behind pooling bags and merging their gradients.

It is compiled for each width, so that a sum stays in registers until its last term.
"""

import functools
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from ps.arrays import NO_FLOATS, Floats, Ints
from ps.kernels.backend import Groups
from ps.kernels.cpu.loops import all_within, call_at
from ps.kernels.cpu.vectors import FLOAT, HALF, LINE, LONG, Builder, Value, line_offsets
from ps.kernels.jit import BOOL, F32, I64, VOID, kernel, reads
from ps.kernels.unsafe.pointers import address_of

_LANES = 64  # This many sums fill eight of AVX2's sixteen registers.
_LINES_AHEAD = 64
_TARGETS_AHEAD = 8


class Terms(NamedTuple):
    """The values by which a generated loop finds its groups. The first three are addresses.

    Member m is the row at the address `base + m * scale`.
    """

    bounds: Value
    members: Value
    weights: Value | None
    mean: Value
    base: Value
    scale: Value


class Summing(Builder):
    """Builds a function that adds up groups of rows."""

    def add_group(
        self, terms: Terms, group: Value, count: Value, target: Value, width: int, is_bfloat16: bool
    ) -> None:
        """Write to `target` the sum of one of the `count` groups, added in order."""
        code, size = self.code, 2 if is_bfloat16 else 4
        begin = self.long_at(terms.bounds, group)
        end = self.long_at(terms.bounds, code.add(group, LONG(1)))
        last = code.sub(self.long_at(terms.bounds, count), LONG(1))
        ahead = _LINES_AHEAD // -(-min(width, _LANES) * size // LINE)
        number = code.sub(end, begin)

        def row_of(index: Value, at: Value) -> Value:
            member = code.mul(self.long_at(terms.members, index), terms.scale)
            return self.offset(code.add(terms.base, member), at, size)

        def add_columns(at: Value, lanes: int) -> None:
            kind = ir.VectorType(FLOAT, lanes)

            def add(index: Value, total: Value) -> Value:
                later = code.add(index, LONG(ahead))
                coming = row_of(code.select(code.icmp_signed("<", later, last), later, last), at)
                for line in line_offsets(lanes * size):
                    self.prefetch(code.add(coming, LONG(line)))
                row = self.load(
                    ir.VectorType(HALF, lanes) if is_bfloat16 else kind, row_of(index, at)
                )
                term = self.widen(row) if is_bfloat16 else row
                if terms.weights is not None:
                    one = self.load(ir.VectorType(FLOAT, 1), self.offset(terms.weights, index, 4))
                    term = code.fmul(term, self.spread(one, lanes))
                return code.fadd(total, term)

            # Adding to minus zero changes no bit of the first term. An empty group gives plus zero.
            empty = code.icmp_signed("==", number, LONG(0))
            zero = self.repeated(code.select(empty, FLOAT(0.0), FLOAT(-0.0)), lanes)
            total, place = self.loop(begin, end, add, carried=zero), self.offset(target, at, 4)
            divides = code.icmp_signed(">", code.mul(number, terms.mean), LONG(1))
            with code.if_else(divides) as (dividing, otherwise):
                with dividing:
                    divisor = self.repeated(code.sitofp(number, FLOAT), lanes)
                    self.store(code.fdiv(total, divisor), place)
                with otherwise:
                    self.store(total, place)

        whole = width - width % _LANES
        if whole > _LANES:
            self.loop(LONG(0), LONG(whole), lambda at, _: add_columns(at, _LANES), stride=_LANES)
        elif whole:
            add_columns(LONG(0), _LANES)
        if width > whole:
            add_columns(LONG(whole), width - whole)


def check_members(groups: Groups, start: int, stop: int) -> None:
    """Raise unless the groups are well formed, and each member is from `start` up to `stop`."""
    bounds, members, weights, _ = groups
    if weights is not None and len(weights) < len(members):
        raise ValueError(f"{len(members):,} members cannot have {len(weights):,} weights")
    _check_members(bounds, members, start, stop)


@kernel(VOID(reads(I64), reads(I64), I64, I64))
def _check_members(bounds: Ints, members: Ints, start: int, stop: int) -> None:
    falls, later = 0, bounds[1:]
    for i in range(len(later)):
        falls += later[i] < bounds[i]
    if len(bounds) == 0 or falls or bounds[0] < 0 or bounds[len(later)] > len(members):
        raise ValueError("the bounds of groups must rise, and stay within their members")
    if not all_within(members, start, stop):
        raise ValueError("a group has a member for which there is no row")


def sum_rows(rows: Floats, groups: Groups, out: Floats) -> None:
    """Add up groups of the contiguous `rows`, whose positions are the members."""
    if not (rows.flags.c_contiguous and rows.dtype == np.float32 and rows.shape[1] == out.shape[1]):
        raise ValueError(f"cannot add {rows.dtype} rows of {rows.shape} into {out.shape}")
    check_members(groups, 0, len(rows))
    _sum(groups, out, rows.ctypes.data, 4 * rows.shape[1], False)


def sum_addresses(groups: Groups, out: Floats, is_bfloat16: bool = False) -> None:
    """Add up groups whose members are the addresses of rows. The caller vouches for those."""
    _sum(groups, out, 0, 1, is_bfloat16)


def _sum(groups: Groups, out: Floats, base: int, scale: int, is_bfloat16: bool) -> None:
    bounds, members, weights, mean = groups
    count, width = out.shape
    if count != len(bounds) - 1 or (count and width > 1 and out.strides[1] != 4):
        raise ValueError(f"{len(bounds) - 1} sums do not fit this array of {out.shape}")
    loop = _sum_loop(width, is_bfloat16, weights is not None)
    _run(loop, bounds, members, NO_FLOATS if weights is None else weights, mean, base, scale, out)


@functools.cache
def _sum_loop(width: int, is_bfloat16: bool, weighted: bool) -> int:
    loop = Summing(9)
    bounds, members, weights, mean, base, scale, count, out, stride = loop.arguments
    terms, code = (
        Terms(bounds, members, weights if weighted else None, mean, base, scale),
        loop.code,
    )

    def body(group: Value, _: Value) -> None:
        target = code.add(out, code.mul(group, stride))
        # The CPU's own prefetcher does not follow a stride of more than a page.
        coming = loop.offset(target, stride, _TARGETS_AHEAD)
        for line in line_offsets(4 * width):
            loop.prefetch(code.add(coming, LONG(line)))
        loop.add_group(terms, group, count, target, width, is_bfloat16)

    loop.loop(LONG(0), count, body)
    return loop.compile()


@kernel(
    VOID(I64, reads(I64), reads(I64), reads(F32), BOOL, I64, I64, types.Array(F32, 2, "A")),
)
def _run(
    loop: int,
    bounds: Ints,
    members: Ints,
    weights: Floats,
    mean: bool,
    base: int,
    scale: int,
    out: Floats,
) -> None:
    call_at(
        loop,
        address_of(bounds),
        address_of(members),
        address_of(weights),
        np.int64(mean),
        base,
        scale,
        len(out),
        address_of(out),
        out.strides[0],
    )
