"""`restore` into a live cluster, and increments across every kind of change."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

import ps
from ps.storage import tensors
from ps.storage.checkpoint.export import export
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from ps.storage.checkpoint.nonfinite import find_nonfinite
from ps.storage.fs.documents import write_document
from ps.storage.fs.opener import open_folder
from tests import training
from tests.local import LocalCluster
from tests.scans import contents, scanned
from tests.storage.exports import read_export
from tests.training import IDS, counter, ones

NAMES = [*training.TABLES, *training.PARAMETERS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two shards saved "full" after 3 steps, and "increment" after 6."""
    top = tmp_path_factory.mktemp("saved")
    with LocalCluster(2) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(3))
        client.save(top / "full")
        training.train(client, range(3, 6))
        client.save(top / "increment", base=top / "full")
    return top


@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.long)])
def test_a_worker_goes_on_after_a_rollback_as_if_there_had_been_no_detour(
    connect, undisturbed, tmp_path, mode
):
    operator, worker = connect(), connect(mode=mode, workers=1)
    training.create(worker)
    training.train(worker, range(6))
    operator.save(tmp_path)
    training.train(worker, range(20, 24))
    operator.delete("adam", IDS[::2])
    operator.alter("half", optimizer=ps.Adam(), reset_state=True)
    counter(operator, "later")
    operator.push(ones([1], "later"))
    assert sorted(operator.restore(tmp_path)) == sorted(NAMES)
    training.train(worker, range(6, 12))
    if mode == "sync":  # A round merges the duplicates in another order than a push does.
        (straight := connect("straight", mode=mode, workers=1)).restore(tmp_path)
        training.train(straight, range(6, 12))
        undisturbed = training.everything(straight)
    assert not training.differences(training.everything(worker), undisturbed)
    assert scanned(worker, "later") == {1: [1]}


def test_each_name_continues_alone_and_renamed_on_other_shards(connect, saved, undisturbed):
    client, renamed = connect(), {name: f"{name} v2" for name in NAMES}
    for name, new in renamed.items():
        assert client.restore(saved / "increment", names=[name], rename={name: new}) == [new]
        for step in range(6, 12):
            client.push({new: training.gradients(step)[name]})
    client.save(saved / "renamed")
    (back := connect("back")).restore(saved / "renamed", rename={v: k for k, v in renamed.items()})
    assert not training.differences(training.everything(back), undisturbed)
    unseen = ps.load(saved / "full").pull("half", [10**9]).tolist()
    for source in (client, ps.load(saved / "renamed")):
        assert source.pull("half v2", [10**9]).tolist() == unseen


def test_two_names_can_change_places(connect, tmp_path):
    client = connect()
    for name in "ab":
        client.create_table(name, 1, optimizer=ps.Sgd(1.0))
    client.push(ones([1], "a"))
    before = client.pull_many({"a": [1, 2], "b": [1, 2]})
    client.save(tmp_path)
    client.restore(tmp_path, rename={"a": "b", "b": "a"})
    np.testing.assert_equal(
        client.pull_many({"b": [1, 2], "a": [1, 2]}), {"b": before["a"], "a": before["b"]}
    )


@pytest.fixture(scope="module")
def check_refused(shared_cluster, saved):
    """Checks that a call fails and leaves a live model, and the shards' memory, as they were."""
    with shared_cluster.connect(namespace="refusals") as client:

        def look():
            return training.everything(client), [one["bytes"] for one in client.status()["shards"]]

        def check(call, kind, message):
            if not client.parameters():
                client.restore(saved / "full")
            before = look()
            with pytest.raises(kind, match=message) as error:
                call(client)
            assert look() == before
            return str(error.value)

        yield check
        if names := client.parameters():
            client.drop(*names)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"names": ["adam", "adan"]}, ps.NotFoundError, "no parameter 'adan'"),
        ({"names": []}, ps.InvalidError, "name"),
        ({"names": [3]}, ps.InvalidError, "name"),
        ({"rename": {"adan": "x"}}, ps.NotFoundError, "no parameter 'adan'"),
        ({"rename": {"adam": ""}}, ps.InvalidError, "name"),
        ({"rename": ["adam"]}, ps.InvalidError, "rename"),
        ({"rename": {"adam": "mean"}}, ps.InvalidError, "would be restored as 'mean'"),
        ({"names": ["mean"], "rename": {"adam": "x"}}, ps.InvalidError, "not among the names"),
        ({"names": ["mean"], "rename": {"mean": "adam"}}, ps.ConflictError, "width 7.*width 1"),
        ({"names": ["lars"], "rename": {"lars": "adam"}}, ps.ConflictError, "a parameter of shape"),
    ],
)
def test_bad_names_change_nothing(check_refused, saved, options, kind, message):
    check_refused(lambda client: client.restore(saved / "increment", **options), kind, message)


