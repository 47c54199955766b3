"""A file system in memory that knows what has reached the platter and what has not."""

import posixpath
import sys
from collections import defaultdict

import numpy as np

from ps.errors import LimitError, StorageError

SECTOR = 64  # It is small, so that the small files of a test can tear.


class Inode:
    """A file's contents as its readers see them, and as they were at the last sync."""

    def __init__(self):
        self.data = bytearray()
        self.durable = b""

    def lose_power(self, random):
        """Each sector written since the last sync survives or not, whatever the order."""
        if self.data != self.durable:
            size = random.choice([len(self.data), len(self.durable)])
            old, new = self.durable.ljust(size, b"\0"), self.data.ljust(size, b"\0")
            for start in range(0, size, SECTOR):
                end = start + SECTOR
                if old[start:end] != new[start:end] and random.random() < 0.5:
                    new[start:end] = old[start:end]
            self.data = new[:size]
            self.durable = bytes(self.data)


class Directory:
    """A folder's names as its readers see them, and as they were at the last sync."""

    def __init__(self):
        self.files = {}
        self.durable = {}
        # Each change since the last sync is atomic, and maps names to an inode or to None.
        self.changes = []

    def change(self, change):
        self.changes.append(change)
        _apply(self.files, change)

    def lose_power(self, random):
        for change in self.changes:
            if random.random() < 0.5:
                _apply(self.durable, change)
        self.files, self.changes = dict(self.durable), []
        for inode in self.files.values():
            inode.lose_power(random)


def _apply(files, change):
    for name, inode in change.items():
        if inode is None:
            files.pop(name, None)
        else:
            files[name] = inode


class Disk:
    """A whole file system, which can fill up and lose power."""

    def __init__(self, capacity=None):
        self.directories = defaultdict(Directory)
        self.capacity = capacity
        self.is_full = lambda path: False  # This can refuse growth whatever the capacity.

    def folder(self, path, step=lambda verb, path: None):
        """Returns a folder. It calls `step`, which may raise or stall, within every operation."""
        return MemoryFolder(self, posixpath.normpath(path), step)

    def lose_power(self, below, random):
        for path, directory in self.directories.items():
            if f"{path}/".startswith(f"{below}/"):
                directory.lose_power(random)

    def used(self):
        return sum(len(i.data) for d in self.directories.values() for i in d.files.values())

    def grow(self, inode, size, path):
        extra = size - len(inode.data)
        if extra > 0:
            if self.is_full(path) or (self.capacity and self.used() + extra > self.capacity):
                raise LimitError(f"cannot write {path}: No space left on device")
            inode.data += bytes(extra)


class MemoryFile:
    """A `File` on a `Disk`. Each write takes two steps, so that a fault can tear it."""

    def __init__(self, disk, inode, path, step):
        self.disk, self.inode, self.path, self.step = disk, inode, path, step

    def size(self):
        return len(self.inode.data)

    def read(self, offset, into):
        self.step("read", self.path)
        data = self.inode.data[offset : offset + len(into)]
        into[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)

    def write(self, offset, parts):
        data = b"".join(map(bytes, parts))
        # The place of the tear varies with the contents, and so needs no generator.
        cut = sum(data) % len(data) if data else 0
        for verb, piece in (("write", data[:cut]), ("write more", data[cut:])):
            self.step(verb, self.path)
            self.disk.grow(self.inode, offset + len(piece), self.path)
            self.inode.data[offset : offset + len(piece)] = piece
            offset += len(piece)
        return offset

    def allocate(self, size):
        self.step("allocate", self.path)
        self.disk.grow(self.inode, size, self.path)

    def truncate(self, size):
        self.step("truncate", self.path)
        del self.inode.data[size:]

    def sync(self):
        self.step("sync", self.path)
        self.inode.durable = bytes(self.inode.data)

    def close(self):
        pass


class MemoryFolder:
    """A `Folder` on a `Disk`."""

    def __init__(self, disk, path, step):
        self.disk, self.path, self.step = disk, path, step

    @property
    def directory(self):
        return self.disk.directories[self.path]

    def child(self, name):
        return self.disk.folder(posixpath.join(self.path, name), self.step)

    def names(self):
        self.step("list", self.path)
        below = {
            path[len(self.path) + 1 :].partition("/")[0]
            for path, directory in self.disk.directories.items()
            if path.startswith(f"{self.path}/") and directory.files
        }
        return sorted(below | self.directory.files.keys())

    def exists(self, name):
        self.step("look", f"{self.path}/{name}")
        return name in self.directory.files

    def free_bytes(self):
        return self.disk.capacity - self.disk.used() if self.disk.capacity else sys.maxsize

    def read(self, name):
        self.step("read", f"{self.path}/{name}")
        inode = self.directory.files.get(name)
        return None if inode is None else bytes(inode.data)

    def read_once(self, name):
        data = self.read(name)
        return None if data is None else np.frombuffer(data, np.uint8)

    def write(self, name, parts, *, will_sync=False):
        self.step("create", f"{self.path}/{name}")
        if name not in self.directory.files:
            self.directory.change({name: Inode()})
        file = self._file(name)
        end = file.write(0, parts)
        if end < file.size():
            self.step("truncate", file.path)
            del file.inode.data[end:]

    def open(self, name):
        self.step("open", f"{self.path}/{name}")
        return self._file(name)

    def rename(self, old, new):
        self.step("rename", f"{self.path}/{new}")
        self.directory.change({old: None, new: self._file(old).inode})

    def remove(self, name):
        self.step("remove", f"{self.path}/{name}")
        if name in self.directory.files:
            self.directory.change({name: None})

    def sync(self, names=()):
        for name in names:
            self._file(name).sync()
        self.step("sync", self.path)
        self.directory.durable, self.directory.changes = dict(self.directory.files), []

    def remove_all(self):
        for name in self.names():
            if name in self.directory.files:
                self.remove(name)
            else:
                self.child(name).remove_all()

    def _file(self, name):
        if name not in self.directory.files:
            raise StorageError(f"cannot open {self.path}/{name}: No such file or directory")
        return MemoryFile(self.disk, self.directory.files[name], f"{self.path}/{name}", self.step)
