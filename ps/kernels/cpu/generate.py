"""Compiles a loop over rows for one rule and one width, in milliseconds, when it is first needed.

With the width known, a row is a fixed run of vector instructions with no remainder loop. Every
loop is `void (table, slots, values, noise, count)`: four addresses and a number. `table` points at
a descriptor, which `describe` lays out, followed by the step's coefficients.
"""

import functools
import struct
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ps.kernels.cpu.sums import Summing, Terms
from ps.kernels.cpu.vectors import FLOAT, HALF, LONG, Value, line_offsets
from ps.kernels.trace import Node, Pass, Trace, trace
from ps.optim.step import MAX_STATE, SUM_LANES, Rule

_DESCRIPTOR = struct.Struct(f"={5 + MAX_STATE}q")
_CAPACITY, _ALARM, _COLUMNS = 2, 3, 4  # These are the positions of fields in a descriptor.

_LANES = 16
_ZEROS = ir.VectorType(FLOAT, _LANES)(None)
_UNROLLED = 8  # A row of up to this many vectors is unrolled, and a wider one gets a loop.
_LINES_AHEAD = 128  # About this many cache lines are prefetched ahead of their use.


def describe(loop: int, width: int, capacity: int, alarm: int, columns: Sequence[int]) -> bytes:
    """Pack a descriptor. `loop`, `alarm` and `columns` are addresses."""
    unused = [0] * (1 + MAX_STATE - len(columns))
    return _DESCRIPTOR.pack(loop, width, capacity, alarm, *columns, *unused)


@functools.cache
def gather_loop(width: int, is_bfloat16: bool) -> int:
    """The address of a loop that copies the weights in `slots` to `values`."""
    loop = _Loop(width, is_bfloat16, [True])
    loop.each_row(lambda _: loop.copy_row())
    return loop.compile()


@functools.cache
def update_loop(rule: Rule, width: int, is_bfloat16: bool) -> int:
    """The address of a loop that runs the rule on `slots`, with `values` as their gradients."""
    traced = trace(rule)
    loop = _Loop(width, is_bfloat16, traced.wide, len(rule.coefficients))
    loop.each_row(lambda _: loop.update_row(traced))
    loop.raise_alarm()
    return loop.compile()


@functools.cache
def groups_loop(rule: Rule, width: int, is_bfloat16: bool, weighted: bool) -> int:
    """An update whose gradients are sums of the rows at `values`, each formed just before its use.

    It takes four more arguments: the bounds, members, weights and mean of a `Groups`.
    """
    traced = trace(rule)
    loop = _Loop(width, is_bfloat16, traced.wide, len(rule.coefficients), extra=4)
    bounds, members, weights, mean = loop.arguments[5:]
    terms = Terms(
        bounds, members, weights if weighted else None, mean, loop.values, LONG(4 * width)
    )
    memory = loop.code.alloca(FLOAT, width)
    memory.align = 64
    gradient = loop.code.ptrtoint(memory, LONG)

    def visit(index: Value) -> None:
        loop.add_group(terms, index, loop.count, gradient, width, False)
        loop.row_values = gradient
        loop.update_row(traced)

    loop.each_row(visit)
    loop.raise_alarm()
    return loop.compile()


@functools.cache
def dense_loop(rule: Rule) -> int:
    """An update of `count` consecutive weights. It takes the first one's index as `slots`."""
    traced = trace(rule)
    loop = _Loop(1, False, traced.wide, len(rule.coefficients))
    loop.update_run(traced)
    loop.raise_alarm()
    return loop.compile()


