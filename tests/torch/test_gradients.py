"""What PyTorch's own tools do to `.grad` reaches the tables: clipping, scaling and a GradScaler."""

import copy
import io
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ps
from ps.torch import Embedding, EmbeddingBag, Optimizer, convert
from tests.torch.test_modules import names
from tests.torch.twins import assert_same, batch, loss_of, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def grads(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def assign(model, change):
    for parameter in model.parameters():
        parameter.grad = change(parameter.grad)


def assign_data(model):
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data / 3


def clip_by_hand(model):
    total = sum(grad.detach().norm(2).item() ** 2 for grad in grads(model)) ** 0.5
    for grad in grads(model):
        grad.mul_(0.01 / total)


def set_aside_and_put_back(model):
    kept = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    loss_of(model, *batch(7)).backward()
    for parameter, grad in kept.items():
        parameter.grad = grad


CHANGES = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "norm, foreach": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True),
    "largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, float("inf")),
    "loose norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 100),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.002),
    "value, foreach": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.002, True),
    "by hand": clip_by_hand,
    "div_": lambda model: [grad.data.div_(2) for grad in grads(model)],
    "clamp_": lambda model: [grad.data.clamp_(max=0.001) for grad in grads(model)],
    "neg_": lambda model: [grad.neg_() for grad in grads(model)],
    "*=": lambda model: [operator.imul(grad, 2) for grad in grads(model)],
    "/=": lambda model: [operator.itruediv(grad, torch.tensor(4.0)) for grad in grads(model)],
    "foreach": lambda model: torch._foreach_mul_(grads(model), list(range(len(grads(model))))),
    "a product": lambda model: assign(model, lambda grad: torch.tensor(0.5) * grad),
    "a clamped copy": lambda model: assign(model, lambda grad: torch.clamp(grad, -0.002, 0.002)),
    "an unused product": lambda model: [grad * 100 for grad in grads(model)],
    "a reciprocal": lambda model: [1 / grad for grad in grads(model)],
    "out=": lambda model: [torch.clamp(grad, -0.002, 0.002, out=grad) for grad in grads(model)],
    "fill_": lambda model: [grad.fill_(0) for grad in grads(model)],
    "new data": assign_data,
    "put back": set_aside_and_put_back,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_grad_reaches_the_tables(client, model, twin, pairs, change):
    for net, optimizer in pairs:
        for step in range(2):
            loss_of(net, *batch(step)).backward()
        CHANGES[change](net)
        optimizer.step()
    assert_same(client, model, twin, atol=1e-6)


CLIPS = {
    "our value": (ps.torch.clip_grad_value_, nn.utils.clip_grad_value_),
    "our norm": (ps.torch.clip_grad_norm_, nn.utils.clip_grad_norm_),
    "stock value": (nn.utils.clip_grad_value_,) * 2,
    "stock norm": (nn.utils.clip_grad_norm_,) * 2,
}


@given(
    ids=st.lists(st.integers(0, 3), min_size=2, max_size=8),
    clip=st.sampled_from(list(CLIPS)),
    limit=st.sampled_from([0.0, 0.3, 2.0]),
)
def test_a_row_is_clipped_once_over_all_the_modules_that_read_it(client, ids, clip, limit):
    ids, name = torch.tensor(ids), next(names)
    twin = nn.ModuleList([nn.EmbeddingBag(4, 2), nn.Embedding(4, 2)])
    twin[1].weight = twin[0].weight
    ours = nn.ModuleList(
        kind.from_pretrained(name, module, freeze=False)
        for kind, module in zip((EmbeddingBag, Embedding), twin, strict=True)
    )
    optimizers = Optimizer(client, ours, ps.Sgd(1.0)), torch.optim.SGD(twin.parameters(), 1.0)
    for net, optimizer, call in zip((ours, twin), optimizers, CLIPS[clip], strict=True):
        (net[0](ids[None]).sin().sum() - net[1](ids[1:]).square().sum()).backward()
        call(list(net.parameters())[::-1], limit)
        optimizer.step()
    torch.testing.assert_close(ours[1](torch.arange(4)), twin[1].weight)


@pytest.mark.parametrize("cause", ["assigned", "cleared", "hook"])
def test_what_misses_a_tables_gradient_is_reported(model, pairs, cause):
    for parameter in model.parameters() if cause == "hook" else ():
        parameter.register_hook(lambda grad: grad.clamp(-1, 1))
    loss_of(model, *batch(0)).backward()
    if cause == "assigned":
        assign(model, torch.zeros_like)
    elif cause == "cleared":
        torch.optim.SGD(model.deep.parameters()).step()
        model.zero_grad()
    with pytest.warns(RuntimeWarning, match=cause):
        pairs[0][1].step()


