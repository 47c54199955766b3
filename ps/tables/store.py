"""The interface that an embedding table and a dense slice share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.index_set import RowRange
from ps.kernels.initial import initial_rows
from ps.kernels.wire import exceeds
from ps.layout import Layout
from ps.optim.step import Step
from ps.protocol.catalog import Entry, Progress, StoreRecord
from ps.storage.chunks import Chunk
from ps.tables.context import StoreContext
from ps.tables.cursor import TableCursor
from ps.tables.divergence import NonFiniteRows

RECORD_BYTES = 16  # In a chunk, a table's row has its id and its tag beside it.
_MOVE_BYTES = 8 << 20  # One shard hands its rows to another in chunks of about this size.
_FILE_BYTES = 8 << 10  # This covers a store's description, and the rounding up to a disk block.

_log = logging.getLogger(__name__)


class Store(ABC):
    """What one shard holds of one table or parameter: weights and optimizer state, row by row.

    A *slot* is a row's position in `rows`, and `index` finds it from the row's id.
    """

    index: HashIndex | RowRange
    span: tuple[int, int] = (0, 0)  # The rows of a fixed-shape parameter that are here.
    row_footprint = 0  # The memory that one more row takes, or 0 if there can be no more.
    # Whether `before_update` and `after_update` have work to do even if no row is new.
    has_hooks = False
    evicted = 0  # The rows that this process has evicted.
    longest_growth = 0.0  # The most seconds that making room for new rows has taken at once.

    def __init__(self, context: StoreContext, entry: Entry, serial: int) -> None:
        self.context = context
        self.entry = entry
        self.spec = spec = entry.spec
        self.serial = serial  # The attempt that created it. A later attempt replaces it.
        self.rows = context.backend.rows(spec.columns, spec.dtype)
        self.nonfinite = NonFiniteRows(self.rows, spec.largest_weight)
        self.step = 0
        self.total = spec.initial_sum  # STORM's running sum, and None for other optimizers.
        self.sparse: bool | None = None  # Whether the last gradient was sparse.
        self._on_slots_changed: Callable[[], None] = lambda: None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def bytes(self) -> int:
        """The memory that counts against the shard's limit."""
        return len(self) * self.row_footprint + self.fixed_bytes

    @property
    @abstractmethod
    def fixed_bytes(self) -> int:
        """The part of `bytes` that `fixed_chunks` covers."""

    @property
    def disk_bytes(self) -> int:
        """About the most that its chunks take. On disk, bfloat16 is widened to float32."""
        return len(self) * 4 * sum(self.spec.columns.values()) + _FILE_BYTES

    def notify(self, on_slots_changed: Callable[[], None]) -> None:
        """From now on the store calls that whenever a row gets, changes or loses its slot."""
        self._on_slots_changed = on_slots_changed

    @abstractmethod
    def growth(self, new: int) -> int:
        """Returns the lasting memory that so many new rows would take."""

    def has_room(self, new: int) -> bool:
        """Returns whether `reserve` has nothing to do."""
        return True

    @abstractmethod
    def reserve(self, new: int) -> None:
        """Makes room for so many new rows, or raises `MemoryError` or `LimitError`."""

    def check_kind(self, sparse: bool) -> None:
        """Raises `InvalidError` unless the store can take this kind of gradient now."""
        optimizer = self.spec.check_gradient(sparse)
        if not optimizer.mixes and self.sparse not in (None, sparse):
            had, now = ("dense", "sparse") if sparse else ("sparse", "dense")
            raise InvalidError(
                f"{self.spec.name!r} has had {had} gradients, and {type(optimizer).__name__} keeps "
                f"other state for {now} ones; keep to one kind"
            )

    def begin_step(self, sparse: bool, counts: bool) -> None:
        """Takes note of a gradient. The rest of a push that a move interrupted does not count."""
        self.step += counts
        self.sparse = sparse

    def add_to_total(self, square_sum: float) -> None:
        """Adds a gradient's sum of squares to STORM's running sum."""
        optimizer = self.spec.optimizer
        assert optimizer and self.total is not None
        if optimizer.enabled:
            self.total = optimizer.add_sum(self.total, square_sum)

    def rule(self, lr: float | None, norms: tuple[float, float] | None = None) -> Step | None:
        """Returns the arithmetic of the current step, or None if the optimizer is switched off."""
        spec = self.spec
        assert spec.optimizer and self.sparse is not None
        return spec.optimizer.step(
            max(self.step, 1),
            sparse=self.sparse,
            ndim=spec.ndim,
            lr=lr,
            norms=norms,
            total=self.total,
        )

    @abstractmethod
    def before_update(self, ids: Ints, slots: Ints) -> None:
        """Makes the rows ready for their gradients, after `begin_step`. It may change `slots`."""

    @abstractmethod
    def after_update(self, ids: Ints) -> None:
        """Does what follows a write to the rows with these ids."""

    @abstractmethod
    def assign(self, ids: Ints, slots: Ints, values: Floats) -> None:
        """Overwrites the weights of distinct rows."""

    def assign_all(self, values: Floats) -> None:
        """Overwrites all the weights of a store that a request names whole."""
        self.rows.write(WEIGHTS, slice(0, len(self)), values.reshape(len(self), -1))
        self.check_finite(slice(0, len(self)))

    @abstractmethod
    def fill(self, first: int, ids: Ints, values: Floats, last: bool) -> None:
        """Takes one piece of its first value, for which room has been reserved.

        A table's rows are named by `ids`, and those of a parameter are consecutive from `first`.
        """

    def check_finite(self, slots: Ints | slice, suspect: bool = False) -> None:
        """Recounts rows that have been written. Unless `suspect`, their new weights are finite."""
        if suspect or self.nonfinite.count:
            before = self.nonfinite.count
            self.nonfinite.check(slots)
            if self.nonfinite.count and not before:
                self.context.note_divergence()
                _log.warning("%r has weights that are NaN or infinite", self.spec.name)

    @abstractmethod
    def read(self, column: str, ids: Ints, slots: Ints) -> Floats:
        """Returns one column of these rows, as it stands at the current step."""

    def initial(self, ids: Ints) -> Floats:
        """Returns the weights that these ids have for as long as they have no row."""
        spec = self.spec
        return initial_rows(spec.init, spec.key, ids, spec.width, spec.dtype)

    @abstractmethod
    def fill_initial(self, ids: Ints, slots: Ints, out: Floats) -> None:
        """Puts the initial weights into `out` for each id that has no slot."""

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.total, self.sparse)

    def resume(self, progress: Progress) -> None:
        self.step, self.total, self.sparse = progress.step, progress.sum, progress.sparse

    def describe(self) -> StoreRecord:
        """Returns all that a snapshot must keep of it besides its chunks."""
        home = self.entry.home
        return StoreRecord(
            self.spec, home, len(self), self.step, self.total, self.sparse, self.serial
        )

    @abstractmethod
    def open_cursor(self) -> TableCursor | None:
        """Starts to copy rows on write, for a snapshot. None means that all are `fixed_chunks`."""

    @abstractmethod
    def fixed_chunks(self, rows: int) -> Iterator[Chunk]:
        """Yields what is not copied on write, and so must stand still while a snapshot reads it.

        Each chunk is about as large as so many rows.
        """

    @abstractmethod
    def share_of(self, chunk: Chunk) -> Chunk | None:
        """Returns the part of a chunk that belongs here, if any does."""

    @abstractmethod
    def load(self, chunk: Chunk) -> None:
        """Takes its share of a chunk."""

    @abstractmethod
    def begin_move(self, target: Layout) -> None:
        """Lets `load` take what this shard will own under the target map too."""

    @abstractmethod
    def leaving_chunk(
        self, target: Layout, home: int, to: int, position: int
    ) -> tuple[Chunk | None, int]:
        """Returns a chunk of what goes to shard `to` under the target map, and the next position.

        The first position is 0, and a next one of 0 means that there is no more. `home` is where
        the table or parameter lives under that map.
        """

    def end_move(self, home: int) -> None:
        """Gives up whatever the shard does not own under the map that it has just taken up."""
        self.entry = self.entry._replace(home=home)

    def _per_move(self, item_bytes: int | None = None) -> int:
        """Returns how many rows, or other items of that size, make one of a move's chunks."""
        return max(_MOVE_BYTES // (item_bytes or self.spec.row_bytes + RECORD_BYTES), 1)

    def _load_rows(self, slots: Ints | slice, tensors: dict[str, NDArray[Any]]) -> None:
        for column in self.spec.columns:
            self.rows.write(column, slots, tensors[column])
        self.check_finite(slots, exceeds(tensors[WEIGHTS].ravel(), self.spec.largest_weight))

    def _read_all(self, slots: Ints | slice) -> dict[str, NDArray[Any]]:
        return {column: self.rows.read(column, slots) for column in self.spec.columns}

    def _start_rows(self, slots: slice, weights: Floats) -> None:
        for column in self.spec.columns:
            like_weights = column == WEIGHTS or column in self.spec.averages
            self.rows.write(column, slots, weights if like_weights else 0.0)
