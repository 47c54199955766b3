"""The log on a real file system."""

import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from ps.errors import FencedError, StorageError
from ps.storage.chunks import Chunk
from ps.storage.fs.opener import open_folder
from ps.storage.wal.log import WriteAheadLog
from tests.shared import ROOT
from tests.storage.logs import Toy, record

ONE_SEGMENT = 1 << 14


@pytest.fixture
def folder(tmp_path):
    return open_folder(str(tmp_path))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def disk_use(path):
    return sum(file.stat().st_size for file in path.iterdir() if file.name != "reserve")


def place_of(file, number):
    payload = record(number)[1].tobytes()
    return file.read_bytes().index(payload), len(payload)


@pytest.mark.parametrize("sync", [False, True])
def test_records_and_snapshots_come_back_through_restarts(folder, sync):
    toy = Toy(folder, 1, fresh=True, sync=sync)
    for epoch in range(2, 7):
        toy.push(*range(epoch * 20, epoch * 20 + 9))
        if epoch % 2:
            finish = toy.begin_snapshot()
            toy.push(epoch)
            finish()
        before, logged = toy.applied, toy.log.log_bytes
        toy = Toy(folder, epoch, sync=sync)
        assert (toy.applied, toy.log.log_bytes) == (before, logged)


def test_a_missing_state_is_never_taken_for_an_empty_one(folder):
    with pytest.raises(StorageError, match=f"state is missing: {folder.path}"):
        Toy(folder, 1)


def test_fresh_discards_what_was_there_and_nothing_else(folder, tmp_path):
    old = Toy(folder, 1, fresh=True)
    old.push(1, 2)
    old.snapshot()
    (tmp_path / "notes.txt").write_text("mine")
    Toy(folder, 2, fresh=True)
    assert folder.names() == ["head-2.json", "log-2-000001", "notes.txt", "owner-2", "reserve"]
    assert Toy(folder, 3).applied == []


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("epoch", [4, 5])
def test_an_epoch_that_is_not_the_highest_cannot_open(folder, epoch, fresh):
    toy = Toy(folder, 5, fresh=True)
    toy.push(1)
    with pytest.raises(FencedError):
        Toy(folder, epoch, fresh=fresh)
    toy.push(2)
    assert Toy(folder, 6).applied == [1, 2]


def test_a_replaced_log_can_do_nothing(folder):
    old = Toy(folder, 1, fresh=True)
    old.push(1)
    finish = old.begin_snapshot()
    new = Toy(folder, 2)
    for action in (lambda: old.push(2), old.log.check_owner, old.begin_snapshot, finish):
        with pytest.raises(FencedError):
            action()
    old.log.close()
    new.push(3)
    assert Toy(folder, 3).applied == [1, 3]