class _Loop(Summing):
    """Builds one loop over rows. `wide` says which columns have the row's full width."""

    def __init__(
        self, width: int, is_bfloat16: bool, wide: list[bool], coefficients: int = 0, extra: int = 0
    ) -> None:
        super().__init__(5 + extra)
        table, self.slots, self.values, self.noise, self.count = self.arguments[:5]
        self.width, self.is_bfloat16 = width, is_bfloat16
        self.sizes = [2 if is_bfloat16 else 4, *[4] * (len(wide) - 1)]
        self.row_bytes = [
            size * (width if w else 1) for size, w in zip(self.sizes, wide, strict=True)
        ]
        self.capacity = self.long_at(table, LONG(_CAPACITY))
        self.alarm = self.long_at(table, LONG(_ALARM))
        # A lane stays zero for as long as its weights are finite. A branch for each would be slow.
        self.seen = self.code.alloca(_ZEROS.type)
        self.code.store(_ZEROS, self.seen)
        self.columns = [self.long_at(table, LONG(_COLUMNS + i)) for i in range(len(wide))]
        self.coefficients = [
            self.load(ir.VectorType(FLOAT, 1), self.code.add(table, LONG(_DESCRIPTOR.size + 4 * i)))
            for i in range(coefficients)
        ]
        # These are the current row's addresses: in each column, in the values and in the noise.
        self.row: list[Value] = []
        self.row_values: Value = self.values
        self.row_noise: Value = None

    def locate(self, slot: Value) -> list[Value]:
        pairs = zip(self.columns, self.row_bytes, strict=True)
        return [self.offset(column, slot, size) for column, size in pairs]

    def each_row(self, visit: Callable[[Value], None]) -> None:
        code = self.code
        offsets = [line_offsets(size) for size in self.row_bytes]
        ahead = LONG(max(4, min(32, _LINES_AHEAD // sum(map(len, offsets)))))

        def prefetch(index: Value, _: Value = None) -> None:
            with code.if_then(code.icmp_signed("<", index, self.count), likely=True):
                row = self.locate(self.long_at(self.slots, index))
                for address, lines in zip(row, offsets, strict=True):
                    for line in lines:
                        self.prefetch(code.add(address, LONG(line)))

        def body(index: Value, _: Value) -> None:
            prefetch(code.add(index, ahead))
            slot = self.long_at(self.slots, index)
            # One unsigned comparison skips negative slots and keeps within the arenas.
            with code.if_then(code.icmp_unsigned("<", slot, self.capacity), likely=True):
                self.row = self.locate(slot)
                self.row_values = self.offset(self.values, index, 4 * self.width)
                self.row_noise = self.offset(self.noise, index, 8)
                visit(index)

        self.loop(LONG(0), ahead, prefetch)
        self.loop(LONG(0), self.count, body)

    def sweep(
        self, lanes: int, visit: Callable[[Value, int, Value], Value], carried: Value = None
    ) -> Value:
        """Emit `carried = visit(column, lanes, carried)` along the row, whose end may be short."""
        whole = self.width - self.width % lanes
        start = 0
        if whole > _UNROLLED * lanes:
            start = whole
            carried = self.loop(
                LONG(0),
                LONG(whole),
                lambda at, x: visit(at, lanes, x),
                stride=lanes,
                carried=carried,
            )
        for at in range(start, self.width, lanes):
            carried = visit(LONG(at), min(lanes, self.width - at), carried)
        return carried

    def read(self, column: int, at: Value, count: int) -> Value:
        address = self.offset(self.row[column], at, self.sizes[column])
        if self.is_bfloat16 and column == 0:
            return self.widen(self.load(ir.VectorType(HALF, count), address))
        return self.load(ir.VectorType(FLOAT, count), address)

    def write(self, column: int, at: Value, vector: Value) -> None:
        if self.is_bfloat16 and column == 0:
            vector = self.round_stochastic(vector, self.load(LONG, self.row_noise), at)
        self.store(vector, self.offset(self.row[column], at, self.sizes[column]))

    def evaluate(self, nodes: list[Node], outer: Any, at: Value, count: int) -> Any:
        """The values of `nodes` on `count` lanes from column `at`, on top of those in `outer`."""
        known = ChainMap({}, outer)
        for node in nodes:
            if node.operation == "column":
                known[node] = self.read(node.index, at, count)
            elif node.operation == "gradient":
                kind = ir.VectorType(FLOAT, count)
                known[node] = self.load(kind, self.offset(self.row_values, at, 4))
            elif node.operation == "coefficient":
                known[node] = self.coefficients[node.index]
            else:
                known[node] = self.compute(node, known, count)
        return known

    def copy_row(self) -> None:
        def copy(at: Value, count: int, _: Value) -> None:
            self.store(self.read(0, at, count), self.offset(self.row_values, at, 4))

        self.sweep(_LANES, copy)

    def update_row(self, traced: Trace) -> None:
        known: Any = {}
        for sweep in traced.passes:
            known = self.evaluate(sweep.once, known, LONG(0), 1)
            if sweep.mean is not None:
                known[sweep.mean] = self.mean(sweep, sweep.mean.arguments[0], known)
        seen = self.sweep(_LANES, functools.partial(self.finish, traced, known), _ZEROS)
        self.code.store(self.code.fadd(self.code.load(self.seen), seen), self.seen)
        for column, result in enumerate(traced.results):
            if not traced.wide[column]:
                self.write(column, LONG(0), known[result])

    def update_run(self, traced: Trace) -> None:
        self.row = self.locate(self.slots)
        known = self.evaluate(traced.passes[-1].once, {}, LONG(0), 1)
        whole = self.code.and_(self.count, LONG(-_LANES))
        seen = self.loop(
            LONG(0),
            whole,
            lambda at, seen: self.finish(traced, known, at, _LANES, seen),
            stride=_LANES,
            carried=_ZEROS,
        )
        seen = self.loop(
            whole,
            self.count,
            lambda at, seen: self.finish(traced, known, at, 1, seen),
            carried=seen,
        )
        self.code.store(seen, self.seen)

    def finish(self, traced: Trace, known: Any, at: Value, count: int, seen: Value) -> Value:
        """Write `count` lanes of each column. Returns `seen` with the new weights taken in."""
        known = self.evaluate(traced.passes[-1].each, known, at, count)
        for column, result in enumerate(traced.results):
            if traced.wide[column]:
                self.write(column, at, self.spread(known[result], count))
        weights = self.spread(known[traced.results[0]], count)
        weights = self.lanes(weights, [min(lane, count) for lane in range(_LANES)])
        # Zero times a finite number is zero, and times any other is NaN.
        return self._call(f"llvm.fmuladd.v{_LANES}f32", seen.type, weights, _ZEROS, seen)

    def raise_alarm(self) -> None:
        """Emit the code that sets the alarm after the last row if any weight was not finite."""
        code, seen = self.code, self.code.load(self.seen)
        lanes = code.bitcast(code.fcmp_unordered("!=", seen, _ZEROS), ir.IntType(_LANES))
        with code.if_then(code.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
            self.store(LONG(1), self.alarm)

    def mean(self, sweep: Pass, term: Node, known: Any) -> Value:
        """Add up in the order of `row_mean`, leaving out the lanes that would stay zero."""
        lanes = min(SUM_LANES, 1 << (self.width - 1).bit_length())

        def add(at: Value, count: int, sums: Value) -> Value:
            terms = self.spread(self.evaluate(sweep.each, known, at, count)[term], count)
            return self.code.fadd(sums, self.lanes(terms, [min(i, count) for i in range(lanes)]))

        sums = self.sweep(lanes, add, ir.VectorType(FLOAT, lanes)(None))
        while (half := sums.type.count // 2) > 0:
            lower, upper = list(range(half)), list(range(half, 2 * half))
            sums = self.code.fadd(self.lanes(sums, lower), self.lanes(sums, upper))
        return self.code.fdiv(sums, sums.type([float(self.width)]))
