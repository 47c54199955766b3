"""`shardwell train`: its results, resuming, early stopping and refusals."""

import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ps
from ps.train import loop
from ps.train.data import Dataset
from ps.train.inputs import Inputs
from ps.train.model_config import ModelConfig
from ps.train.model_folder import lock_folder
from ps.train.models import build
from tests.local import LocalCluster
from tests.shared import shared
from tests.train.support import progress_of, shardwell

RUN = ("--epochs", 2, "--batch-size", 64, "--json")


def weights(folder, logs):
    """Every weight that the training file can reach."""
    (batch,) = Dataset.open([logs / "train.csv"]).batches(10**6)
    ids, saved = np.unique(np.concatenate(batch.ids)), ps.load(folder)
    wanted = {n: ids if s["kind"] == "table" else None for n, s in saved.parameters().items()}
    values = saved.pull_many(wanted)
    return np.concatenate([values[name].ravel() for name in sorted(values)])


@pytest.fixture(scope="module")
def finished(logs, tmp_path_factory):
    """A folder, and the outcome of the undisturbed run that wrote it."""
    out = tmp_path_factory.mktemp("finished")
    files = logs / "train.csv", "--valid", logs / "valid.csv", "--test", logs / "test.csv"
    return out, shardwell("train", *files, *RUN, "--out", out)


def test_the_result_and_what_is_said(finished, logs):
    result, said = finished[1].json, finished[1].err
    counts = [result[key] for key in ("train_rows", "valid_rows", "test_rows", "examples")]
    assert counts == [6401, 2000, 2000, 12802]
    assert result["examples_per_second"] > 0
    scored = shardwell("predict", finished[0], logs / "test.csv", "--json").json
    assert (result["auc"], result["logloss"]) == pytest.approx((scored["auc"], scored["logloss"]))
    assert len(finished[1].out.splitlines()) == 1
    assert "categorical: device, hour, item_id, tags, user_id" in said
    assert "trained on too" not in said
    assert "Epoch 2/2" in said and "Validation after 12,802 rows" in said


def test_the_folder_has_one_checkpoint_logs_and_a_picture(finished):
    out, result = finished[0], finished[1].json
    checkpoint = json.loads((out / "model.json").read_text())["checkpoint"]
    assert [*(out / "checkpoints").iterdir()] == [out / checkpoint]
    events = EventAccumulator(str(out / "logs")).Reload()
    assert [event.step for event in events.Scalars("valid/auc")] == [6401, 12802]
    assert events.Scalars("test/auc")[0].value == pytest.approx(result["auc"])
    assert len(events.Scalars("train/logloss")) == len(progress_of(out)["curve"]) > 5
    assert imread(out / "training.png")[..., :3].std() > 0.05


def test_the_trainer_equals_a_plain_loop_over_its_batches(finished, logs, tmp_path):
    data = Dataset.open([logs / "train.csv"])
    torch.set_num_threads(1)
    with LocalCluster(1) as cluster, cluster.connect() as client:
        model = build(ModelConfig(), data.schema)
        optimizer = ps.torch.Optimizer(client, model, ps.Adagrad(0.05))
        for epoch in range(2):
            for inputs in map(Inputs.of, data.batches(64, seed=epoch)):
                optimizer.zero_grad()
                torch.nn.BCEWithLogitsLoss()(model(inputs), inputs.labels).backward()
                optimizer.step()
        client.save(tmp_path)
    np.testing.assert_allclose(weights(tmp_path, logs), weights(finished[0], logs), atol=1e-4)


