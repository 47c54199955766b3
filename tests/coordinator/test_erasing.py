"""After `erase`, no file in the state folder holds a byte of what was deleted or dropped."""

import os

import numpy as np
import pytest

import ps
from ps.storage.checkpoint.export import export
from ps.storage.checkpoint.manifest import Checkpoint
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.scans import contents
from tests.storage.exports import read_export

SECRET = 0x1BAD_5EC2_E7C0_FFEE + np.arange(4)
OTHERS = np.arange(300)


def holding(folder, traces):
    """Returns the files below a folder that have any of these byte strings."""
    found = []
    for top, _, names in os.walk(folder):
        for name in names:
            try:
                data = np.fromfile(os.path.join(top, name), np.uint8)
            except FileNotFoundError:
                continue
            # Most of a log is zeros that were allocated ahead.
            pages = data[: len(data) // 4096 * 4096].view(np.int64).reshape(-1, 512).any(axis=1)
            end = (np.flatnonzero(pages).max(initial=0) + 2) * 4096
            used = data[:end].tobytes() + data[max(end, len(data) - 4096) :].tobytes()
            if any(trace in used for trace in traces):
                found.append(os.path.relpath(os.path.join(top, name), folder))
    return found


def train(cluster, client, name="users"):
    """Returns the secret ids, then every gradient, weight and state that their rows have had."""
    rng, ids = np.random.default_rng(len(name)), np.concatenate([OTHERS, SECRET])
    client.create_table(name, 4, optimizer=ps.Adam(0.1, ema=ps.Ema(0.5)))
    client.assign(name, ids, first := rng.standard_normal((len(ids), 4), np.float32))
    traces = [*SECRET, *first[-4:]]
    for _ in range(4):
        gradient = rng.standard_normal((len(ids), 4), np.float32)
        client.push({name: ps.GradientSlice(ids, gradient)})
        state, average = client.state(name, SECRET), client.pull(name, SECRET, source="ema")
        traces += [*gradient[-4:], *client.pull(name, SECRET), *state["m"], *state["v"], *average]
        cluster.compact()
    return [trace.tobytes() for trace in traces]


@pytest.mark.parametrize("durability", ["checkpoint", "log", "fsync"])
@pytest.mark.parametrize("call", ["delete", "drop"])
def test_no_file_holds_the_rows_and_nothing_else_is_lost(tmp_path, durability, call):
    state = tmp_path / "state"
    with (
        LocalCluster(2, state_dir=state, durability=durability) as cluster,
        cluster.connect(mode="sync" if call == "drop" else "async", workers=1) as client,
    ):
        client.create_table("kept", 1, optimizer=None, rows=(OTHERS, OTHERS[:, None]))
        traces = train(cluster, client)
        client.delete("users", SECRET) if call == "delete" else client.drop("users")
        cluster.compact()
        assert holding(state, traces[4:]), "the files that await reuse should still have them"
        before = contents(client)
        assert client.erase() == {"checkpoints": []}
        assert holding(state, traces) == []
        for index in range(2):
            cluster.restart(index)
        assert contents(client) == before
        client.assign("kept", [0], [[5]])
        cluster.compact()
    assert holding(state, traces) == []


def test_earlier_incarnations_and_moved_rows_leave_no_trace(tmp_path):
    state = tmp_path / "state"
    with LocalCluster(3, state_dir=state) as cluster, cluster.connect(namespace="a") as client:
        traces = train(cluster, client)
        client.save(tmp_path / "saved")
        cluster.restart(0)
        client.scale(2)
        client.restore(tmp_path / "saved")
        cluster.restart(1)
        client.delete("users", SECRET)
        assert holding(state, traces[4:])
        with cluster.connect() as operator:
            operator.erase()
        assert holding(state, traces) == []


def test_no_later_checkpoint_or_export_has_the_ids(tmp_path):
    state, later = tmp_path / "state", tmp_path / "later"
    with LocalCluster(2, state_dir=state) as cluster, cluster.connect() as client:
        traces = train(cluster, client)
        client.save(state / "mine")
        client.delete("users", SECRET)
        client.save(tmp_path / "between", base=state / "mine")
        assert client.erase() == {"checkpoints": [str(state / "mine")]}
        assert {os.path.dirname(file) for file in holding(state, traces)} == {"mine"}
        client.save(later / "full")
        client.save(later / "on-mine", base=state / "mine")
        client.save(later / "on-between", base=tmp_path / "between")
        assert client.save(later / "on-full", base=later / "full")["rows"] == 0
    for name in ("full", "on-mine", "on-between", "on-full"):
        checkpoint = Checkpoint.open(str(later / name))
        assert all(link.path.startswith(str(later)) for link in checkpoint.chain)
        export(checkpoint, str(later / f"{name}.npy"), "npy")
        assert [*read_export(later / f"{name}.npy")["users"]] == OTHERS.tolist()
    assert holding(later, traces) == []
    assert ps.load(state / "mine").contains("users", SECRET).all()


def test_periodic_checkpoints_in_the_state_folder_are_replaced(tmp_path):
    periodic = tmp_path / "checkpoints"
    options = {"checkpoint_dir": str(periodic), "checkpoint_every": 0.05, "checkpoint_keep": 1000}
    with (
        LocalCluster(2, state_dir=tmp_path, **options) as cluster,
        cluster.connect() as client,
        cluster.connect(namespace="gone") as gone,
        cluster.connect(namespace="stays") as stays,
    ):
        traces = train(cluster, client) + train(cluster, gone, "a") + train(cluster, stays, "bb")
        for folder in (periodic / "namespace-gone", periodic / "namespace-stays"):
            wait_until(lambda folder=folder: holding(folder, traces[4:]))
        client.delete("users", SECRET)
        stays.delete("bb", SECRET)
        gone.drop("a")
        assert client.erase() == {"checkpoints": []}
        assert holding(tmp_path, traces) == []
        for each in (client, stays):
            assert contents(ps.load(each.status()["checkpoint"]["path"])) == contents(each)
        assert gone.status()["checkpoint"]["path"] is None


@pytest.mark.parametrize("deleted_again", [False, True])
def test_a_shard_without_a_log_keeps_a_deletion_and_reports_the_push_before_it(deleted_again):
    with LocalCluster(1, durability="checkpoint") as cluster, cluster.connect() as client:
        client.create_table("users", 1, optimizer=None, rows=([1, 2], [[1], [2]]))
        client.assign("users", [3], [[3]])
        client.delete("users", [1])
        cluster.restart(0)
        with pytest.warns(ps.LostPushWarning, match="shard 0 restarted without the last 1 ") as got:
            if deleted_again:
                client.delete("users", [1])
            client.erase()
            client.assign("users", [4], [[4]])
        assert len(got) == 1
        assert client.contains("users", [1, 2, 3]).tolist() == [False, True, False]
