"""`ps.torch.materialize`, against the model that it copies."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ps
from ps.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, materialize
from tests.torch.test_modules import names
from tests.torch.twins import Normed, scores, train

INT64 = st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 5)


@given(stored=st.lists(INT64, unique=True, max_size=20), others=st.lists(INT64, max_size=5))
def test_any_id_reads_its_row_or_else_the_mean_of_the_initializer(client, stored, others):
    rows = np.array(stored, np.int64), np.arange(len(stored))[:, None] + 10.0
    table = Embedding(next(names), 1, rows=rows, init=ps.Uniform(1, 2))
    Optimizer(client, table, ps.Sgd())
    ids = [*stored, *others]
    found = materialize(table, client)(torch.tensor(ids, dtype=torch.int64))[:, 0]
    assert found.tolist() == [stored.index(id_) + 10 if id_ in stored else 1.5 for id_ in ids]


@given(
    bags=st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=5),
    mode=st.sampled_from(["sum", "mean", "max", "weighted"]),
    last=st.booleans(),
    padding=st.sampled_from([None, 0, 3]),
)
def test_a_bag_matches_pytorch(client, bags, mode, last, padding):
    weighted, mode = mode == "weighted", mode.replace("weighted", "sum")
    twin = nn.EmbeddingBag(6, 3, mode=mode, include_last_offset=last, padding_idx=padding)
    ours = EmbeddingBag.from_pretrained(next(names), twin)
    Optimizer(client, ours, ps.Sgd())
    plain = materialize(ours, client)
    flat = torch.tensor([i for bag in bags for i in bag], dtype=torch.int32)
    bounds = torch.tensor([0, *itertools.accumulate(map(len, bags))], dtype=torch.int32)
    for ids, offsets in [(flat, bounds if last else bounds[:-1]), (torch.randint(6, (4, 2)), None)]:
        arguments = ids, offsets, torch.randn(ids.shape) if weighted else None
        torch.testing.assert_close(plain(*arguments), twin(*arguments))


def test_the_copy_is_of_its_source_and_leaves_the_model_training(client, model, tmp_path):
    optimizer = Optimizer(client, model, ps.Adagrad(0.1, ema=ps.Ema(0.5)))
    train(model, optimizer, 2)
    client.save(tmp_path)
    earlier = scores(model)
    train(model, optimizer, 2)
    later = scores(model)
    old, new = (materialize(nn.DataParallel(model), one) for one in (ps.load(tmp_path), client))
    assert type(old) is type(model) and not old.training
    assert torch.equal(scores(model), later)
    averaged = materialize(model, client, average="ema")
    for graph in (torch.jit.script(new), torch.fx.symbolic_trace(new)):
        torch.testing.assert_close(scores(graph), later)
    train(model, optimizer, 1)
    torch.testing.assert_close([scores(old), scores(new)], [earlier, later])
    assert not torch.allclose(scores(averaged), later)


def test_blank_statistics_are_refused_and_a_client_is_left_behind(client):
    model = ps.torch.convert(Normed())
    model.client = client
    train(model, Optimizer(client, model, ps.Sgd(0.1)), 2)
    assert materialize(model, client).client is None
    with pytest.raises(ps.InvalidError, match=r"'mlp\.1' has no running statistics"):
        materialize(ps.torch.convert(Normed()), client)


def test_a_collection_keeps_one_copy_of_a_shared_table(client):
    rows = np.arange(4), np.eye(4)
    tables = {
        "a": EmbeddingBag("t", 4, rows=rows),
        "b": Embedding("t", 4, rows=rows, padding_idx=1),
    }
    model = EmbeddingBagCollection(tables)
    Optimizer(client, model, ps.Sgd())
    tables["a"].register_forward_hook(lambda *_: None)
    plain = materialize(model, client)
    given = {"b": torch.tensor([[0], [1]]), "a": (torch.arange(3), torch.tensor([0, 2]))}
    for concat in (False, True):
        torch.testing.assert_close(plain(given, concat=concat), model(given, concat=concat))
    assert plain["a"].rows is plain["b"].rows


def test_a_tables_hooks_are_kept_and_its_own_forward_is_refused(client):
    class Doubled(Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    table = Embedding("t", 1, init=ps.Constant(3.0))
    table.register_forward_hook(lambda module, ids, rows: 2 * rows)
    Optimizer(client, table, ps.Sgd())
    assert materialize(table, client)(torch.tensor(0)) == 6
    with pytest.raises(ps.InvalidError, match="forward of its own"):
        materialize(Doubled("t", 1), client)
    with pytest.raises(ps.NotFoundError, match="'other'"):
        materialize(Embedding("other", 1), client)