def test_resuming_within_an_epoch_gives_the_same_bits(finished, logs, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWELL_NAMESPACE", "exp1")  # A cluster of its own must ignore this.
    words = "train", logs / "train.csv", *RUN, "--out", tmp_path, "--save-every", 30, "--resume"
    original = loop.TrainingLoop._save

    def interrupt_later(self, best):
        if self.state.progress.steps > 130:
            raise KeyboardInterrupt
        original(self, best)

    with mock.patch.object(loop.TrainingLoop, "_save", interrupt_later):
        first = shardwell(*words)
    assert first.code == 130 and "from the beginning" in first.err and "--resume" in first.err
    for other, message in [
        (("--batch-size", 100), "earlier --batch-size"),
        (("--shuffle-rows", 100), "finish that epoch"),
        (("--dim", 8), "trained with --dim 16"),
        (("--ignore", "hour"), "other columns"),
    ]:
        refused = shardwell(*words, *other)
        assert refused.code == 2 and message in refused.err
    second = shardwell(*words, "--shards", 3)
    assert "Resuming at row 1,216 of epoch 2" in second.err and second.json["examples"] == 12802
    np.testing.assert_array_equal(weights(tmp_path, logs), weights(finished[0], logs))
    logged = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("train/logloss")
    assert [event.step for event in logged] == [
        point[0] for point in progress_of(tmp_path)["curve"]
    ]


def test_synchronous_workers_share_the_batch(logs, tmp_path):
    """6,401 rows leave one for the last round, so one of the workers has none."""
    words = "train", logs / "train.csv", "--optimizer", "sgd", "--json"
    one = shardwell(*words, "--batch-size", 32, "--out", tmp_path / "one")
    two = shardwell(*words, "--batch-size", 31, "--out", tmp_path / "two", *SYNC)
    assert one.json["examples"] == two.json["examples"] == 6401
    assert "a round has 32 rows" in two.err
    ours, theirs = weights(tmp_path / "two", logs), weights(tmp_path / "one", logs)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_young_model_gets_fresh_rows_and_one_workers_steps(logs):
    """Of the 51 batches, 16 come before each of three validations, and so go one at a time."""
    words = "train", logs / "train.csv", "--valid", logs / "valid.csv", "--valid-every", 8
    result = shardwell(*words, "--batch-size", 128, "--workers", 2, "--prefetch", "--json").json
    assert result["examples"] == 6401 and result["staleness"]["count"] == 51
    assert result["staleness"]["p50"] == 0


SYNC = "--mode", "sync", "--workers", 2


@pytest.mark.long
def test_pooling_on_the_shards_changes_only_the_rounding(tmp_path):
    random = np.random.default_rng(0)
    cells = ("|".join(map(str, random.integers(5000, size=40))) for _ in range(320))
    lines = [f"{row % 2},u{row % 7},{cell}\n" for row, cell in enumerate(cells)]
    (tmp_path / "train.csv").write_text("label,user,history\n" + "".join(lines))
    words = "train", tmp_path / "train.csv", "--optimizer", "sgd", "--batch-size", 32, "--json"
    for pool in ("worker", "shards"):
        assert shardwell(*words, "--pool", pool, "--out", tmp_path / pool).json["examples"] == 320
    ours, theirs = weights(tmp_path / "shards", tmp_path), weights(tmp_path / "worker", tmp_path)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert not np.array_equal(ours, theirs)  # Otherwise the flag did nothing.


def test_early_stopping_keeps_and_tests_the_best_model(logs, tmp_path):
    files = logs / "train.csv", "--valid", logs / "valid.csv", "--test", logs / "valid.csv"
    stopping = "--epochs", 50, "--valid-every", 10, "--patience", 2, "--out", tmp_path
    result = shardwell("train", *files, *stopping, "--prefetch", "--json").json
    losses = [loss for _, loss, _ in progress_of(tmp_path)["validations"]]
    assert result["stopped_early"] and losses.index(min(losses)) == len(losses) - 3
    assert result["logloss"] == result["valid_logloss"] == min(losses)
    scored = shardwell("predict", tmp_path, logs / "valid.csv", "--json").json
    assert scored["logloss"] == pytest.approx(min(losses), abs=1e-9)


def test_stopping_within_the_first_steps_still_draws_the_picture(logs, tmp_path):
    words = "--valid", logs / "valid.csv", "--valid-every", 1, "--patience", 1, "--out", tmp_path
    result = shardwell("train", logs / "train.csv", *words, "--json").json
    assert result["stopped_early"] and result["examples"] < 20 * 256
    assert progress_of(tmp_path)["curve"][-1][0] == result["examples"]
    assert (tmp_path / "training.png").exists()


@pytest.mark.long
def test_resumed_validation_compares_only_kept_models_on_the_same_files(logs, tmp_path):
    def run(valid, epochs, *more):
        words = "--valid", logs / valid, "--epochs", epochs, "--out", tmp_path, "--resume", "--json"
        result = shardwell("train", logs / "train.csv", *words, *more).json
        served = shardwell("predict", tmp_path, logs / valid, "--json").json
        assert result["valid_logloss"] == pytest.approx(served["logloss"], rel=1e-6)
        return result["examples"] // 6401, result["stopped_early"]

    # By the fourth epoch the model overfits.
    assert run("test.csv", 4) == (4, False)
    assert run("valid.csv", 4) == (4, False)
    assert run("valid.csv", 9, "--patience", 1) == (5, True)
    assert run("valid.csv", 9, "--patience", 1) == (5, True)
    assert run("train.csv", 6, "--patience", 1) == (6, False)


def test_a_running_cluster_with_table_options_and_ftrl(logs, tmp_path):
    options = "--min-count", 2, "--max-rows", 300, "--evict", "lfu", "--dtype", "bfloat16"
    with LocalCluster() as cluster, cluster.connect(namespace="exp1") as client:
        words = "train", logs / "train.csv", "--model", "lr", "--l1", 0.01, *options, "--json"
        words += "--address", cluster.address, "--namespace", "exp1", "--out", tmp_path
        result = shardwell(*words, "--workers", 2, "--max-staleness", 1).json
        spec = client.parameters()["linear"]
        assert (spec["optimizer"]["type"], spec["optimizer"]["l1"]) == ("Ftrl", 0.01)
        assert [spec[key] for key in ("min_count", "evict", "dtype")] == [2, "lfu", "bfloat16"]
        assert 0 < result["table_rows"] <= 300 and result["auc"] is None
        client.push({"linear": ps.GradientSlice([1], [[1.0]])})
        refused = shardwell(*words, "--resume", "--epochs", 2)
    assert refused.code == 2 and "resume without --address" in refused.err


def test_the_criteo_sample_trains_dlrm():
    sample = shared("data/criteo-1tb-1k/sample.tsv")
    words = "--model", "dlrm", "--optimizer", "rowwise-adagrad", "--epochs", 3, "--batch-size", 64
    done = shardwell("train", sample, "--test", sample, *words, "--json")
    assert done.json["train_rows"] == 1000 and done.json["auc"] > 0.9
    assert "sample.tsv is trained on too, so --test" in done.err


def test_with_no_file_it_generates_a_log_and_says_so():
    done = shardwell("train")
    assert done.code == 0 and "generated click log" in done.err
    assert float(done.out.split("Test AUC ")[1].split(",")[0]) > 0.8


def test_divergence_is_reported(logs):
    done = shardwell("train", logs / "train.csv", "--optimizer", "sgd", "--lr", 1e9)
    assert done.code == 1 and "lower --lr" in done.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.csv", "no such file"),
        ("train.csv --test broken.csv", "broken.csv, line 2002"),
        ("train.csv --test test.csv valid.csv", "would be trained on"),
        ("--test test.csv", "need training files"),
        ("train.csv --model svm", "--model"),
        ("train.csv --optimizer lion", "--optimizer"),
        ("train.csv --mode fast", "--mode"),
        ("train.csv --pool server", "--pool"),
        ("train.csv --dtype int8", "dtype"),
        ("train.csv --lr nan", "--lr"),
        ("train.csv --l1 1", "--optimizer ftrl"),
        ("train.csv --epochs 0", "--epochs"),
        ("train.csv --patience 2", "--valid FILE"),
        ("train.csv --resume", "--out DIR"),
        ("train.csv --out test.csv", "cannot be a folder"),
        ("train.csv --address 127.0.0.1:1 --shards 2", "new cluster"),
        ("train.csv --namespace exp1", "add --address"),
        ("train.csv --mode sync --max-staleness 1", "--max-staleness"),
        ("train.csv --ignore user_id,item_id,tags,device --numeric hour", "no categorical"),
        ("train.csv --ignore user_id,item_id,tags --ignore device --model dlrm", "only one"),
    ],
)
def test_bad_input_is_refused_before_any_cluster_starts(
    logs, tmp_path, monkeypatch, words, message
):
    monkeypatch.chdir(shutil.copytree(logs, tmp_path / "logs"))
    with open(shutil.copy("test.csv", "broken.csv"), "a") as file:
        file.write("maybe,u1,i1,cars,tv,3\n")
    done = shardwell("train", *words.split())
    assert done.code == 2 and message in done.err and "Starting" not in done.err


def test_a_model_is_never_overwritten_or_shared(finished, logs):
    words = "train", logs / "train.csv", "--out", finished[0]
    assert "already holds a model" in shardwell(*words).err
    with lock_folder(finished[0]):
        assert "another run" in shardwell(*words, "--resume").err


@pytest.mark.parametrize("words", [["train"], ["predict", "model", "file"]])
def test_a_missing_extra_is_named(words):
    with mock.patch.dict(sys.modules, {"pyarrow": None}):
        done = shardwell(*words)
    assert done.code == 1 and "shardwell[train]" in done.err