def test_running_out_of_descriptors_is_no_takeover(folder):
    toy, limits = Toy(folder, 1, fresh=True), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        toy.push(1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert Toy(folder, 2).applied == [1]


def test_appending_before_the_replay_is_a_mistake(folder):
    Toy(folder, 1, fresh=True).push(1)
    with pytest.raises(RuntimeError, match="replayed"):
        WriteAheadLog(folder, 2, sync=False, fresh=False).append(*record(2))


@pytest.mark.parametrize("tear", ["cut", "zeros"])
def test_a_torn_tail_is_dropped(folder, tmp_path, tear):
    Toy(folder, 1, fresh=True, segment_bytes=ONE_SEGMENT).push(1, 2, 3)
    (file,) = tmp_path.glob("log-*")
    start, size = place_of(file, 3)
    kept = file.read_bytes()[: start + size // 2]
    file.write_bytes(kept if tear == "cut" else kept + bytes(999))
    toy = Toy(folder, 2)
    toy.push(4)
    assert Toy(folder, 3).applied == [1, 2, 4]


def test_damage_to_any_byte_before_the_last_record_is_refused_or_harmless(folder, tmp_path):
    Toy(folder, 1, fresh=True, segment_bytes=ONE_SEGMENT).push(1, 2, 3)
    (file,) = tmp_path.glob("log-*")
    good, harmless = file.read_bytes(), 0
    for offset in range(sum(place_of(file, 2))):
        flip(file, offset)
        log, seen = WriteAheadLog(folder, 2 + offset, sync=False, fresh=False), []
        records = log.replay()
        try:
            seen = [next(records).header for _ in range(3)]
        except StorageError as error:
            assert f"{file} is damaged" in str(error)
        harmless += bool(seen)
        file.write_bytes(good)
    # These are the padding after a header of 2 bytes, a payload of 37 and a header of 3.
    assert harmless == 6 + 3 + 5


def test_after_a_clean_close_even_the_last_record_is_protected(folder, tmp_path):
    toy = Toy(folder, 1, fresh=True)
    toy.push(1, 2)
    toy.log.close()
    (file,) = tmp_path.glob("log-*")
    flip(file, place_of(file, 2)[0])
    with pytest.raises(StorageError, match=file.name):
        Toy(folder, 2)


@pytest.mark.parametrize("pattern", ["log-*", "chunk-*", "snapshot-*"])
@pytest.mark.parametrize("which", [0, -1])
def test_a_missing_file_is_named(folder, tmp_path, pattern, which):
    toy = Toy(folder, 1, fresh=True)
    toy.snapshot()
    toy.push(*range(12))
    file = sorted(tmp_path.glob(pattern))[which]
    file.rename(tmp_path / "aside")
    with pytest.raises(StorageError, match=f"{file} is missing"):
        Toy(folder, 2)
    (tmp_path / "aside").rename(file)
    assert Toy(folder, 3).applied == toy.applied


def test_a_payload_that_holds_records_is_not_taken_for_them(folder, tmp_path):
    other = tmp_path / "other"
    Toy(open_folder(str(other)), 1, fresh=True, segment_bytes=ONE_SEGMENT).push(1, 2, 3)
    inner = np.fromfile(next(other.glob("log-*")), np.uint8)
    WriteAheadLog(folder, 1, sync=False, fresh=True).append(b"", inner)
    flip(next(tmp_path.glob("log-*")), 20)
    assert Toy(folder, 2).applied == []


def test_disk_use_is_small_at_first_and_bounded_by_snapshots(folder, tmp_path):
    log = WriteAheadLog(folder, 1, sync=False, fresh=True, segment_bytes=1 << 20)
    assert disk_use(tmp_path) < 300_000
    payload, inodes, sizes = np.ones(100_000, np.uint8), [], []
    for _ in range(8):
        for _ in range(40):
            log.append(b"", payload)
            assert log.headroom() >= len(payload)
        writer = log.begin_snapshot()
        writer.write(Chunk("t", "counts", {"c": payload}))
        writer.commit({})
        assert log.log_bytes == 0
        files = [*tmp_path.glob("log-*"), *tmp_path.glob("chunk-*")]
        inodes.append({os.open(file, os.O_RDONLY) for file in files})  # This pins their numbers.
        sizes.append(disk_use(tmp_path))
    numbers = [{os.fstat(descriptor).st_ino for descriptor in held} for held in inodes]
    for descriptor in set().union(*inodes):
        os.close(descriptor)
    assert numbers[-1] == numbers[2], "files are reused"
    assert max(sizes) < 2.5 * 40 * len(payload)
    log.close()
    assert disk_use(tmp_path) < 2_200_000


def test_a_chunk_overwrites_the_retired_one_that_is_nearest_in_size(folder, tmp_path):
    log = WriteAheadLog(folder, 1, sync=False, fresh=True)

    def snapshot(*sizes):
        old = set(tmp_path.glob("chunk-*"))
        log.append(b"head", np.zeros(8, np.uint8))
        writer = log.begin_snapshot()
        for size in sizes:
            writer.write(Chunk("table", "rows", {"ids": np.arange(size)}))
        writer.commit({})
        return [file.stat().st_ino for file in sorted(set(tmp_path.glob("chunk-*")) - old)]

    middle, large, small = snapshot(2000, 3000, 1000)
    snapshot(10)
    assert snapshot(900, 5000, 2000) == [small, large, middle]
    log.close()


def test_an_older_snapshot_cannot_replace_a_newer_one(folder):
    toy = Toy(folder, 1, fresh=True)
    toy.push(1)
    older = toy.begin_snapshot()
    toy.push(2)
    toy.snapshot()
    older()
    assert toy.log.snapshot.state == {"count": 2}
    assert Toy(folder, 2).applied == [1, 2]


def test_snapshots_on_another_thread_run_beside_appends(folder):
    toy, thread = Toy(folder, 1, fresh=True), None
    for number in range(1500):
        toy.push(number)
        if thread is None or not thread.is_alive():
            thread = threading.Thread(target=toy.begin_snapshot())
            thread.start()
    thread.join()
    assert toy.log.snapshot.state["count"] > 0
    assert Toy(folder, 2).applied == list(range(1500))


WRITER = """
import itertools, sys
from ps.storage.fs.opener import open_folder
from tests.storage.logs import Toy
toy = Toy(open_folder(sys.argv[1]), int(sys.argv[2]))
for number in itertools.count(len(toy.applied)):
    toy.push(number)
    print(number, flush=True)
    if number % 23 == 0:
        toy.snapshot()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_a_real_process_that_is_killed_or_replaced_loses_nothing(folder, killed):
    Toy(folder, 1, fresh=True)
    for epoch in (2, 4):
        command = [sys.executable, "-c", WRITER, folder.path, str(epoch)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
            try:
                lines = [process.stdout.readline() for _ in range(100)]
                if killed:
                    process.send_signal(signal.SIGKILL)
                    process.wait()
                applied = Toy(folder, epoch + 1).applied
                lines += process.stdout.readlines()
                assert killed or "FencedError" in process.stderr.read().splitlines()[-1]
            finally:
                process.kill()
        last = int([line for line in lines if line.endswith("\n")][-1])
        assert applied in (list(range(last + 1)), list(range(last + 2)))
