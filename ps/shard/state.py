"""Everything about a shard that survives a restart, and the log that makes it so."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ps.arrays import NO_BYTES, Bytes
from ps.errors import FencedError
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.clock import Clock
from ps.protocol.messages import Retry, Wait, control
from ps.protocol.push_history import PushHistory
from ps.settings import Settings
from ps.shard.sync.group import Group
from ps.shard.sync.staging import Staging
from ps.storage.wal.log import SnapshotWriter, WriteAheadLog
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.parameter_store import ParameterStore
from ps.tables.snapshot import Snapshot
from ps.tables.store import Store

_log = logging.getLogger(__name__)


class ShardState:
    """Used only under the shard's lock."""

    def __init__(
        self,
        settings: Settings,
        model: ParameterStore,
        journal: WriteAheadLog,
        epoch: int,
        clock: Clock,
        changed: Callable[[], None],
    ) -> None:
        self.model = model
        self.journal = journal
        self.ledger = PushHistory()
        self.staging = Staging()
        self.group = Group(clock, settings.run, settings.worker_timeout, self._record, changed)
        self.frozen = False  # for a move; no write is taken
        self.logs_pushes = settings.durability != "checkpoint"
        self.rollbacks = 0  # restarts that went back to before an unlogged push
        # The rest is not stored.
        self.has_unlogged = False  # since the start, or since a move made everything durable
        self._epoch = epoch
        self._warned_log = False  # it says that unlogged pushes follow the latest snapshot
        self._rolled_back_epoch = 0
        self.replaying = True
        self.broken = False  # memory no longer matches the log
        self.records = 0  # in the log
        self.unpacked = 0  # The bytes of the rows that the logged bags stand for.
        self.writes = 0  # logged or not
        self.captures: list[Snapshot] = []

    def check_writable(self, stores: Iterable[Store] = ()) -> None:
        if self.frozen:
            raise Retry("the cluster is being scaled")
        self.check_captures(stores)

    def check_captures(self, stores: Iterable[Store]) -> None:
        for capture in self.captures:
            if capture.blocks(stores):
                raise Wait("a snapshot is catching up", capture.progress)

    @contextmanager
    def committing(
        self,
        head: bytes,
        payload: Bytes,
        *,
        push: bool = False,
        unpacked: int = 0,
        essential: bool = False,
    ) -> Iterator[None]:
        """Log a request, then let the body carry it out. Whatever can refuse it comes before.

        Only pushes may go unlogged: a shard must never forget a table, a move or a decision. Nor
        may it forget a round that a move has finished, because other shards then copy its rows.
        A small record that is `essential` may use the room that is kept for a full disk.
        """
        if not self.replaying:
            if self.logs_pushes or not push or self.frozen:
                self.journal.append(head, payload, essential=essential)
                self.records += 1
            elif not self._warned_log:
                notice = control("", "unlogged", epoch=self._epoch).body
                self.journal.append(notice, NO_BYTES, essential=True)
                self.records += 1
                self._warned_log = self.has_unlogged = True
        if self.replaying or self.logs_pushes:
            self.unpacked += unpacked
        self.writes += 1
        try:
            yield
        except Exception as error:
            if self.replaying:
                raise
            _log.exception("a logged request failed; the shard will reload itself")
            self.broken = True
            raise FencedError("the shard is reloading after an internal error") from error

    def note_rollback(self, epoch: int) -> None:
        """Replays the record that an incarnation took pushes which no snapshot holds."""
        if epoch != self._rolled_back_epoch:
            self._rolled_back_epoch = epoch
            self.rollbacks += 1
            _log.warning(
                "shard %d has lost the pushes after its last snapshot; a higher durability would "
                "have kept them",
                self.model.context.shard,
            )

    def begin_snapshot(self) -> SnapshotWriter:
        """The log that follows a snapshot must say afresh if it lacks pushes."""
        writer, self._warned_log = self.journal.begin_snapshot(), False
        return writer

    def to_json(self) -> dict[str, Any]:
        context = self.model.context
        return {
            "layout": context.layout.to_json(),
            "era": context.era,
            "stores": [describe(store) for store in self.model.stores.values()],
            "ledger": self.ledger.to_json(),
            "round": self.staging.round,
            "square_sums": self.staging.square_sums,
            "group": self.group.to_json(),
            "rollbacks": self.rollbacks,
        }

    def load(self, state: dict[str, Any]) -> None:
        """The inverse of `to_json`; the rows follow as chunks."""
        context = self.model.context
        context.set_layout(Layout.from_json(state["layout"]))
        context.era = state["era"]
        self.declare(state["stores"])
        self.ledger = PushHistory.from_json(state["ledger"])
        self.staging.finish(state["round"], state["square_sums"])
        self.group.load(state["group"])
        self.rollbacks = state.get("rollbacks", 0)

    def declare(self, descriptions: Iterable[dict[str, Any]]) -> None:
        """Make the stores that `describe` described, with room for their rows."""
        stores = []
        for data in descriptions:
            if (store := self.model.new_store(Entry.from_json(data), data["serial"])) is not None:
                store.resume(data)
                if isinstance(store, EmbeddingTable):
                    store.reserve(data["rows"])
                stores.append(store)
        self.model.set_stores(stores)

    def _record(self, event: str, data: dict[str, Any]) -> None:
        head = control("", "group", event=event, data=data).body
        with self.committing(head, NO_BYTES, essential=True):
            pass


def describe(store: Store) -> dict[str, Any]:
    entry = store.entry.to_json()
    return {**entry, "serial": store.serial, "rows": len(store), **store.progress()}
