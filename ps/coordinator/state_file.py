"""Reads and writes cluster.json, which holds the coordinator's state."""

import threading
from dataclasses import replace
from typing import Any

from ps.coordinator.catalog_pages import CatalogPages, read_pages
from ps.coordinator.state import ClusterState
from ps.protocol.catalog import Entry
from ps.protocol.codec import from_data, to_data
from ps.protocol.messages import Retry
from ps.storage.fs.documents import field, read_document, write_vital_document
from ps.storage.fs.failures import parsing
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve

FILE = "cluster.json"
_KIND = "cluster"


def read_state(folder: Folder) -> ClusterState | None:
    """Returns None if the folder has no such file."""
    data = read_document(folder, FILE, _KIND)
    if data is None:
        return None
    with parsing(f"{folder.path}/{FILE}"):
        field(data, "seats", list)  # Its default would make a used folder look like a new one.
        paged = read_pages(folder, data.get("pages", []))  # Format version 1 has no pages.
        entries = [*paged, *map(Entry.from_json, data["entries"])]
        state = from_data(data | {"entries": {}}, ClusterState)
        return replace(state, entries={entry.spec.qualified_name: entry for entry in entries})


class StateFile:
    """Holds the state, and changes it only once the change is on disk. Any thread may use it."""

    def __init__(self, folder: Folder, state: ClusterState) -> None:
        """Nothing is written before the first `update`."""
        self._folder = folder
        # The lock guards the fields below. `_state` is immutable, so reading it needs no lock.
        self._lock = threading.Lock()
        self._pages, self._reserve = CatalogPages(folder), Reserve(folder)
        self._state = state
        self._closed = False

    @property
    def state(self) -> ClusterState:
        return self._state

    def update(self, **changes: Any) -> ClusterState:
        """Replaces these fields of the state durably, and returns the new state."""
        with self._lock:
            self.check_open()
            state = replace(self._state, **changes)
            pages, unpaged = self._pages.store(list(state.entries.values()))
            data = to_data(replace(state, entries={}))
            data |= {"entries": [entry.to_json() for entry in unpaged], "pages": pages}
            write_vital_document(self._folder, FILE, _KIND, data, self._reserve)
            self._state = state
            self._pages.sweep()
            return state

    def check_open(self) -> None:
        if self._closed:
            raise Retry("the coordinator has stopped")

    def close(self) -> None:
        """Refuses further updates, since whoever holds the folder next must see no late write."""
        with self._lock:
            self._closed = True
