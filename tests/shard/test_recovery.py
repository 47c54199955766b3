"""Restarts of the real servers, on every transport. tests/cluster does the same with kill -9."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import ps
from ps.coordinator.state_file import read_state
from ps.shard import compaction
from ps.storage.fs.local import LocalFolder
from ps.storage.fs.opener import open_folder
from tests import training
from tests.local import LocalCluster
from tests.training import counter, ones

IDS = np.arange(200)


@pytest.mark.parametrize("durability", ["log", "fsync"])
def test_restarts_change_no_bit(undisturbed, transport, durability, monkeypatch):
    monkeypatch.setattr(compaction, "LEAST_REPLAY", 1 << 20)
    monkeypatch.setattr(compaction, "LOG_RATIO", 0.5)
    with LocalCluster(3, durability=durability) as cluster:
        with cluster.connect(transport=transport) as client:
            training.create(client)
            for step in range(12):
                client.push(training.gradients(step))
                if step % 3 == 1:
                    cluster.restart(step // 3 % 3)
            assert not training.differences(training.everything(client), undisturbed)
        assert cluster.coordinator.status()["shards"][0]["restarts"] == 2


def test_training_goes_on_while_the_coordinator_is_down(transport):
    with (
        LocalCluster(2) as cluster,
        cluster.connect(transport=transport, mode="sync", workers=1) as client,
    ):
        counter(client)
        cluster.stop_coordinator()
        client.push(ones(IDS))
        assert (client.pull("count", IDS) == 1).all()
        cluster.start_coordinator()
        assert client.status()["restarts"] == 1


@pytest.mark.parametrize("durability", ["checkpoint", "log"])
def test_a_state_dir_resumes_on_any_number_of_shards(undisturbed, tmp_path, durability):
    for part, shards in enumerate([2, 2, 3, 1]):
        with LocalCluster(shards, state_dir=tmp_path, durability=durability) as cluster:
            with cluster.connect() as client:
                training.create(client)
                training.train(client, range(3 * part, 3 * part + 3))
                found = training.everything(client)
            assert len(cluster.shards) == shards
    assert not training.differences(found, undisturbed)


def test_two_live_clusters_cannot_share_a_state_dir(tmp_path):
    with LocalCluster(1, state_dir=tmp_path) as cluster:
        cluster.stop_coordinator()  # its shard still holds the folder
        with pytest.raises(ps.ConflictError, match="in use"):
            LocalCluster(1, state_dir=tmp_path)


def test_restoring_never_overwrites_a_state_dir(tmp_path):
    with LocalCluster(1, state_dir=tmp_path / "state") as cluster, cluster.connect() as client:
        client.save(tmp_path / "saved")
    with pytest.raises(ps.ConflictError, match="already holds a cluster"):
        LocalCluster(1, state_dir=tmp_path / "state", restore=tmp_path / "saved")


def test_a_restore_that_failed_on_one_shard_is_not_taken_for_a_cluster(tmp_path):
    class HalfUp(LocalCluster):
        def wait(self):
            while not read_state(open_folder(str(state))).shard_record(0).has_state:
                time.sleep(0.02)

    state, good, bad = tmp_path / "state", tmp_path / "good", tmp_path / "bad"
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))
        client.save(good)
        client.save(bad)
    next(bad.glob("chunk-*-0001-000000.*")).unlink()
    HalfUp(2, state_dir=state, restore=bad).shutdown()
    with pytest.raises(ps.ConflictError, match=r"unfinished restore of .*bad.*empty it"):
        LocalCluster(2, state_dir=state, restore=good)


def test_a_shard_without_its_state_says_so(tmp_path, transport):
    with (
        LocalCluster(2, state_dir=tmp_path) as cluster,
        cluster.connect(transport=transport) as client,
    ):
        counter(client)
        client.push(ones(IDS))
        cluster.stop(1)
        shutil.move(tmp_path / "shard-0001", tmp_path / "aside")
        cluster.start(1)
        with pytest.raises(ps.StorageError, match=r"shard 1.*missing"):
            client.pull("count", IDS)
        assert client.status()["shards"][1]["state"] == "failed"
        shutil.copytree(tmp_path / "aside", tmp_path / "shard-0001", dirs_exist_ok=True)
        while client.status()["shards"][1]["state"] != "serving":
            time.sleep(0.02)
        assert (client.pull("count", IDS) == 1).all()


def test_a_replaced_shard_acknowledges_nothing(transport):
    with LocalCluster(1) as cluster, cluster.connect(transport=transport) as old:
        counter(old)
        old.push(ones(IDS))
        zombie = cluster.shards.pop(0)
        zombie._coordinator.attempt = lambda *_: (_ for _ in ()).throw(ps.UnavailableError("cut"))
        try:
            cluster.start(0)
            while cluster.coordinator.status()["shards"][0]["restarts"] == 0:
                time.sleep(0.02)
            cluster.wait()
            old.push(ones(IDS))  # first goes to the zombie, over a link that is still open
            with cluster.connect() as new:
                assert (new.pull("count", IDS) == 2).all()
        finally:
            zombie.close()


def test_without_a_log_the_tail_is_lost_and_reported(tmp_path):
    with LocalCluster(1, durability="checkpoint") as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))
        client.save(tmp_path)
        counter(client, "later")
        for _ in range(3):
            client.push(ones(IDS))
        cluster.restart(0)
        with pytest.warns(ps.LostPushWarning, match="shard 0 .* last 3 "):
            client.push(ones(IDS))
        assert (client.pull("count", IDS) == 2).all()
        assert client.status()["shards"][0]["lost_pushes"] == 3
        client.push(ones(IDS, "later"))


def test_a_push_that_times_out_is_finished_by_the_next(transport):
    with LocalCluster(2) as cluster, cluster.connect(transport=transport, timeout=3) as client:
        counter(client)
        client.push(ones(IDS))
        client.push(ones(IDS))
        client._session._sender._is_risky = lambda _: False  # so that shard 0 is not spared
        cluster.stop(1)
        gradients = ones(IDS.copy())
        with pytest.raises(ps.UnavailableError, match=r"shard 1.*Do not repeat"):
            client.push(gradients)
        gradients["count"].values[:] = 1000
        cluster.start(1)
        while cluster.coordinator.status()["shards"][1]["state"] != "serving":
            time.sleep(0.02)
        client.push(ones(IDS))
        assert (client.pull("count", IDS) == 4).all()


@pytest.mark.parametrize("error", [ps.StorageError, ps.LimitError])
@pytest.mark.parametrize("look", ["after logging", "before replying"])
@pytest.mark.filterwarnings("ignore::ps.LostPushWarning")
def test_a_storage_error_after_a_push_is_not_taken_for_a_refusal(monkeypatch, error, look):
    """A shard looks for its owner file after a push's record or, if it has none, at the end."""
    durability = "log" if look == "after logging" else "checkpoint"
    with LocalCluster(1, durability=durability) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones([-1]))  # Without a log, the first push alone leaves a record.
        exists, looks = LocalFolder.exists, []

        def fail_once(folder, name):
            if name.startswith("owner-"):
                looks.append(name)
                if len(looks) == 1:
                    raise error("the file system failed")
            return exists(folder, name)

        monkeypatch.setattr(LocalFolder, "exists", fail_once)
        client.push(ones(IDS))
        assert len(looks) > 1
        assert (client.pull("count", IDS) == 1).all()


