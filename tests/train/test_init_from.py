"""`--init-from`: what is kept of an earlier model, and what begins afresh."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import ps
from ps.storage.checkpoint.manifest import Checkpoint
from ps.train.data import Dataset, ReadOptions
from ps.train.model_config import MODELS, ModelConfig
from ps.train.model_folder import Progress, RunState
from ps.train.models import Model
from ps.train.warm_start import WarmStart
from tests.local import LocalCluster
from tests.train.support import shardwell, write_shop

OLD = "click,user,item,shop,price"
FLAGS = "--label", "click", "--batch-size", 100, "--json"


def stored(folder):
    """Returns each table's rows by id, and each dense parameter, with their optimizer's state."""
    found = {}
    for chunk in Checkpoint.open(str(folder / RunState.read(folder).checkpoint)).chunks():
        columns = [chunk.tensors[key] for key in sorted(chunk.tensors.keys() - {"ids", "tags"})]
        if chunk.kind == "rows":
            rows = np.column_stack(columns).tolist()
            found.setdefault(chunk.name, {}).update(zip(chunk.tensors["ids"], rows, strict=True))
        elif chunk.kind == "range":
            found[chunk.name] = [column.tolist() for column in columns]
    return found


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    write_shop(folder / "old.csv", 2000, 0, OLD)
    words = "--numeric", "price", "--dim", 4, "--model", "dcn", "--seed", 5
    assert (
        shardwell("train", folder / "old.csv", *FLAGS, *words, "--out", folder / "model").code == 0
    )
    return folder / "model"


@pytest.mark.long
def test_continuing_on_the_same_files_equals_a_second_epoch(yesterday, tmp_path):
    """With one batch in an epoch, the order of its rows changes only how sums round."""
    words = "train", yesterday.parent / "old.csv", *FLAGS, "--numeric", "price"
    words += "--batch-size", 2000, "--optimizer", "adagrad"
    first, second, both = (tmp_path / name for name in "abc")
    assert shardwell(*words, "--init-from", yesterday, "--out", first).code == 0
    report = shardwell(*words, "--init-from", first, "--out", second).json["init_from"]
    assert not (report["afresh"] or report["reshaped"]) and report["optimizer_state"] == "kept"
    words += "--model", "dcn", "--dim", 4, "--seed", 6, "--out", both
    assert shardwell(*words, "--init-from", yesterday).code == 0
    assert shardwell(*words, "--resume", "--epochs", 2).code == 0  # The tables keep the seed 5.
    ours, theirs = stored(second), stored(both)
    for name in ("head.weight", "cross.1.weight"):
        for own, other in zip(ours[name], theirs[name], strict=True):
            np.testing.assert_allclose(own, other, atol=1e-5)


def test_new_files_a_new_rate_and_other_columns(yesterday, tmp_path):
    write_shop(tmp_path / "new.csv", 500, 1, "click,user,item,area,age")
    before, words = stored(yesterday), ("--numeric", "age", "--lr", 0.01, "--out", tmp_path / "out")
    done = shardwell("train", tmp_path / "new.csv", *FLAGS, *words, "--init-from", yesterday)
    report = done.json["init_from"]
    assert report["added_columns"] == ["area", "age"]
    assert report["dropped_columns"] == ["shop", "price"]
    assert "embedding" in report["kept"] and "mlp.0.weight" in report["reshaped"]
    assert "New columns: area, age" in done.err and "the rate is 0.01" in done.err
    recipe = json.loads((tmp_path / "out/model.json").read_text())["recipe"]
    assert [recipe[key] for key in ("model", "dim", "lr")] == ["dcn", 4, 0.01]
    assert ps.load(tmp_path / "out").parameters()["embedding"]["optimizer"]["lr"] == 0.01
    old, new = before["embedding"], stored(tmp_path / "out")["embedding"]
    assert len(new) == len(old) + 5 and sum(old[id_] == new[id_] for id_ in old) == 3  # The shops.
    assert stored(yesterday) == before


def saved_model(folder, client, model_config, data):
    """Trains for a few steps in this process, and writes a model's folder."""
    model = Model(model_config, data.schema)
    optimizer = ps.torch.Optimizer(client, model.module, ps.Adagrad(0.05))
    for inputs in map(model.inputs, data.batches(20)):
        optimizer.zero_grad()
        torch.nn.BCEWithLogitsLoss()(model(inputs), inputs.labels).backward()
        optimizer.step()
    progress = Progress(0, checkpoint=Progress(0).next_checkpoint)
    ps.torch.save(client, model.module, folder / progress.checkpoint)
    RunState(model_config, data.schema, 1, progress).write(folder)
    return model


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as cluster:
        yield cluster


