"""A real cluster on a small file system: staying within it, and what happens when it is full."""

import logging
import os
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import ps
from ps.shard import compaction as snapshots
from ps.shard import service as shard
from ps.storage.wal.log import SnapshotWriter, WriteAheadLog
from tests.local import LocalCluster
from tests.training import counter, ones

MB = 1 << 20
DIM = 256  # A row is then 1 KB.
IDS = np.arange(200)
FULL = "No space left on device"


class SmallDisk:
    """A mounted file system that a test can fill with a file of its own."""

    def __init__(self, path):
        self.path, self.state = path, path / "state"

    def free(self):
        return shutil.disk_usage(self.path).free

    def fill(self, leaving=0):
        with suppress(OSError), open(self.path / "filler", "ab", buffering=0) as file:
            while (extra := self.free() - leaving) > 0:
                file.write(bytes(extra))

    def clear(self):
        (self.path / "filler").unlink()


@pytest.fixture
def disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs here")
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


def push(client, ids=IDS):
    client.push(ones(ids, dim=DIM))


def drain_logs(cluster):
    """Takes away the room that the logs have allocated ahead, as a record of that size would."""
    for node in cluster.shards.values():
        with node._registration.shard._writer.lock:
            log = node._registration.shard._wal
            log._files._trim(1 << 40, spares=True)
            log._writer._file.truncate(log._writer.used)
            log._writer.allocated = log._writer.used


def await_reserves(disk, size):
    """A shard that has grown sets room aside for its snapshot in the background."""
    reserves = list(disk.state.glob("shard-*/reserve"))
    eventually(lambda: all(file.stat().st_size > size for file in reserves))


def eventually(condition):
    until = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < until
        time.sleep(0.01)
    return result


def test_a_small_disk_is_never_filled_by_the_log(disk):
    with LocalCluster(3, state_dir=disk.state) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        least_free = disk.free()
        for _ in range(400):  # 80 MB
            push(client)
            least_free = min(least_free, disk.free())
        assert least_free > MB
        assert (client.pull("count", IDS) == 400).all()


def test_shards_get_out_of_a_disk_that_something_else_has_filled(disk, monkeypatch):
    """Each shard is larger than its least reserve, and has written no snapshot of that size."""
    monkeypatch.setattr(snapshots.Compactor, "_log_is_long", lambda _: False)
    ids = np.arange(4000)
    with LocalCluster(2, state_dir=disk.state) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        push(client, ids)
        await_reserves(disk, 3 * MB)
        disk.fill()
        for _ in range(200):  # 40 MB
            push(client)
        cluster.restart(0)
        assert (client.pull("count", ids)[:, 0] == np.where(ids < len(IDS), 201, 1)).all()


@pytest.mark.parametrize("durability", ["checkpoint", "log", "fsync"])
def test_saves_and_restarts_need_no_free_byte(disk, tmp_path, durability):
    with (
        LocalCluster(2, state_dir=disk.state, durability=durability) as cluster,
        cluster.connect() as client,
    ):
        counter(client, dim=DIM)
        push(client)
        await_reserves(disk, MB + (64 << 10))
        for number in range(3):
            drain_logs(cluster)
            disk.fill()
            base = tmp_path / str(number - 1) if number else None
            client.save(tmp_path / str(number), base=base)
        disk.fill()
        cluster.stop_coordinator()
        cluster.start_coordinator()
        disk.fill()
        cluster.restart(1)
        assert (client.pull("count", IDS) == 1).all()
    assert (ps.load(tmp_path / "2").pull("count", IDS) == 1).all()
    disk.fill()
    with LocalCluster(2, state_dir=disk.state) as cluster, cluster.connect() as client:
        assert (client.pull("count", IDS) == 1).all()


