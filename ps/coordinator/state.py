"""What the coordinator must remember, and the file in which it does."""

import threading
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ps.coordinator.catalog_pages import Pages, read_pages
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.messages import Retry
from ps.protocol.transport import Endpoint
from ps.protocol.view import ShardInfo, View
from ps.storage.fs.documents import read_document, write_vital_document
from ps.storage.fs.failures import parsing
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve

FILE = "cluster.json"
_KIND = "cluster"


@dataclass(frozen=True)
class ShardRecord:
    """One shard's place in the cluster, through all its incarnations."""

    issued: int = 0  # the highest epoch handed out
    epoch: int = 0  # the highest that has reported
    endpoint: tuple[str, str, str] | None = None  # where that one serves
    has_state: bool = False  # so an incarnation that finds none must not start afresh
    starts: int = 0  # in this run


@dataclass(frozen=True)
class State:
    cluster: str
    layout: Layout
    run: str = ""
    port: int = 0
    restarts: int = 0
    asked_for: int | None = None  # the shards that this launch wants, until it has them
    entries: dict[str, Entry] = field(default_factory=dict)
    seats: tuple[ShardRecord, ...] = ()  # of removed shards too, because epochs may never repeat
    serial: int = 0  # of the last attempt to create something or to scale
    creating: int | None = None  # the serial of a create that is unfinished, or has failed
    era: int = 0  # of the last attempt to save
    restored: dict[str, Any] | None = None  # the checkpoint that the cluster began from
    checkpoint: dict[str, Any] | None = None  # the last one saved
    move: dict[str, Any] | None = None  # see `ps.coordinator.resharding`
    cuts: dict[str, Any] = field(default_factory=dict)  # likewise
    retired: list[int] = field(default_factory=list)  # shards that have yet to be stopped

    @property
    def wanted(self) -> int:
        """How many shards should be running."""
        return max(self.layout.shards, self.move["target"]["shards"] if self.move else 0)

    def seat(self, index: int) -> ShardRecord:
        return self.seats[index] if index < len(self.seats) else ShardRecord()

    def with_seat(self, index: int, **changes: Any) -> tuple[ShardRecord, ...]:
        seats = [self.seat(i) for i in range(max(index + 1, len(self.seats)))]
        seats[index] = replace(seats[index], **changes)
        return tuple(seats)

    def to_json(self, pages: list[str], rest: list[Entry]) -> dict[str, Any]:
        """The entries are those in the files that `pages` names, and then `rest`."""
        return {
            **{item.name: getattr(self, item.name) for item in fields(self)},
            "layout": self.layout.to_json(),
            "pages": pages,
            "entries": [entry.to_json() for entry in rest],
            "seats": [vars(seat) for seat in self.seats],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], paged: list[Entry]) -> "State":
        entries = [*paged, *map(Entry.from_json, data["entries"])]
        seats = ({**s, "endpoint": s["endpoint"] and tuple(s["endpoint"])} for s in data["seats"])
        parsed = {
            "layout": Layout.from_json(data["layout"]),
            "entries": {entry.spec.name: entry for entry in entries},
            "seats": tuple(ShardRecord(**seat) for seat in seats),
        }
        return cls(**{**data, **parsed})


def read_state(folder: Folder) -> State | None:
    data = read_document(folder, FILE, _KIND)
    if data is None:
        return None
    with parsing(f"{folder.path}/{FILE}"):
        paged = read_pages(folder, data.pop("pages", []))
        return State.from_json(data, paged)


class Records:
    """Holds the state, and changes it only once the change is on disk."""

    def __init__(self, folder: Folder, state: State) -> None:
        self._folder, self._pages = folder, Pages(folder)
        self._reserve = Reserve(folder)
        self.lock = threading.Condition()
        self.failures: dict[int, tuple[Any, str]] = {}  # by shard: a status and a message
        self.state = state
        self._closed = False

    def close(self) -> None:
        """Whoever holds the folder next must not see a late write from here."""
        with self.lock:
            self._closed = True
            self.lock.notify_all()

    def update(self, **changes: Any) -> State:
        with self.lock:
            self.refresh(None)
            state = replace(self.state, **changes)
            catalog = self._pages.store(list(state.entries.values()))
            write_vital_document(self._folder, FILE, _KIND, state.to_json(*catalog), self._reserve)
            self.state = state
            self._pages.sweep()
            self.lock.notify_all()
            return state

    @property
    def view(self) -> View:
        """Includes the shards that a move is adding."""
        state, members = self.state, []
        for index in range(state.wanted):
            seat = state.seat(index)
            endpoint = Endpoint(*seat.endpoint or ("",))
            members.append(ShardInfo(endpoint, seat.epoch, *self.failures.get(index, ())))
        return View(state.cluster, state.layout, tuple(members), state.entries)

    def refresh(self, _: object) -> None:
        """As a `Directory`, it is always up to date."""
        if self._closed:
            raise Retry("the coordinator has stopped")
