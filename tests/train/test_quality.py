"""Real data, against what plain single-process PyTorch reaches on it."""

import csv
import gzip

import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

from benchmarks.train_served import served
from ps.train.data import write_click_log
from tests.shared import shared
from tests.train.support import (
    assert_gone,
    command,
    progress_of,
    shardwell,
    started,
    wait_until,
)

SEEDS = [0, pytest.param(1, marks=pytest.mark.long), pytest.param(2, marks=pytest.mark.long)]


def on(name, *words):
    folder = shared(f"data/movielens-{name}")
    return "train", folder / "train.csv.gz", "--test", folder / "test.csv.gz", "--json", *words


def watch(*words):
    return on("watch", "--epochs", 2, "--lr", 0.05, "--batch-size", 256, "--shards", 2, *words)


@pytest.mark.ray
def test_train_kill_resume_export_predict_and_serve(tmp_path):
    out, test = tmp_path / "model", shared("data/movielens-watch/test.csv.gz")
    words = watch("--out", out, "--save-every", 200)
    with started(*words) as process:
        wait_until((out / "model.json").exists, process)
        family = process.children(recursive=True)
        process.kill()
    assert_gone(family)
    assert 0 < progress_of(out)["rows"] < 2 * 161_604
    result = command(*words, "--resume").json
    assert result["auc"] >= 0.805  # Plain PyTorch reaches 0.813.
    assert [result[key] for key in ("train_rows", "test_rows")] == [161_604, 19_925]
    assert result["examples"] == 2 * 161_604 and progress_of(out)["updates"] == 2 * 632

    assert shardwell("export", out, tmp_path / "export").code == 0
    tensors = {}
    for file in (tmp_path / "export").glob("*.safetensors"):
        tensors |= {(file, name): tensor for name, tensor in load_file(file).items()}
    assert (result["table_rows"] // 2, 16) in [tensor.shape for tensor in tensors.values()]

    scores = [float(line) for line in shardwell("predict", out, test).out.split()[1:]]
    with gzip.open(test, "rt") as file:
        labels = [int(row["label"]) for row in csv.DictReader(file)]
    assert roc_auc_score(labels, scores) == pytest.approx(result["auc"], abs=1e-7)

    assert served(out, test, "float32")[0] == pytest.approx(result["auc"], abs=1e-7)
    assert served(out, test, "int8")[0] >= result["auc"] - 0.001


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("mode", "workers", "bar"),
    [
        pytest.param("async", 1, 0.805, marks=pytest.mark.long),
        pytest.param("async", 2, 0.80, marks=pytest.mark.long),
        pytest.param("async", 4, 0.80, marks=pytest.mark.long),
        ("warmup", 4, 0.805),
        pytest.param("warmup", 16, 0.805, marks=pytest.mark.long),
        pytest.param("sync", 4, 0.805, marks=pytest.mark.long),
    ],
)
def test_deepfm_on_movielens_watch(mode, workers, bar, seed):
    result = shardwell(*watch("--mode", mode, "--workers", workers, "--seed", seed)).json
    assert result["auc"] >= bar and result["examples"] == 2 * 161_604
    assert mode == "sync" or result["staleness"]["count"] == 2 * 632  # One worker takes as many.


@pytest.mark.long
@pytest.mark.parametrize(
    "optimizer", ["sgd", "storm", "rowwise-adagrad", "ftrl", "adam", "decay-adagrad"]
)
def test_every_optimizer_learns_embeddings_at_its_default_rate(optimizer):
    result = shardwell(*on("watch", "--epochs", 2, "--optimizer", optimizer)).json
    assert result["auc"] >= 0.75  # With frozen embeddings it is 0.572.


@pytest.mark.long
def test_dlrm_finds_the_one_pair_of_columns_that_matters(tmp_path):
    train, test = tmp_path / "train.tsv", tmp_path / "test.tsv"
    write_click_log(train, 150_000, seed=0, format="criteo")
    write_click_log(test, 10_000, seed=1, format="criteo")
    result = shardwell("train", train, "--test", test, "--model", "dlrm", "--json").json
    assert result["auc"] >= 0.75  # On the plateau before that it is 0.6.


@pytest.mark.parametrize("seed", SEEDS)
def test_deepfm_on_movielens_like(seed):
    assert shardwell(*on("like", "--ignore", "timestamp", "--seed", seed)).json["auc"] >= 0.79


@pytest.mark.parametrize("seed", SEEDS)
def test_logistic_regression_with_ftrl_on_movielens_like(seed):
    words = "--ignore", "timestamp", "--model", "lr", "--lr", 0.2, "--epochs", 3, "--seed", seed
    # Plain PyTorch with Adagrad reaches 0.7907.
    assert shardwell(*on("like", *words)).json["auc"] >= 0.788
