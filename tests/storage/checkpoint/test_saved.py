"""`ps.load` and the exports, on checkpoints written by hand."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.errors import InvalidError, NotFoundError, StorageError
from ps.storage.checkpoint.export import export
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.saved import SavedModel
from ps.storage.fs.opener import open_folder
from tests.shared import ROOT
from tests.storage.exports import FORMATS, read_export
from tests.storage.saves import deleted, parameter, rows, save, span, table

LOW, HIGH = -(2**63), 2**63 - 1


CUBE = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
SPECS = [table("t", 2), table("empty"), parameter("cube", 3, 2, 2), parameter("scalar")]


@pytest.fixture
def path(tmp_path):
    top, flat = open_folder(str(tmp_path)), CUBE.reshape(3, 4)
    chunks = [rows("t", [HIGH, 0], [1, 2, 3, 4]), rows("t", [LOW, 9], [5, 6, 7, 8])]
    base = save(top.child("a"), "a", [*chunks, span("cube", 0, -flat)], specs=SPECS)
    changes = [rows("t", [0], [30, 40]), deleted("t", [9]), span("scalar", 0, [[2.5]])]
    changes += [span("cube", 2, flat[2:]), span("cube", 0, flat[:2])]
    return save(top.child("b"), "b", changes, base=base, specs=SPECS)[0]


def test_pulls_have_the_shapes_of_a_clients(path):
    model = SavedModel(path)
    assert model.parameters() == {spec.name: spec.to_json() for spec in SPECS}
    pulled = model.pull("t", [[HIGH, LOW], [0, 9]])
    assert pulled.dtype == np.float32
    assert pulled.tolist() == [[[1, 2], [5, 6]], [[30, 40], [0.5, 0.5]]]
    assert model.pull("t", 0).tolist() == [30, 40]
    assert model.pull("t", []).shape == (0, 2)
    many = model.pull_many({"empty": [1], "cube": [[2], [0]], "scalar": None})
    assert many["empty"].tolist() == [[0.5]]
    assert many["cube"].tolist() == CUBE[[[2], [0]],].tolist()
    assert (many["scalar"].shape, many["scalar"]) == ((), 2.5)
    assert model.pull("scalar", [0, 0]).tolist() == [2.5, 2.5]
    model.pull("cube")[:] = model.pull("cube", 1)[:] = 0  # copies
    assert model.pull("cube").tolist() == CUBE.tolist()


@pytest.mark.parametrize(
    ("name", "ids", "source", "message"),
    [
        ("nope", None, "weights", "no parameter 'nope', only 't'"),
        ("t", None, "weights", "is a table"),
        ("t", [1.5], "weights", "integers"),
        ("t", [1], "ema", "keeps no ema"),
        ("t", [1], "h", "source must be"),
        ("cube", [3], "weights", "out of range"),
        ("cube", -1, "weights", "out of range"),
        ("scalar", [1], "weights", "out of range"),
    ],
)
def test_a_bad_pull_is_explained(path, name, ids, source, message):
    with pytest.raises(InvalidError, match=message):
        SavedModel(path).pull(name, ids, source=source)


@pytest.mark.parametrize("bad", [None, b"x", "", "\udcff"])
def test_what_is_no_path_is_refused(bad):
    with pytest.raises(InvalidError, match="path"):
        SavedModel(bad)


@pytest.mark.parametrize("replaced", ["a", "b"])
def test_a_later_save_is_not_taken_for_damage(path, tmp_path, replaced):
    model, checkpoint = SavedModel(path), Checkpoint.open(path)
    save(open_folder(str(tmp_path / replaced)), "later", [rows("t", [1], [1, 2])], specs=SPECS)
    for read in (lambda: model.pull("t", [0]), checkpoint.verify):
        with pytest.raises(StorageError, match=f"has replaced the checkpoint .*/{replaced} "):
            read()


def test_a_trainers_folder_leads_to_its_checkpoint(path, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"checkpoint": "b"}))
    assert SavedModel(tmp_path).pull("scalar") == 2.5
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(StorageError, match=r"model\.json is damaged"):
        SavedModel(tmp_path)


@pytest.mark.parametrize("starts", [[], [0], [0, 0], [0, 1, 1], [0, 2], [-1, 0]])
def test_a_parameter_with_gaps_or_overlaps_is_refused(tmp_path, starts):
    chunks = [span("w", start, [[1]]) for start in starts]
    save(open_folder(str(tmp_path)), "a", chunks, specs=[parameter("w", 2)])
    with pytest.raises(StorageError, match="is damaged"):
        SavedModel(tmp_path).pull("w")


IDS = st.lists(st.integers(0, 11), unique=True)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=5))
def test_a_chain_reads_like_a_dict_given_the_same_changes(tmp_path_factory, changes):
    top, base, expected = open_folder(str(tmp_path_factory.mktemp("chain"))), None, {}
    for number, (gone, written) in enumerate(changes):
        expected = {id: value for id, value in expected.items() if id not in gone}
        expected |= dict.fromkeys(written, number)
        chunks = [
            rows("t", part, [number] * len(part)) for part in (written[:3], written[3:]) if part
        ]
        chunks.append(deleted("t", gone))
        base = save(top.child(str(number)), str(number), chunks, base=base, specs=[table("t")])
    pulled = SavedModel(base[0]).pull("t", range(12))
    assert pulled[:, 0].tolist() == [expected.get(id, 0.5) for id in range(12)]
    export(Checkpoint.open(base[0]), f"{top.path}/out", "npy")
    assert read_export(f"{top.path}/out")["t"] == {id: [value] for id, value in expected.items()}


@pytest.mark.parametrize("file_format", FORMATS)
def test_an_export_loads_without_our_package(path, tmp_path, file_format):
    export(Checkpoint.open(path), str(tmp_path / "out"), file_format)
    script = (
        "import sys; sys.modules['ps'] = None; from tests.storage.exports import read_export; "
        "print(read_export(sys.argv[1]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "out"], capture_output=True, cwd=ROOT
    )
    table_rows = {LOW: [5.0, 6.0], 0: [30.0, 40.0], HIGH: [1.0, 2.0]}
    expected = {"t": table_rows, "empty": {}, "cube": CUBE.tolist(), "scalar": 2.5}
    assert done.stdout.decode().strip() == str(expected), done.stderr


def test_names_become_safe_and_distinct_files(tmp_path):
    names = ["../up", "a.b", "a/b", "A_B", "index", "é" * 127, "-rf", "\x1b[2J"]
    chunks = [rows(name, [number], [number]) for number, name in enumerate(names)]
    save(open_folder(str(tmp_path / "in")), "a", chunks, specs=map(table, names))
    export(Checkpoint.open(str(tmp_path / "in")), str(tmp_path / "out"), "safetensors")
    assert read_export(tmp_path / "out") == {name: {n: [n]} for n, name in enumerate(names)}
    assert len({file.name.lower() for file in (tmp_path / "out").iterdir()}) == len(names) + 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_refused_or_failed_export_leaves_nothing(path, tmp_path, file_format):
    checkpoint, out = Checkpoint.open(path), tmp_path / "out"
    with pytest.raises(NotFoundError):
        export(checkpoint, str(out), file_format, ["t", "nope"])
    with pytest.raises(InvalidError, match="new or empty folder"):
        export(checkpoint, path, file_format)
    scalar = next(entry for entry in checkpoint.manifest.chunks if entry.name == "scalar")
    checkpoint.folder.remove(scalar.file)
    with pytest.raises(StorageError, match=scalar.file):
        export(checkpoint, str(out), file_format)
    assert not out.exists()


@pytest.mark.parametrize("file_format", FORMATS)
def test_an_export_holds_only_a_few_chunks_in_memory(tmp_path, file_format):
    import pyarrow.parquet  # noqa: F401 - its import is not what is measured

    chunks = (rows("t", range(n * 512, (n + 1) * 512), np.ones((512, 64))) for n in range(100))
    top, specs = open_folder(str(tmp_path)), [table("t", 64)]
    base = save(top.child("a"), "a", chunks, specs=specs)
    path, _ = save(top.child("b"), "b", [deleted("t", [5])], base=base, specs=specs)
    tracemalloc.start()
    index = export(Checkpoint.open(path), str(tmp_path / "out"), file_format)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index["parameters"]["t"]["shape"] == [51_199, 64]
    assert peak < 51_199 * 64 * 4 / 5