def test_a_shard_too_large_for_its_disk_is_saved_and_its_increments_stay_right(disk, tmp_path):
    ids = np.arange(5000)
    with (
        LocalCluster(1, state_dir=disk.state, durability="checkpoint") as cluster,
        cluster.connect() as client,
    ):
        counter(client, dim=DIM)
        push(client)
        client.save(tmp_path / "early")
        disk.fill()
        push(client, ids)
        assert client.save(tmp_path / "full")["rows"] == len(ids)
        assert (ps.load(tmp_path / "full").pull("count", IDS) == 2).all()
        cluster.restart(0)  # It goes back to the first save, which is older than the base.
        live = client.pull("count", ids)
        assert (live[: len(IDS)] == 1).all()
        with pytest.warns(ps.LostPushWarning):
            client.save(tmp_path / "more", base=tmp_path / "full")
    assert (ps.load(tmp_path / "more").pull("count", ids) == live).all()


def test_what_a_full_disk_stops_says_so_and_harms_nothing(disk):
    with (
        LocalCluster(3, state_dir=disk.state) as cluster,
        cluster.connect() as client,
    ):
        counter(client, dim=DIM)
        push(client)
        client.save(disk.path / "good")
        many = np.arange(12_000)
        # The writes come last, because they start compactions, which free some room.
        for call, place in [
            (partial(client.save, disk.path / "good"), "good/chunk-"),
            (partial(client.scale, 4), "state/shard-0003"),
            (partial(LocalCluster, 1, state_dir=disk.path / "other"), "other"),
            (partial(push, client, many), "state/shard-"),
            (
                partial(client.create_parameter, "w", np.ones(3 * MB), optimizer=None),
                "state/shard-",
            ),
        ]:
            disk.fill()
            with pytest.raises((ps.LimitError, ps.StorageError), match=f"{place}.*{FULL}"):
                call()
        assert (client.pull("count", many)[:, 0] == (many < len(IDS))).all()
        assert (ps.load(disk.path / "good").pull("count", IDS) == 1).all()
        disk.clear()
        push(client)
        cluster.restart(1)
        assert (client.pull("count", IDS) == 2).all()


@pytest.mark.parametrize("drained", [False, True], ids=["while copying", "from the start"])
def test_a_scaling_that_fills_the_disk_is_abandoned(disk, tmp_path, drained):
    ids = np.arange(4000)
    with LocalCluster(4, state_dir=disk.state) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        for some in np.split(ids, 20):
            push(client, some)
        if drained:
            drain_logs(cluster)
        disk.fill()
        with pytest.raises(ps.LimitError, match=FULL):
            client.scale(1)
        client.save(tmp_path / "rescued")
        disk.clear()
        push(client, ids)
        assert (client.pull("count", ids) == 2).all()


def test_a_drop_and_an_alter_need_no_free_byte(disk):
    with LocalCluster(2, state_dir=disk.state) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        counter(client, "other")
        push(client)
        drain_logs(cluster)
        disk.fill()
        client.alter("other", max_rows=5)
        client.drop("count")
        assert {name: spec["max_rows"] for name, spec in client.parameters().items()} == {
            "other": 5
        }
        disk.clear()


