"""Committing, chaining, listing and pruning checkpoints that are written by hand."""

import itertools
import os
import random
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from ps.errors import ConflictError, InvalidError, NotFoundError, StorageError
from ps.storage.checkpoint.manifest import (
    Checkpoint,
    Manifest,
    commit_checkpoint,
    discard,
    list_checkpoints,
    prune,
)
from ps.storage.chunks import ChunkWriter
from ps.storage.fs.opener import open_folder
from tests.simulator.disk import Disk
from tests.storage.logs import Toy
from tests.storage.saves import contents, deleted, rows, save

ONE, TWO = rows("t", [1], [1]), rows("t", [2], [2])


@pytest.fixture(params=["local", "url"])
def top(request, tmp_path):
    url = f"memory://bucket/{uuid.uuid4().hex}"
    folder = open_folder(str(tmp_path) if request.param == "local" else url)
    yield folder
    folder.remove_all()


def test_a_chain_gives_each_checkpoints_deletions_before_its_rows(top):
    base = save(top.child("a"), "a", [ONE, TWO])
    middle = save(top.child("b"), "b", [TWO, deleted("t", [1, 2])], base=base)
    save(top.child("deep/c"), "c", [ONE], base=middle)
    checkpoint = Checkpoint.open(f"{top.path}/deep/c/")
    assert [link.manifest.id for link in checkpoint.chain] == ["a", "b", "c"]
    assert contents(checkpoint) == [
        ("rows", [1]), ("rows", [2]), ("deleted", [1, 2]), ("rows", [2]), ("rows", [1])
    ]  # fmt: skip
    assert len(list(checkpoint.chunks(lambda manifest, entry: entry.shard == 1))) == 2


def test_a_folder_of_checkpoints_can_be_moved(tmp_path):
    top = open_folder(str(tmp_path / "old"))
    save(top.child("b"), "b", [TWO], base=save(top.child("a"), "a", [ONE]))
    (tmp_path / "old").rename(tmp_path / "new")
    assert contents(Checkpoint.open(str(tmp_path / "new/b"))) == [("rows", [1]), ("rows", [2])]


def test_a_base_can_be_in_another_store_but_not_outside_the_root(top, tmp_path_factory):
    elsewhere = str(tmp_path_factory.mktemp("elsewhere"))
    base = save(top.child("a"), "a", [ONE])
    save(open_folder(elsewhere).child("b"), "b", [TWO], base=base, opener=open_folder)
    assert len(Checkpoint.open(f"{elsewhere}/b").chain) == 2
    with pytest.raises(InvalidError, match="outside the checkpoint root"):
        Checkpoint.open("b", root=elsewhere)


def test_a_missing_or_replaced_base_is_named(top):
    save(top.child("b"), "b", [TWO], base=save(top.child("a"), "a", [ONE]))
    save(top.child("a"), "other", [ONE])
    with pytest.raises(StorageError, match=f"{top.path}/a, which a later save has replaced"):
        Checkpoint.open(f"{top.path}/b")
    top.child("a").remove_all()
    with pytest.raises(StorageError, match=f"{top.path}/a/manifest.json is missing"):
        Checkpoint.open(f"{top.path}/b")


@pytest.mark.parametrize("target", ["a", "b"])
def test_an_increment_cannot_replace_one_of_its_bases(top, target):
    middle = save(top.child("b"), "b", [TWO], base=save(top.child("a"), "a", [ONE]))
    before = top.child(target).names()
    with pytest.raises(ConflictError, match="its own base"):
        save(top.child(target), "new", [ONE], base=middle)
    discard(top.child(target), "new")
    assert top.child(target).names() == before
    Checkpoint.open(middle[0]).verify()


def test_saving_over_a_checkpoint_removes_only_its_files(top):
    top.write("model.safetensors", [b"the user's"])
    save(top, "old", [ONE, TWO])
    save(top, "new", [TWO])
    discard(top, "new")  # too late: it is the checkpoint now
    assert top.names() == [
        "chunk-new-0000-000000.safetensors",
        "manifest.json",
        "model.safetensors",
    ]


def test_a_strangers_manifest_is_not_overwritten(top):
    top.write("manifest.json", [b'{"name": "a web app"}'])
    with pytest.raises(ConflictError, match="not a Shardwell checkpoint"):
        save(top, "a", [ONE])
    assert top.read("manifest.json") == b'{"name": "a web app"}'


def test_a_save_into_a_shards_folder_is_refused(tmp_path):
    folder = open_folder(str(tmp_path))
    toy = Toy(folder, 1, fresh=True)
    toy.push(1)
    toy.snapshot()
    with pytest.raises(ConflictError, match="a shard's own files"):
        save(folder, "abc", [ONE])
    discard(folder, "abc")
    assert Toy(folder, 2).applied == [1]


def test_chunks_that_the_committer_cannot_see_are_an_error(top):
    writer = ChunkWriter(top.child("another node"), "a", 0, sync=True)
    writer.write(ONE)
    with pytest.raises(StorageError, match="a folder that all nodes share"):
        commit_checkpoint(top, Manifest("a", 1.0, {}, writer.finish()))


