"""The GPU backend. The host finds and merges repeated ids; the GPU does all other arithmetic."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ps.arrays import Doubles, Floats, Ints
from ps.kernels import grouping
from ps.kernels.backend import WEIGHTS, Groups, OnLost, Rows, Update
from ps.kernels.columns import parts
from ps.kernels.cpu.backend import CpuBackend
from ps.kernels.cuda.alarm import Alarm
from ps.kernels.cuda.gpu import Gpu
from ps.kernels.cuda.rows import CudaRows, Kernels
from ps.kernels.cuda.source import WARP, fixed_source, update_source
from ps.kernels.cuda.staging import Staging
from ps.kernels.trace import trace
from ps.optim.step import Step

_SEGMENT = 4096  # One warp adds the squares of this many numbers.


class CudaBackend:
    """A `Backend` whose rows stay on the GPU.

    All calls share one staging buffer and one stream, so each holds the `Gpu`'s lock throughout.
    An update returns once it is queued, so the host prepares the next table while the GPU works.
    `diverged` waits for it, as does any call that reads rows.
    """

    name = "cuda"

    def __init__(self, on_lost: OnLost | None = None) -> None:
        self._gpu = gpu = Gpu(on_lost)
        source = fixed_source()
        with gpu.exclusive():
            self._kernels = Kernels(*(gpu.kernel(source, name) for name in Kernels._fields))
        self._staging, self._alarm = Staging(gpu), Alarm(gpu)
        self._host = CpuBackend()

    def rows(self, columns: Mapping[str, int], dtype: str = "float32") -> Rows:
        return CudaRows(self._gpu, self._staging, self._kernels, columns, dtype)

    def gather(self, sources: Sequence[Rows], counts: Ints, slots: Ints, out: Floats) -> None:
        with self._staging.call():
            for rows, own, block in parts(cast("Sequence[CudaRows]", sources), counts, out):
                rows.fetch(WEIGHTS, slots[own], block)

    def gather_all(self, source: Rows, out: Floats) -> None:
        rows = cast(CudaRows, source)
        with self._staging.call():
            for first, part in self._dense_pieces(rows, len(out)):
                self._staging.receive(rows.stage(WEIGHTS, 0, first, len(out[part])), out[part])

    def update(
        self,
        updates: Sequence[Update],
        counts: Ints,
        slots: Ints,
        values: Floats,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        targets = [cast(CudaRows, update.rows) for update in updates]
        work = list(parts(targets, counts, values))
        with self._gpu.exclusive():
            # Whatever can fail does so here, before the first row changes.
            for rows, (_, step) in zip(targets, updates, strict=True):
                rows.check_update(step.rule, noise is not None)
                self._kernel(step)
            for (rows, own, gradients), (_, step) in zip(work, updates, strict=True):
                for piece in self._staging.pieces(*gradients.shape):
                    words = None if noise is None else noise[own][piece]
                    sent = self._staging.send(gradients[piece])
                    self._update_slots(rows, step, slots[own][piece], sent, words, distinct)

    def pool(self, source: Rows, groups: Groups, others: Floats, out: Floats) -> None:
        with self._staging.call():
            for done, sums in self._sums(cast(CudaRows, source), others, groups):
                self._staging.receive(sums, out[done])

    def sum_groups(self, values: Floats, groups: Groups) -> Floats:
        out = np.empty((len(groups.bounds) - 1, values.shape[1]), np.float32)
        with self._staging.call():
            for done, sums in self._sums(None, values, groups):
                self._staging.receive(sums, out[done])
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
        rows, step = cast(CudaRows, update.rows), update.step
        rows.check_update(step.rule, noise is not None)
        rows.check_groups(slots, values, groups)
        with self._gpu.exclusive():
            for done, sums in self._sums(None, values, groups):
                words = None if noise is None else noise[done]
                self._update_slots(rows, step, slots[done], sums, words, distinct)

    def update_all(self, update: Update, values: Floats) -> None:
        rows = cast(CudaRows, update.rows)
        rows.check_dense(update.step.rule, len(values))
        with self._gpu.exclusive():
            for first, part in self._dense_pieces(rows, len(values)):
                sent = self._staging.send(values[part])
                self._update(rows, update.step, (0, first, 0, 0), sent, 0, len(values[part]))

    def diverged(self) -> bool:
        with self._staging.call():
            self._alarm.fetch()
        return self._alarm.take()

    def dedup(self, ids: Ints, values: Floats, mean: bool) -> tuple[Ints, Floats]:
        # Adding the rows takes the host no longer than copying them for the GPU would.
        return self._host.dedup(ids, values, mean)

    def square_sums(self, values: Floats) -> Doubles:
        width = values.shape[1]
        segments = np.empty((len(values), -(-width // _SEGMENT)))
        with self._staging.call():
            for piece in self._staging.pieces(len(values), width):
                self._square_sums(self._staging.send(values[piece]), width, segments[piece])
        sums: Doubles = segments.sum(axis=1)
        return sums

    def weight_square_sum(self, source: Rows, count: int) -> float:
        rows, found = cast(CudaRows, source), []
        with self._staging.call():
            for first, part in self._dense_pieces(rows, count):
                size = part.stop - part.start
                found.append(np.empty((1, -(-size // _SEGMENT))))
                self._square_sums(rows.stage(WEIGHTS, 0, first, size), size, found[-1])
        return float(sum(segments.sum() for segments in found))

    def _sums(
        self, rows: CudaRows | None, values: Floats, groups: Groups
    ) -> Iterator[tuple[slice, int]]:
        """Forms the sums in pieces. Yields the groups that each one ends, and their sums' address.

        With `rows`, the members are as for `pool`; without, they are positions in `values`.
        """
        staging, width = self._staging, values.shape[1]
        kernel = self._kernels.pool_rows if rows else self._kernels.sum_groups
        table = (*rows.layout, int(rows.is_bfloat16)) if rows else ()
        carried = np.empty(width, np.float32)
        for piece, first, own in staging.group_pieces(groups.bounds, values):
            earlier = divisors = 0
            if own[0] < piece.start:
                staging.drain()
                earlier = staging.send(carried)
            staged, members = _needed(values, groups.members[piece], pooling=rows is not None)
            starts = own - piece.start
            starts[0], starts[-1] = 0, len(members)
            sent = [staging.send(staged), staging.send(members)]
            sent.append(0 if groups.weights is None else staging.send(groups.weights[piece]))
            sent.append(staging.send(starts))
            if groups.mean:
                sizes = np.where(own[1:] <= piece.stop, np.diff(own), 1)
                divisors = staging.send(sizes.astype(np.float32))
            count = (len(own) - 1) * width
            sums = staging.space(4 * count)
            staging.launch(kernel, count, *table, *sent, divisors, earlier, width, count, sums)
            ended = len(own) - 1
            if own[-1] > piece.stop:
                ended -= 1
                staging.receive(sums + 4 * ended * width, carried)
            if ended:
                yield slice(first, first + ended), sums

    def _update_slots(
        self,
        rows: CudaRows,
        step: Step,
        slots: Ints,
        values: int,
        noise: Ints | None,
        distinct: bool,
    ) -> None:
        """Launch one piece of an update, whose gradients are on the GPU at `values`."""
        send, runs, order, starts = self._staging.send, len(slots), 0, 0
        if not distinct:
            bounds, positions, _, _ = grouping.occurrences(slots)
            runs, order, starts = len(bounds) - 1, send(positions), send(bounds)
        words = send(noise) if rows.is_bfloat16 and noise is not None else 0
        threads = runs * (rows.width if trace(step.rule).elementwise else WARP)
        self._update(rows, step, (send(slots), 0, order, starts), values, words, threads)

    def _square_sums(self, values: int, width: int, out: Doubles) -> None:
        found = self._staging.space(out.nbytes)
        arguments = values, width, out.shape[1], _SEGMENT, out.size, found
        self._staging.launch(self._kernels.square_sums, WARP * out.size, *arguments)
        self._staging.receive(found, out)

    def _dense_pieces(self, rows: CudaRows, count: int) -> Iterator[tuple[int, slice]]:
        """The first row of each piece of the first `count` weights, and its place among them."""
        width = rows.width
        for piece in self._staging.pieces(-(-count // max(width, 1)), width):
            yield piece.start, slice(piece.start * width, min(piece.stop * width, count))

    def _kernel(self, step: Step) -> Any:
        return self._gpu.kernel(update_source(step.rule), "update")

    def _update(
        self,
        rows: CudaRows,
        step: Step,
        where: tuple[int, int, int, int],
        values: int,
        noise: int,
        threads: int,
    ) -> None:
        offsets = [rows.offsets[column] for column in step.rule.state]
        arguments = (
            *rows.layout,
            rows.width,
            *where,
            values,
            noise,
            self._alarm.address,
            threads,
            *offsets,
        )
        self._staging.launch(self._kernel(step), threads, *arguments, *step.coefficients.values())


def _needed(values: Floats, members: Ints, pooling: bool) -> tuple[Floats, Ints]:
    """Keep at most one row of `values` for each member, and renumber the members to match."""
    if len(values) <= len(members):
        return values, members
    if not pooling:
        used, places = grouping.distinct(members)
        return values.take(used, axis=0), places
    staged, renumbered = members < 0, members.copy()
    used, places = grouping.distinct(-1 - members[staged])
    renumbered[staged] = -1 - places
    return values.take(used, axis=0), renumbered
