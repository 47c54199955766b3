"""The CPU backend. A call on many tables is one kernel call, which runs without the GIL."""

import concurrent.futures
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ps.arrays import NO_FLOATS, NO_INTS, Doubles, Floats, Ints, aligned_floats
from ps.kernels import bfloat16, copying, grouping
from ps.kernels.backend import WEIGHTS, Groups, Rows, Update
from ps.kernels.columns import HostRows
from ps.kernels.cpu import generate, loops, sums
from ps.optim.step import Rule

# Waking a thread costs about as much as updating a few ten thousand numbers.
_VALUES_A_THREAD = 1 << 17


class CpuRows(HostRows):
    """Host rows that keep the descriptors for the generated loops until their addresses change."""

    def __init__(self, columns: Mapping[str, int], dtype: str, alarm: Ints) -> None:
        """The update loops set the word in `alarm` when they write NaN or infinity."""
        self._alarm, self._alarm_address = alarm, alarm.ctypes.data
        super().__init__(columns, dtype)

    def resize(self, capacity: int) -> None:
        self.update_descriptors: dict[Rule, bytes] = {}
        try:
            super().resize(capacity)
        finally:
            self.gather_descriptor = self.describe(
                generate.gather_loop(self.width, self.is_bfloat16), ()
            )

    def describe(self, loop: int, state: tuple[str, ...]) -> bytes:
        addresses = [self.arenas[column].address for column in (WEIGHTS, *state)]
        return generate.describe(loop, self.width, self.capacity, self._alarm_address, addresses)

    def prepare(self, rule: Rule) -> bytes:
        """Compile the rule's update loop if need be, and keep and return its descriptor."""
        self.check_update(rule, noisy=True)
        loop = generate.update_loop(rule, self.width, self.is_bfloat16)
        self.update_descriptors[rule] = self.describe(loop, rule.state)
        return self.update_descriptors[rule]

    def move(self, sources: Ints, targets: Ints) -> None:
        for column, arena in self.arenas.items():
            loops.move(arena.address, self.column_bytes(column), self.capacity, sources, targets)

    def blend(self, column: str, slots: Ints | slice, keep: Floats | float) -> None:
        if self.column_bytes(column) != 4 * self.width:
            raise ValueError(f"column {column!r} cannot hold an average of the weights")
        addresses = self.arenas[column].address, self.arenas[WEIGHTS].address
        kept = np.asarray(keep, np.float32).reshape(-1)
        loops.blend(
            *addresses, self.is_bfloat16, self.width, self.capacity, self.listed(slots), kept
        )


