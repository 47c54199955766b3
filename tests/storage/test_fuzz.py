"""Malformed bytes, and well-formed nonsense, for every parser of ours that reads a file.

Each must give the right data or a `StorageError`, and leave the files that it refuses alone.
"""

import copy
import json
import random
from contextlib import suppress

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.errors import NotFoundError, StorageError
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.weights import Weights
from ps.storage.chunks import parse_entry, read_chunk
from ps.storage.fs.documents import read_document, write_document
from ps.storage.wal.log import WriteAheadLog
from tests.simulator.disk import Disk
from tests.storage.logs import Toy
from tests.storage.saves import contents, deleted, parameter, rows, save, span, table

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**64,
    10**400,
    0.5,
    float("nan"),
    "",
    "..",
    "/",
    "a\0",
    "\ud800",
    [],
    {},
]


def mangle(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1)
        end, other = start + rng.choice([1, 1, 8, 48, 300]), rng.randrange(len(data) + 1)
        data[start:end] = rng.choice(
            [
                bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end]),
                rng.randbytes(end - start),
                bytes(end - start),
                b"\xff" * (end - start),
                b"",
                data[other : other + end - start],
                data[start:end] * 2,
                b"[" * 3000,
            ]
        )
        if rng.random() < 0.1:
            del data[start:]
    return data


def distort(value, rng):
    """The same JSON data with one part, at any depth, removed or replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = distort(value[key], rng)
    return value


def files(disk):
    return {
        f"{path}/{name}": inode
        for path, directory in disk.directories.items()
        for name, inode in directory.files.items()
        if not name.startswith("owner-")
    }


def a_log(disk, closed):
    toy = Toy(disk.folder("/s"), 1, fresh=True)
    toy.push(0, 1)
    toy.snapshot()
    toy.push(*range(2, 14))
    if closed:
        toy.log.close()
    return toy.applied


def a_chain(disk):
    specs = [table("t"), parameter("w", 2)]
    base = save(disk.folder("/a"), "a", [rows("t", [1, 2], [1, 2])], specs=specs)
    changes = [rows("t", [3], [3]), deleted("t", [1]), span("w", 0, [[1], [2]])]
    save(disk.folder("/b"), "b", changes, base=base, specs=specs)


def mangled_log(rng):
    disk, closed = Disk(), rng.random() < 0.5
    applied = a_log(disk, closed)
    path, inode = rng.choice(list(files(disk).items()))
    last = max(name for name in files(disk) if "/log-" in name)
    inode.data = mangle(inode.data, rng)
    before = {name: bytes(inode.data) for name, inode in files(disk).items()}
    try:
        found = Toy(disk.folder("/s"), 2).applied
    except StorageError as error:
        assert path in str(error)
        assert {name: inode.data for name, inode in files(disk).items()} == before
    else:
        torn = path == last and not closed
        assert found == (applied[: len(found)] if torn else applied)


def mangled_checkpoint(rng):
    disk = Disk()
    a_chain(disk)

    def read():
        checkpoint = Checkpoint.open("/b", opener=disk.folder)
        chunks = [{key: a.tolist() for key, a in c.tensors.items()} for c in checkpoint.chunks()]
        return checkpoint.manifest, chunks

    expected = read()
    path, inode = rng.choice(list(files(disk).items()))
    inode.data = mangle(inode.data, rng)
    try:
        assert read() == expected
    except StorageError as error:
        assert path in str(error)


def resealed(folder, name, rng):
    """Distorts a document and gives it the checksum to match."""
    document = json.loads(folder.read(name))
    kind = document["format"].removeprefix("shardwell ")
    write_document(folder, name, kind, distort(document["data"], rng))


def distorted_log(rng):
    disk = Disk()
    a_log(disk, closed=rng.random() < 0.5)
    folder = disk.folder("/s")
    resealed(folder, rng.choice([name for name in folder.names() if name.endswith(".json")]), rng)
    with suppress(StorageError):
        log = WriteAheadLog(folder, 2, sync=False, fresh=False)
        assert len(list(log.snapshot.chunks() if log.snapshot else ())) <= 2
        assert len(list(log.replay())) <= 12


def distorted_checkpoint(rng):
    disk = Disk()
    a_chain(disk)
    resealed(disk.folder(rng.choice(["/a", "/b"])), "manifest.json", rng)
    with suppress(StorageError, NotFoundError):
        checkpoint = Checkpoint.open("/b", opener=disk.folder)
        checkpoint.verify()
        for name, most in (("t", 3), ("w", 2)):
            assert sum(len(ids) for ids, _ in Weights.of(checkpoint, name).blocks()) <= most


def resealed_chunk(rng):
    disk = Disk()
    a_chain(disk)
    checkpoint = Checkpoint.open("/b", opener=disk.folder)
    entry = rng.choice(checkpoint.manifest.chunks)
    data = bytes(mangle(checkpoint.folder.read(entry.file), rng))
    checkpoint.folder.write(entry.file, [data])
    sealed = {"bytes": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}
    with suppress(StorageError):
        chunk = read_chunk(checkpoint.folder, parse_entry(entry.to_json() | sealed))
        assert sum(array.nbytes for array in chunk.tensors.values()) < len(data)


TARGETS = [
    mangled_log,
    mangled_checkpoint,
    distorted_log,
    distorted_checkpoint,
    resealed_chunk,
]


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=300)
@given(seed=st.integers(0, 2**32))
def test_a_parser_gives_the_right_data_or_refuses(target, seed):
    target(random.Random(seed))


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", TARGETS)
def test_the_same_for_longer(target):
    for seed in range(20_000):
        try:
            target(random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@given(st.binary() | st.text().map(lambda text: text.encode(errors="replace")))
def test_arbitrary_bytes_are_no_document(data):
    folder = Disk().folder("/d")
    folder.write("a.json", [data])
    with pytest.raises(StorageError, match=r"/d/a\.json is damaged"):
        read_document(folder, "a.json", "test")


def test_a_checkpoint_that_is_its_own_base_does_not_hang():
    disk = Disk()
    a_chain(disk)
    data = read_document(disk.folder("/a"), "manifest.json", "checkpoint")
    data["base"] = {"path": "../b", "id": "b"}
    write_document(disk.folder("/a"), "manifest.json", "checkpoint", data)
    with pytest.raises(StorageError, match="its own base"):
        contents(Checkpoint.open("/b", opener=disk.folder))