def test_other_work_does_not_extend_a_wait_for_a_dead_shard():
    with LocalCluster(2) as cluster, cluster.connect(timeout=0.5) as client:
        counter(client)
        cluster.stop(1)
        with cluster.connect() as other, ThreadPoolExecutor(1) as pool:
            pulling = pool.submit(client.pull, "count", IDS)
            for _ in range(400):
                other.scale(2)  # a job with nothing to do
                if wait([pulling], 0.05).done:
                    break
            assert isinstance(pulling.exception(0), ps.UnavailableError)


def test_the_log_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "LEAST_LOG", 2 << 20)
    with LocalCluster(1, state_dir=tmp_path) as cluster, cluster.connect() as client:
        counter(client, dim=256)
        for _ in range(500):  # 100 MB
            client.push(ones(IDS, dim=256))
        assert client.status()["shards"][0]["log_bytes"] < 30 << 20
        cluster.restart(0)
        assert (client.pull("count", IDS) == 500).all()


@pytest.mark.parametrize("options", [{}, {"mode": "sync", "rank": 0, "workers": 1}])
def test_bags_count_toward_compaction_as_the_rows_that_they_stand_for(monkeypatch, options):
    """Their records are small, but take as long to replay as those rows."""
    monkeypatch.setattr(compaction, "LEAST_REPLAY", 8 << 20)
    bags = ps.Bags(IDS.reshape(1, -1))
    with LocalCluster(1) as cluster, cluster.connect(**options) as client:
        counter(client, dim=1024)
        for pushes in range(1, 13):  # Each stands for 800 KB, in a record of 6 KB.
            client.push({"count": ps.BagGradient(bags, -np.ones((1, 1024)))})
            if pushes == 6:  # A restart must not forget the count.
                cluster.restart(0)
        deadline = time.monotonic() + 30
        while client.status()["shards"][0]["log_bytes"] > 6 * 6000:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert (client.pull("count", IDS) == 12).all()


