"""Keeps a copy of a cluster's weights up to date.

It works in *rounds*. Each asks the shards which ids have changed, reads those rows as they are now,
and then the changed parameters. A row that is read too new is no harm, and one that is gone is
removed, so nothing depends on the order of changes or on reading one only once. Where a shard
cannot tell what has changed, its buckets are read again, a little in each round.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ps.arrays import NO_INTS, Floats, Ints
from ps.client import pieces
from ps.client.changes import Gap
from ps.client.session import Session
from ps.errors import ConflictError, Error, InvalidError, OutOfMemoryError
from ps.kernels.backend import WEIGHTS
from ps.protocol.catalog import unknown_name
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.namespaces import DEFAULT
from ps.serving.copies import Copy, ParameterCopy, TableCopy
from ps.serving.model import Catalog, Model

_DESCRIBE_SECONDS = 1.0  # Rows are followed with no coordinator, so it is not waited for.
_POLL_EVERY = 0.5  # However long the interval, the journals are read before they can run over.
_POLL_SECONDS = 3.0  # A cluster that is silent for so long is reported.

_log = logging.getLogger(__name__)


class Follower:
    """The `Source` that follows a cluster. It owns the session."""

    def __init__(
        self,
        session: Session,
        model: Model,
        clock: Clock,
        *,
        names: Sequence[str] | None = None,
        dtype: str = "float32",
        interval: float = 0.5,
    ) -> None:
        self._session, self._directory, self._model = session, session.directory, model
        self._clock, self._address = clock, session.directory.coordinator.address
        self._interval, self._poll_every = interval, min(interval, _POLL_EVERY)
        self._names, self._dtype = names, dtype
        self.namespaces = {"", session.directory.namespace}
        self._copies: dict[str, Copy] = {}
        self._polled_at = self._round_due_at = 0.0
        # The model has every write that was acknowledged before this time.
        self.caught_up_at: float | None = None
        self._error: str | None = None
        self._gaps = 0

    def start(self) -> None:
        directory = self._directory
        if directory.serving:
            raise InvalidError(f"{self._address} is a model server; follow the cluster itself")
        for name in self._names or ():
            if name not in directory.view.entries:
                raise unknown_name(name, directory.view.entries, directory.namespace)
        if not directory.view.entries:
            _log.warning("the namespace %r is empty so far", directory.namespace or DEFAULT)
        while self._model.catalog is None:
            self._round(self._session.options.timeout)

    def step(self) -> float:
        began = self._clock.monotonic()
        try:
            if began < self._round_due_at:
                self._poll(_POLL_SECONDS)
            elif self._round(_POLL_SECONDS):
                self._round_due_at = began + self._interval
        except Error as error:
            if self._error is None:
                _log.warning("cannot follow %s, and serves what it has: %s", self._address, error)
            self._error = str(error)
            return self._poll_every
        if self._error is not None:
            _log.info("follows %s again", self._address)
        self._error = None
        until = min(self._round_due_at, self._polled_at + _POLL_EVERY)
        return max(until - self._clock.monotonic(), 0.0)

    def status(self) -> dict[str, Any]:
        caught_up_at = self.caught_up_at
        return {
            "following": self._address,
            "lag_seconds": None if caught_up_at is None else self._clock.monotonic() - caught_up_at,
            "copying": [name for name, copy in self._copies.items() if not copy.is_complete],
            "gaps": self._gaps,
            "error": self._error,
        }

    def close(self) -> None:
        self._session.close()

    def _round(self, patience: float) -> bool:
        """Returns whether all the names that it knows of have caught up."""
        began, directory = self._clock.monotonic(), self._directory
        described = directory.refresh(Deadline(self._clock, _DESCRIBE_SECONDS))
        version = None
        try:
            self._poll(patience)
            version = directory.view.layout.version
            self._adopt_catalog()
            for copy in self._copies.values():
                copy.begin_round()
            self._read_tables()
            self._read_parameters()
        except InvalidError:
            if version in (None, directory.view.layout.version):
                raise
            return False  # A name has been dropped, altered or restored meanwhile.
        except MemoryError as error:
            raise OutOfMemoryError(f"this server has no memory for the model ({error})") from None
        self._publish()
        if finished := all(copy.is_complete for copy in self._copies.values()):
            # Only the coordinator can tell that no name has been created.
            self.caught_up_at = began if described else self.caught_up_at
        return finished

    def _poll(self, patience: float) -> None:
        self._polled_at = self._clock.monotonic()
        for change in self._session.changes.poll(Deadline(self._clock, patience)):
            if isinstance(change, Gap):
                if self._copies:
                    self._gaps += 1
                    _log.info("reads the rows of %d buckets again", len(change.buckets))
                for copy in self._copies.values():
                    copy.note_gap(change.buckets)
            elif change.name in self._copies:
                self._copies[change.name].note(change)

    def _poll_if_due(self) -> None:
        """Keeps the journals from running over while a long round reads the last changes."""
        if self._clock.monotonic() - self._polled_at > self._poll_every:
            self._poll(self._session.options.timeout)

    def _adopt_catalog(self) -> None:
        """Starts a copy of each name that is new or restored. Every journal is open by now."""
        view, copies = self._directory.view, {}
        for name, entry in view.entries.items():
            if self._names is None or name in self._names:
                copy = self._copies.get(name)
                if copy is None or not copy.is_of(entry):
                    copy = (
                        TableCopy(entry, view.cluster, self._dtype, self._model)
                        if entry.spec.is_table
                        else ParameterCopy(entry, view.cluster)
                    )
                copy.entry, copies[name] = entry, copy
        self._copies = copies
        for name, copy in copies.items():
            if not copy.steps:
                step = self._session.pull_column(name, NO_INTS, WEIGHTS)[1].step
                copy.steps = dict.fromkeys(copy.shards(view.layout), step)

    def _read_tables(self) -> None:
        """Reads the changed rows, and then copies until the next poll is due."""
        tables = [copy for copy in self._copies.values() if isinstance(copy, TableCopy)]
        for table in tables:
            while len(table.due):
                table.read_due(self._session.rows, self._directory.view.layout)
                self._poll_if_due()
        until = self._clock.monotonic() + self._poll_every
        for table in tables:
            while not table.is_complete:
                table.copy_more(self._session.rows)
                if self._clock.monotonic() > until:
                    return

    def _read_parameters(self) -> None:
        """Reads those that have changed, and lets no pull see some of them new and others old."""
        copies = {n: copy for n, copy in self._copies.items() if isinstance(copy, ParameterCopy)}
        wanted = {n: None if copy.all_due else copy.due for n, copy in copies.items()}
        wanted = {name: ids for name, ids in wanted.items() if ids is None or len(ids)}
        values = self._pull(wanted)
        self._check_unreplaced(wanted)
        with self._model.lock.writing():
            for name, ids in wanted.items():
                copies[name].take(ids, values[name])
            for copy in self._copies.values():
                copy.served.spec = copy.entry.spec
                if copy.due_step is not None and copy.is_complete:
                    copy.served.step = copy.due_step

    def _pull(self, wanted: dict[str, Ints | None]) -> dict[str, Floats]:
        """Pulls in one request to each shard, unless that would be large."""
        session, together, room = self._session, {}, pieces.PIECE_BYTES
        values: dict[str, Floats] = {}
        for name, ids in wanted.items():
            spec = self._copies[name].entry.spec
            if (size := 4 * spec.width * (spec.rows if ids is None else len(ids))) <= room:
                together[name], room = ids, room - size
            else:
                rows = np.arange(spec.rows) if ids is None else ids
                values[name] = pieces.pull_in_pieces(partial(self._piece, name), rows, spec.width)
        return values | (session.pull(together, session.deadline()) if together else {})

    def _piece(self, name: str, ids: Ints | None) -> Floats:
        self._poll_if_due()
        rows = self._session.pull({name: ids}, self._session.deadline())[name]
        self._check_unreplaced([name])
        return rows

    def _check_unreplaced(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._copies[name].is_of(self._directory.view.entries.get(name)):
                raise ConflictError(f"{name!r} was replaced while it was read")

    def _publish(self) -> None:
        """New and restored names come together, once all are complete. A drop waits for none."""
        catalog, copies = self._model.catalog, self._copies
        old = catalog.served if catalog else {}
        served = {name: copy.served for name, copy in copies.items()}
        if not all(c.is_complete or c.served is old.get(name) for name, c in copies.items()):
            if catalog is None:
                return
            served = {name: one for name, one in old.items() if name in copies}
        specs = {name: entry.spec for name, entry in catalog.entries.items()} if catalog else None
        if served != old or specs != {name: one.spec for name, one in served.items()}:
            self._model.publish(Catalog(served))
