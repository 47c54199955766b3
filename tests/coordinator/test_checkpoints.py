"""Saving and restoring a running cluster."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import ps
from ps.shard import compaction as snapshots
from ps.shard import restore
from ps.shard import snapshot_task as task
from ps.storage.chunks import ChunkWriter
from ps.storage.fs.local import LocalFolder
from tests import training
from tests.local import LocalCluster
from tests.training import counter, ones


@pytest.mark.parametrize("increments", [False, True])
@pytest.mark.parametrize("shards", [1, 5])
def test_training_goes_on_bit_for_bit_on_other_shards(undisturbed, tmp_path, shards, increments):
    with LocalCluster(3) as cluster, cluster.connect() as client:
        training.create(client)
        base = None
        for part in range(4):
            training.train(client, range(2 * part, 2 * part + 2))
            path = client.save(tmp_path / str(part), base=base)["path"]
            base = path if increments else None
            if part == 1:
                client.scale(2)
                cluster.restart(0)
    with LocalCluster(shards, restore=path) as cluster, cluster.connect() as client:
        training.train(client, range(8, 10))
        client.save(tmp_path / "last", base=base)
    with LocalCluster(2, restore=tmp_path / "last") as cluster, cluster.connect() as client:
        training.create(client)  # This is harmless, as in a script that is simply run again.
        training.train(client, range(10, 12))
        assert not training.differences(training.everything(client), undisturbed)


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("shards", [1, 3])
def test_restored_shards_recover_without_the_checkpoint(
    undisturbed, tmp_path, monkeypatch, shards, threaded
):
    monkeypatch.setattr(restore, "WORTH_A_THREAD", 0 if threaded else 1 << 40)
    with LocalCluster(2) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(8))
        client.save(tmp_path / "saved")
    with LocalCluster(shards, restore=tmp_path / "saved") as cluster, cluster.connect() as client:
        shutil.rmtree(tmp_path / "saved")
        training.train(client, range(8, 10))
        for index in range(shards):
            cluster.restart(index)
        training.train(client, range(10, 12))
        assert not training.differences(training.everything(client), undisturbed)


def test_a_restore_that_cannot_write_its_snapshot_fails(tmp_path, monkeypatch):
    def full(*_):
        raise ps.LimitError("the disk is full")

    with LocalCluster(1) as cluster, cluster.connect() as client:
        training.create(client)
        client.save(tmp_path)
    monkeypatch.setattr(restore, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(ChunkWriter, "write", full)
    with pytest.raises(ps.LimitError, match="the disk is full"):
        LocalCluster(1, restore=tmp_path)


def test_an_increment_holds_only_what_changed(tmp_path):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(np.arange(5000)))
        client.assign("count", np.arange(5000, 9000), np.ones((4000, 1)))
        assert client.save(tmp_path / "full")["rows"] == 9000
        client.push(ones([1, 2, 10**9]))
        client.assign("count", [3], [[7]])
        assert client.save(tmp_path / "more", base=tmp_path / "full")["rows"] == 4
        with pytest.raises(ps.ConflictError, match="own base"):
            client.save(tmp_path / "full", base=tmp_path / "more")
    assert ps.load(tmp_path / "more").pull("count", [0, 1, 3]).tolist() == [[1], [2], [7]]
    with LocalCluster(2) as other, other.connect() as client:  # noqa: SIM117
        with pytest.raises(ps.ConflictError, match="neither saved it"):
            client.save(tmp_path / "stranger", base=tmp_path / "full")


@pytest.mark.parametrize(("mode", "shards"), [("async", 1), ("sync", 3)])
def test_a_save_during_pushes_shows_one_step(tmp_path, mode, shards):
    """Each step updates a window of ids, and the oldest are evicted."""
    width, window, stride, age = 64, 6000, 1500, 20

    def expected(steps):
        counts = np.zeros(stride * steps + window)
        for step in range(steps):
            counts[stride * step : stride * step + window] += 1
        counts[: stride * max(steps - age, 0)] = 0
        return counts

    with LocalCluster(shards) as cluster, cluster.connect() as saver:
        saver.create_table("count", width, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros(), max_age=age)
        saver.create_parameter("steps", np.zeros(400_000), optimizer=ps.Sgd(lr=1.0))
        stop, warm = threading.Event(), threading.Event()

        def work():
            with cluster.connect(mode=mode, workers=1) as client:
                for step in range(600):
                    ids = np.arange(window) + stride * step
                    client.push({**ones(ids, dim=width), "steps": -np.ones(400_000, np.float32)})
                    if step == age:
                        warm.set()
                    if stop.is_set():
                        break

        worker = threading.Thread(target=work)
        worker.start()
        try:
            assert warm.wait(120)
            for number in range(4):
                base = tmp_path / str(number - 1) if number else None
                saver.save(tmp_path / str(number), base=base)
        finally:
            stop.set()
            worker.join()
    seen = set()
    for number in range(4):
        saved = ps.load(tmp_path / str(number))
        (steps,) = np.unique(saved.pull("steps")).astype(int)
        counts = expected(steps)
        assert (saved.pull("count", np.arange(len(counts))) == counts[:, None]).all()
        seen.add(steps)
    assert len(seen) > 1


def test_a_slow_save_holds_up_only_what_it_cannot_copy(tmp_path, monkeypatch):
    writing, go_on, write = threading.Event(), threading.Event(), ChunkWriter.write

    def slowly(*arguments):
        writing.set()
        go_on.wait(60)
        write(*arguments)

    with LocalCluster(1) as cluster, cluster.connect() as saver, cluster.connect() as client:
        counter(client)
        for name, size in (("small", 10), ("large", 2_000_000)):
            client.create_parameter(name, np.zeros(size), optimizer=ps.Sgd(lr=1.0))
        monkeypatch.setattr(ChunkWriter, "write", slowly)
        saving = threading.Thread(target=saver.save, args=(tmp_path,))
        saving.start()
        assert writing.wait(60)
        client.push({**ones([1]), "small": np.ones(10)})
        held = client.push_async({"large": np.ones(2_000_000)})
        assert not wait([held], 0.3).done and saving.is_alive()
        go_on.set()
        held.result()
        saving.join()
    saved = ps.load(tmp_path).pull_many({"count": [1], "small": None, "large": None})
    assert not any(values.any() for values in saved.values())


@pytest.fixture
def hung(tmp_path, monkeypatch):
    """A folder whose writes do not return, as on a network file system that has lost its server."""
    entered, back, write = threading.Event(), threading.Event(), LocalFolder.write

    def hang(folder, *arguments, **options):
        if folder.path == str(tmp_path / "hung"):
            entered.set()
            back.wait(120)
        write(folder, *arguments, **options)

    monkeypatch.setattr(LocalFolder, "write", hang)
    yield tmp_path / "hung", entered, back
    back.set()


@pytest.mark.parametrize("held_up", ["count", "large"])
def test_a_save_that_hangs_is_abandoned_for_the_pushes_that_wait(
    tmp_path, monkeypatch, hung, held_up
):
    monkeypatch.setattr(task, "BLOCKING_STALL_SECONDS", 0.3)
    monkeypatch.setattr(task, "STALL_SECONDS", 1000)
    (path, entered, back), ids = hung, np.arange(4000)
    with LocalCluster(1) as cluster, cluster.connect() as saver, cluster.connect() as client:
        counter(client, dim=256)
        client.create_parameter("large", np.zeros(1_200_000), optimizer=ps.Sgd(lr=1.0))
        gradients = {**ones(ids, dim=256), "large": -np.ones(1_200_000)}
        client.push(gradients)
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(saver.save, path)
            assert entered.wait(60)
            for _ in range(2):
                client.push({held_up: gradients[held_up]})
            with pytest.raises(ps.StorageError, match=f"{path} did not answer.*pushes were wait"):
                saving.result()
        monkeypatch.setattr(task, "BLOCKING_STALL_SECONDS", 1000)
        saver.save(tmp_path / "healthy")
        saver.scale(2)
        writers = [thread for thread in threading.enumerate() if thread.name == "shardwell-save"]
        back.set()
        for writer in writers:
            writer.join(60)
        assert not any(path.iterdir())
        assert (client.pull(held_up, ids) == 3).all()
    assert (ps.load(tmp_path / "healthy").pull(held_up, ids) == 3).all()


def test_the_log_is_compacted_while_a_save_hangs(monkeypatch, hung):
    monkeypatch.setattr(snapshots, "LEAST_LOG", 1 << 18)
    monkeypatch.setattr(task, "STALL_SECONDS", 1000)
    (path, entered, back), ids = hung, np.arange(100)
    with LocalCluster(1) as cluster, cluster.connect() as saver, cluster.connect() as client:
        counter(client, dim=256)
        client.push(ones(ids, dim=256))
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(saver.save, path)
            assert entered.wait(60)
            for _ in range(50):  # 5 MB
                client.push(ones(ids, dim=256))
            log_bytes, saved = client.status()["shards"][0]["log_bytes"], saving.done()
            back.set()
            assert log_bytes < 2 << 20 and not saved
            saving.result()
    assert (ps.load(path).pull("count", ids) == 1).all()


def test_rows_that_a_large_push_sets_aside_are_saved_in_small_chunks(hung):
    (path, entered, back), ids = hung, np.arange(4000)
    with LocalCluster(1) as cluster, cluster.connect() as saver, cluster.connect() as client:
        counter(client, dim=256)
        client.push(ones(ids, dim=256))
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(saver.save, path)
            assert entered.wait(60)
            client.push(ones(ids, dim=256))
            back.set()
            saving.result()
    assert max(file.stat().st_size for file in path.iterdir()) < 2 * (256 << 10)
    assert (ps.load(path).pull("count", ids) == 1).all()


def test_periodic_saves_keep_the_newest(tmp_path):
    options = dict(checkpoint_dir=str(tmp_path), checkpoint_every=0.05, checkpoint_keep=2)
    with LocalCluster(2, **options) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones([1]))
        paths, until = set(), time.monotonic() + 60
        while len(paths - {None}) < 4 and time.monotonic() < until:
            paths.add(last := client.status()["checkpoint"]["path"])
    assert len(paths - {None}) == 4
    assert 2 <= len(list(tmp_path.glob("*/manifest.json"))) <= 3  # One may await pruning.
    assert ps.load(last).pull("count", 1).item() == 1


def test_paths_stay_below_the_root(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "link").symlink_to(tmp_path)
    with LocalCluster(1, checkpoint_root=str(root)) as cluster, cluster.connect() as client:
        counter(client)
        assert client.save("a")["path"] == str(root / "a")
        for path in ("../out", tmp_path / "out", "link/out", "memory://out"):
            with pytest.raises(ps.InvalidError, match="outside the checkpoint root"):
                client.save(path)
        with pytest.raises(ps.InvalidError, match="outside"):
            client.save("b", base="../a")
    assert [path.name for path in tmp_path.iterdir()] == ["root"]


def test_a_relative_path_is_the_client_s_own(tmp_path, monkeypatch):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        monkeypatch.chdir(tmp_path)
        assert client.save("here")["path"] == str(tmp_path / "here")


def test_saving_to_a_url_and_over_an_old_checkpoint():
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        for _ in range(2):
            client.push(ones(np.arange(99)))
            client.save("memory://bucket/model")
    with LocalCluster(3, restore="memory://bucket/model") as cluster, cluster.connect() as client:
        assert (client.pull("count", np.arange(99)) == 2).all()


def test_increments_may_go_to_another_store_than_their_base(tmp_path):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        counter(client)
        base = None
        for id_, path in enumerate([tmp_path / "a", "memory://bucket/increment", tmp_path / "c"]):
            client.push(ones([id_]))
            base = client.save(path, base=base)["path"]
    assert (ps.load(base).pull("count", [0, 1, 2]) == 1).all()


def test_a_damaged_checkpoint_is_refused_by_name(tmp_path):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(np.arange(99)))
        client.save(tmp_path)
    chunk = sorted(tmp_path.glob("*.safetensors"))[-1]
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
    with pytest.raises(ps.StorageError, match=chunk.name):
        LocalCluster(2, restore=tmp_path)
