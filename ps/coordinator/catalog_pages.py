"""Stores the catalog in pages that never change, so that a create does not rewrite all of it."""

import contextlib
import hashlib
import json
import re
from collections.abc import Sequence

from ps.errors import Error
from ps.protocol.catalog import Entry
from ps.storage.fs.documents import read_document, write_document
from ps.storage.fs.failures import missing, parsing
from ps.storage.fs.folder import Folder

PAGE_ENTRIES = 32
_PREFIX, _KIND = "catalog-", "catalog"
_OURS = re.compile(r"catalog-[0-9a-f]{16}\.json(\.tmp)?")  # Users keep their files here too.


def read_pages(folder: Folder, names: Sequence[str]) -> list[Entry]:
    """Returns the entries in these pages, in order."""
    entries: list[Entry] = []
    for name in names:
        if (page := read_document(folder, name, _KIND)) is None:
            raise missing(f"{folder.path}/{name}")
        with parsing(f"{folder.path}/{name}"):
            entries.extend(map(Entry.from_json, page["entries"]))
    return entries


class CatalogPages:
    """Writes the catalog's full pages, and removes those that are no longer named.

    A page's name is a hash of its contents, so writing one never changes what is in use.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._names: list[str] = []  # The pages that are on disk, in order.
        self._entries: list[Entry] = []  # The entries that those pages hold.
        self._swept = False

    def store(self, entries: list[Entry]) -> tuple[list[str], list[Entry]]:
        """Writes the new full pages. Returns the names of all pages, and the entries left over."""
        if entries[: len(self._entries)] != self._entries:
            self._names, self._entries, self._swept = [], [], False
        while len(page := entries[len(self._entries) :][:PAGE_ENTRIES]) == PAGE_ENTRIES:
            data = {"entries": [entry.to_json() for entry in page]}
            name = f"{_PREFIX}{hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]}.json"
            if not self._holds(name):
                write_document(self._folder, name, _KIND, data)
            self._names.append(name)
            self._entries.extend(page)
        return list(self._names), page

    def sweep(self) -> None:
        """Removes replaced pages. Call it once the names that `store` returned are on disk."""
        if not self._swept:
            with contextlib.suppress(Error):
                for name in sorted({*self._folder.names()}.difference(self._names)):
                    if _OURS.fullmatch(name):
                        self._folder.remove(name)
                self._swept = True

    def _holds(self, name: str) -> bool:
        if found := self._folder.exists(name):
            self._folder.sync()  # The process that wrote it may have died before doing so.
        return found
