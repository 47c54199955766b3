"""The reference backend: it calls each rule as it is written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from ps.arrays import Doubles, Floats, Ints
from ps.kernels import bfloat16
from ps.kernels.backend import WEIGHTS, Groups, Rows, Update
from ps.kernels.columns import HostRows, parts
from ps.optim.step import Step

_VALUES_AT_ONCE = 1 << 20


class NumpyBackend:
    """A `Backend` in plain numpy. It is slow, and the others must give its results."""

    name = "numpy"

    def __init__(self) -> None:
        self._diverged = False

    def rows(self, columns: Mapping[str, int], dtype: str = "float32") -> Rows:
        return HostRows(columns, dtype)

    def gather(self, sources: Sequence[Rows], counts: Ints, slots: Ints, out: Floats) -> None:
        for source, own, block in parts(cast("Sequence[HostRows]", sources), counts, out):
            present = slots[own] >= 0
            block[present] = source.read(WEIGHTS, slots[own][present])

    def gather_all(self, source: Rows, out: Floats) -> None:
        out[:] = cast(HostRows, source).first_weights(len(out))

    def update(
        self,
        updates: Sequence[Update],
        counts: Ints,
        slots: Ints,
        values: Floats,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        targets = [cast(HostRows, update.rows) for update in updates]
        work = list(parts(targets, counts, values))
        for rows, (_, step) in zip(targets, updates, strict=True):
            rows.check_update(step.rule, noise is not None)
        for (_, step), (rows, own, gradients) in zip(updates, work, strict=True):
            for batch in _occurrences(slots[own], distinct):
                chosen = slots[own][batch]
                before = [rows.read(column, chosen) for column in (WEIGHTS, *step.rule.state)]
                weights, *state = _run(step, before, gradients[batch])
                self._diverged |= not np.isfinite(weights).all()
                if rows.is_bfloat16 and noise is not None:
                    weights = bfloat16.widen(bfloat16.round_stochastic(weights, noise[own][batch]))
                for column, new in zip((WEIGHTS, *step.rule.state), (weights, *state), strict=True):
                    rows.write(column, chosen, new)

    def pool(self, source: Rows, groups: Groups, others: Floats, out: Floats) -> None:
        def read(members: Ints) -> Floats:
            rows, stored = np.empty((len(members), out.shape[1]), np.float32), members >= 0
            rows[stored] = source.read(WEIGHTS, members[stored])
            rows[~stored] = others[-1 - members[~stored]]
            return rows

        out[:] = _sums(read, groups, out.shape[1])

    def sum_groups(self, values: Floats, groups: Groups) -> Floats:
        return _sums(values.__getitem__, groups, values.shape[1])

    def update_groups(
        self,
        update: Update,
        slots: Ints,
        values: Floats,
        groups: Groups,
        noise: Ints | None = None,
        distinct: bool = True,
    ) -> None:
        most = max(_VALUES_AT_ONCE // values.shape[1], 1)
        for start in range(0, len(slots), most):
            own = slice(start, min(start + most, len(slots)))
            sums = self.sum_groups(values, groups.part(own.start, own.stop))
            words = None if noise is None else noise[own]
            self.update([update], np.array([len(sums)]), slots[own], sums.ravel(), words, distinct)

    def update_all(self, update: Update, values: Floats) -> None:
        rows, step = cast(HostRows, update.rows), update.step
        rows.check_dense(step.rule, len(values))
        columns = (WEIGHTS, *step.rule.state)
        flat = [rows.arrays[column].reshape(-1)[: len(values)] for column in columns]
        for old, new in zip(flat, _run(step, flat, values), strict=True):
            old[:] = new
        self._diverged |= not np.isfinite(flat[0]).all()

    def diverged(self) -> bool:
        diverged, self._diverged = self._diverged, False
        return diverged

    def dedup(self, ids: Ints, values: Floats, mean: bool) -> tuple[Ints, Floats]:
        _, first, inverse, counts = np.unique(
            ids, return_index=True, return_inverse=True, return_counts=True
        )
        sums = values[first]
        later = np.ones(len(ids), bool)
        later[first] = False
        with np.errstate(all="ignore"):
            np.add.at(sums, inverse[later], values[later])
            if mean:
                sums /= counts.astype(np.float32)[:, None]
        order = np.argsort(first)
        return ids[first[order]], sums[order]

    def square_sums(self, values: Floats) -> Doubles:
        sums: Doubles = np.square(values, dtype=np.float64).sum(axis=1)
        return sums

    def weight_square_sum(self, source: Rows, count: int) -> float:
        return float(self.square_sums(cast(HostRows, source).first_weights(count)[None])[0])


def _sums(read: Callable[[Ints], Floats], groups: Groups, width: int) -> Floats:
    sizes = np.diff(groups.bounds)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    # Adding to minus zero changes no bit of a first term.
    sums = np.full((len(sizes), width), -0.0, np.float32)
    most = max(_VALUES_AT_ONCE // width, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(owners), most):
            own = slice(start, start + most)
            terms = read(groups.members[own])
            if groups.weights is not None:
                terms *= groups.weights[own, None]
            np.add.at(sums, owners[own], terms)
        if groups.mean:
            sums /= sizes.astype(np.float32)[:, None]
    return sums


def _run(step: Step, columns: list[Floats], gradients: Floats) -> tuple[Floats, ...]:
    # A rule computes both sides of each `where`, and the side it drops may divide by zero.
    with np.errstate(all="ignore"):
        return step.rule.formula(columns[0], gradients, *columns[1:], **step.coefficients)


def _occurrences(slots: Ints, distinct: bool) -> Iterator[Ints]:
    """Yield the positions of the first occurrence of every slot, then of the second, and so on."""
    waiting = np.flatnonzero(slots >= 0)
    while not distinct and len(waiting):
        _, first = np.unique(slots[waiting], return_index=True)
        yield waiting[first]
        waiting = np.delete(waiting, first)
    if len(waiting):
        yield waiting
