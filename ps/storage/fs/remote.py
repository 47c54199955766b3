"""A folder at an fsspec URL. It holds checkpoints, not logs."""

import os
import posixpath
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import fsspec
import fsspec.asyn
import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError, StorageError
from ps.storage.fs.failures import NoAnswerError, reporting
from ps.storage.fs.folder import File, Folder, Parts
from ps.storage.fs.paths import absolute, join

# Drivers retry for minutes, so each call gets a deadline. The longer one lets a chunk cross a slow
# link.
ANSWER_SECONDS = 20.0
_TRANSFER_SECONDS = 120.0


class RemoteFolder:
    """A `Folder` in an object store, or behind any other driver of fsspec.

    It avoids fsspec's `copy`, `rm` and generic `mv`, which take paths for glob patterns.
    """

    def __init__(self, url: str) -> None:
        self.path = url
        # Each process id has its own driver, whose event loop and connections do not survive a
        # fork. A child keeps its parent's, whose finalizer would close the parent's connections.
        self._systems: dict[int, Any] = {}
        self._root = self._connect()

    def child(self, name: str) -> Folder:
        return RemoteFolder(absolute(join(self.path, name)))

    def names(self) -> list[str]:
        with self._reporting("list"), suppress(FileNotFoundError, NotADirectoryError):
            self._system.invalidate_cache()
            found = {path.rstrip("/") for path in self._call("ls", self._root, detail=False)}
            return sorted(posixpath.basename(path) for path in found - {self._root})
        return []

    def exists(self, name: str) -> bool:
        with self._reporting("open", name):
            return bool(self._look_up("exists", name, ANSWER_SECONDS))

    def free_bytes(self) -> int:
        return sys.maxsize

    def read(self, name: str) -> bytes | None:
        return self._read(name, ANSWER_SECONDS)

    def read_once(self, name: str) -> Bytes | None:
        data = self._read(name, _TRANSFER_SECONDS)
        return None if data is None else np.frombuffer(data, np.uint8)

    def write(self, name: str, parts: Parts, *, will_sync: bool = False) -> None:
        data = b"".join(map(bytes, parts))
        seconds = _TRANSFER_SECONDS if len(data) > 1 << 20 else ANSWER_SECONDS
        # Only a root that starts with a slash is sure to lie in real folders. Any other starts
        # with a bucket. There `makedirs` would create the bucket, and need rights over all of it.
        bucket = self._root.partition("/")[0]
        with self._reporting("write", name):
            if not bucket:
                self._call("makedirs", self._root, exist_ok=True)
            try:
                self._call("pipe_file", self._at(name), data, seconds=seconds)
            except FileNotFoundError:
                if bucket and not self._call("exists", bucket):
                    raise StorageError(
                        f"cannot write {join(self.path, name)}: there is no bucket {bucket!r}; "
                        "check its name, or create it first"
                    ) from None
                self._call("makedirs", self._root, exist_ok=True)
                self._call("pipe_file", self._at(name), data, seconds=seconds)

    def open(self, name: str) -> File:
        raise InvalidError(f"a log cannot be kept at {self.path}; give a folder as state_dir")

    def rename(self, old: str, new: str) -> None:
        system = self._system
        with self._reporting("write", new):
            if not system.async_impl and type(system).mv is not fsspec.AbstractFileSystem.mv:
                system.mv(self._at(old), self._at(new))  # SFTP and its like have a real rename.
                return
            # On an object store this is a copy, which readers also see whole or not at all.
            self._call("cp_file", self._at(old), self._at(new))
        with suppress(StorageError):  # The new file is in place, whatever becomes of the old.
            self.remove(old)

    def remove(self, name: str) -> None:
        with self._reporting("remove", name), suppress(FileNotFoundError):
            self._call("rm_file", self._at(name))

    def sync(self, names: Sequence[str] = ()) -> None:
        """Does nothing, as fsspec has no such call. A file is as durable as the store makes it."""

    def remove_all(self) -> None:
        def remove(folder: str) -> None:
            with suppress(FileNotFoundError):
                for one in self._call("ls", folder, detail=True):
                    if one["type"] != "directory":
                        self._call("rm_file", one["name"])
                    elif (inner := one["name"].rstrip("/")) != folder:
                        remove(inner)
                if folder.startswith("/"):  # In a bucket, a folder goes with its last file.
                    self._call("rmdir", folder)

        with self._reporting("remove"):
            self._system.invalidate_cache()
            remove(self._root)

    @property
    def _system(self) -> Any:
        if os.getpid() not in self._systems:
            self._connect()
        return self._systems[os.getpid()]

    def _connect(self) -> str:
        """Opens the driver for this process, and returns the folder's path in it."""
        try:
            self._systems[os.getpid()], root = fsspec.core.url_to_fs(self.path)
        except Exception as error:
            raise InvalidError(f"cannot use the URL {self.path}: {error}") from error
        return str(root)

    def _call(self, method: str, *arguments: Any, seconds: float = 0, **options: Any) -> Any:
        """Calls a method of the driver, with a deadline if the driver can be interrupted.

        Only an asynchronous one can be, as those of S3, GCS and Azure are.
        """
        system, seconds = self._system, seconds or ANSWER_SECONDS
        coroutine = getattr(system, f"_{method}", None)
        if not (isinstance(system, fsspec.asyn.AsyncFileSystem) and coroutine):
            return getattr(system, method)(*arguments, **options)
        try:
            return fsspec.asyn.sync(system.loop, coroutine, *arguments, timeout=seconds, **options)
        except fsspec.FSTimeoutError:
            raise NoAnswerError(
                f"the storage at {self.path} did not answer for {seconds:g} s"
            ) from None

    def _read(self, name: str, seconds: float) -> bytes | None:
        with self._reporting("read", name), suppress(FileNotFoundError, NotADirectoryError):
            data = self._look_up("cat_file", name, seconds)
            return None if data is None else bytes(data)
        return None

    def _look_up(self, method: str, name: str, seconds: float) -> Any:
        """Calls `method` on a file. Returns None if access is denied to one that is not listed."""
        self._system.invalidate_cache()
        try:
            return self._call(method, self._at(name), seconds=seconds)
        except PermissionError:
            # S3 answers 403 in place of 404 to a user who may not list the whole bucket.
            if name in self.names():
                raise
            return None

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _reporting(self, verb: str, name: str = "") -> AbstractContextManager[None]:
        # Each of fsspec's back ends raises its own library's exceptions.
        return reporting(verb, join(self.path, name), Exception)
