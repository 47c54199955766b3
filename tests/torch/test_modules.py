"""The table modules, against PyTorch's own."""

import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ps
from ps.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, bind
from tests.torch.twins import requests, rows_of

names = (f"table{n}" for n in itertools.count())


def assert_step_matches(client, twin, ours, *arguments):
    """Outputs, rows after one SGD step, and the gradient of any weights."""
    optimizers = torch.optim.SGD(twin.parameters(), 0.5), Optimizer(client, ours, ps.Sgd(0.5))
    results = []
    for module, optimizer in zip((twin, ours), optimizers, strict=True):
        own = copy.deepcopy(arguments)
        output = module(*own)
        (output * torch.arange(output.numel()).view(output.shape).cos()).sum().backward()
        optimizer.step()
        results.append([output, *(a.grad for a in own if a is not None and a.requires_grad)])
    torch.testing.assert_close(results[1], results[0])
    real = [i for i in range(len(twin.weight)) if i != twin.padding_idx]
    np.testing.assert_allclose(client.pull(ours.name, real), twin.weight.detach()[real], atol=1e-5)


@given(
    bags=st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=5),
    mode=st.sampled_from(["sum", "mean", "max", "weighted"]),
    last=st.booleans(),
    padding=st.sampled_from([None, 0, 3]),
)
def test_a_bag_matches_pytorch(client, bags, mode, last, padding):
    ids = torch.tensor([i for bag in bags for i in bag], dtype=torch.int64)
    bounds = torch.tensor([0, *itertools.accumulate(map(len, bags))])
    weights = torch.randn(len(ids), requires_grad=True) if mode == "weighted" else None
    twin = nn.EmbeddingBag(
        6, 3, mode=mode.replace("weighted", "sum"), include_last_offset=last, padding_idx=padding
    )
    ours = EmbeddingBag.from_pretrained(next(names), twin, freeze=False)
    assert_step_matches(client, twin, ours, ids, bounds if last else bounds[:-1], weights)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("length", [1, 4])
def test_a_bag_takes_two_dimensions(client, mode, length):
    twin = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2)
    ours = EmbeddingBag.from_pretrained("t", twin, freeze=False)
    assert_step_matches(client, twin, ours, torch.randint(6, (9, length), dtype=torch.int32))


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4), (0,), (3, 0)])
@pytest.mark.parametrize("padding", [None, 1])
def test_an_embedding_matches_pytorch(client, shape, padding):
    twin = nn.Embedding(4, 3, padding_idx=padding)
    ours = Embedding.from_pretrained("t", twin, freeze=False)
    assert_step_matches(client, twin, ours, torch.randint(4, shape))


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_padding_is_a_literal_id_that_makes_no_row(client, kind):
    module = kind("t", 2, padding_idx=-1, init=ps.Constant(1.0))
    optimizer = Optimizer(client, module, ps.Sgd(1.0))
    output = module(torch.tensor([[2**63 - 1, -1], [-1, -1], [-(2**63), 0]]))
    assert output[0].sum() == 2 and not output[1].any()
    output.sum().backward()
    optimizer.step()
    assert rows_of(client, "t") == 3
    assert client.pull("t", [-1]).tolist() == [[1, 1]]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_bags_and_batches(client, mode):
    bag = EmbeddingBag("t", 3, mode=mode)
    optimizer = Optimizer(client, bag, ps.Adagrad(0.1))
    nothing = torch.empty(0, dtype=torch.int64)
    for arguments, count in [
        ((nothing, nothing), 0),
        ((nothing, torch.tensor([0, 0])), 2),
        ((nothing.view(0, 5),), 0),
        ((nothing.view(4, 0),), 4),
    ]:
        output = bag(*arguments)
        assert output.shape == (count, 3) and not output.any()
        output.sum().backward()
        optimizer.step()
    assert rows_of(client, "t") == 0


def test_outputs_follow_the_modules_device_and_type(client):
    model = nn.ModuleList([Embedding("a", 2, padding_idx=0), EmbeddingBag("b", 2)])
    optimizer = Optimizer(client, model, ps.Sgd(1.0))
    ids = torch.tensor([[1, 0]])
    model.to(torch.bfloat16)
    before = client.pull("b", [1])
    assert [module(ids).dtype for module in model] == [torch.bfloat16] * 2
    model[1](ids).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(client.pull("b", [1]), before - 0.5)
    model.to("meta")
    assert [module(ids).device.type for module in model] == ["meta"] * 2


