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
    """The widths and types of the columns of a `Rows`, and the checks that depend on them."""

    def __init__(self, columns: Mapping[str, int], dtype: str) -> None:
        self.columns = dict(columns)
        self.width = self.columns[WEIGHTS]
        self.is_bfloat16 = {"float32": False, "bfloat16": True}[dtype]
        self.capacity = 0
        self.row_bytes = sum(map(self.column_bytes, self.columns))

    def holds_bfloat16(self, column: str) -> bool:
        return self.is_bfloat16 and column == WEIGHTS

    def column_bytes(self, column: str) -> int:
        """The bytes that one row has in that column."""
        return self.columns[column] * (2 if self.holds_bfloat16(column) else 4)

    def listed(self, slots: Ints | slice) -> Ints:
        """The slots as an array."""
        return np.arange(*slots.indices(self.capacity)) if isinstance(slots, slice) else slots

    def check_update(self, rule: Rule, noisy: bool) -> None:
        """Raise unless the rule fits these columns, since its kernels do not check their widths."""
        if self.is_bfloat16 and not noisy:
            raise ValueError("bfloat16 rows take only updates with noise")
        for column in rule.state:
            if self.columns.get(column) != (1 if column in rule.per_row else self.width):
                raise ValueError(f"these rows have no column {column!r} that fits {rule.name}")

    def check_groups(self, slots: Ints, values: Floats, groups: Groups) -> None:
        """Raise unless the arguments of `update_groups` fit, since its kernels do not check."""
        if values.shape[1] != self.width or len(groups.bounds) != len(slots) + 1:
            raise ValueError(f"{len(slots)} slots do not fit these groups of {values.shape}")

    def check_dense(self, rule: Rule, count: int) -> None:
        """Raise unless `update_all` may run, since its kernels see neither rows nor bounds."""
        self.check_update(rule, noisy=False)
        if not trace(rule).elementwise or count > self.capacity * self.width:
            raise ValueError(f"{rule.name} cannot run densely on {count} of these weights")


Stored = TypeVar("Stored", bound=Columns)


def parts(
    sources: Sequence[Stored], counts: Ints, flat: Floats
) -> Iterator[tuple[Stored, slice, Floats]]:
    """Yield each source of a call, its part of the slots, and its part of `flat` as rows."""
    row = at = 0
    for source, count in zip(sources, counts.tolist(), strict=True):
        size = count * source.width
        yield source, slice(row, row + count), flat[at : at + size].reshape(count, source.width)
        row, at = row + count, at + size


class HostRows(Columns):
    """Rows in host memory. Each column is an array of its own, so that dense updates stream."""

    def __init__(self, columns: Mapping[str, int], dtype: str) -> None:
        super().__init__(columns, dtype)
        self.arenas = {column: Arena() for column in self.columns}
        self.arrays: dict[str, NDArray[Any]] = {}
        self.resize(0)

    def resize(self, capacity: int) -> None:
        self.arrays.clear()  # A view would pin its arena, which would then be copied.
        try:
            self._resize_arenas(capacity)
            self.capacity = capacity
        except MemoryError:
            self._resize_arenas(self.capacity)
            raise
        finally:
            for column, width in self.columns.items():
                kind = np.uint16 if self.holds_bfloat16(column) else np.float32
                used = self.arenas[column].bytes[: self.capacity * self.column_bytes(column)]
                self.arrays[column] = used.view(kind).reshape(self.capacity, width)

    def _resize_arenas(self, capacity: int) -> None:
        for column, arena in self.arenas.items():
            arena.resize(capacity * self.column_bytes(column))

    def read(self, column: str, slots: Ints | slice) -> Floats:
        array = self.arrays[column]
        found = array[slots].copy() if isinstance(slots, slice) else array.take(slots, axis=0)
        return bfloat16.widen(found) if self.holds_bfloat16(column) else found

    def write(self, column: str, slots: Ints | slice, values: Floats | float) -> None:
        stored = bfloat16.round_nearest(values) if self.holds_bfloat16(column) else values
        self.arrays[column][slots] = stored

    def move(self, sources: Ints, targets: Ints) -> None:
        for array in self.arrays.values():
            array[targets] = array[sources]

    def blend(self, column: str, slots: Ints | slice, keep: Floats | float) -> None:
        kept, weights = np.asarray(keep, np.float32).reshape(-1, 1), self.read(WEIGHTS, slots)
        with np.errstate(all="ignore"):
            blended = kept * self.read(column, slots) + (1 - kept) * weights
        # Where nothing is kept the column may not have been written yet.
        self.write(column, slots, np.where(kept == 0, weights, blended))

    def first_weights(self, count: int) -> Floats:
        """The first `count` weights, flat. The result is a view unless they are bfloat16."""
        if count > self.capacity * self.width:
            raise ValueError(f"these rows have fewer than {count:,} weights")
        stored = self.arrays[WEIGHTS].reshape(-1)[:count]
        return bfloat16.widen(stored) if self.is_bfloat16 else stored