def test_workers_count_exactly_through_restarts_and_scaling(transport):
    with LocalCluster(2) as cluster, cluster.connect() as operator:
        counter(operator)
        operator.create_parameter("split", np.zeros(300_000), optimizer=ps.Sgd(lr=1.0))
        stop, done = threading.Event(), []

        def work():
            with cluster.connect(transport=transport) as client:
                for pushes in range(1, 3000):  # noqa: B007
                    client.push({**ones(IDS), "split": -np.ones(300_000, np.float32)})
                    if stop.is_set():
                        break
            done.append(pushes)

        workers = [threading.Thread(target=work) for _ in range(3)]
        for worker in workers:
            worker.start()
        try:
            for shards in (4, 3, 1, 2):
                operator.scale(shards)
                cluster.restart(shards - 1)
        finally:
            stop.set()
            for worker in workers:
                worker.join()
        assert len(done) == 3
        assert (operator.pull("count", IDS) == sum(done)).all()
        assert (operator.pull("split") == sum(done)).all()
        assert operator.state("count")["step"] == operator.state("split")["step"] == sum(done)


def test_a_relaunch_finishes_a_restore_that_no_shard_had(tmp_path):
    class NoShards(LocalCluster):
        def start(self, index, coordinator_address=None):
            """The crash comes before any shard has started."""

        def wait(self):
            pass

    state, saved = tmp_path / "state", tmp_path / "saved"
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(IDS))
        client.save(saved)
    NoShards(2, state_dir=state, restore=saved).shutdown()
    saved.rename(tmp_path / "aside")
    with pytest.raises(ps.NotFoundError, match=r"unfinished restore of .*saved.*start afresh"):
        LocalCluster(3, state_dir=state)
    (tmp_path / "aside").rename(saved)
    with LocalCluster(3, state_dir=state) as cluster, cluster.connect() as client:
        assert (client.pull("count", IDS) == 1).all()


def test_a_capped_table_restored_on_as_many_shards_evicts_the_same_rows(tmp_path):
    def train(client, seed):
        for ids in np.random.default_rng(seed).integers(0, 900, (8, 100)):
            client.push(ones(ids))
        return client.pull("count", np.arange(900))

    with LocalCluster(1) as cluster, cluster.connect() as client:
        client.create_table("count", 1, optimizer=ps.Sgd(lr=1.0), max_rows=200)
        for shards in (2, 3):
            client.scale(shards)
        train(client, 0)
        client.save(tmp_path)
        expected = train(client, 1)
    with LocalCluster(3, restore=tmp_path) as cluster, cluster.connect() as client:
        assert (train(client, 1) == expected).all()
