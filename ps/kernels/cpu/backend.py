"""The CPU backend. A call on many tables is one kernel call, which runs without the GIL."""

import concurrent.futures
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ps.arrays import NO_INTS, Doubles, Floats, Ints
from ps.kernels import copying
from ps.kernels.backend import WEIGHTS, Rows, Update
from ps.kernels.columns import HostRows
from ps.kernels.cpu import generate, loops
from ps.optim.step import Rule

# Waking a thread costs about as much as updating a few ten thousand numbers.
_VALUES_A_THREAD = 1 << 17


class CpuRows(HostRows):
    """Keeps the descriptors that the generated loops take, until its addresses change."""

    def resize(self, capacity: int) -> None:
        self.updates: dict[Rule, bytes] = {}
        try:
            super().resize(capacity)
        finally:
            self.gathers = self.describe(generate.gather_loop(self.width, self.halved), ())

    def describe(self, loop: int, state: tuple[str, ...]) -> bytes:
        addresses = [self.arenas[column].address for column in (WEIGHTS, *state)]
        return generate.describe(loop, self.width, self.capacity, addresses)

    def prepare(self, rule: Rule) -> bytes:
        self.check_update(rule, noisy=True)
        loop = generate.update_loop(rule, self.width, self.halved)
        self.updates[rule] = self.describe(loop, rule.state)
        return self.updates[rule]

    def blend(self, column: str, slots: Ints | slice, keep: Floats | float) -> None:
        average, weights = self.arenas[column].address, self.arenas[WEIGHTS].address
        kept = np.asarray(keep, np.float32).reshape(-1)
        loops.blend(average, weights, self.halved, self.width, self.listed(slots), kept)


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._pool = concurrent.futures.ThreadPoolExecutor(max(threads - 1, 1), "shardwell-kernel")

    def rows(self, columns: Mapping[str, int], dtype: str = "float32") -> Rows:
        return CpuRows(columns, dtype)

    def gather(self, sources: Sequence[Rows], counts: Ints, slots: Ints, out: Floats) -> None:
        if not out.flags.writeable:
            raise ValueError("cannot gather into a read-only array")
        tables = [source.gathers for source in cast("Sequence[CpuRows]", sources)]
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
            if rows.halved:
                rows.check_update(rule, noisy=len(noise) >= len(slots))
            tables.append((rows.updates.get(rule) or rows.prepare(rule)) + packed)
        self._run(tables, counts, slots, values, noise, distinct)

    def update_all(self, update: Update, values: Floats) -> None:
        rows, (rule, packed) = cast(CpuRows, update.rows), update.step
        rows.check_dense(rule, len(values))
        described = rows.describe(generate.dense_loop(rule), rule.state) + packed
        table = np.frombuffer(described, np.uint8)
        self._share(lambda a, b: loops.run_dense(table, values, a, b), len(values), len(values))

    def dedup(self, ids: Ints, values: Floats, mean: bool) -> tuple[Ints, Floats]:
        if len(ids) != len(values):
            raise ValueError(f"{len(ids)} ids cannot have {len(values)} rows")
        distinct, groups = loops.group(ids)
        sums = np.empty((len(distinct), values.shape[1]), np.float32)
        loops.add_groups(groups, values, mean, np.zeros_like(distinct), sums)
        return distinct, sums

    def square_sums(self, values: Floats) -> Doubles:
        sums = np.empty(len(values))
        loops.square_sums(values, sums)
        return sums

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
        # Multiples of 16, so that no two threads write to one cache line of a dense parameter.
        bounds = [count * part // parts // 16 * 16 for part in range(parts)]
        own, *others = itertools.pairwise([*bounds, count])
        futures = [self._pool.submit(run, *part) for part in others]
        try:
            run(*own)
        finally:
            concurrent.futures.wait(futures)
        for future in futures:
            future.result()
