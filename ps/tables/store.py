"""The interface that an embedding table and a dense slice share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.kernels.backend import WEIGHTS, Rows
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.index_set import RowRange
from ps.kernels.initial import initial_rows
from ps.kernels.wire import exceeds
from ps.layout import Layout
from ps.optim.step import Step
from ps.protocol.catalog import Entry, Progress, StoreRecord
from ps.protocol.spec import Spec
from ps.storage.chunks import Chunk
from ps.tables.admission import Admission
from ps.tables.context import StoreContext
from ps.tables.cursor import TableCursor
from ps.tables.divergence import NonFiniteRows

RECORD_BYTES = 16  # In a chunk, a table's row has its id and its tag beside it.
MOVE_BYTES = 8 << 20  # One shard hands its rows to another in batches of about this size.
COPY_BYTES = 4 << 20  # Rows are made or copied so many bytes at a time, which bounds the memory.
_FILE_BYTES = 8 << 10  # This covers a store's description, and the rounding up to a disk block.

_log = logging.getLogger(__name__)


class PreparedEdit(NamedTuple):
    """Another spec for a store, with all the memory that taking it up needs."""

    spec: Spec
    reset_state: bool
    rows: Rows  # These are the store's own, unless the spec has other columns.
    admission: Admission | None = None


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
        self.started, self.averaged, self.shrunk = 0, 0, -1  # `Progress` explains these.
        self._on_slots_changed: Callable[[], None] = lambda: None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def own_rows(self) -> int:
        """Its rows without those that a move is bringing, or has left behind."""
        return len(self)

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
        if self.sparse is None or not self.spec.dormant:  # Dormant state stays of its own kind.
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
            max(self.step - self.started, 1),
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
    def assign(self, ids: Ints, slots: Ints, values: Floats, reset_state: bool) -> None:
        """Overwrites the weights of distinct rows, and may start their other columns afresh."""

    def delete(self, slots: Ints) -> None:
        """Removes rows of a table. Slots may repeat, and are negative for ids that have none."""
        raise NotImplementedError

    def assign_all(self, values: Floats, reset_state: bool) -> None:
        """Overwrites all the weights of a store that a request names whole."""
        self.rows.write(WEIGHTS, slice(0, len(self)), values.reshape(len(self), -1))
        self.check_finite(slice(0, len(self)))
        if reset_state:
            self._reset_columns(slice(0, len(self)), self.spec.columns)
            if optimizer := self.spec.state_optimizer:
                self.total = optimizer.initial_sum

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
        return Progress(
            self.step, self.total, self.sparse, self.started, self.averaged, self.shrunk
        )

    def resume(self, progress: Progress) -> None:
        self.step, self.total, self.sparse = progress.step, progress.sum, progress.sparse
        self.started, self.averaged = progress.started, progress.averaged
        self.shrunk = progress.shrunk

    def describe(self) -> StoreRecord:
        """Returns all that a snapshot must keep of it besides its chunks."""
        return StoreRecord.of(self.entry, len(self), self.progress, self.serial)

    def edit_bytes(self, spec: Spec) -> int:
        """Returns the memory that `prepare_edit` takes. Other columns need a copy of the rows."""
        return 0 if spec.columns == self.spec.columns else len(self) * spec.row_bytes

    def prepare_edit(self, spec: Spec, reset_state: bool) -> PreparedEdit:
        """Changes nothing, and may raise `MemoryError`. No row may be added before `edit`."""
        if spec.columns == self.spec.columns:
            return PreparedEdit(spec, reset_state, self.rows)
        rows = self.context.backend.rows(spec.columns, spec.dtype)
        rows.resize(len(self))
        return PreparedEdit(spec, reset_state, rows)

    def edit(self, edit: PreparedEdit) -> None:
        """Takes up another spec. The columns that the last one had stay, unless they are reset."""
        old, spec, rows = self.spec, edit.spec, self.rows
        afresh = edit.reset_state or not (old.state_optimizer and spec.state_optimizer)
        kept = [WEIGHTS] if afresh else [name for name in spec.columns if name in old.columns]
        if edit.rows is not rows:
            for block in self._blocks():
                for column in kept:
                    edit.rows.write(column, block, rows.read(column, block))
            self.rows = edit.rows
            self.nonfinite.follow(edit.rows)
        self.spec, self.entry = spec, self.entry._replace(spec=spec)
        self._reset_columns(slice(0, len(self)), [c for c in spec.columns if c not in kept])
        if afresh:
            self.started = self.averaged = self.step
            self.total, self.sparse = spec.initial_sum, None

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

    def check_chunk(self, chunk: Chunk) -> None:
        """Raises `ValueError` unless `load` can take the chunk."""
        spec, rows = self.spec, chunk.rows
        shapes: dict[str, tuple[str, tuple[int, ...]]] = {"ids": ("int64", (rows,))}
        if chunk.kind not in (("rows", "deleted") if spec.is_table else ("range",)):
            raise ValueError(f"{spec.name!r} has no chunks of the kind {chunk.kind!r}")
        if chunk.kind != "deleted":
            shapes = {"start": ("int64", (1,))} if chunk.kind == "range" else shapes
            shapes |= {"tags": ("int64", (rows,))} if chunk.kind == "rows" else {}
            shapes |= {name: ("float32", (rows, width)) for name, width in spec.columns.items()}
        if {key: (t.dtype.name, t.shape) for key, t in chunk.tensors.items()} != shapes:
            raise ValueError(f"its tensors are not those of {spec.name!r}")

    @abstractmethod
    def load(self, chunk: Chunk) -> None:
        """Takes its share of a chunk."""

    @abstractmethod
    def leaving_chunk(
        self, target: Layout, home: int, to: int, position: int
    ) -> tuple[Chunk | None, int]:
        """Returns a chunk of what goes to shard `to` under the target map, and the next position.

        The first position is 0, and a next one of 0 means that there is no more. `home` is where
        the table or parameter lives under that map. This covers what `fixed_chunks` does.
        """

    def end_move(self, home: int) -> None:
        """Takes up its home under the new map."""
        self.entry = self.entry._replace(home=home)

    def _per_move(self, item_bytes: int | None = None) -> int:
        """Returns how many rows, or other items of that size, make one of a move's chunks."""
        return max(MOVE_BYTES // (item_bytes or self.spec.row_bytes + RECORD_BYTES), 1)

    def _load_rows(self, slots: Ints | slice, tensors: dict[str, NDArray[Any]]) -> None:
        for column in self.spec.columns:
            self.rows.write(column, slots, tensors[column])
        self.check_finite(slots, exceeds(tensors[WEIGHTS].ravel(), self.spec.largest_weight))

    def _read_all(self, slots: Ints | slice) -> dict[str, NDArray[Any]]:
        return {column: self.rows.read(column, slots) for column in self.spec.columns}

    def _start_rows(self, slots: slice, weights: Floats) -> None:
        initial = self.spec.initial_state
        for column in self.spec.columns:
            self.rows.write(column, slots, initial.get(column, weights))

    def _reset_columns(self, slots: Ints | slice, columns: Iterable[str]) -> None:
        """Starts state at its initial value and averages at the weights, which stay as they are."""
        for column in columns:
            if column in self.spec.averages:
                self.rows.blend(column, slots, 0.0)
            elif column != WEIGHTS:
                self.rows.write(column, slots, self.spec.initial_state[column])

    def _blocks(self) -> Iterator[slice]:
        count = max(COPY_BYTES // self.spec.row_bytes, 1)
        return (slice(i, min(i + count, len(self))) for i in range(0, len(self), count))
