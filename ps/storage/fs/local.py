"""A folder on a POSIX file system, local or shared."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from ps.arrays import Bytes
from ps.storage.fs import direct
from ps.storage.fs.failures import failure, reporting
from ps.storage.fs.folder import Folder, Parts
from ps.storage.fs.paths import absolute, join

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
# Reads do not block, because a named pipe in a file's place would hang them. Writes never follow a
# symbolic link.
_READ = os.O_RDONLY | os.O_NONBLOCK
_WRITE = os.O_RDWR | os.O_NOFOLLOW


class LocalFile:
    """A `File` on a file descriptor."""

    def __init__(self, path: str, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor

    def size(self) -> int:
        with reporting("read", self._path):
            return os.fstat(self._descriptor).st_size

    def read(self, offset: int, into: Bytes) -> int:
        done = 0
        try:
            while done < len(into):
                count = os.preadv(self._descriptor, [into.data[done:]], offset + done)
                if not count:
                    break
                done += count
        except OSError as error:
            raise failure(error, "read", self._path) from error
        return done

    def write(self, offset: int, parts: Parts) -> None:
        try:
            _write_all(self._descriptor, offset, parts)
        except OSError as error:
            raise failure(error, "write", self._path) from error

    def allocate(self, size: int) -> None:
        start = self.size()
        if size > start:
            with reporting("extend", self._path):
                try:
                    os.posix_fallocate(self._descriptor, start, size - start)
                except OSError:
                    os.ftruncate(self._descriptor, start)  # A failed call keeps what it got.
                    raise

    def truncate(self, size: int) -> None:
        with reporting("shorten", self._path):
            os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        with reporting("write", self._path):
            os.fdatasync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)


class LocalFolder:
    """A `Folder` at an absolute path."""

    def __init__(self, path: str) -> None:
        self.path = path

    def child(self, name: str) -> Folder:
        return LocalFolder(absolute(join(self.path, name)))

    def names(self) -> list[str]:
        with reporting("list", self.path), _unless_absent():
            return sorted(os.listdir(self.path))
        return []

    def exists(self, name: str) -> bool:
        # NFS may answer stat() from its cache, but asks the server on every open().
        path = f"{self.path}/{name}"
        try:
            os.close(os.open(path, _READ))
        except OSError as error:
            if error.errno in _ABSENT:
                return False
            # Running out of descriptors must not look as if a successor had taken over.
            if error.errno in (errno.EMFILE, errno.ENFILE):
                return os.path.exists(path)
            raise failure(error, "open", path) from error
        return True

    def free_bytes(self) -> int:
        with suppress(OSError):
            usage = shutil.disk_usage(self.path)
            if usage.total:  # Some file systems, such as ramfs, report zeros.
                return usage.free
        return sys.maxsize

    def read(self, name: str) -> bytes | None:
        path = f"{self.path}/{name}"
        with reporting("read", path), _unless_absent(), _opened(path, _READ) as descriptor:
            return _read_all(descriptor)
        return None

    def read_once(self, name: str) -> Bytes | None:
        path = f"{self.path}/{name}"
        with reporting("read", path), _unless_absent(), _opened(path, _READ) as descriptor:
            data = direct.read(descriptor, os.fstat(descriptor).st_size)
            return np.frombuffer(_read_all(descriptor), np.uint8) if data is None else data
        return None

    def write(self, name: str, parts: Parts, *, will_sync: bool = False) -> None:
        path = f"{self.path}/{name}"
        with reporting("write", path):
            _make_folder(self.path)
            with _opened(path, _WRITE | os.O_CREAT) as descriptor:
                # It is truncated only afterwards, so that a recycled file keeps its disk space.
                size = direct.write(descriptor, parts) or _write_all(descriptor, 0, parts)
                os.ftruncate(descriptor, size)
                if will_sync:  # Linux starts writing the pages out, and does not wait.
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def open(self, name: str) -> LocalFile:
        path = f"{self.path}/{name}"
        with reporting("open", path):
            return LocalFile(path, os.open(path, _WRITE))

    def rename(self, old: str, new: str) -> None:
        with reporting("write", f"{self.path}/{new}"):
            os.replace(f"{self.path}/{old}", f"{self.path}/{new}")

    def remove(self, name: str) -> None:
        with reporting("remove", f"{self.path}/{name}"), _unless_absent():
            os.unlink(f"{self.path}/{name}")

    def sync(self, names: Sequence[str] = ()) -> None:
        for path in [*(f"{self.path}/{name}" for name in names), self.path]:
            with reporting("write", path):
                _sync(path)

    def remove_all(self) -> None:
        with reporting("remove", self.path):
            while os.path.isdir(self.path):
                with _unless_absent():  # Someone else may be removing files too.
                    shutil.rmtree(self.path)


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: str) -> None:
    with _opened(path, _READ) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems have no such call for folders.
            if error.errno != errno.EINVAL or not os.path.isdir(path):
                raise


def _make_folder(path: str) -> None:
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    _make_folder(parent)
    with suppress(FileExistsError):
        os.mkdir(path)
    with suppress(PermissionError):  # We may be allowed to enter the parent but not to open it.
        _sync(parent)


def _read_all(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(os.fstat(descriptor).st_size)


def _write_all(descriptor: int, offset: int, parts: Parts) -> int:
    """Writes the parts at `offset`, and returns the offset after the last byte.

    One system call is enough, except beyond 2 GB or on a full disk.
    """
    left = [
        memoryview(part if isinstance(part, bytes) else part.data) for part in parts if len(part)
    ]
    while left:
        count = os.pwritev(descriptor, left, offset)
        offset += count
        while left and count >= len(left[0]):
            count -= len(left.pop(0))
        if count:
            left[0] = left[0][count:]
    return offset
