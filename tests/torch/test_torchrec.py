"""`ps.torch.convert` on TorchRec's collections and its DLRM, against the unconverted ones."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import ps
from ps.torch import Optimizer, convert, materialize
from tests.torch.twins import requests

KEYS = ["unused", "b", "a", "c"]


@pytest.fixture(scope="module")
def tr():
    """It takes seconds to import, which collecting the tests should not pay."""
    import torchrec.models.dlrm

    return torchrec


def features(tr, step, size=16, weighted=False):
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(4, (len(KEYS) * size,), generator=generator, dtype=torch.int32)
    values = torch.randint(20, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return tr.KeyedJaggedTensor(KEYS, values, weights, lengths)


def bags(tr, weighted=False, shared="a", **options):
    """With the default, the feature "a" reads two tables, and one table has two features."""
    pooling = tr.PoolingType.SUM if weighted else tr.PoolingType.MEAN
    return tr.EmbeddingBagCollection(
        [
            tr.EmbeddingBagConfig(20, 8, "small", feature_names=["a", "b"]),
            tr.EmbeddingBagConfig(900, 8, "large", feature_names=[shared], pooling=pooling),
        ],
        is_weighted=weighted,
        **options,
    )


def sequences(tr):
    tables = [
        tr.EmbeddingConfig(20, 8, "small", feature_names=["a", "b"]),
        tr.EmbeddingConfig(900, 8, "large", feature_names=["a"]),
    ]
    return tr.EmbeddingCollection(tables, need_indices=True)


def dlrm(tr, **options):
    return tr.models.dlrm.DLRM(bags(tr, shared="c", **options), 5, [16, 8], [16, 1])


def contents(output):
    if isinstance(output, dict):
        return {k: (v.values(), v.lengths(), v.weights_or_none()) for k, v in output.items()}
    return output.to_dict()


def test_dlrm_follows_its_twin_for_200_steps(tr, client):
    twin = dlrm(tr)
    model = convert(copy.deepcopy(twin))
    runs = []
    for net, optimizer in [
        (model, Optimizer(client, model, ps.Sgd(0.1))),
        (twin, torch.optim.SGD(twin.parameters(), 0.1)),
    ]:
        runs.append([])
        for step in range(200):
            dense = torch.randn(16, 5, generator=torch.Generator().manual_seed(step))
            logits = net(dense, features(tr, step))[:, 0]
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, dense[:, 0].sigmoid()).backward()
            optimizer.step()
            runs[-1].append(logits.detach())
    torch.testing.assert_close(*runs, atol=1e-4, rtol=0)
    for name, table in twin.named_modules():
        if isinstance(table, nn.EmbeddingBag):
            rows = client.pull(name, np.arange(table.num_embeddings))
            np.testing.assert_allclose(rows, table.weight.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("smallest", [0, 100])
@pytest.mark.parametrize("kind", ["bags", "weighted", "sequences"])
def test_a_collection_returns_what_torchrecs_does_in_one_trip(tr, client, kind, smallest):
    twin = sequences(tr) if kind == "sequences" else bags(tr, weighted=kind == "weighted")
    model = convert(copy.deepcopy(twin), filter=lambda _, table: table.num_embeddings > smallest)
    assert isinstance(model, type(twin)) and model.device == twin.device
    optimizers = Optimizer(client, model, ps.Sgd(0.5)), torch.optim.SGD(twin.parameters(), 0.5)
    for step in range(3):
        given, before = features(tr, step, weighted=kind == "weighted"), requests(client)
        outputs = model(given), twin(given)
        assert (requests(client) - before)[:, 0].tolist() == [1, 1]
        assert type(outputs[0]) is type(outputs[1])
        assert list(contents(outputs[0])) == list(contents(outputs[1]))
        torch.testing.assert_close(*map(contents, outputs))
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            rows = (
                [j.values() for j in output.values()] if kind == "sequences" else [output.values()]
            )
            torch.cat(rows).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(contents(materialize(model, client)(given)), contents(twin(given)))
    model.prefetch(given, with_step=True)
    optimizers[0].step()
    before = requests(client)
    model(given)
    assert (requests(client) == before).all()


def test_features_may_have_their_own_batch_sizes(tr, client):
    twin = bags(tr, shared="c")
    model = convert(copy.deepcopy(twin))
    Optimizer(client, model, ps.Sgd(0.5))
    given = tr.KeyedJaggedTensor(
        ["c", "a", "b"],
        torch.arange(8),
        lengths=torch.tensor([2, 0, 1, 1, 3, 1]),
        stride_per_key_per_rank=[[1], [3], [2]],
        inverse_indices=(["c", "a", "b"], torch.tensor([[0, 0, 0], [2, 0, 1], [1, 1, 0]])),
    )
    torch.testing.assert_close(model(given).values(), twin(given).values())


def test_tables_on_the_meta_device_start_as_their_configuration_says(tr, client):
    model = convert(dlrm(tr, device=torch.device("meta")))
    Optimizer(client, model, ps.Sgd(0.1))
    assert model(torch.ones(16, 5), features(tr, 0)).isfinite().all()
    rows = client.pull("sparse_arch.embedding_bag_collection.embedding_bags.large", range(999))
    assert (rows.min(), rows.max()) == pytest.approx((-1 / 30, 1 / 30), abs=1e-3)
    own = [tr.EmbeddingBagConfig(9, 4, "t", init_fn=nn.init.ones_)]
    with pytest.raises(ps.InvalidError, match="init="):
        convert(tr.EmbeddingBagCollection(own, device=torch.device("meta")))


def test_bad_features_are_refused(tr, client):
    model = convert(bags(tr, weighted=True))
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    Optimizer(client, model, ps.Sgd(0.1))
    for given, message in [
        ({"a": torch.ones(1)}, "not dict"),
        (features(tr, 0), "has no weights"),
        (features(tr, 0, weighted=True).permute([2]), "feature 'b'"),
    ]:
        with pytest.raises(ps.InvalidError, match=message):
            model(given)


@pytest.mark.parametrize("tool", ["export", "trace"])
def test_a_materialized_dlrm_takes_other_batches_once_exported(tr, client, tool):
    class FromTensors(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, dense, values, lengths):
            return self.model(dense, tr.KeyedJaggedTensor(KEYS, values, lengths=lengths))

    def inputs(size):
        given = features(tr, size, size)
        return torch.randn(size, 5), given.values(), given.lengths()

    twin = FromTensors(dlrm(tr))
    model = convert(copy.deepcopy(twin))
    Optimizer(client, model, ps.Sgd(0.1))
    plain = materialize(model, client)
    if tool == "trace":
        graph = torch.jit.trace(plain, inputs(6))
    else:
        shapes = [{0: torch.export.Dim.AUTO}] * 3
        graph = torch.export.export(plain, inputs(6), dynamic_shapes=shapes).module()
    assert "fbgemm" not in str(graph.inlined_graph if tool == "trace" else graph.graph)
    other = inputs(11)
    torch.testing.assert_close(graph(*other), twin(*other))
