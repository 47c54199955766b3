"""Chunks go past the page cache where they can, and arrive whole whatever gets in the way."""

import errno
import fcntl
import os

import numpy as np
import pytest

from ps.errors import LimitError, StorageError
from ps.storage.chunks import Chunk, ChunkWriter, read_chunks
from ps.storage.fs.opener import open_folder

DATA = np.random.default_rng(0).integers(0, 256, 1_200_001, np.uint8)


@pytest.fixture
def folder(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    return open_folder(str(tmp_path / "shard"))


def spoil(monkeypatch, code):
    """The next direct write gets half way, and with a `code` then fails."""
    calls = []

    def faulty(descriptor, data, offset):
        monkeypatch.undo()
        calls.append(offset)
        half = len(data) // 2
        done = os.pwrite(descriptor, data[: half - half % 4096], offset)
        if code:
            raise OSError(code, os.strerror(code))
        return done

    monkeypatch.setattr(os, "pwrite", faulty)
    return calls


@pytest.mark.parametrize("code", [0, errno.EINVAL])
def test_a_short_or_unsuitable_write_is_repeated(folder, monkeypatch, code):
    calls = spoil(monkeypatch, code)
    folder.write("chunk", [b"head", DATA])
    assert calls and bytes(folder.read_once("chunk")) == b"head" + bytes(DATA)


@pytest.mark.parametrize(("code", "kind"), [(errno.ENOSPC, LimitError), (errno.EIO, StorageError)])
def test_a_failed_write_names_its_file(folder, monkeypatch, code, kind):
    spoil(monkeypatch, code)
    with pytest.raises(kind, match="shard/chunk"):
        folder.write("chunk", [DATA])


def test_a_file_system_need_not_offer_it(folder, monkeypatch):
    control, refusals = fcntl.fcntl, []

    def refusing(descriptor, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            refusals.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", refusing)
    folder.write("chunk", [DATA])
    assert bytes(folder.read_once("chunk")) == bytes(DATA)
    assert len(refusals) == 2


def test_reading_ahead_keeps_the_order_of_chunks_and_of_damage(folder):
    writer = ChunkWriter(folder, "test", 0, False)
    sizes = [400_000, 3, 500_000, 300_000, 5, 600_000]
    for size in sizes:
        writer.write(Chunk("w", "range", {"w": np.full((size, 1), size, np.float32)}))
    entries = writer.finish()
    chunks = list(read_chunks(folder, entries))
    assert [np.unique(chunk.tensors["w"]).item() for chunk in chunks] == sizes
    folder.remove(entries[3].file)
    reading = read_chunks(folder, entries)
    assert [next(reading).rows for _ in range(3)] == sizes[:3]
    with pytest.raises(StorageError, match=entries[3].file):
        next(reading)