def test_a_missing_checkpoint_and_an_unknown_name_to_save_change_nothing(check_refused, tmp_path):
    check_refused(lambda client: client.restore(tmp_path), ps.NotFoundError, "no checkpoint")
    check_refused(lambda client: client.save(tmp_path, names=["adan"]), ps.NotFoundError, "adam")
    check_refused(lambda client: client.save(tmp_path, names=[]), ps.InvalidError, "name")
    assert not [*tmp_path.iterdir()]


def test_both_calls_that_another_width_suggests_work(connect, saved):
    counter(client := connect(), "adam")
    with pytest.raises(ps.ConflictError, match=r"rename=\{'adam': ...\}.*client.drop\('adam'\)"):
        client.restore(saved / "full", names=["adam"])
    assert client.restore(saved / "full", names=["adam"], rename={"adam": "new"}) == ["new"]
    client.drop("adam")
    client.restore(saved / "full", names=["adam"])
    assert scanned(client, "adam") == scanned(client, "new")


def last_chunk(folder, name, kind):
    data = json.loads((folder / MANIFEST).read_text())["data"]
    return data, [one for one in data["chunks"] if (one["name"], one["kind"]) == (name, kind)][-1]


@pytest.mark.parametrize("link", ["full", "increment"])
@pytest.mark.parametrize("missing", [False, True])
def test_a_damaged_chunk_changes_nothing(check_refused, saved, tmp_path, link, missing):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    file = tmp_path / link / last_chunk(tmp_path / link, "half", "rows")[1]["file"]
    data = file.read_bytes()
    file.unlink() if missing else file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    check_refused(lambda client: client.restore(tmp_path / "increment"), ps.StorageError, file.name)


@pytest.mark.parametrize(
    ("name", "kind", "change"),
    [
        ("half", "rows", lambda found: {"w": found["w"][:, :2].copy()}),
        ("half", "rows", lambda found: {"ids": found["ids"].view(np.float32)[::2].copy()}),
        ("half", "rows", lambda found: {"extra": found["w"]}),
        ("churn", "counts", lambda found: {"buckets": found["buckets"] + 4096}),
        ("split", "range", lambda found: {"start": found["start"] + 1}),
        ("split", "range", lambda found: {"start": found["start"] - 1}),
        ("lars", "range", lambda found: {"start": found["start"] - 1}),
    ],
    ids=["width", "dtype", "column", "buckets", "beyond", "overlap", "negative"],
)
def test_a_chunk_with_a_good_checksum_and_wrong_tensors_changes_nothing(
    check_refused, saved, tmp_path, name, kind, change
):
    shutil.copytree(saved / "full", tmp_path, dirs_exist_ok=True)
    manifest, entry = last_chunk(tmp_path, name, kind)
    found = load_file(file := tmp_path / entry["file"])
    file.write_bytes(data := tensors.serialize(found | change(found)).tobytes())
    entry.update(bytes=len(data), checksum=xxhash.xxh3_64_hexdigest(data))
    write_document(open_folder(str(tmp_path)), MANIFEST, "checkpoint", manifest)
    check_refused(lambda client: client.restore(tmp_path), ps.StorageError, f"{tmp_path}.*damaged")
    if kind == "range":
        with pytest.raises(ps.StorageError, match=f"each row of '{name}' once"):
            LocalCluster(1, restore=tmp_path).shutdown()


def test_a_manifest_that_lacks_a_parameters_rows_changes_nothing(check_refused, saved, tmp_path):
    shutil.copytree(saved / "full", tmp_path, dirs_exist_ok=True)
    manifest, entry = last_chunk(tmp_path, "lars", "range")
    manifest["chunks"].remove(entry)
    write_document(open_folder(str(tmp_path)), MANIFEST, "checkpoint", manifest)
    check_refused(lambda client: client.restore(tmp_path), ps.StorageError, "each row of 'lars'")


