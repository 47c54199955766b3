"""What a shard holds of one table or parameter."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.kernels.backend import WEIGHTS, Backend
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.index_set import RowRange
from ps.kernels.wire import exceeds
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.storage.chunks import Chunk
from ps.tables.divergence import NonFiniteRows

_log = logging.getLogger(__name__)


class Context:
    """What all the stores of a shard share."""

    def __init__(self, backend: Backend, shard: int, layout: Layout) -> None:
        self.backend = backend
        self.shard = shard
        self.era = 0  # of the latest checkpoint that was begun
        self.generation = 0  # rises whenever any row gets, changes or loses its slot
        self.evicted = 0
        self.diverged = False  # Some store has, or has had, weights that are not finite.
        self.longest_growth = 0.0  # seconds
        self.set_layout(layout)

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        self.generation += 1
        self.owned: NDArray[np.bool_] = layout.owner_array == self.shard
        self.buckets = int(self.owned.sum())


class Store(ABC):
    index: HashIndex | RowRange
    hooks: bool  # whether `before_update` and `after_update` have work even if no row is new

    def __init__(self, context: Context, entry: Entry, serial: int) -> None:
        self.context = context
        self.entry = entry
        self.spec = spec = entry.spec
        self.serial = serial  # of the attempt that created it; a later attempt replaces it
        self.rows = context.backend.rows(spec.columns, spec.dtype)
        self.nonfinite = NonFiniteRows(self.rows, spec.largest_weight)
        self.step = 0
        self.total = spec.initial_sum
        self.sparse: bool | None = None  # the kind of the last gradient

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def bytes(self) -> int: ...

    @property
    @abstractmethod
    def fixed_bytes(self) -> int:
        """Of `fixed_chunks`."""

    @abstractmethod
    def before_update(self, ids: Ints, slots: Ints) -> None:
        """Called with `step` already advanced. May change `slots`."""

    @abstractmethod
    def after_update(self, ids: Ints) -> None: ...

    @abstractmethod
    def assign(self, ids: Ints, slots: Ints, values: Floats) -> None:
        """Overwrite the weights of distinct rows."""

    @abstractmethod
    def read(self, column: str, ids: Ints, slots: Ints) -> Floats: ...

    @abstractmethod
    def share_of(self, chunk: Chunk) -> Chunk | None:
        """The part of a chunk that belongs here, if any does."""

    @abstractmethod
    def load(self, chunk: Chunk) -> None:
        """Take its share of a chunk."""

    @abstractmethod
    def fixed_chunks(self, rows: int) -> Iterator[Chunk]:
        """What is not copied on write, and so must stand still while it is saved."""

    def check_kind(self, sparse: bool) -> None:
        optimizer = self.spec.check_gradient(sparse)
        if not optimizer.mixes and self.sparse not in (None, sparse):
            had, now = ("dense", "sparse") if sparse else ("sparse", "dense")
            raise InvalidError(
                f"{self.spec.name!r} has had {had} gradients, and {type(optimizer).__name__} keeps "
                f"other state for {now} ones; keep to one kind"
            )

    def check_finite(self, slots: Ints | slice, suspect: bool = False) -> None:
        """To be called for rows that were written. Unless `suspect`, the new weights are finite."""
        if suspect or self.nonfinite.count:
            before = self.nonfinite.count
            self.nonfinite.check(slots)
            if self.nonfinite.count and not before:
                self.context.diverged = True
                _log.warning("%r has weights that are NaN or infinite", self.spec.name)

    def _load_rows(self, slots: Ints | slice, tensors: dict[str, NDArray[Any]]) -> None:
        for column in self.spec.columns:
            self.rows.write(column, slots, tensors[column])
        self.check_finite(slots, exceeds(tensors[WEIGHTS].ravel(), self.spec.largest_weight))

    def progress(self) -> dict[str, Any]:
        return {"step": self.step, "sum": self.total, "sparse": self.sparse}

    def resume(self, progress: dict[str, Any]) -> None:
        self.step, self.total, self.sparse = progress["step"], progress["sum"], progress["sparse"]

    def _read_all(self, slots: Ints | slice) -> dict[str, NDArray[Any]]:
        return {column: self.rows.read(column, slots) for column in self.spec.columns}

    def _start_rows(self, slots: slice, weights: Floats) -> None:
        for column in self.spec.columns:
            like_weights = column == WEIGHTS or column in self.spec.averages
            self.rows.write(column, slots, weights if like_weights else 0.0)
