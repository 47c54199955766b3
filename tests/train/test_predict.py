"""`shardwell predict`, and the escaping of the cells that it copies."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.train.spreadsheet import as_text, quoted
from tests.train.support import progress_of, scores_in, shardwell

# The first release wrote this folder, and it must never be written again.
FIXTURE = Path(__file__).parent / "model-v1"
CLICKS = FIXTURE / "clicks.csv"


def table(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def scores(text):
    return [float(row[-1]) for row in table(text)[1:]]


def test_a_model_of_the_first_version_scores_as_it_did():
    done = shardwell("predict", FIXTURE, CLICKS)
    np.testing.assert_allclose(
        scores(done.out), scores((FIXTURE / "scores.csv").read_text()), rtol=1e-5
    )
    assert "AUC" in done.err


def test_a_model_of_the_second_version_scores_as_it_did():
    folder = FIXTURE.with_name("model-v2")
    ours = scores_in(shardwell("predict", folder, folder / "clicks.csv").out)
    for name, then in scores_in((folder / "scores.csv").read_text()).items():
        np.testing.assert_allclose(ours[name], then, rtol=1e-5)


def test_a_model_of_the_first_version_resumes(tmp_path):
    out = shutil.copytree(FIXTURE, tmp_path / "model")
    words = "--numeric", "price", "--dim", 2, "--batch-size", 4, "--epochs", 3, "--json"
    assert shardwell("train", CLICKS, *words, "--out", out, "--resume").json["examples"] == 24
    assert progress_of(out)["updates"] == 6


def test_files_need_no_label_and_may_differ_in_form(tmp_path):
    rows = [row[:0:-1] for row in table(CLICKS.read_text())]
    (tmp_path / "new.csv").write_text("".join(";".join(row) + "\r\n" for row in rows), "utf-16")
    out = tmp_path / "scores.csv.gz"
    result = shardwell("predict", FIXTURE, tmp_path / "new.csv", "--out", out, "--json").json
    assert (result["rows"], result["auc"]) == (8, None)
    assert gzip.decompress(out.read_bytes()).decode() == shardwell("predict", FIXTURE, CLICKS).out


def test_kept_columns_stay_text(tmp_path):
    keys = ["007", "=1+1", "26e81396", "@x", 'a,"b"', "42", "u1"]
    lines = ["=key,user,tags,price", *(f"{quoted(key)},new,a,1" for key in keys)]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    words = "predict", FIXTURE, tmp_path / "new.csv", "--keep", "=key"
    guarded = ["'=key", "'007", "'=1+1", "'26e81396", "'@x", 'a,"b"', "42", "u1"]
    assert [row[0] for row in table(shardwell(*words).out)] == guarded
    assert [row[0] for row in table(shardwell(*words, "--raw").out)] == ["=key", *keys]


@pytest.mark.parametrize(
    "cell",
    ["+1", "-1", "\t=1", "\r=1", " =1", "\uff1d1", "1.50", "1e5", "1-2", "TRUE", "SEPT2", "1" * 12],
)
def test_what_a_spreadsheet_would_change_is_marked(cell):
    assert as_text(cell).startswith("'")


@given(st.text("=+-@;\t\r\n\", 'a1", max_size=8))
def test_no_delimiter_makes_a_formula_of_a_cell(cell):
    line = f"{quoted(as_text(cell))},0.5\n"
    assert table(f"{quoted(cell)},0.5\n") == [[cell, "0.5"]]
    for delimiter in ",;\t":
        cells = [c for row in csv.reader(io.StringIO(line, ""), delimiter=delimiter) for c in row]
        assert not any(c.startswith(tuple("=+-@")) for c in cells)


def test_a_refusal_leaves_the_output_file_alone(tmp_path):
    out, broken = tmp_path / "scores.csv", tmp_path / "broken.csv"
    shutil.copy(CLICKS, out)
    broken.write_text(CLICKS.read_text() + "1,u1,a,cheap\n")
    for words, message in [
        ((FIXTURE, broken), "line 10"),
        ((FIXTURE, out), "one of the files to score"),
        ((FIXTURE, CLICKS, "--keep", "nope"), "nope"),
        ((tmp_path, CLICKS), "the --out folder"),
    ]:
        done = shardwell("predict", *words, "--out", out)
        assert done.code == 2 and message in done.err
    assert out.read_text() == CLICKS.read_text() and len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data | {"version": 3}, "version 3"),
        (lambda data: data | {"recipe": {"model": "svm"}}, "damaged"),
        (lambda data: data | {"progress": {"train_rows": 1, "checkpoint": "../x"}}, "damaged"),
        (lambda data: [], "damaged"),
    ],
)
def test_a_damaged_or_newer_model_file_is_named(tmp_path, change, message):
    data = json.loads((FIXTURE / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(change(data)))
    done = shardwell("predict", tmp_path, CLICKS)
    assert done.code == 1 and message in done.err and "model.json" in done.err
