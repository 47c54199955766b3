"""`shardwell checkpoint`, `shardwell export` and `ps.load`, against a real cluster."""

import json
import shutil
import sys

import numpy as np
import pytest

import ps
from ps.cli import main
from ps.storage.fs.opener import open_folder
from tests.local import LocalCluster
from tests.shared import ROOT
from tests.storage.exports import read_export
from tests.storage.saves import deleted, parameter, rows, save, span, table

NAME = "[red]\x1b[2J/items"


@pytest.fixture
def shardwell(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["shardwell", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return err if code else json.loads(out.splitlines()[-1]) if "--json" in arguments else out

    return run


@pytest.fixture
def samples(tmp_path):
    for name in ("full", "increment"):
        shutil.copytree(ROOT / "tests/fixtures/v1" / name, tmp_path / name)
    return tmp_path


def train(client, steps, rng):
    for _ in range(steps):
        some = ps.GradientSlice(rng.integers(0, 60, 9), rng.normal(size=(9, 3)))
        client.push({NAME: some, "w": rng.normal(size=(4, 2, 3))})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_saved_loads_and_exports_as_the_client_pulls_it(
    shardwell, tmp_path, monkeypatch, dtype
):
    rng, ids = np.random.default_rng(0), np.arange(64).reshape(8, 8)
    wanted, sources = {NAME: ids, "w": None}, ("weights", "ema", "teacher")
    optimizer = ps.Adam(lr=0.1, ema=ps.Ema(0.9, teacher=0.5, step=2))
    with LocalCluster(3) as cluster, cluster.connect() as client:
        client.create_table(NAME, 3, optimizer=optimizer, dtype=dtype, max_age=8)
        client.create_parameter("w", np.ones((4, 2, 3)), optimizer=optimizer)
        save = ["checkpoint", "save", "--address", cluster.address]
        monkeypatch.chdir(tmp_path)
        train(client, 9, rng)
        assert f"Saved {tmp_path}/a" in shardwell(*save, "a")
        train(client, 5, rng)
        assert shardwell(*save, "b", "--base", "a", "--json")["path"] == str(tmp_path / "b")
        pulled = {source: client.pull_many(wanted, source=source) for source in sources}
        specs, stored = client.parameters(), client.status()["parameters"][NAME]["rows"]
    model = ps.load("b")
    assert model.parameters() == specs
    for source in sources:
        for name, values in model.pull_many(wanted, source=source).items():
            np.testing.assert_array_equal(values, pulled[source][name], strict=True)
        shardwell("export", "b", source, "--source", source, "--format", "npy")
        exported, table = read_export(source), pulled[source][NAME].reshape(64, 3).tolist()
        assert exported[NAME] == {id: table[id] for id in exported[NAME]}
        assert (len(exported[NAME]), exported["w"]) == (stored, pulled[source]["w"].tolist())
    for shown in (shardwell("checkpoint", "inspect", "b"), shardwell("export", "b", "shown")):
        assert r"[red]\x1b[2J/items" in shown and "\x1b" not in shown


def test_list_shows_checkpoints_and_reports_unreadable_ones(shardwell, samples):
    lines = shardwell("checkpoint", "list", samples).splitlines()
    assert [line.split()[0] for line in lines] == ["checkpoint", "full", "increment"]
    assert lines[2].split()[-1] == "full"
    save(open_folder(str(samples / "full")), "later", [])
    listed = shardwell("checkpoint", "list", samples, "--json")
    assert [one["path"] for one in listed["checkpoints"]] == [str(samples / "full")]
    assert "increment holds only the changes" in listed["unreadable"][0]
    (samples / "full/manifest.json").write_text("")
    listed = shardwell("checkpoint", "list", samples, "--json")
    assert listed["checkpoints"] == []
    assert "full/manifest.json is damaged" in listed["unreadable"][0]
    (samples / "empty").mkdir()
    assert "No checkpoints" in shardwell("checkpoint", "list", samples / "empty")
    assert "no folder" in shardwell("checkpoint", "list", samples / "typo", code=2)


def test_inspect_counts_changed_and_deleted_rows(shardwell, samples):
    found = shardwell("checkpoint", "inspect", samples / "increment", "--json")
    assert found["chain"] == [str(samples / "full"), str(samples / "increment")]
    counts = {n: (p["step"], p["rows"], p["deleted"]) for n, p in found["parameters"].items()}
    assert counts == {"items": (2, 2, 0), "recent": (4, 1, 1), "random": (0, 0, 0), "w": (1, 2, 0)}
    assert "such as" in shardwell("checkpoint", "inspect", samples, code=2)


def test_verify_fails_with_the_name_of_a_bad_file(shardwell, samples):
    files = sorted(samples.glob("*/chunk-*"))
    verified = shardwell("checkpoint", "verify", samples / "increment", "--json")
    assert verified["bytes"] == sum(file.stat().st_size for file in files)
    assert verified["nonfinite"] == {}
    files[0].write_bytes(files[0].read_bytes()[:-1] + b"\x55")
    assert str(files[0]) in shardwell("checkpoint", "verify", samples / "increment", code=1)


def test_verify_reports_rows_with_nan_or_infinity(shardwell, tmp_path):
    nan, inf = float("nan"), float("inf")
    state_only = rows("state", [5, 6], [[1, 1], [2, 2]])
    state_only.tensors["h"][1, 1] = inf
    chunks = [rows(NAME, [1, 2, 3, 4], [nan, -inf, nan, 0]), rows("fine", [1], [1]), state_only]
    chunks += [span("dense", 0, [[0, nan]]), span("dense", 1, [[0, 0], [inf, nan]])]
    base = save(open_folder(str(tmp_path / "a")), "a", chunks)
    assert shardwell("checkpoint", "verify", tmp_path / "a", "--json")["nonfinite"] == {
        NAME: {"rows": 3, "columns": {"h": 3, "w": 3}, "first_ids": [1, 2, 3]},
        "dense": {"rows": 2, "columns": {"w": 2}, "first_ids": [0, 2]},
        "state": {"rows": 1, "columns": {"h": 1}, "first_ids": [6]},
    }
    # An increment mends one row, deletes another, spoils a third and rewrites the dense one.
    chunks = [rows(NAME, [1, 4], [0, nan]), deleted(NAME, [2]), span("dense", 0, np.ones((3, 2)))]
    specs = [table(NAME), table("state", 2), parameter("dense", 3, 2)]
    save(open_folder(str(tmp_path / "b")), "b", chunks, base=base, specs=specs)
    lines = shardwell("checkpoint", "verify", tmp_path / "b").splitlines()
    assert "NaN or infinity" in lines[1]
    assert [" ".join(line.split()) for line in lines[3:]] == [
        r"[red]\x1b[2J/items 2 h (2), w (2) 3, 4",
        "state 1 h (1) 6",
    ]


def test_export_takes_names_and_a_trainers_folder(shardwell, samples):
    (samples / "model.json").write_text('{"checkpoint": "increment"}')
    index = shardwell(
        "export", samples, samples / "out", "--name", "w", "--name", "recent", "--json"
    )
    assert index["parameters"]["w"]["files"] == {"weights": "w.safetensors"}
    assert read_export(samples / "out") == {"w": [[0, 1], [2, 3]], "recent": {2: [-8]}}
    assert "no parameter 'x'" in shardwell("export", samples, samples / "x", "--name", "x", code=2)
