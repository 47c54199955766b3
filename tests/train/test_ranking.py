"""Row weights, several labels and GAUC, from the files to the results."""

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ps.train.data import Dataset, ReadOptions
from tests.train.support import scores_in, shardwell, write_shop


def test_two_weighted_labels_each_get_a_head_and_figures(tmp_path):
    train, test, out = tmp_path / "train.csv", tmp_path / "test.csv", tmp_path / "model"
    write_shop(train, 4000)
    cells = write_shop(test, 1000, seed=1)
    words = "--label", "click,buy", "--weight", "weight", "--numeric", "price", "--gauc", "shop"
    done = shardwell(
        "train", train, "--valid", test, "--test", test, *words, "--out", out, "--json"
    )
    result = done.json
    assert result["labels"] == result["valid_labels"] and "  buy: AUC 0." in done.err
    scores = scores_in(shardwell("predict", out, test).out)
    assert [*scores] == ["probability_click", "probability_buy"]
    weights, shops = cells["weight"], np.array(cells["shop"])
    members = [shops == shop for shop in {*shops}]
    for name, ours in result["labels"].items():
        labels, own = cells[name], scores[f"probability_{name}"]
        aucs = [roc_auc_score(labels[m], own[m], sample_weight=weights[m]) for m in members]
        theirs = {
            "auc": roc_auc_score(labels, own, sample_weight=weights),
            "logloss": log_loss(labels, own, sample_weight=weights),
            "gauc": np.average(aucs, weights=[weights[m].sum() for m in members]),
            "calibration": (weights @ own) / (weights @ labels),
        }
        assert ours == pytest.approx(theirs, rel=1e-5) and ours["auc"] > 0.8
    assert result["auc"] == pytest.approx(np.mean([f["auc"] for f in result["labels"].values()]))
    scored = shardwell("predict", out, test, "--gauc", "shop", "--json").json
    assert scored["gauc"] == pytest.approx(result["gauc"])
    swapped = shardwell("predict", out, test, "--label", "buy,click")
    assert swapped.code == 2 and "in that order" in swapped.err


def test_weights_decide_what_is_learnt(tmp_path):
    path = tmp_path / "train.csv"
    path.write_text("label,w,id\n" + "1,300,a\n0,100,a\n1,0,b\n0,200,b\n" * 500)
    words = "--weight", "w", "--model", "lr", "--lr", 0.5, "--batch-size", 100, "--epochs", 5
    assert shardwell("train", path, *words, "--out", tmp_path / "out").code == 0
    scores = scores_in(shardwell("predict", tmp_path / "out", path).out)["probability"]
    np.testing.assert_allclose(scores[[0, 2]], [0.75, 0], atol=0.05)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_labels_weights_and_groups_stay_with_their_rows_when_shuffled(tmp_path, suffix):
    path = tmp_path / "rows.csv"
    path.write_text(
        "a,b,w,n,id\n" + "".join(f"{i % 2},{i // 2 % 2},{i},{i},x\n" for i in range(999))
    )
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), path := tmp_path / "rows.parquet")
    options = ReadOptions(label="a,b", weight="w", numeric=["n"], group="a", shuffle_rows=128)
    data = Dataset.open([path], options, Dataset.open([path], options).schema)
    seen, groups = [], set()
    for batch in data.batches(50, seed=3):
        row = batch.row_weights.astype(int)
        np.testing.assert_array_equal(batch.labels, np.stack([row % 2, row // 2 % 2], 1))
        np.testing.assert_allclose(batch.numeric[:, 0], np.log1p(row), rtol=1e-6)
        seen += row.tolist()
        groups |= {*zip(row % 2, batch.groups, strict=True)}
    assert seen != sorted(seen) == [*range(999)] and data.mean_weight() == 499
    assert len(groups) == len({group for _, group in groups}) == 2


def test_a_column_with_a_comma_in_its_name_is_one_label(tmp_path):
    (tmp_path / "rows.csv").write_text('"clicked, ever",id\n1,x\n0,y\n')
    data = Dataset.open([tmp_path / "rows.csv"], ReadOptions(label="clicked, ever"))
    assert data.schema.labels == ("clicked,_ever",) and next(data.batches(2)).labels.ndim == 1


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("label,w,id\n1,2,x\n0,-1,y\n", "--weight w", "line 3: in column 'w', the weight '-1'"),
        ("label,w,id\n1,2,x\n0,,y\n", "--weight w", "line 3: in column 'w', the weight is missing"),
        ("label,w,id\n1,2,x\n0,NaN,y\n", "--weight w", "the weight is missing"),
        ("label,w,id\n1,2,x\n0,inf,y\n", "--weight w", "line 3: in column 'w'"),
        ("label,w,id\n1,2,x\n0,heavy,y\n", "--weight w", "line 3: in column 'w'"),
        ("label,w,id\n1,0,x\n0,0,y\n", "--weight w", "every weight in column 'w' is 0"),
        ("label,id\n1,x\n0,y\n", "--weight w", "for --weight"),
        ("label,id\n1,x\n0,y\n", "--weight label", "both --label and --weight"),
        ("a,id\n1,x\n0,y\n", "--label a,b", "no column 'b'"),
        ("a,id\n1,x\n0,y\n", "--label a,a", "each of its columns once"),
        ("a,b,id\n1,0,x\n0,2,y\n", "--label a --label b", "line 3: in column 'b'"),
        ("label,id\n1,x\n0,y\n", "--gauc id", "--gauc needs --valid or --test"),
        ("label,id\n1,x\n0,y\n", "--gauc user --test rows", "for --gauc"),
        ("label,id\n1,x\n0,y|z\n", "--gauc id --test rows", "--gauc needs one in a row"),
        ("1 1:2 3:1\n0 2:1\n", "--weight w", "a libSVM row has one label"),
    ],
)
def test_bad_input_stops_the_run_before_training(tmp_path, monkeypatch, text, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").write_text(text)
    done = shardwell("train", "rows", *words.split())
    assert done.code == 2 and message in done.err and "Starting" not in done.err
