"""Reads and writes cluster.json, which holds the coordinator's state."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from ps.coordinator.catalog_pages import CatalogPages, read_page, remove_pages, write_page
from ps.coordinator.state import ClusterState, MirrorSet
from ps.errors import Error
from ps.protocol.catalog import Entry
from ps.protocol.codec import from_data, to_data
from ps.protocol.messages import Retry
from ps.storage.fs.documents import field, read_document, write_document, write_vital_document
from ps.storage.fs.failures import missing, parsing
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve

FILE = "cluster.json"
OPTIONS = "options.json"  # The launcher writes this, and the mirrors keep it too.
_KIND, _OPTIONS_KIND = "cluster", "options"

Documents = dict[str, dict[str, Any]]  # The data of the coordinator's files, by their names.


class Mirroring(Protocol):
    """The part of `Mirrors` that a change of the state needs."""

    def store(self, state: ClusterState, files: Documents, last: MirrorSet) -> None: ...

    def close(self) -> None: ...


def read_state(folder: Folder) -> ClusterState | None:
    """Returns None if the folder has no such file."""
    files = _read_state_files(folder)
    return parse_state(files, folder.path) if files else None


def parse_state(files: Documents, path: str) -> ClusterState:
    """`path` names the folder that the files are from."""
    with parsing(f"{path}/{FILE}"):
        data = files[FILE]
        field(data, "seats", list)  # Its default would make a used folder look like a new one.
    entries: list[Entry] = []
    for name in (*data.get("pages", []), FILE):
        with parsing(f"{path}/{name}"):
            entries.extend(map(Entry.from_json, files[name]["entries"]))
    with parsing(f"{path}/{FILE}"):
        state = from_data(data | {"entries": {}}, ClusterState)
        return replace(state, entries={entry.spec.qualified_name: entry for entry in entries})


def read_documents(folder: Folder) -> Documents:
    """Returns all that a mirror keeps."""
    return _read_state_files(folder) | _read_options(folder)


def write_documents(folder: Folder, files: Documents, reserve: Reserve) -> None:
    """The inverse of `read_documents`. Pages that the folder has may be left out."""
    pages = files[FILE].get("pages", [])
    for name in pages:
        if name in files:
            write_page(folder, name, files[name])
        elif not folder.exists(name):
            raise missing(f"{folder.path}/{name}")
    if OPTIONS in files and _read_options(folder) != {OPTIONS: files[OPTIONS]}:
        write_document(folder, OPTIONS, _OPTIONS_KIND, files[OPTIONS])
    write_vital_document(folder, FILE, _KIND, files[FILE], reserve)
    with contextlib.suppress(Error):
        remove_pages(folder, pages)


def _read_state_files(folder: Folder) -> Documents:
    if (data := read_document(folder, FILE, _KIND)) is None:
        return {}
    with parsing(f"{folder.path}/{FILE}"):
        pages = data.get("pages", [])  # Format version 1 has none.
        return {name: read_page(folder, name) for name in pages} | {FILE: data}


def _read_options(folder: Folder) -> Documents:
    with contextlib.suppress(Error):  # The launcher reports damage to this file.
        if options := read_document(folder, OPTIONS, _OPTIONS_KIND):
            return {OPTIONS: options}
    return {}


class StateFile:
    """Holds the state, and changes it only once the change is on disk. Any thread may use it."""

    def __init__(
        self, folder: Folder, state: ClusterState, mirrors: Mirroring | None = None
    ) -> None:
        """Nothing is written before the first `update`."""
        self._folder, self._mirrors = folder, mirrors
        # The lock guards the fields below. `_state` is immutable, so reading it needs no lock.
        self._lock = threading.Lock()
        self._pages, self._reserve = CatalogPages(folder), Reserve(folder)
        self._state, self._stamp = state, state.stamp
        self._closed = False

    @property
    def state(self) -> ClusterState:
        return self._state

    def update(self, **changes: Any) -> ClusterState:
        """Replaces these fields of the state durably, and returns the new state.

        With mirrors, it waits for as long as too few of them answer.
        """
        with self._lock:
            return self._write(replace(self._state, **changes))

    def change(self, changes: Callable[[ClusterState], dict[str, Any]]) -> None:
        """Does as `update` with fields that depend on the state, unless it has those already."""
        with self._lock:
            wanted = changes(self._state)
            if any(getattr(self._state, name) != value for name, value in wanted.items()):
                self._write(replace(self._state, **wanted))

    def check_open(self) -> None:
        if self._closed:
            raise Retry("the coordinator has stopped")

    def close(self) -> None:
        """Refuses further updates, since whoever holds the folder next must see no late write."""
        self._closed = True
        if self._mirrors:
            self._mirrors.close()
        with self._lock:
            pass

    def _write(self, state: ClusterState) -> ClusterState:
        self.check_open()
        if self._mirrors:  # A write that fails may be on disk, so its stamp is never used again.
            self._stamp = self._stamp._replace(change=self._stamp.change + 1)
            state = replace(state, stamp=self._stamp)
        pages, unpaged = self._pages.store(list(state.entries.values()))
        data = to_data(replace(state, entries={}))
        data |= {"entries": [entry.to_json() for entry in unpaged], "pages": list(pages)}
        write_vital_document(self._folder, FILE, _KIND, data, self._reserve)
        if self._mirrors:
            files = pages | _read_options(self._folder) | {FILE: data}
            self._mirrors.store(state, files, self._state.mirrors)
        self._state = state
        self._pages.sweep()
        return state
