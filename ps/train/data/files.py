"""Finds the files that a user names, and reads their bytes through any compression."""

import bz2
import glob
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ps.errors import InvalidError
from ps.train.data.options import natural_order

_END_BYTES = 2**20
_COMPRESSIONS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda file: pa.CompressedInputStream(file, "zstd"),
}


@dataclass(frozen=True)
class File:
    """A user's file. Its size is remembered, to notice if it changes during the run."""

    name: str
    """The path as the user wrote it, for messages."""
    path: str
    size: int

    def error(self, cause: str, where: str = "") -> InvalidError:
        return InvalidError(f"{self.name}{where and ', '}{where}: {cause}")

    def changed(self) -> InvalidError:
        return self.error("the file changed while it was in use; run again on a finished copy")

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the stored bytes. A failure to read or decompress them becomes an InvalidError."""
        try:
            with open(self.path, "rb") as stored:
                if os.fstat(stored.fileno()).st_size != self.size:
                    raise self.changed()
                yield stored
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.strerror:
                raise self.error(f"cannot read it: {error.strerror}") from None
            raise self.error(f"the file is damaged or cut short ({error}); copy it again") from None

    def fingerprint(self) -> int:
        """A checksum of both ends, which tells another host's file from a true copy."""
        with self.open() as stored:
            ends = (0, max(self.size - _END_BYTES, 0))
            return zlib.crc32(b"".join(os.pread(stored.fileno(), _END_BYTES, at) for at in ends))

    def is_compressed(self) -> bool:
        with self.open() as stored:
            return _decompressor(stored) is not None

    def chunks(self, size: int) -> Iterator[bytes]:
        """Yield the decompressed bytes, `size` at a time."""
        with self.open() as stored:
            decompressor = _decompressor(stored)
            stream = decompressor(stored) if decompressor else stored
            while chunk := stream.read(size):
                yield chunk

    def start(self, size: int) -> bytes:
        """The first `size` decompressed bytes."""
        return next(self.chunks(size), b"")


def _decompressor(stored: Any) -> Callable[[Any], Any] | None:
    start = os.pread(stored.fileno(), 16, 0)
    return next((open_ for magic, open_ in _COMPRESSIONS.items() if start.startswith(magic)), None)


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[File]:
    """The files that these paths, globs and folders name, in order."""
    files: dict[str, File] = {}
    for pattern in patterns:
        for name in _expand(os.fspath(pattern)):
            path = os.path.realpath(name)
            if path in files:
                raise InvalidError(f"{name} is named twice, so its rows would count twice")
            if not os.path.isfile(path):
                raise InvalidError(
                    f"{name} is not a regular file. It is read more than once, so save it first"
                )
            files[path] = File(name, path, os.path.getsize(path))
    if not files:
        raise InvalidError("no file was given")
    return list(files.values())


def _expand(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    matches = [path] if os.path.exists(path) else natural_order(glob.glob(path, recursive=True))
    if not matches:
        remedy = "; copy it to this machine first" if "://" in pattern else ""
        raise InvalidError(f"{pattern}: no such file{remedy}")
    names = [name for match in matches for name in _inside(match)]
    if not names:
        raise InvalidError(f"{pattern}: the folder holds no files")
    return list(dict.fromkeys(names))


def _inside(path: str) -> list[str]:
    """A folder's files, less the hidden ones and markers such as Spark's _SUCCESS."""
    if not os.path.isdir(path):
        return [path]
    entries = natural_order(glob.glob(os.path.join(glob.escape(path), "[!_]*")))
    return [name for entry in entries for name in _inside(entry)]
