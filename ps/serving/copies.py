"""A follower's copy of one table or parameter, and what it still has to read of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np

from ps.arrays import NO_INTS, Floats, Ints
from ps.client.changes import Changed
from ps.client.scanning import RowReader, ScanCursor
from ps.kernels import grouping
from ps.kernels.backend import WEIGHTS
from ps.layout import BUCKETS, Layout
from ps.protocol.catalog import Entry
from ps.serving.live_table import LiveTable
from ps.serving.model import Model, Served
from ps.storage.checkpoint.loaded import Loaded, LoadedParameter
from ps.tables import listing

BATCH_BYTES = 1 << 20  # A shard is asked for about so much at once, which a push may wait for.
MERGED_IDS = 1 << 20  # So many ids may gather before their repeats are removed.


class Copy(ABC):
    """What the two kinds share: the ids whose rows have changed, and the step count.

    Changes are `note`d at any time. `begin_round` makes those so far `due`, to be read again.
    """

    def __init__(self, entry: Entry, cluster: str, store: Loaded) -> None:
        self.entry = entry
        self.served = Served(entry.spec, f"{cluster} {entry.created} {entry.restored}", store)
        self.due = NO_INTS
        self._noted: list[Ints] = []
        self._until_merge = MERGED_IDS  # So many more ids may be noted before repeats are removed.
        self.steps: dict[int, int] = {}  # Each holder's step count. It is empty after a gap.
        self.due_step: int | None = None  # The step count that it has once `due` has been read.

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether it lacks nothing but noted changes."""

    def is_of(self, entry: Entry | None) -> bool:
        """Whether these are still the rows of the name that has this entry."""
        return entry is not None and entry.serials == self.entry.serials

    def shards(self, layout: Layout) -> list[int]:
        """Returns those that hold any of it, and so count its steps."""
        entry = self.entry
        holders = entry.holders(layout)
        return [s for s in holders if entry.spec.is_table or range(*entry.span(layout, s))]

    def note(self, change: Changed) -> None:
        if change.shard in self.steps:
            self.steps[change.shard] = change.step
        if change.ids is not None:
            self._noted.append(change.ids)
            self._until_merge -= len(change.ids)
            if self._until_merge < 0:
                self._noted = [grouping.distinct(np.concatenate(self._noted)).ids]
                self._until_merge = max(len(self._noted[0]), MERGED_IDS)

    def note_gap(self, buckets: Iterable[int]) -> None:
        """Anything in these buckets may have changed, and any row of a parameter."""
        self.steps = {}

    def begin_round(self) -> None:
        if self._noted:
            self.due = grouping.distinct(np.concatenate([self.due, *self._noted])).ids
            self._noted, self._until_merge = [], MERGED_IDS
        self.due_step = min(self.steps.values(), default=None)


class TableCopy(Copy):
    """It reads all of a table as a scan does, and in place, so it can be served meanwhile."""

    def __init__(self, entry: Entry, cluster: str, dtype: str, model: Model) -> None:
        self._table = LiveTable(entry.spec, dtype, model.lock)
        super().__init__(entry, cluster, self._table)
        self._cursor = ScanCursor.before(range(BUCKETS))
        self._listed = NO_INTS  # The cursor has passed these ids, which have yet to be read.

    @property
    def is_complete(self) -> bool:
        return not (self._cursor.buckets or len(self._listed))

    def note_gap(self, buckets: Iterable[int]) -> None:
        super().note_gap(buckets)
        self._cursor = ScanCursor.before([*self._cursor.buckets, *buckets])

    def read_due(self, reader: RowReader, layout: Layout) -> None:
        """Reads one batch of the changed rows."""
        self.due = self._read(reader, self.due, layout.shards)

    def copy_more(self, reader: RowReader) -> None:
        """Takes one step toward `is_complete`."""
        if len(self._listed):
            self._listed = self._read(reader, self._listed, 1)
            return
        page = reader.list_next(self.entry, self._cursor)
        # The rows that are here already are read too, which finds those that have gone.
        own = listing.pieces(self._table, nullcontext, page.buckets, page.first, page.last)
        self._listed = grouping.distinct(np.concatenate([page.ids, *own])).ids
        self._cursor = self._cursor.after(page)

    def _read(self, reader: RowReader, ids: Ints, shards: int) -> Ints:
        """Reads the first of the ids, which lie on so many shards, and returns the rest."""
        width = self.entry.spec.width
        count = shards * max(BATCH_BYTES // (4 * width + 8), 1)
        for places, stored, values in reader.read(self.entry, ids[:count], [WEIGHTS]):
            own = ids[places]
            if not stored.all():
                self._table.remove(own[~stored])
                own = own[stored]
            self._table.write(own, values.reshape(-1, width))
        return ids[count:] if count < len(ids) else NO_INTS


class ParameterCopy(Copy):
    """The follower pulls what is due of all its parameters, and then each can `take` its own."""

    def __init__(self, entry: Entry, cluster: str) -> None:
        self._values = np.empty((entry.spec.rows, entry.spec.width), np.float32)
        super().__init__(entry, cluster, LoadedParameter(entry.spec, [self._values]))
        self.all_due = True  # This round reads all its rows, and not only those that are `due`.
        self._all_noted = False  # The next round does.
        # These two say the same of a gap, after which it is not complete until it has been read.
        self._gap_due, self._gap_noted = True, False

    @property
    def is_complete(self) -> bool:
        return not (self._gap_due or self._gap_noted)

    def note(self, change: Changed) -> None:
        super().note(change)
        self._all_noted |= change.ids is None

    def note_gap(self, buckets: Iterable[int]) -> None:
        super().note_gap(buckets)
        self._all_noted = self._gap_noted = True

    def begin_round(self) -> None:
        super().begin_round()
        self.all_due |= self._all_noted
        self._gap_due |= self._gap_noted
        self._all_noted = self._gap_noted = False

    def take(self, ids: Ints | None, values: Floats) -> None:
        """Overwrites rows, or with None all. The model must be locked for writing."""
        values = values.reshape(-1, self.entry.spec.width)
        if ids is None:
            self._values, self.served.store = values, LoadedParameter(self.entry.spec, [values])
            self.all_due = self._gap_due = False
        else:
            self._values[ids] = values
        self.due = NO_INTS