def test_the_caller_may_overwrite_the_ids_and_the_output(client):
    table = Embedding("t", 1, init=ps.Zeros())
    optimizer = Optimizer(client, table, ps.Sgd(1.0))
    ids = torch.tensor([1])
    output = table(ids)
    ids[0] = 2
    output *= 3
    output.sum().backward()
    optimizer.step()
    assert client.pull("t", [1, 2]).tolist() == [[-3], [0]]


def test_26_tables_cost_one_request_per_shard(client):
    twins = [nn.EmbeddingBag(50, 4) for _ in range(26)]
    collection = EmbeddingBagCollection(
        EmbeddingBag.from_pretrained(f"c.{i}", twin, freeze=False) for i, twin in enumerate(twins)
    )
    optimizer = Optimizer(client, collection, ps.Sgd(0.1))
    features = {f"c.{i}": (torch.randint(50, (30,)), torch.arange(0, 30, 3)) for i in range(26)}
    before = requests(client)
    pooled = collection(features)
    assert (requests(client) - before).tolist() == [[1, 0], [1, 0]]
    for twin, name in zip(twins, features, strict=True):
        torch.testing.assert_close(pooled[name], twin(*features[name]))
    sum(pooled.values()).sum().backward()
    optimizer.step()
    assert (requests(client) - before)[:, 1].tolist() == [1, 1]


def test_features_share_a_table_and_an_unused_one_is_not_pushed(client):
    items = EmbeddingBag("items", 1, mode="sum", init=ps.Zeros())
    same = Embedding("items", 1, init=ps.Zeros())
    collection = EmbeddingBagCollection({"items": items, "seen": items, "one": same})
    optimizer = Optimizer(client, collection, ps.Sgd(1.0))
    history = [torch.tensor([1, 2]), torch.tensor([0]), torch.tensor([2.0, 4.0])]
    output = collection({"items": [[9]], "seen": history, "one": torch.tensor([1])})
    (output["seen"] + output["one"]).sum().backward()
    optimizer.step()
    assert client.pull("items", [1, 2]).tolist() == [[-3], [-4]]
    assert rows_of(client, "items") == 2
    assert collection({}) == {}


def test_table_options_reach_the_servers(client):
    options = {
        "init": ps.Uniform(1, 2),
        "seed": 3,
        "dtype": "bfloat16",
        "min_count": 2,
        "max_age": 9,
    }
    options |= {"max_rows": 100, "evict": "lfu", "counters": 2**20}
    Optimizer(client, EmbeddingBag("ours", 4, **options), ps.Adam())
    client.create_table("plain", 4, optimizer=ps.Adam(), **options)
    specs = client.parameters()
    assert specs["ours"] | {"name": "plain"} == specs["plain"]


def test_a_warm_start_is_frozen_by_default_and_takes_any_ids(client):
    table = Embedding.from_pretrained("t", np.eye(2), ids=[-5, 2**62])
    model = nn.Sequential(table, nn.Linear(2, 1))
    optimizer = Optimizer(client, model, ps.Sgd(1.0))
    model(torch.tensor([-5, 2**62])).sum().backward()
    optimizer.step()
    assert client.pull("t", [-5, 2**62]).tolist() == [[1, 0], [0, 1]]
    assert client.parameters()["t"]["optimizer"] is None


