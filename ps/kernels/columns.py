"""What the backends' `Rows` share, and rows in host memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.kernels import bfloat16
from ps.kernels.backend import WEIGHTS, Groups
from ps.kernels.trace import trace
from ps.kernels.unsafe.arena import Arena
from ps.optim.step import Rule


class Columns:
    """The shape of a `Rows`."""

    def __init__(self, columns: Mapping[str, int], dtype: str) -> None:
        self.columns = dict(columns)
        self.width = self.columns[WEIGHTS]
        self.halved = {"float32": False, "bfloat16": True}[dtype]
        self.capacity = 0
        self.row_bytes = sum(map(self.column_bytes, self.columns))

    def is_halved(self, column: str) -> bool:
        return self.halved and column == WEIGHTS

    def column_bytes(self, column: str) -> int:
        """The bytes that one row has in that column."""
        return self.columns[column] * (2 if self.is_halved(column) else 4)

    def listed(self, slots: Ints | slice) -> Ints:
        return np.arange(*slots.indices(self.capacity)) if isinstance(slots, slice) else slots

    def check_update(self, rule: Rule, noisy: bool) -> None:
        """Guards the compiled kernels, which take the rule's word for each column's width."""
        if self.halved and not noisy:
            raise ValueError("bfloat16 rows take only updates with noise")
        for column in rule.state:
            if self.columns.get(column) != (1 if column in rule.per_row else self.width):
                raise ValueError(f"these rows have no column {column!r} that fits {rule.name}")

    def check_groups(self, slots: Ints, values: Floats, groups: Groups) -> None:
        """Guards `update_groups`, whose kernels take the rows' word for the values' width."""
        if values.shape[1] != self.width or len(groups.bounds) != len(slots) + 1:
            raise ValueError(f"{len(slots)} slots do not fit these groups of {values.shape}")

    def check_dense(self, rule: Rule, count: int) -> None:
        """Guards `update_all`, whose kernels see neither rows nor bounds."""
        self.check_update(rule, noisy=False)
        if not trace(rule).elementwise or count > self.capacity * self.width:
            raise ValueError(f"{rule.name} cannot run densely on {count} of these weights")


Stored = TypeVar("Stored", bound=Columns)


def parts(
    sources: Sequence[Stored], counts: Ints, flat: Floats
) -> Iterator[tuple[Stored, slice, Floats]]:
    """Each source of a call, its part of the slots, and its part of `flat` as rows."""
    row = at = 0
    for source, count in zip(sources, counts.tolist(), strict=True):
        size = count * source.width
        yield source, slice(row, row + count), flat[at : at + size].reshape(count, source.width)
        row, at = row + count, at + size


class HostRows(Columns):
    """Each column in an arena of its own, so that dense updates stream through memory."""

    def __init__(self, columns: Mapping[str, int], dtype: str) -> None:
        super().__init__(columns, dtype)
        self.arenas = {column: Arena() for column in self.columns}
        self.arrays: dict[str, NDArray[Any]] = {}
        self.resize(0)

    def resize(self, capacity: int) -> None:
        self.arrays.clear()  # a view would pin its arena, which would then be copied
        try:
            self._resize_arenas(capacity)
            self.capacity = capacity
        except MemoryError:
            self._resize_arenas(self.capacity)
            raise
        finally:
            for column, width in self.columns.items():
                kind = np.uint16 if self.is_halved(column) else np.float32
                used = self.arenas[column].bytes[: self.capacity * self.column_bytes(column)]
                self.arrays[column] = used.view(kind).reshape(self.capacity, width)

    def _resize_arenas(self, capacity: int) -> None:
        for column, arena in self.arenas.items():
            arena.resize(capacity * self.column_bytes(column))

    def read(self, column: str, slots: Ints | slice) -> Floats:
        array = self.arrays[column]
        found = array[slots].copy() if isinstance(slots, slice) else array.take(slots, axis=0)
        return bfloat16.widen(found) if self.is_halved(column) else found

    def write(self, column: str, slots: Ints | slice, values: Floats | float) -> None:
        stored = bfloat16.round_nearest(values) if self.is_halved(column) else values
        self.arrays[column][slots] = stored

    def blend(self, column: str, slots: Ints | slice, keep: Floats | float) -> None:
        kept, weights = np.asarray(keep, np.float32).reshape(-1, 1), self.read(WEIGHTS, slots)
        with np.errstate(all="ignore"):
            blended = kept * self.read(column, slots) + (1 - kept) * weights
        # Where nothing is kept the column may not have been written yet.
        self.write(column, slots, np.where(kept == 0, weights, blended))

    def first_weights(self, count: int) -> Floats:
        """Flat; a view unless they have to be widened."""
        stored = self.arrays[WEIGHTS].reshape(-1)[:count]
        return bfloat16.widen(stored) if self.halved else stored