def test_a_periodic_save_and_a_restart_with_no_reserve_name_the_full_disk(disk):
    options = dict(checkpoint_dir=str(disk.path / "saves"), checkpoint_every=0.05)
    with LocalCluster(1, state_dir=disk.state, **options) as cluster, cluster.connect() as client:
        disk.fill(leaving=MB)
        client.create_parameter("w", np.ones(MB // 8), optimizer=None)

        def error():
            disk.fill()
            return client.status()["checkpoint"]["error"]

        assert FULL in eventually(error)
    with LocalCluster(1, state_dir=disk.state) as cluster, cluster.connect() as client:
        cluster.stop(0)
        (disk.state / "reserve").unlink()
        (disk.state / "reserve").mkdir()  # It cannot be made again.
        disk.fill()
        cluster.start(0)
        with pytest.raises(ps.LimitError, match=f"shard 0 cannot serve.*cluster.json.*{FULL}"):
            client.pull("w")
        disk.clear()
        eventually(lambda: client.status()["shards"][0]["state"] == "serving")
        assert (client.pull("w") == 1).all()


@pytest.fixture
def miniature(monkeypatch):
    """Every 64 MB in the bound of docs/checkpoints.md becomes 512 KB."""
    monkeypatch.setattr(snapshots, "LEAST_LOG", MB // 2)
    monkeypatch.setattr(shard, "WriteAheadLog", partial(WriteAheadLog, segment_bytes=MB // 2))


def folder_bytes(path):
    """A scan is repeated if a file was renamed or removed under it."""
    while True:
        with suppress(FileNotFoundError):
            names = sorted(os.listdir(path))
            size = sum((path / name).stat().st_size for name in names)
            if names == sorted(os.listdir(path)):
                return size


@pytest.mark.parametrize("pushed", [1000, 4000])
def test_the_state_folder_keeps_its_bound_under_large_pushes(
    tmp_path, monkeypatch, miniature, pushed
):
    def slowly(self, state, commit=SnapshotWriter.commit):
        time.sleep(0.1)  # This lets the pushes outrun the compaction.
        commit(self, state)

    def work():
        with cluster.connect() as client:
            for _ in range(24_000 // pushed // 2):
                push(client, ids[:pushed])
                sizes.append(folder_bytes(tmp_path / "shard-0000"))

    monkeypatch.setattr(SnapshotWriter, "commit", slowly)
    ids, sizes = np.arange(4000), []
    with LocalCluster(1, state_dir=tmp_path) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        push(client, ids)
        size = client.status()["shards"][0]["bytes"]
        with ThreadPoolExecutor(2) as pool:
            for restart in (False, True):
                if restart:
                    cluster.restart(0)
                for worker in [pool.submit(work) for _ in range(2)]:
                    worker.result()
        assert (client.pull("count", ids[:pushed]) == 1 + len(sizes)).all()
    snapshot_room, log, reserve = 2.125 * size, 2 * size + MB, MB // 2
    assert 3 * size < max(sizes) <= snapshot_room + log + reserve + pushed * (4 * DIM + 8)


def test_a_log_that_cannot_be_compacted_stops_at_its_bound(monkeypatch, miniature, caplog):
    broken, write = threading.Event(), SnapshotWriter.write

    def failing(*arguments):
        if broken.is_set():
            raise ps.StorageError("Input/output error")
        write(*arguments)

    monkeypatch.setattr(SnapshotWriter, "write", failing)
    monkeypatch.setattr(snapshots, "_RETRY_SECONDS", 0.2)
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        broken.set()
        refusal = "reached its bound.*cannot be compacted: Input/output error$"
        with pytest.raises(ps.StorageError, match=refusal):
            for pushes in range(100):  # noqa: B007
                push(client)
        assert (client.pull("count", IDS) == pushes).all()
        assert 2 * MB <= max(one["log_bytes"] for one in client.status()["shards"]) < 2.2 * MB
        assert "could not compact its log into a snapshot: Input/output error" in caplog.text
        broken.clear()
        eventually(lambda: not any(one["log_bytes"] for one in client.status()["shards"]))
        push(client)
        assert (client.pull("count", IDS) == pushes + 1).all()


def test_saves_and_compactions_are_logged(tmp_path, miniature, caplog):
    caplog.set_level(logging.INFO, "ps")
    options = dict(checkpoint_dir=str(tmp_path / "auto"), checkpoint_every=0.2)
    (tmp_path / "file").touch()
    with LocalCluster(1, **options) as cluster, cluster.connect() as client:
        counter(client, dim=DIM)
        push(client, np.arange(500))
        push(client, np.arange(500))
        size = client.save(tmp_path / "a")["bytes"]
        with pytest.raises(ps.StorageError):
            client.save(tmp_path / "file")
        for line in [
            rf"saved {tmp_path}/a: {size:,} bytes in [\d.]+ s",
            rf"saved {tmp_path}/auto/periodic-\S+: [\d,]+ bytes in [\d.]+ s",
            rf"the save to {tmp_path}/file failed after [\d.]+ s: .*Not a directory",
            r"shard 0 compacted 1,0[\d,]+ bytes of log into a snapshot of 5\d\d,\d+ bytes in \d",
        ]:
            eventually(lambda line=line: re.search(line, caplog.text))
