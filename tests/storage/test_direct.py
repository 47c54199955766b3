"""Faults in writes past the page cache lose no acknowledged record."""

import errno
import fcntl
import os
from contextlib import closing, nullcontext

import numpy as np
import pytest

from ps.errors import LimitError, StorageError
from ps.storage import direct
from ps.storage.folder import open_folder
from ps.storage.journal import Journal

RECORDS = [np.random.default_rng(n).integers(0, 256, 600_001 + n, np.uint8) for n in range(3)]
CALLS = range(3)  # of one record: its whole blocks, then each of its two ends


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(direct.Chooser, "choose", lambda *_: nullcontext(True))
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    return open_folder(str(tmp_path / "shard"))


@pytest.fixture
def journal(folder):
    with closing(Journal(folder, 1, sync=False, fresh=True)) as opened:
        opened.append(b"head", RECORDS[0])
        yield opened


def replayed(folder):
    with closing(Journal(folder, 2, sync=False, fresh=False)) as successor:
        return [payload.tobytes() for _, payload in successor.replay()]


def spoil(monkeypatch, call, code):
    """That call of `os.pwrite` writes half or less, and with a `code` then fails. Counts calls."""
    pwrite, calls = os.pwrite, []

    def faulty(descriptor, data, offset):
        calls.append(offset)
        if len(calls) != call + 1:
            return pwrite(descriptor, data, offset)
        half = len(data) // 2
        done = pwrite(descriptor, data[: half - half % direct.BLOCK or half], offset)
        if code:
            raise OSError(code, os.strerror(code))
        return done

    monkeypatch.setattr(os, "pwrite", faulty)
    return calls


@pytest.mark.parametrize(("call", "code"), [*((call, 0) for call in CALLS), (0, errno.EINVAL)])
def test_a_short_or_unsuitable_write_is_repeated(folder, journal, monkeypatch, call, code):
    calls = spoil(monkeypatch, call, code)
    for record in RECORDS[1:]:
        journal.append(b"head", record)
    assert len(calls) > call
    assert replayed(folder) == list(map(bytes, RECORDS))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("code", "kind"), [(errno.ENOSPC, LimitError), (errno.EIO, StorageError)])
def test_a_failed_write_leaves_the_log_as_it_was(folder, journal, monkeypatch, call, code, kind):
    spoil(monkeypatch, call, code)
    with pytest.raises(kind):
        journal.append(b"head", RECORDS[1])
    journal.append(b"head", RECORDS[2])
    assert replayed(folder) == [bytes(RECORDS[0]), bytes(RECORDS[2])]


@pytest.mark.parametrize("code", [0, errno.EINVAL])
def test_a_short_or_unsuitable_write_of_a_chunk_is_repeated(folder, monkeypatch, code):
    calls = spoil(monkeypatch, 0, code)
    folder.write("chunk", [b"head", RECORDS[0]])
    assert calls and folder.read("chunk") == b"head" + bytes(RECORDS[0])


def test_a_file_system_need_not_offer_it(folder, journal, monkeypatch):
    control, refusals = fcntl.fcntl, []

    def refusing(descriptor, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            refusals.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", refusing)
    journal.append(b"head", RECORDS[1])
    folder.write("chunk", [RECORDS[2]])
    assert folder.read("chunk") == bytes(RECORDS[2])
    assert refusals and replayed(folder) == list(map(bytes, RECORDS[:2]))