def test_a_late_workers_warm_start_does_not_undo_training(client):
    table = Embedding.from_pretrained("t", torch.ones(1, 1), freeze=False)
    optimizer = Optimizer(client, table, ps.Sgd(1.0))
    table(torch.tensor(0)).backward()
    optimizer.step()
    for freeze in (False, True):
        late = Embedding.from_pretrained("t", torch.ones(1, 1), freeze=freeze)
        Optimizer(client, late, ps.Sgd(1.0))
        assert late(torch.tensor(0)).item() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Embedding(1000, 8), "table's name"),
        (lambda: Embedding("t", 0), "dim must be"),
        (lambda: Embedding("t", 2, sparse=True), "no option 'sparse'"),
        (lambda: Embedding("t", 2, padding_idx=0.5), "padding_idx"),
        (lambda: Embedding("t", 2)(torch.tensor([1])), "not bound"),
        (lambda: EmbeddingBag("t", 2, mode="min"), "sum, mean or max"),
        (lambda: Embedding.from_pretrained("t", torch.ones(3)), "2-D matrix"),
        (lambda: Embedding.from_pretrained("t", torch.ones(3, 1), ids=[1]), "one id for each"),
        (lambda: Embedding.from_pretrained("t", nn.Embedding(2, 2, max_norm=1)), "max_norm"),
        (lambda: EmbeddingBagCollection([nn.EmbeddingBag(2, 2)]), "holds ps.torch"),
        (lambda: EmbeddingBagCollection([EmbeddingBag("t", 2)] * 2), "twice"),
        (lambda: EmbeddingBagCollection([EmbeddingBag("t", 2)])({"u": [[1]]}), "no feature 'u'"),
        (lambda: EmbeddingBagCollection([Embedding("t", 2)])({"t": (1, 2)}), "2 arguments"),
    ],
)
def test_bad_modules_are_refused(make, message):
    with pytest.raises(ps.InvalidError, match=message):
        make()


def test_bad_inputs_are_refused(client):
    client.create_table("t", 2, optimizer=None)
    bag = bind(client, EmbeddingBag("t", 2, mode="sum"))
    ids = torch.arange(4)
    for arguments, message in [
        ((ids.view(2, 2).float(),), "ids must be integers"),
        ((ids.view(2, 2).bfloat16(),), "ids must be integers"),
        ((ids.view(2, 2).bool(),), "ids must be integers"),
        ((ids,), "1-D without offsets"),
        ((ids.view(2, 2), [0]), "2-D with offsets"),
        ((ids, [1, 2]), "start at 0"),
        ((ids, [0, 3, 2]), "never fall"),
        ((ids, [0, 5]), "within the number of ids"),
        ((ids, [0.0]), "offsets must be integers"),
        ((ids, [0], torch.ones(3)), "shape of the ids"),
    ]:
        with pytest.raises(ps.InvalidError, match=f"table 't'.*{message}"):
            bag(*arguments)
    with pytest.raises(ps.InvalidError, match="needs mode='sum'"):
        bind(client, EmbeddingBag("t", 2))(ids, [0], torch.ones(4))


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_a_bag_takes_nested_tensors(client, mode):
    twin = nn.EmbeddingBag(6, 3, mode=mode.replace("weighted", "sum"), padding_idx=2)
    ids = jagged([1, 2, 3], [1])
    weights = ids * 0.5 if mode == "weighted" else None
    ours = EmbeddingBag.from_pretrained("t", twin, freeze=False)
    Optimizer(client, ours, ps.Sgd())
    for module in (ours, ps.torch.materialize(ours, client)):
        torch.testing.assert_close(module(ids, None, weights), twin(ids, None, weights))


def test_an_embedding_takes_a_nested_tensor(client):
    twin, ids = nn.Embedding(6, 3), jagged([1, 2, 3], [1])
    ours = Embedding.from_pretrained("t", twin)
    Optimizer(client, ours, ps.Sgd())
    assert not (ours(ids) - twin(ids)).values().any()
    with pytest.raises(ps.InvalidError, match="jagged, and be"):
        ours(torch.nested.nested_tensor([torch.tensor([1]), torch.tensor([1, 2])]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_ids_after_the_last_offset_belong_to_no_bag(client, mode):
    twin = nn.EmbeddingBag(6, 3, mode=mode.replace("weighted", "sum"), include_last_offset=True)
    ours = EmbeddingBag.from_pretrained("t", twin, freeze=False)
    optimizer = Optimizer(client, ours, ps.Sgd(1.0))
    ids, offsets = torch.tensor([1, 3, 2, 0, 99]), torch.tensor([0, 2, 3])
    weights = torch.rand(5, requires_grad=True) if mode == "weighted" else None
    output = ours(ids, offsets, weights)
    expected = twin(ids[:3], offsets, None if weights is None else weights[:3])
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(ps.torch.materialize(ours, client)(ids, offsets, weights), expected)
    output.sum().backward()
    optimizer.step()
    assert not client.contains("t", [99]) and (weights is None or not weights.grad[3:].any())
