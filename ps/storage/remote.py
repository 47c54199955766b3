"""A folder at an fsspec URL. It holds checkpoints, not logs."""

import posixpath
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

import fsspec
import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.storage.failures import reporting
from ps.storage.folder import File, Folder, Parts, open_folder
from ps.storage.paths import join


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self.path = url
        try:
            self._system, self._root = fsspec.core.url_to_fs(url)
        except Exception as error:
            raise InvalidError(f"cannot use the URL {url}: {error}") from error

    def child(self, name: str) -> Folder:
        return open_folder(join(self.path, name))

    def names(self) -> list[str]:
        with self._reporting("list"), suppress(FileNotFoundError, NotADirectoryError):
            self._system.invalidate_cache()
            found = {path.rstrip("/") for path in self._system.ls(self._root, detail=False)}
            return sorted(posixpath.basename(path) for path in found - {self._root})
        return []

    def exists(self, name: str) -> bool:
        with self._reporting("open", name):
            self._system.invalidate_cache()
            return bool(self._system.exists(self._at(name)))

    def read(self, name: str) -> bytes | None:
        with self._reporting("read", name), suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self._system.cat_file(self._at(name)))
        return None

    def read_once(self, name: str) -> Bytes | None:
        data = self.read(name)
        return None if data is None else np.frombuffer(data, np.uint8)

    def write(self, name: str, parts: Parts, *, flush: bool = False) -> None:
        with self._reporting("write", name):
            self._system.makedirs(self._root, exist_ok=True)
            self._system.pipe_file(self._at(name), b"".join(map(bytes, parts)))

    def open(self, name: str) -> File:
        raise InvalidError(f"a log cannot be kept at {self.path}; give a folder as state_dir")

    def rename(self, old: str, new: str) -> None:
        # On an object store this is a copy, which readers also see whole or not at all.
        with self._reporting("write", new):
            self._system.mv(self._at(old), self._at(new))

    def remove(self, name: str) -> None:
        with self._reporting("remove", name), suppress(FileNotFoundError):
            self._system.rm_file(self._at(name))

    def sync(self, names: Sequence[str] = ()) -> None:
        """fsspec has no such call: a file is as durable as the store makes it on closing."""

    def remove_all(self) -> None:
        with self._reporting("remove"), suppress(FileNotFoundError):
            self._system.rm(self._root, recursive=True)

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _reporting(self, verb: str, name: str = "") -> AbstractContextManager[None]:
        # Each of fsspec's back ends raises its own library's exceptions.
        return reporting(verb, join(self.path, name), Exception)
