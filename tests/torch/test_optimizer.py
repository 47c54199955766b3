"""`ps.torch.Optimizer` and clipping, against PyTorch's optimizers."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ps
from ps.torch import Embedding, Optimizer, clip_grad_norm_
from tests.torch.twins import assert_same, batch, loss_of, requests, train


@pytest.mark.parametrize(
    ("rule", "stock"), [(ps.Adagrad(0.05), torch.optim.Adagrad), (ps.Sgd(0.2), torch.optim.SGD)]
)
def test_deepfm_follows_its_twin_for_200_steps(client, model, twin, rule, stock):
    ours = train(model, Optimizer(client, model, rule), 200)
    theirs = train(twin, stock(twin.parameters(), rule.lr), 200)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert_same(client, model, twin, atol=1e-4)


def test_a_step_is_one_push_and_nothing_is_applied_before_it(client, model, twin):
    optimizer = Optimizer(client, model, ps.Adagrad(0.1))
    loss_of(model, *batch(0)).backward()
    assert_same(client, model, twin, atol=0)
    before = requests(client)
    optimizer.step()
    assert (requests(client) - before)[:, 1].tolist() == [1, 1]


CLEARS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "optimizer, to zeros": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "model": lambda model, optimizer: model.zero_grad(),
    "model, to zeros": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "by hand": lambda model, optimizer: [grad.data.zero_() for grad in grads(model)],
    "stock, foreach": lambda model, optimizer: stock_sgd(model, foreach=True).zero_grad(False),
    "never": lambda model, optimizer: None,
}


def grads(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def stock_sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.5, **options)


@pytest.mark.parametrize("clear", CLEARS)
def test_accumulation_and_zero_grad(client, model, twin, pairs, clear):
    for net, optimizer in pairs:
        for step in range(3):
            loss_of(net, *batch(100 + step)).backward()
            kept = loss_of(net, *batch(step))
            CLEARS[clear](net, optimizer)
            loss_of(net, *batch(200))  # This loss never reaches a backward pass.
            (kept + loss_of(net, *batch(10 + step))).backward()
            loss_of(net, *batch(20 + step)).backward()
            optimizer.step()
        CLEARS[clear](net, optimizer)
        optimizer.step()
    assert_same(client, model, twin)


def test_a_closure_and_a_second_backward_through_one_graph(client, model, twin, pairs):
    for net, optimizer in pairs:

        def closure(net=net):
            loss = loss_of(net, *batch(0))
            loss.backward(retain_graph=True)
            loss.backward()
            return loss

        assert optimizer.step(closure) > 0
    assert_same(client, model, twin)


@pytest.mark.parametrize("order", [1, 2, float("inf")])
@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping(client, model, twin, pairs, order, limit):
    norms = []
    clips = clip_grad_norm_, nn.utils.clip_grad_norm_
    for (net, optimizer), clip in zip(pairs, clips, strict=True):
        for step in range(2):
            loss_of(net, *batch(step)).backward()
        norms.append(clip(net.parameters(), limit, order))
        optimizer.step()
    torch.testing.assert_close(*norms)
    assert_same(client, model, twin, atol=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dense", [False, True])
def test_clipping_warns_where_it_would_part_replicas(client, model, monkeypatch, dense):
    optimizer = Optimizer(client, model, ps.Sgd(0.5), dense=dense)
    loss_of(model, *batch(0)).backward()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    clip_grad_norm_(model.mlp, 1.0)
    clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    with nullcontext() if dense else pytest.warns(RuntimeWarning, match="drift apart"):
        clip_grad_norm_(model, 1.0)


def test_autograd_grad_leaves_no_gradient_behind(client, model, twin, pairs):
    for net, optimizer in pairs:
        torch.autograd.grad(loss_of(net, *batch(0)), list(net.parameters()), allow_unused=True)
        loss_of(net, *batch(1)).backward(inputs=list(net.parameters()))
        optimizer.step()
    assert_same(client, model, twin)


def test_gradients_outlast_a_cast_and_a_freeze(client, model, twin, pairs):
    for net, optimizer in pairs:
        loss_of(net, *batch(0)).backward()
        net.double().float().requires_grad_(False)
        optimizer.step()
    assert_same(client, model, twin)


def test_a_gradient_that_is_not_finite_changes_nothing(client, model, twin):
    optimizer = Optimizer(client, model, ps.Sgd(0.5))
    (loss_of(model, *batch(0)) + model.deep(torch.tensor(1)).sum() * torch.inf).backward()
    with pytest.raises(ps.InvalidError, match="cannot be clipped"):
        clip_grad_norm_(model, 1.0, error_if_nonfinite=True)
    with pytest.raises(ps.InvalidError, match="deep"):
        optimizer.step()
    assert_same(client, model, twin, atol=0)
    train(model, optimizer, 1)
    train(twin, torch.optim.SGD(twin.parameters(), 0.5), 1)
    assert_same(client, model, twin)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.StepLR(o, 3, 0.5),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 8),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 5),
        lambda o: lr_scheduler.OneCycleLR(o, [0.3, 0.1], total_steps=20, cycle_momentum=False),
    ],
)
def test_stock_schedulers_act_on_the_servers(client, model, twin, schedule):
    ours = Optimizer(client, model, ps.Adagrad(0.05), {"mlp": ps.Adagrad(0.01)})
    rest = [p for name, p in twin.named_parameters() if not name.startswith("mlp")]
    groups = [{"params": rest}, {"params": twin.mlp.parameters(), "lr": 0.01}]
    theirs = torch.optim.Adagrad(groups, 0.05)
    train(model, ours, 12, scheduler=schedule(ours))
    train(twin, theirs, 12, scheduler=schedule(theirs))
    assert_same(client, model, twin)


def test_the_state_dict_carries_the_rate(client, model, twin):
    first = Optimizer(client, model, ps.Sgd(0.5))
    first.param_groups[0]["lr"] = 0.1
    second = Optimizer(client, model, ps.Sgd(0.5))
    second.load_state_dict(first.state_dict())
    train(model, second, 2)
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), 2)
    assert_same(client, model, twin)


def test_each_parameter_gets_its_own_rule(client, model):
    rowwise, adam, sgd = ps.Adagrad(0.05, rowwise=True), ps.Adam(), ps.Sgd(0.1)
    ftrl = ps.Ftrl(0.1, warm_start=True)
    overrides = {"mlp.2.bias": ftrl, "wide": ftrl, model.mlp: adam, model.bias: sgd, "ta?s": sgd}
    train(model, Optimizer(client, model, rowwise, overrides), 2)
    state = {n: client.state(n, [0] if n in ("wide", "deep") else None) for n in NAMES}
    assert {n: set(s) - {"step"} for n, s in state.items()} == NAMES
    assert state["deep"]["h"].size == 1
    assert set(client.state("tags", [0])) == {"step"}


NAMES = {
    "wide": {"n", "z"},
    "deep": {"h"},
    "mlp.0.weight": {"m", "v"},
    "mlp.2.bias": {"n", "z"},
    "bias": set(),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("by_model", [False, True])
def test_dense_layers_can_stay_with_a_stock_optimizer(
    client, model, twin, fused, ours_first, by_model
):
    optimizers = [
        torch.optim.SGD(model.parameters(), 0.5, fused=fused),
        Optimizer(client, model, ps.Sgd(0.5), dense=False),
    ]
    for step in range(4):
        loss_of(model, *batch(step)).backward()
        for optimizer in optimizers[:: -1 if ours_first else 1]:
            optimizer.step()
            if not by_model:
                optimizer.zero_grad()
        if by_model:
            model.zero_grad()
    train(twin, torch.optim.SGD(twin.parameters(), 0.5), 4)
    assert set(client.parameters()) == {"wide", "deep", "tags"}
    assert_same(client, model, twin)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("stock_clears_too", [False, True])
def test_the_model_clears_a_gradient_that_only_a_stock_optimizer_used(
    client, model, twin, set_to_none, stock_clears_too
):
    ours, stock = Optimizer(client, model, ps.Sgd(0.5), dense=False), stock_sgd(model)
    tables = [p for table in (twin.wide, twin.deep, twin.tags) for p in table.parameters()]
    rest = [twin.bias, *twin.mlp.parameters()]
    theirs = torch.optim.SGD(tables, 0.5), torch.optim.SGD(rest, 0.5)
    for net, (sparse, dense) in [(model, (ours, stock)), (twin, theirs)]:
        for step in range(6):
            loss_of(net, *batch(step)).backward()
            dense.step()
            if stock_clears_too:
                dense.zero_grad(set_to_none=set_to_none)
            if step % 2:
                sparse.step()
            net.zero_grad(set_to_none)
    assert_same(client, model, twin)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_two_models_that_train_one_name_are_reported(client):
    towers = nn.ModuleDict({"users": nn.Linear(3, 2), "ads": nn.Linear(3, 2)})
    for optimizer in [Optimizer(client, towers, ps.Sgd(), parameters=key) for key in towers]:
        optimizer.step()
    older, newer = (Optimizer(client, tower, ps.Sgd()) for tower in towers.values())
    newer.step()
    with pytest.warns(RuntimeWarning, match="'weight'.*ModuleDict"):
        older.step()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_thawing_a_table_that_has_no_optimizer_is_reported(client):
    model = nn.Sequential(Embedding.from_pretrained("t", torch.ones(3, 2)), nn.Linear(2, 1))
    optimizer = Optimizer(client, model, ps.Sgd(0.5))
    optimizer.step()
    model.requires_grad_(True)
    with pytest.warns(RuntimeWarning, match="'t'.*freeze=False"):
        optimizer.step()


def test_a_stock_optimizers_state_is_reported_as_unused(client):
    model = nn.Linear(2, 1)
    stock = torch.optim.Adagrad(model.parameters())
    with pytest.warns(RuntimeWarning, match="only the rates"):
        Optimizer(client, model, ps.Adagrad()).load_state_dict(stock.state_dict())


def test_two_optimizers_split_a_model(client, model, twin):
    first = Optimizer(client, model, ps.Sgd(0.5), parameters=[model.bias, *model.mlp.parameters()])
    second = Optimizer(client, model, ps.Sgd(0.5), parameters=["wide", model.deep])
    for step in range(3):
        loss_of(model, *batch(step)).backward()
        for optimizer in (first, second):
            optimizer.step()
            optimizer.zero_grad()
    twin.tags.requires_grad_(False)
    train(twin, torch.optim.SGD(twin.parameters(), 0.5), 3)
    assert_same(client, model, twin)


def test_freezing_and_thawing(client, model, twin, pairs):
    for net, optimizer in pairs:
        for trainable in (False, True, False):
            net.deep.requires_grad_(trainable)
            net.mlp[0].requires_grad_(not trainable)
            train(net, optimizer, 2)
    assert_same(client, model, twin)


def test_tied_weights_and_a_stock_sparse_embedding(client):
    def build():
        torch.manual_seed(1)
        net = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 3), nn.Linear(3, 3))
        net[2].weight = net[1].weight
        return net

    model, twin = build(), build()
    for net, optimizer in [
        (model, Optimizer(client, model, ps.Sgd(0.1))),
        (twin, torch.optim.SGD(twin.parameters(), 0.1)),
    ]:
        net(torch.tensor([1, 1, 4])).square().sum().backward()
        optimizer.step()
    assert "2.weight" not in client.parameters()
    assert_same(client, model, twin)


def test_every_worker_starts_from_the_first_ones_dense_values(client):
    first, second = nn.Linear(3, 2), nn.Linear(3, 2)
    expected = first.weight.detach().clone()
    Optimizer(client, first, ps.Sgd(0.1))
    Optimizer(client, second, ps.Sgd(0.1))
    assert torch.equal(second.weight, expected)


def test_a_compiled_model_keeps_its_names_and_trains_alike(client, model, twin):
    compiled = torch.compile(model, backend="eager")
    train(compiled, Optimizer(client, compiled, ps.Sgd(0.5)), 3)
    train(twin, torch.optim.SGD(twin.parameters(), 0.5), 3)
    assert "mlp.0.weight" in client.parameters()
    assert_same(client, model, twin)


def test_a_local_change_that_gets_lost_is_reported(client, model):
    optimizer = Optimizer(client, model, ps.Sgd(0.5))
    nn.init.ones_(model.bias)
    with pytest.warns(RuntimeWarning, match="'bias'"):
        optimizer.step()


def test_bad_arguments_create_nothing(client, model):
    sgd = ps.Sgd(0.1)
    for arguments, message in [
        ((client, model.parameters(), sgd), "the model itself"),
        ((client, model, torch.optim.SGD), "ps.Adagrad"),
        ((model, client, sgd), "needs a client"),
        ((client, model, sgd, {"mpl": sgd}), "'mpl' matches nothing"),
        ((client, model, sgd, {nn.Linear(1, 1): sgd}), "a Linear matches nothing"),
        ((client, model, sgd, {"mlp": sgd}, False), "left out"),
        ((client, model, ps.Adagrad(rowwise=True)), "'bias'.*overrides"),
        ((client, model.mlp, sgd, None, False), "nothing to put"),
        ((client, nn.LazyLinear(2), sgd), "lazy"),
    ]:
        with pytest.raises(ps.InvalidError, match=message):
            Optimizer(*arguments)
    assert client.parameters() == {}
    with pytest.raises(ps.InvalidError, match="overrides="):
        Optimizer(client, model, sgd).add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ps.ConflictError, match="deep"):
        Optimizer(client, Embedding("deep", 3), sgd)