def test_a_power_cut_at_any_step_of_a_save_leaves_the_old_or_the_new_checkpoint():
    outcomes = set()
    for at, seed in itertools.product(range(40), range(4)):
        disk, steps = Disk(), itertools.count()

        def step(verb, path, at=at, steps=steps):
            if next(steps) >= at:
                raise SystemExit

        save(disk.folder("/c"), "old", [ONE, ONE])
        finished = None
        with suppress(SystemExit):
            finished = save(disk.folder("/c", step), "new", [TWO, TWO])
        disk.lose_power("/c", random.Random(seed))
        found = contents(Checkpoint.open("/c", opener=disk.folder))
        assert found == [("rows", [2])] * 2 or (found == [("rows", [1])] * 2 and not finished)
        outcomes.add((found[0][1][0], bool(finished)))
    assert outcomes == {(1, False), (2, False), (2, True)}


@pytest.mark.parametrize("harm", ["missing", "short", "flipped"])
def test_verify_names_the_bad_file_also_in_a_base(top, harm):
    base, file = top.child("a"), "chunk-a-0001-000000.safetensors"
    save(top.child("b"), "b", [ONE], base=save(base, "a", [ONE, TWO]))
    data = base.read(file)
    base.remove(file)
    if harm != "missing":
        base.write(file, [data[:-1], b"" if harm == "short" else b"\x07"])
    with pytest.raises(StorageError, match=f"{base.path}/{file} is (missing|damaged)"):
        Checkpoint.open(f"{top.path}/b").verify()


def test_a_path_with_no_checkpoint_says_what_is_there(top):
    save(top.child("all/one"), "a", [ONE])
    ChunkWriter(top.child("half"), "b", 0, sync=False).write(ONE)
    hints = {"all": "such as .*/all/one", "half": "did not finish", "none": "no manifest.json"}
    for name, hint in hints.items():
        with pytest.raises(NotFoundError, match=hint):
            Checkpoint.open(f"{top.path}/{name}")


def test_a_newer_manifest_is_refused_by_name(top):
    save(top, "a", [ONE])
    top.write(
        "manifest.json", [top.read("manifest.json").replace(b'"version": 1', b'"version": 4')]
    )
    with pytest.raises(StorageError, match=r"manifest\.json has format version 4.*upgrade"):
        Checkpoint.open(top.path)


def test_listing_is_by_age_and_reports_damage(top):
    for name, created in (("x", 3.0), ("y", 1.0), ("z", 2.0)):
        save(top.child(name), name, [ONE], created=created)
    top.child("z").write("manifest.json", [b"{"])
    top.write("README", [b"a file, not a folder"])
    errors = []
    found = list_checkpoints(top.path, on_damage=errors.append)
    assert [one.manifest.id for one in found] == ["y", "x"]
    assert len(errors) == 1 and "z/manifest.json is damaged" in str(errors[0])


def test_pruning_spares_bases_and_all_that_is_not_ours(top):
    saves = {n: save(top.child(f"auto-{n}"), "a", [ONE], created=float(n)) for n in range(5)}
    saves[5] = save(top.child("auto-5"), "b", [ONE], created=5.0, base=saves[0])
    save(top.child("auto-6"), "c", [ONE], created=6.0, base=saves[5])
    save(top.child("mine"), "d", [ONE], created=1.5, base=saves[1])
    top.child("auto-2").write("notes.txt", [b"mine"])
    top.child("auto-4").write("manifest.json", [b"damaged"])
    ChunkWriter(top.child("auto-7"), "failed", 0, sync=False).write(ONE)
    prune(top.path, 1, "auto-")
    assert top.names() == ["auto-0", "auto-1", "auto-2", "auto-4", "auto-5", "auto-6", "mine"]
    assert top.child("auto-2").names() == ["notes.txt"]
    assert len(top.child("auto-4").names()) == 2
    for name in ("auto-6", "mine"):
        Checkpoint.open(f"{top.path}/{name}").verify()


@pytest.mark.parametrize("seed", range(12))
def test_a_power_cut_after_an_interrupted_prune_leaves_no_manifest_without_chunks(seed):
    disk = Disk()
    save(disk.folder("/saves/auto-0"), "a", [ONE])
    disk.folder("/saves/auto-0").write("notes.txt", [b"mine"])
    disk.folder("/saves/auto-0").sync(["notes.txt"])
    disk.folder("/saves/auto-0").remove("manifest.json")  # The first prune got no further.
    prune("/saves", 0, "auto-", disk.folder)
    disk.lose_power("", random.Random(seed))
    assert not disk.folder("/saves/auto-0").exists("manifest.json")


def test_pruning_spares_a_base_that_is_reached_through_another_folder(tmp_path):
    top, other = open_folder(str(tmp_path / "top")), open_folder(str(tmp_path / "other"))
    first = save(top.child("auto-1"), "a", [ONE], created=1.0)
    save(top.child("auto-2"), "b", [ONE], created=2.0)
    elsewhere = save(other, "c", [ONE], created=3.0, base=first, opener=open_folder)
    save(top.child("auto-3"), "d", [TWO], created=4.0, base=elsewhere, opener=open_folder)
    prune(top.path, 1, "auto-")
    assert top.names() == ["auto-1", "auto-3"]
    Checkpoint.open(f"{top.path}/auto-3").verify()


def test_pruning_does_not_follow_links(tmp_path):
    path, _ = save(open_folder(str(tmp_path / "precious")), "a", [ONE])
    shutil.copytree(path, tmp_path / "all/auto-2")
    Path(tmp_path / "all/auto-1").symlink_to(path)
    prune(str(tmp_path / "all"), 0, "auto-")
    assert os.listdir(tmp_path / "all") == ["auto-1"]
    Checkpoint.open(path).verify()