def test_a_negative_limit_is_refused(model):
    with pytest.raises(ps.InvalidError, match="clip_value"):
        ps.torch.clip_grad_value_(model, -1)


def test_a_grad_is_copied_and_saved_as_a_plain_tensor(model, pairs):
    loss_of(model, *batch(0)).backward()
    torch.save(model.deep.handle.grad, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor
    assert type(copy.deepcopy(model.deep.handle.grad)) is torch.Tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, foreach=True),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, maximize=True),
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.Adagrad(p, weight_decay=0.1, foreach=True),
        lambda p: torch.optim.RMSprop(p, momentum=0.5),
        lambda p: torch.optim.Rprop(p, foreach=True),
    ],
)
def test_a_stock_optimizer_that_steps_first_leaves_the_tables_gradient_alone(
    client, model, twin, make
):
    ours = [make(model.parameters()), Optimizer(client, model, ps.Sgd(0.5), dense=False)]
    theirs = [make([twin.bias, *twin.mlp.parameters()]), torch.optim.SGD(tables_in(twin), 0.5)]
    for net, optimizers in [(model, ours), (twin, theirs)]:
        for step in range(3):
            loss_of(net, *batch(step)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_same(client, model, twin)


def tables_in(twin):
    return [twin.wide.weight, twin.deep.weight, twin.tags.weight]


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("dense", ["shards", "stock first", "stock last", "fused first"])
def test_a_grad_scaler_skips_and_steps_as_with_stock_tables(client, model, twin, dense, clip):
    ours = [Optimizer(client, model, ps.Adagrad(0.1), dense=dense == "shards")]
    theirs = [torch.optim.Adagrad(twin.parameters(), 0.1, eps=ps.Adagrad().epsilon)]
    if dense != "shards":
        stock = torch.optim.SGD(model.parameters(), 0.1, fused=dense == "fused first")
        ours.insert(dense == "stock last", stock)
        theirs = [
            torch.optim.Adagrad(tables_in(twin), 0.1, eps=ps.Adagrad().epsilon),
            torch.optim.SGD([twin.bias, *twin.mlp.parameters()], 0.1),
        ]
    scales = []
    for net, optimizers in [(model, ours), (twin, theirs)]:
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        for step in range(8):
            net.zero_grad()
            for part in range(2):
                overflow = torch.inf if (step, part) in [(0, 0), (4, 1)] else 1
                scaler.scale(loss_of(net, *batch(2 * step + part)) * overflow).backward()
            if clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.05)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1]
    assert client.state("deep")["step"] == 6
    assert_same(client, model, twin, atol=1e-4)


def test_an_overflow_in_a_table_alone_skips_the_whole_step(client, model, twin, pairs):
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=4), pairs[0][1]
    scaler.scale(loss_of(model, *batch(0)) + model.deep(torch.tensor(1)).sum() * 1e38).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same(client, model, twin, atol=0)
    for net, optimizer in pairs:
        train(net, optimizer, 1)
    assert_same(client, model, twin)


def test_an_overflow_or_an_error_does_not_outlast_its_step(client, model, pairs):
    scaler, optimizer = torch.amp.GradScaler("cpu"), pairs[0][1]

    def step(factor=1.0):
        model.zero_grad()
        scaler.scale(loss_of(model, *batch(0)) * factor).backward()
        try:
            scaler.step(optimizer)
        finally:
            scaler.update()

    step(torch.inf)
    for table in (model.wide, model.deep, model.tags):
        table.requires_grad_(False)
    step()
    client.alter("bias", optimizer=None)
    with pytest.raises(ps.InvalidError, match="bias"):
        step()
    model.bias.requires_grad_(False)
    step()
    assert client.state("mlp.0.weight")["step"] == 2


def test_a_worker_that_skips_a_step_still_takes_part_in_its_round(cluster):
    def work(rank):
        with cluster.connect(mode="sync", rank=rank, workers=2, timeout=20) as client:
            table = convert(nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False))
            optimizer, scaler = Optimizer(client, table, ps.Sgd(1.0)), torch.amp.GradScaler("cpu")
            seen = []
            for overflows in [(), (0,), (0, 1), (1,)]:
                optimizer.zero_grad()
                loss = table(torch.tensor(0)).sum() * (torch.inf if rank in overflows else 1)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                seen.append(table(torch.tensor(0)).item())
            return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [[-1, -1.5, -1.5, -2]] * 2