@pytest.mark.parametrize("kind", MODELS)
def test_added_columns_start_with_no_effect_and_the_rest_keeps_its_state(cluster, tmp_path, kind):
    write_shop(path := tmp_path / "log.csv", 100, 0, "click,user,item,price,area,age")
    options = ReadOptions(label="click", numeric=["price"], ignore=["area", "age"])
    old = Dataset.open([path], options)
    new = Dataset.open([path], replace(options, numeric=["price", "age"], ignore=[]))
    config = ModelConfig(model=kind, dim=3, optimizer="adagrad")
    with cluster.connect(namespace=f"old-{kind}") as client:
        wanted = saved_model(tmp_path, client, config, old).score(next(old.batches(100)))
    with cluster.connect(namespace=f"new-{kind}") as client:
        start = WarmStart(tmp_path, config, new.schema)
        start.bring_over(client, tmp_path, is_restored=False)
        model = Model(config, new.schema)
        ps.torch.Optimizer(client, model.module, ps.Adagrad(0.05))
        batch = next(new.batches(100))
        if kind == "deepfm":  # Its dot products have no weights, so the new rows would show.
            client.assign("embedding", ids := np.unique(batch.ids[0]), np.zeros((len(ids), 3)))
        np.testing.assert_allclose(model.score(batch), wanted, atol=1e-6)
        assert start.report()["reshaped"] and not start.report()["afresh"]
        (tmp_path / "again").mkdir()
        client.save(tmp_path / "again" / RunState.read(tmp_path).checkpoint)
        RunState.read(tmp_path).write(tmp_path / "again")
    before, after = stored(tmp_path), stored(tmp_path / "again")
    for name in start.report()["reshaped"]:
        for own, other in zip(before[name], after[name], strict=True):
            assert sorted(filter(None, np.ravel(own))) == sorted(filter(None, np.ravel(other)))


def test_a_users_layer_begins_afresh_when_one_column_takes_anothers_place(cluster, tmp_path):
    write_shop(path := tmp_path / "log.csv", 100, 0, "click,buy,user,shop,area")
    old, new = (
        Dataset.open([path], ReadOptions("click,buy", ignore=[n])) for n in ("area", "shop")
    )
    config = ModelConfig(model="examples.two_tasks:Experts")
    with cluster.connect(namespace="own") as client:
        saved_model(tmp_path, client, config, old)
    report = WarmStart(tmp_path, config, new.schema).report()
    assert report["afresh"] == ["experts.0.weight", "gates.weight"]
    assert {"embedding", "heads.1.weight"} < {*report["kept"]}
    swapped = replace(old.schema, label="buy", more_labels=("click",))
    assert "heads.1.weight" in WarmStart(tmp_path, config, swapped).report()["afresh"]


def test_a_layer_of_a_fixed_width_begins_afresh_too(cluster, tmp_path):
    write_shop(path := tmp_path / "log.csv", 100, 0, "click,buy,user,shop")
    data = Dataset.open([path], ReadOptions("click,buy"))
    config = ModelConfig(model="tests.train.own_models:FixedWidth")
    with cluster.connect(namespace="fixed") as client:
        saved_model(tmp_path, client, config, data)
    for change in ({"categorical": ("area", "user")}, {"label": "buy", "more_labels": ("click",)}):
        assert WarmStart(tmp_path, config, replace(data.schema, **change)).kept == ["embedding"]
    report = WarmStart(tmp_path, config, replace(data.schema, multi=("shop",))).report()
    assert report["changed_columns"] == ["shop"] and not report["afresh"]


@pytest.mark.long
def test_ftrl_keeps_its_weights_at_a_new_rate_on_a_running_cluster(cluster, tmp_path):
    write_shop(path := tmp_path / "log.csv", 2000, 0, "click,user")
    words = "train", path, "--test", path, *FLAGS, "--address", cluster.address
    with cluster.connect() as client:
        client.create_table("unrelated", 1, optimizer=None)
        first = shardwell(*words, "--model", "lr", "--lr", 0.5, "--out", tmp_path / "a").json
        words += "--init-from", tmp_path / "a", "--lr", 0.001
        second = shardwell(*words, "--out", tmp_path / "b").json
        assert second["logloss"] == pytest.approx(first["logloss"], abs=0.002)
        assert first["logloss"] < 0.5 and "unrelated" in client.parameters()
    refused = shardwell(*words, "--out", tmp_path / "c")
    assert refused.code == 2 and "would replace the cluster's model" in refused.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--dim 8", "has --dim 4"),
        ("--model deepfm", "the saved model is dcn"),
        ("--out MODEL", "give another --out"),
        ("--init-from nowhere", "there is no nowhere/model.json"),
    ],
)
def test_what_cannot_be_continued_is_refused(yesterday, words, message):
    words = "--init-from", yesterday, *(yesterday if w == "MODEL" else w for w in words.split())
    done = shardwell("train", yesterday.parent / "old.csv", *FLAGS, *words)
    assert done.code == 2 and message in done.err and "Starting" not in done.err
