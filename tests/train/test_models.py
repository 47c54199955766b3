"""The models against their papers' formulas, worked out one row at a time."""

import itertools

import numpy as np
import pytest
import torch

import ps
from ps.train.data import Dataset, ReadOptions
from ps.train.inputs import Inputs
from ps.train.model_config import MODELS, ModelConfig
from ps.train.models import build
from tests.local import LocalCluster

FILES = {
    "single.csv": ("label,a,b\n1,x,y\n0,z,y\n", ()),
    "mixed.csv": ("label,a,b,n\n1,x,y|z|w,3\n0,z,,-2\n1,x|z,y,\n", ("n",)),
    "pairs.libsvm": ("1 1:0.5 7:2 9:1\n0 7:1\n1\n", ()),
}


def cells_of(batch, row):
    """For each column, the ids of a row and what each one's vector is multiplied by."""
    for ids, offsets, weights in zip(batch.ids, batch.offsets, batch.weights, strict=True):
        span = slice(row, row + 1) if offsets is None else slice(*offsets[row : row + 2])
        count = len(ids[span])
        yield ids[span], np.ones(count) / count if weights is None else weights[span]


def expected(kind, model, client, batch, row, weighted):
    def vectors(table):
        return [client.pull(table, ids) * by[:, None] for ids, by in cells_of(batch, row)]

    def apply(layers, *parts):
        return layers(torch.tensor(np.concatenate(parts), dtype=torch.float32)).numpy()

    numbers = batch.numeric[row]
    if kind == "dlrm":
        dense = [apply(model.bottom, numbers)] if len(numbers) else []
        fields = dense + [cell.sum(0) for cell in vectors("embedding")]
        dots = [fields[i] @ fields[j] for i in range(len(fields)) for j in range(i)]
        return apply(model.top, dots, *dense)[0]
    if kind == "dcn":
        crossed = first = np.concatenate([*(cell.sum(0) for cell in vectors("embedding")), numbers])
        for layer in model.cross:
            crossed = first * (layer.weight.numpy() @ crossed + layer.bias.numpy()) + crossed
        return apply(model.head, crossed, apply(model.mlp, first))[0]
    score = model.bias.item() + sum(cell.sum() for cell in vectors("linear"))
    score += model.slopes.numpy() @ numbers if len(numbers) else 0
    if kind == "deepfm":
        fields = [cell.sum(0) for cell in vectors("embedding")]
        units = np.concatenate(vectors("embedding")) if weighted else fields
        score += sum(a @ b for a, b in itertools.combinations(units, 2))
        score += apply(model.mlp, *fields, numbers)[0]
    return score


@pytest.mark.parametrize(
    ("kind", "name"), sorted({*itertools.product(MODELS, FILES)} - {("dlrm", "pairs.libsvm")})
)
@torch.no_grad()
def test_scores(tmp_path, kind, name):
    text, numeric = FILES[name]
    (tmp_path / name).write_text(text)
    data = Dataset.open([tmp_path / name], ReadOptions(numeric=numeric))
    (batch,), model_config = data.batches(8), ModelConfig(model=kind, dim=3)
    model = build(model_config, data.schema)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    with LocalCluster(1) as cluster, cluster.connect() as client:
        for table, dim in (("linear", 1), ("embedding", 3)):
            client.create_table(table, dim, optimizer=None, init=ps.Normal(std=1))
        scores = ps.torch.bind(client, model)(Inputs.of(batch))
        rows = range(len(batch))
        wanted = [expected(kind, model, client, batch, row, data.schema.weighted) for row in rows]
    np.testing.assert_allclose(scores, wanted, atol=1e-5)