class CpuBackend:
    """A `Backend` that runs generated vector code, and divides a large call among `threads`."""

    name = "cpu"

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._alarm = np.zeros(1, np.int64)
        self._pool = concurrent.futures.ThreadPoolExecutor(max(threads - 1, 1), "shardwell-kernel")

    def rows(self, columns: Mapping[str, int], dtype: str = "float32") -> Rows:
        return CpuRows(columns, dtype, self._alarm)

    def gather(self, sources: Sequence[Rows], counts: Ints, slots: Ints, out: Floats) -> None:
        if not out.flags.writeable:
            raise ValueError("cannot gather into a read-only array")
        tables = [source.gather_descriptor for source in cast("Sequence[CpuRows]", sources)]
        self._run(tables, counts, slots, out, NO_INTS, True)

    def gather_all(self, source: Rows, out: Floats) -> None:
        weights = cast(CpuRows, source).first_weights(len(out))
        self._share(lambda a, b: copying.copy(weights[a:b], out[a:b]), len(out), len(out))

    def update(
        self,
        updates: Sequence[Update],
        counts: Ints,
        slots: Ints,
        values: Floats,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        tables = []
        if noise is None:
            noise = NO_INTS
        for rows, (rule, packed) in cast("Sequence[tuple[CpuRows, Any]]", updates):
            if rows.is_bfloat16:
                rows.check_update(rule, noisy=len(noise) >= len(slots))
            tables.append((rows.update_descriptors.get(rule) or rows.prepare(rule)) + packed)
        self._run(tables, counts, slots, values, noise, distinct)

    def pool(self, source: Rows, groups: Groups, others: Floats, out: Floats) -> None:
        rows, members = cast(CpuRows, source), groups.members
        if out.shape[1] != rows.width or (len(others) and others.shape[1] != rows.width):
            raise ValueError(f"rows of width {rows.width} do not fit {others.shape} or {out.shape}")
        sums.check_members(groups, -len(others), rows.capacity)
        size = rows.column_bytes(WEIGHTS)
        addresses = members * size
        addresses += rows.arenas[WEIGHTS].address
        if len(others):
            stored = (
                bfloat16.round_nearest(others)
                if rows.is_bfloat16
                else np.ascontiguousarray(others, np.float32)
            )
            addresses = np.where(members < 0, stored.ctypes.data - size * (1 + members), addresses)
        groups = groups._replace(members=addresses)

        def run(start: int, stop: int) -> None:
            own = groups._replace(bounds=groups.bounds[start : stop + 1])
            sums.sum_addresses(own, out[start:stop], rows.is_bfloat16)

        self._share(run, len(out), len(members) * rows.width)

    def sum_groups(self, values: Floats, groups: Groups) -> Floats:
        out = aligned_floats(len(groups.bounds) - 1, values.shape[1])
        sums.sum_rows(values, groups, out)
        return out

    def update_groups(
        self,
        update: Update,
        slots: Ints,
        values: Floats,
        groups: Groups,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        rows, (rule, packed) = cast(CpuRows, update.rows), update.step
        words = NO_INTS if noise is None else noise
        rows.check_update(rule, noisy=len(words) >= len(slots))
        rows.check_groups(slots, values, groups)
        sums.check_members(groups, 0, len(values))
        bounds, members, weights, mean = groups
        loop = generate.groups_loop(rule, rows.width, rows.is_bfloat16, weights is not None)
        table = np.frombuffer(rows.describe(loop, rule.state) + packed, np.uint8)
        terms = bounds, members, NO_FLOATS if weights is None else weights, mean

        def run(start: int, stop: int) -> None:
            loops.run_groups(table, slots, values, words, *terms, start, stop)

        self._share(run, len(slots), len(members) * rows.width if distinct else 0)

    def update_all(self, update: Update, values: Floats) -> None:
        rows, (rule, packed) = cast(CpuRows, update.rows), update.step
        rows.check_dense(rule, len(values))
        described = rows.describe(generate.dense_loop(rule), rule.state) + packed
        table = np.frombuffer(described, np.uint8)
        self._share(lambda a, b: loops.run_dense(table, values, a, b), len(values), len(values))

    def diverged(self) -> bool:
        if not self._alarm.item():
            return False
        self._alarm[0] = 0
        return True

    def dedup(self, ids: Ints, values: Floats, mean: bool) -> tuple[Ints, Floats]:
        if len(ids) != len(values):
            raise ValueError(f"{len(ids)} ids cannot have {len(values)} rows")
        found, places = grouping.distinct(ids)
        rows = grouping.transposed(Groups(np.arange(len(ids) + 1), places), len(found))
        return found, self.sum_groups(values, rows._replace(mean=mean))

    def square_sums(self, values: Floats) -> Doubles:
        out = np.empty(len(values))
        loops.square_sums(values, out)
        return out

    def weight_square_sum(self, source: Rows, count: int) -> float:
        return float(self.square_sums(cast(CpuRows, source).first_weights(count)[None])[0])

    def _run(
        self,
        described: list[bytes],
        counts: Ints,
        slots: Ints,
        values: Floats,
        noise: Ints,
        divisible: bool,
    ) -> None:
        if len(described) != len(counts):
            raise ValueError(f"{len(described)} tables cannot have {len(counts)} counts")
        tables = np.frombuffer(b"".join(described), np.uint8)

        def run(start: int, stop: int) -> None:
            if not loops.run_tables(tables, counts, slots, values, noise, start, stop):
                raise ValueError("the slots or values are fewer than the counts say")

        if described:
            self._share(run, len(slots), len(values) if divisible else 0)

    def _share(self, run: Callable[[int, int], None], count: int, values: int) -> None:
        """Cover `range(count)` with calls of `run`, on as many threads as `values` is worth."""
        parts = min(self._threads, values // _VALUES_A_THREAD)
        if parts < 2:
            run(0, count)
            return
        # With bounds at multiples of 16, no two threads write to one line of a dense parameter.
        bounds = [count * part // parts // 16 * 16 for part in range(parts)]
        own, *others = itertools.pairwise([*bounds, count])
        futures = [self._pool.submit(run, *part) for part in others]
        try:
            run(*own)
            # The pool may be busy with other callers' parts, so take back what it has not begun.
            for future, part in zip(futures[::-1], others[::-1], strict=True):
                if future.cancel():
                    run(*part)
        finally:
            begun = [future for future in futures if not future.cancel()]
            concurrent.futures.wait(begun)
        for future in begun:
            future.result()
