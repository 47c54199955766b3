"""`ps.torch.convert` on models of PyTorch's own modules."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import ps
from ps.torch import Optimizer, convert
from tests.torch.twins import DeepFM, assert_same, rows_of, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_a_converted_model_follows_its_twin_for_200_steps(client, twin):
    model = convert(copy.deepcopy(twin))
    ours = train(model, Optimizer(client, model, ps.Adagrad(0.05)), 200)
    theirs = train(twin, torch.optim.Adagrad(twin.parameters(), 0.05), 200)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert_same(client, model, twin, atol=1e-4)


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.padded = nn.Embedding(6, 2, padding_idx=-2)
        self.refilled = nn.Embedding(6, 2, padding_idx=0)
        nn.init.xavier_normal_(self.refilled.weight)  # This leaves its padding with a row.
        self.bags = nn.ModuleDict(
            {mode: nn.EmbeddingBag(6, 2, mode=mode, padding_idx=1) for mode in ("sum", "max")}
        )
        self.again = self.bags["sum"]
        self.unregistered = {"tables": [(self.padded, self.refilled)]}
        self.tied = nn.ModuleList([nn.Embedding(6, 2, padding_idx=3), nn.EmbeddingBag(6, 2)])
        self.tied[1].weight = self.tied[0].weight
        self.frozen = nn.Embedding.from_pretrained(torch.randn(6, 2))

    def forward(self, ids):
        single = [table(ids).sum(1) for table in (*self.unregistered["tables"][0], self.frozen)]
        pooled = [bag(ids) for bag in (*self.bags.values(), self.again, self.tied[1])]
        return torch.cat([*single, *pooled, self.tied[0](ids).sum(1)], 1)


@pytest.mark.parametrize("bus", [False, True])
def test_padding_modes_sharing_and_frozen_tables_are_kept(client, monkeypatch, bus):
    monkeypatch.setattr("ps.torch.modules.crosses_bus", lambda device: bus)
    twin = Varied()
    model = convert(copy.deepcopy(twin))
    optimizers = Optimizer(client, model, ps.Sgd(0.1)), torch.optim.SGD(twin.parameters(), 0.1)
    for ids in torch.randint(6, (5, 4, 3)):
        torch.testing.assert_close(model(ids), twin(ids))
        for net, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            net(ids).sin().sum().backward()
            optimizer.step()
    specs = client.parameters()
    assert set(specs) == {"padded", "refilled", "bags.sum", "bags.max", "tied.0", "frozen"}
    assert specs["frozen"]["optimizer"] is None
    assert [rows_of(client, name) for name in ("padded", "refilled")] == [5, 6]
    assert model.again is model.bags["sum"]
    torch.testing.assert_close(ps.torch.materialize(model, client)(ids), twin(ids))


def test_a_filter_keeps_small_tables_local_and_options_reach_the_rest(client, twin):
    model = convert(
        copy.deepcopy(twin),
        filter=lambda name, module: module.embedding_dim > 1,
        pool="shards",
        prefix="v2.",
        max_rows=1000,
    )
    assert type(model.wide) is nn.Embedding and model.tags.pool == "shards"
    assert (model.deep.num_embeddings, model.deep.embedding_dim) == twin.deep.weight.shape
    ours = train(model, Optimizer(client, model, ps.Sgd(0.5)), 5)
    theirs = train(twin, torch.optim.SGD(twin.parameters(), 0.5), 5)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert client.parameters()["v2.deep"]["max_rows"] == 1000


@pytest.mark.parametrize("all_meta", [False, True])
def test_a_table_on_the_meta_device_is_never_allocated(client, all_meta):
    with torch.device("meta" if all_meta else "cpu"):
        table = nn.Embedding(10**13, 64, padding_idx=0, device="meta")
        model = convert(nn.Sequential(table, nn.Linear(64, 1)))
    if all_meta:
        model.to_empty(device="cpu")[1].reset_parameters()
    optimizer = Optimizer(client, model, ps.Sgd(0.1))
    rows = model[0](torch.arange(200) * 10**10)
    assert not rows[0].any() and rows[1:].std().item() == pytest.approx(1, abs=0.05)
    model[1](rows).sum().backward()
    optimizer.step()
    assert rows_of(client, "0") == 199


def test_the_weights_are_freed_once_the_shards_have_them(client, cluster):
    model = DeepFM()
    weights = weakref.ref(model.deep.weight.untyped_storage())
    Optimizer(client, convert(model), ps.Sgd(0.1))
    gc.collect()
    assert weights() is None
    with cluster.connect(namespace="other") as other:
        Optimizer(other, model, ps.Sgd(0.1))
        with pytest.warns(RuntimeWarning, match="started from initial rows"):
            model.deep(torch.tensor([1]))


def test_the_state_dict_of_the_unconverted_model_gives_the_first_rows(client, twin):
    with torch.device("meta"):
        model = convert(DeepFM())
    model.load_state_dict(twin.state_dict(), assign=True)
    Optimizer(client, model, ps.Sgd(0.1))
    assert_same(client, model, twin, atol=0)
    with pytest.raises(ps.InvalidError, match="before making the optimizer"):
        model.load_state_dict(twin.state_dict())


def test_resetting_a_table_makes_it_start_from_its_initializer(client):
    table = convert(nn.Embedding(3, 2), init=ps.Constant(2.0))
    table.reset_parameters()
    Optimizer(client, table, ps.Sgd(0.1))
    assert table(torch.tensor(1)).tolist() == [2, 2]
    with pytest.raises(ps.InvalidError, match="before making the optimizer"):
        table.reset_parameters()


def test_a_lone_table_is_returned_with_its_type_of_numbers(client):
    stock = nn.Embedding(3, 2, dtype=torch.bfloat16).eval()
    table = convert(stock)
    Optimizer(client, table, ps.Sgd(0.1))
    assert torch.equal(table(torch.arange(3)), stock.weight) and not table.training
    assert convert(table) is table and list(client.parameters()) == ["table"]


def test_tables_that_were_converted_apart_never_share_a_name(client):
    towers = nn.ModuleList(convert(nn.Embedding(3, 2)) for _ in range(2))
    for call in (
        lambda: Optimizer(client, towers, ps.Sgd()),
        lambda: ps.torch.bind(client, towers),
    ):
        with pytest.raises(ps.ConflictError, match="prefix="):
            call()
    older, _ = (Optimizer(client, tower, ps.Sgd()) for tower in towers)
    with pytest.warns(RuntimeWarning, match="prefix="):
        older.step()


def test_a_meta_table_with_an_initialisation_of_its_own_needs_init():
    class Small(nn.Embedding):
        def reset_parameters(self):
            nn.init.normal_(self.weight, std=0.01)

    with pytest.raises(ps.InvalidError, match="init="):
        convert(Small(3, 2, device="meta"))
    assert convert(Small(3, 2, device="meta"), init=ps.Normal()).dim == 2


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def tied_to_a_layer():
    pair = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    pair[1].weight = pair[0].weight
    return pair


def hooked():
    table = nn.Embedding(3, 2)
    table.register_forward_hook(lambda module, ids, rows: 2 * rows)
    return table


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Scaled(3, 2), "Scaled has a forward of its own"),
        (lambda: nn.Embedding(3, 2, max_norm=1), "max_norm"),
        (lambda: nn.EmbeddingBag(3, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)), "weight is computed"),
        (tied_to_a_layer, r"also '1\.1\.weight'"),
        (hooked, "hooks"),
    ],
)
def test_a_table_that_would_compute_something_else_is_refused(make, cause):
    model = nn.Sequential(nn.Embedding(3, 2), make())
    before = list(model.modules())
    with pytest.raises(ps.InvalidError, match=f"table '1.*{cause}.*filter="):
        convert(model)
    assert list(model.modules()) == before
    convert(model, filter=lambda name, module: name == "0")
    assert list(model.modules())[2:] == before[2:] and type(model[0]) is ps.torch.Embedding


def test_bad_arguments_leave_the_model_alone():
    model = Varied()
    for options, message in [
        ({"pool": "gpu"}, "pool must be"),
        ({"sparse": True}, "no option 'sparse'"),
        ({"rows": None}, "takes no rows"),
        ({"max_age": 9}, "'refilled' would evict the row of its padding"),
    ]:
        with pytest.raises(ps.InvalidError, match=message):
            convert(model, **options)
    assert type(model.padded) is nn.Embedding
    with pytest.raises(ps.InvalidError, match="the model itself"):
        convert(model.parameters())
