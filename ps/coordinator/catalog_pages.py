"""Stores the catalog in pages that never change, so that a create does not rewrite all of it."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from ps.errors import Error, InvalidError
from ps.protocol.catalog import Entry
from ps.storage.fs.documents import read_document, write_document
from ps.storage.fs.failures import missing
from ps.storage.fs.folder import Folder

PAGE_ENTRIES = 32
_PREFIX, _KIND = "catalog-", "catalog"
_OURS = re.compile(r"catalog-[0-9a-f]{16}\.json(\.tmp)?")  # Users keep their files here too.


def read_page(folder: Folder, name: str) -> dict[str, Any]:
    if (page := read_document(folder, name, _KIND)) is None:
        raise missing(f"{folder.path}/{name}")
    return page


def write_page(folder: Folder, name: str, page: dict[str, Any]) -> None:
    if not _OURS.fullmatch(name):
        raise InvalidError(f"{name!r:.80} is not the name of a page of the catalog")
    if folder.exists(name):
        folder.sync()  # The process that wrote it may have died before doing so.
    else:
        write_document(folder, name, _KIND, page)


def remove_pages(folder: Folder, kept: Iterable[str]) -> None:
    for name in sorted({*folder.names()}.difference(kept)):
        if _OURS.fullmatch(name):
            folder.remove(name)


class CatalogPages:
    """Writes the catalog's full pages, and removes those that are no longer named.

    A page's name is a hash of its contents, so writing one never changes what is in use.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._pages: dict[str, dict[str, Any]] = {}  # The pages that are on disk, in order.
        self._entries: list[Entry] = []  # The entries that those pages hold.
        self._swept = False

    def store(self, entries: list[Entry]) -> tuple[dict[str, dict[str, Any]], list[Entry]]:
        """Writes the new full pages. Returns all pages by name, and the entries left over."""
        if entries[: len(self._entries)] != self._entries:
            self._pages, self._entries, self._swept = {}, [], False
        while len(page := entries[len(self._entries) :][:PAGE_ENTRIES]) == PAGE_ENTRIES:
            data = {"entries": [entry.to_json() for entry in page]}
            name = f"{_PREFIX}{hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]}.json"
            write_page(self._folder, name, data)
            self._pages[name] = data
            self._entries.extend(page)
        return dict(self._pages), page

    def sweep(self) -> None:
        """Removes replaced pages. Call it once the names that `store` returned are on disk."""
        if not self._swept:
            with contextlib.suppress(Error):
                remove_pages(self._folder, self._pages)
                self._swept = True
