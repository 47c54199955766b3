"""`--model package.module:Class`."""

import json
import shutil
import sys

import pytest
import torch

from tests.train.support import scores_in, shardwell, write_shop

MODULE = "tests.train.own_models"
TOWERS = "--model", f"{MODULE}:Towers"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The words of a command, and the folder and the result that it has in two epochs.

    The last batch of an epoch has one row.
    """
    folder = tmp_path_factory.mktemp("own")
    for seed, name in enumerate(("train.csv", "test.csv")):
        write_shop(folder / name, 2001, seed, "click,user,item")
    words = "train", folder / "train.csv", "--test", folder / "test.csv", "--label", "click"
    words += *TOWERS, "--batch-size", 50, "--json"
    return words, folder, shardwell(*words, "--epochs", 2, "--out", folder / "model").json


def test_it_learns_and_predict_scores_with_its_buffers(run):
    _, folder, result = run
    assert result["auc"] > 0.8 and result["table_rows"] == 80
    scored = shardwell("predict", folder / "model", folder / "test.csv", *TOWERS, "--json").json
    assert scored["logloss"] == pytest.approx(result["logloss"], rel=1e-6)


@pytest.mark.long
def test_a_resumed_run_has_the_same_buffers_and_dropout(run, tmp_path):
    words, _, result = run
    assert shardwell(*words, "--out", tmp_path).json["logloss"] != result["logloss"]
    resumed = shardwell(*words, "--out", tmp_path, "--epochs", 2, "--resume").json
    assert resumed["logloss"] == result["logloss"]


def test_a_saved_model_never_imports_code_by_itself(run, tmp_path, monkeypatch):
    folder = run[1]
    model = shutil.copytree(folder / "model", tmp_path / "model")
    document = json.loads((model / "model.json").read_text())
    document["recipe"]["model"] = "unnamed_module:Towers"
    (model / "model.json").write_text(json.dumps(document))
    (tmp_path / "unnamed_module.py").write_text(f"from {MODULE} import Towers")
    monkeypatch.syspath_prepend(tmp_path)
    train = "train", folder / "train.csv", "--label", "click"
    for words in [
        ("predict", model, folder / "test.csv"),
        (*train, "--init-from", model),
        (*train, "--out", model, "--resume"),
    ]:
        done = shardwell(*words)
        assert done.code == 2 and "--model unnamed_module:Towers" in done.err
    moved = shardwell("predict", model, folder / "test.csv", *TOWERS)
    assert len(scores_in(moved.out)["probability"]) == 2001
    assert shardwell("export", model, tmp_path / "export").code == 0
    assert "unnamed_module" not in sys.modules


@pytest.mark.parametrize(
    "other", [f"{MODULE}:PartOfTowers", "examples.two_tasks:Experts", "deepfm"]
)
def test_predict_refuses_another_model(run, other):
    done = shardwell("predict", run[1] / "model", run[1] / "test.csv", "--model", other)
    assert done.code == 2 and not done.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("no_such_module:Net", "No module named 'no_such_module'"),
        (f"{MODULE}:Nothing", "has no attribute 'Nothing'"),
        (f"{MODULE}.Towers", "package.module:Class"),
        ("json:JSONDecoder", "not a subclass of torch.nn.Module"),
        (f"{MODULE}:NoArgument", "NoArgument(setup) failed: TypeError"),
        (f"{MODULE}:Lazy", "lazy"),
        (f"{MODULE}:Transposed", "of shape (1, 37) for 37 rows"),
        (f"{MODULE}:ReturnsPair", "returned a tuple"),
        (f"{MODULE}:WrongColumn", "no categorical column 'customer', only 'item', 'user'"),
        (f"{MODULE}:Failing", "own_models.py, line"),
        (f"{MODULE}:OwnTable --min-count 2", "the flags for tables would do nothing"),
    ],
)
def test_a_wrong_class_stops_the_run_before_training(run, words, message):
    done = shardwell("train", run[1] / "train.csv", "--label", "click", "--model", *words.split())
    assert done.code == 2 and message in done.err and "Starting" not in done.err


@pytest.mark.long
def test_a_missing_gpu_stops_the_run_before_training(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = shardwell(*run[0], "--gpus-per-worker", 1)
    assert done.code and "--gpus-per-worker 1 needs 1 on this host" in done.err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_a_worker_on_a_gpu_learns_the_same(run):
    result = shardwell(*run[0], "--epochs", 2, "--gpus-per-worker", 1).json
    assert result["auc"] == pytest.approx(run[2]["auc"], abs=0.02)  # Its dropout is another.
