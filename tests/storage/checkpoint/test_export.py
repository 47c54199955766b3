"""Exports in fewer bits and as deltas, read with no code of ours."""

import json

import numpy as np
import pytest
import torch

import ps
from ps.storage.checkpoint.export import export
from ps.storage.checkpoint.weights import find_checkpoint
from ps.storage.fs.opener import open_folder
from tests import training
from tests.cluster.support import last_json, shardwell
from tests.local import LocalCluster
from tests.storage.exports import FORMATS, apply_delta, read_export
from tests.storage.saves import rows, save, table


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    top = tmp_path_factory.mktemp("saves")
    with LocalCluster(2) as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(4))
        client.save(top / "0")
        training.train(client, [4, 5, 6])
        client.delete("adam", training.IDS[::3])
        client.assign("adam", training.IDS[:9], np.ones((9, 7)))
        client.drop("split")
        client.save(top / "1", base=top / "0")
        client.restore(top / "0", names=["storm"])
        client.drop("mean")
        training.counter(client)
        client.push(training.ones([1, 2]))
        client.save(top / "2", base=top / "1")
    return top


def exported(path, out, *arguments, **options):
    export(find_checkpoint(str(path)), str(out), *arguments, **options)
    return out


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_deltas_lead_from_one_export_to_the_next(saves, tmp_path, file_format, dtype):
    model = read_export(exported(saves / "0", tmp_path / "0", file_format, dtype=dtype))
    for link in "12":
        delta = exported(saves / link, tmp_path / f"d{link}", file_format, dtype=dtype, delta=True)
        model = apply_delta(model, delta)
        assert model == read_export(
            exported(saves / link, tmp_path / link, file_format, dtype=dtype)
        )
    index, before = (json.loads((tmp_path / n / "index.json").read_text()) for n in ("d2", "1"))
    assert (index["version"], index["base"]) == (2, before["checkpoint"])
    assert index["parameters"]["adam"]["shape"] == [0, 7]


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_rounded_rows_are_those_that_a_server_gives(saves, tmp_path, file_format, dtype):
    found = read_export(exported(saves / "1", tmp_path, file_format, dtype=dtype))
    ids, values = [*found["each"]], np.float32([*found["each"].values()])
    with ps.serve(saves / "1", dtype=dtype) as server, ps.connect(server.address) as reader:
        assert np.array_equal(values, reader.pull("each", ids))
    exact = ps.load(saves / "1")
    assert found["lars"] == exact.pull("lars").tolist()
    if dtype == "bfloat16":
        assert values.tolist() == torch.from_numpy(exact.pull("each", ids)).bfloat16().tolist()


@pytest.mark.parametrize("file_format", FORMATS)
def test_int8_files_take_at_most_three_tenths_at_a_width_of_64(tmp_path, file_format):
    random, saved = np.random.default_rng(0), tmp_path / "saved"
    chunks = [
        rows("t", ids, random.normal(size=(5000, 64))) for ids in np.arange(10_000).reshape(2, -1)
    ]
    save(open_folder(str(saved)), "id", chunks, specs=[table("t", 64)])
    small, large = (
        sum(f.stat().st_size for f in exported(saved, tmp_path / d, file_format, dtype=d).iterdir())
        for d in ("int8", "float32")
    )
    assert small <= 0.3 * large


def test_the_command_takes_both_and_refuses_what_has_no_delta(saves, tmp_path):
    done = shardwell("export", saves / "1", tmp_path / "a", "--dtype", "int8", "--delta", "--json")
    assert [*last_json(done)["parameters"]["adam"]["files"]] == [
        "ids",
        "deleted",
        "scales",
        "weights",
    ]
    with pytest.raises(ps.InvalidError, match="is no increment"):
        exported(saves / "0", tmp_path / "b", "npy", delta=True)
    with pytest.raises(ps.InvalidError, match="a delta has only weights"):
        exported(saves / "1", tmp_path / "b", "npy", ["adam"], "ema", delta=True)
    assert not (tmp_path / "b").exists()


def test_the_delta_of_some_names_drops_no_others(tmp_path):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        training.counter(client)
        training.counter(client, "other")
        client.save(tmp_path / "0")
        client.push(training.ones([1]))
        client.save(tmp_path / "1", base=tmp_path / "0", names=["count"])
    model = read_export(exported(tmp_path / "0", tmp_path / "a", "npy"))
    delta = exported(tmp_path / "1", tmp_path / "b", "npy", delta=True)
    assert apply_delta(model, delta) == {"count": {1: [1]}, "other": {}}