def test_a_restore_stays_within_the_memory_and_the_checkpoint_root(tmp_path, saved):
    (root := tmp_path / "root").mkdir()
    (root / "link").symlink_to(saved / "full")
    with (
        LocalCluster(2, memory_limit=1 << 20, checkpoint_root=str(root)) as cluster,
        cluster.connect() as client,
    ):
        counter(client, dim=64)
        for path in (saved / "full", "../elsewhere", "link"):
            with pytest.raises(ps.InvalidError, match="outside the checkpoint root"):
                client.restore(path)
        for rows in (3800, 6000):  # Only the second can be refused before it is loaded.
            client.push(ones(np.arange(rows), dim=64))
            client.save("saved")
            client.push(ones([0], dim=64))
            before = scanned(client, "count"), [one["bytes"] for one in client.status()["shards"]]
            with pytest.raises(ps.LimitError, match="restore"):
                client.restore("saved")
            cluster.restart(1)
            after = scanned(client, "count"), [one["bytes"] for one in client.status()["shards"]]
            assert after == before
        client.drop("count")
        client.restore("saved")
        assert scanned(client, "count") == scanned(ps.load(root / "saved"), "count")


def test_increments_carry_every_kind_of_change(connect, tmp_path):
    def diverge():
        with pytest.warns(ps.NonFiniteWarning), cluster.connect() as other:
            other.push({"t": ps.GradientSlice([5], [[1e18]])}, lr={"t": 1e30})

    def recreate(dim):
        client.drop("t")
        counter(client, "t", dim)
        client.push(ones([1, 2, 3], "t", dim))

    def delete_and_then(*calls):
        client.delete("t", next(iter(scanned(client, "t"))))
        for call in calls:
            call()

    def compact_and_restart():
        cluster.compact()
        for index in range(3):
            cluster.restart(index)

    # Each has a change, the names to save, and whether a row of "t" is then not finite.
    changes = [
        (lambda: client.push(ones(IDS, "t") | ones(IDS, "u")), None, False),
        (diverge, None, True),
        (lambda: client.delete("t", [5, 6]), None, False),
        (lambda: (client.delete("t", [7]), client.push(ones([6, 7], "t"))), None, False),
        (lambda: delete_and_then(lambda: client.scale(3)), None, False),
        (lambda: delete_and_then(compact_and_restart), None, False),
        (delete_and_then, ["u"], False),
        (diverge, ["t"], True),
        (lambda: recreate(2), None, False),
        (lambda: recreate(1), None, False),
        (lambda: client.restore(tmp_path / "1", names=["t"]), None, True),
        (lambda: client.assign("t", [5], [[1]], reset_state=True), None, False),
        (lambda: client.alter("t", optimizer=ps.Adam(), reset_state=True), None, False),
        (lambda: client.push(ones(IDS[:99], "t")), None, False),
        (lambda: client.alter("t", reset_state=True), None, False),
        (lambda: [client.alter("t", max_rows=cap) for cap in (90, None)], None, False),
        (lambda: client.alter("t", min_count=2, counters=1 << 18), None, False),
        (lambda: client.alter("t", min_count=1, optimizer=None), None, False),
        (lambda: client.drop("u"), None, False),
    ]
    base, written = None, []
    with LocalCluster(2) as cluster, cluster.connect() as client:
        for name in "tu":
            client.create_table(name, 1, optimizer=ps.Sgd(1.0, momentum=0.5))
        for number, (change, names, diverged) in enumerate(changes):
            change()
            result = client.save(tmp_path / str(number), base=base, names=names)
            base, expected = result["path"], contents(client)
            written.append(result["rows"])
            expected = {k: v for k, v in expected.items() if k[0] in (names or "tu")}
            assert contents(ps.load(base)) == expected, number
            if number in (5, 7, 9, 11, 15, 18):
                (copy := connect(f"-{number}")).restore(base)
                assert contents(copy) == expected, number
            export(checkpoint := Checkpoint.open(base), f"{base}.npy", "npy")
            exported = read_export(f"{base}.npy")
            assert exported == {
                name: scanned(client, name) for name in names or client.parameters()
            }
            found = {name: one.ids.tolist() for name, one in find_nonfinite(checkpoint).items()}
            assert found == ({"t": [5]} if diverged else {}), number
            if number in (9, 11, 18):
                with LocalCluster(1, restore=base) as launched, launched.connect() as other:
                    assert contents(other) == expected
    assert written[1:7] == [1, 0, 2, 0, 0, 0] and written[-3:] == [0, 0, 0]


def test_an_increment_on_the_launchs_checkpoint_follows_a_deletion_and_a_restore(saved, tmp_path):
    with LocalCluster(3, restore=saved / "increment") as cluster, cluster.connect() as client:
        client.delete("half", IDS[::2])
        client.restore(saved / "full", names=["adam", "lars"])
        client.save(tmp_path, base=saved / "increment")
        assert contents(ps.load(tmp_path)) == contents(client)
