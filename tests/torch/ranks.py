"""What each of two ranks runs for `test_replicas.py`. One pair serves all the scenarios."""

import copy
import os
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as Ddp

import ps
from ps.torch import Optimizer, convert
from tests.torch.twins import DeepFM, Normed, assert_same, batch, loss_of, scores

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def own(step):
    return [part.chunk(2)[dist.get_rank()] for part in batch(step)]


def hybrid(client, model):
    sparse = Optimizer(client, model, ps.Sgd(0.5), dense=False)
    return [torch.optim.SGD(model.parameters(), 0.5), sparse]


def run(model, optimizers, steps, data=own, before_step=lambda model: None):
    for step in steps:
        loss_of(model, *data(step)).backward()
        before_step(model)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def clipper(clip):
    return lambda model: clip(model.parameters(), 0.05)


def follow(twin, steps, **options):
    run(twin, [torch.optim.SGD(twin.parameters(), 0.5)], steps, batch, **options)


def saves_and_loads(client, folder, wrap):
    def start(client):
        model = wrap(convert(Normed()))
        sparse = Optimizer(client, model, ps.Adagrad(0.1), dense=False)
        dense = torch.optim.Adam(model.parameters(), 0.01)
        return model, [sparse, dense, torch.optim.lr_scheduler.StepLR(dense, 2, 0.5)]

    model, parts = start(client)
    run(model, parts, range(5))
    ps.torch.save(client, model, folder / "saved", optimizers=parts)
    saved = scores(model)
    run(model, parts, range(5, 9))
    later = scores(model)
    address, token = os.environ["SECOND_CLUSTER"].split()
    with ps.connect(address, token=token, mode="sync", namespace=client.namespace) as second:
        for one, (net, states) in [(client, (model, parts)), (second, start(second))]:
            dist.barrier()
            ps.torch.load(one, net, folder / "saved", optimizers=states)
            # FSDP leaves each rank its own statistics, of which the first rank's are saved.
            compared = wrap is Ddp or dist.get_rank() == 0
            assert torch.equal(scores(net), saved) or not compared
            run(net, states, range(5, 9))
            assert torch.equal(scores(net), later) or not compared
    if dist.get_rank() == 0:
        torch.save(saved, folder / "scores.pt")


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


@scenario
def ddp_saves_and_loads(client, folder):
    saves_and_loads(client, folder, Ddp)


@scenario
def fsdp_saves_and_loads(client, folder):
    saves_and_loads(client, folder, shard)


@scenario
def ddp_clips_as_one_worker_would(client, folder):
    twin = DeepFM()
    model = convert(copy.deepcopy(twin))
    for clip, options in [
        (nn.utils.clip_grad_norm_, {"gradient_as_bucket_view": True}),
        (nn.utils.clip_grad_norm_, {"static_graph": True, "gradient_as_bucket_view": True}),
        (ps.torch.clip_grad_norm_, {"find_unused_parameters": True}),
    ]:
        model = copy.deepcopy(model)
        wrapped = Ddp(model, **options)
        run(wrapped, hybrid(client, wrapped), range(3), before_step=clipper(clip))
        follow(twin, range(3), before_step=clipper(nn.utils.clip_grad_norm_))
        assert_same(client, model, twin)


@scenario
def one_rank_may_read_a_norm_but_not_clip_by_it(client, folder):
    model = Ddp(convert(DeepFM()))
    optimizers = hybrid(client, model)
    loss_of(model, *own(0)).backward()
    if dist.get_rank() == 0:
        grad = model.module.deep.handle.grad
        norm = grad.norm()
        with pytest.warns(RuntimeWarning, match="drift apart"):
            grad.mul_(0.01 / norm)
    optimizers[1].step()


class Either(nn.Module):
    """Each rank reads only its own table."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(2, 2) for _ in range(2))
        self.layer = nn.Linear(2, 1)

    def forward(self, rank):
        return self.layer(self.tables[rank](torch.arange(2))).square().sum() * (rank + 1)


@scenario
def ddp_clips_alike_where_a_rank_leaves_a_table_unused(client, folder):
    twin = Either()
    model = Ddp(convert(copy.deepcopy(twin)), find_unused_parameters=True)
    optimizers = [*hybrid(client, model), torch.optim.SGD(twin.parameters(), 0.5)]
    for _ in range(3):
        model(dist.get_rank()).backward()
        ((twin(0) + twin(1)) / 2).backward()
        for net in (model, twin):
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
        for net in (model, twin):
            net.zero_grad()
    assert_same(client, model.module, twin)


@scenario
def ddp_skips_a_step_on_all_ranks_if_one_table_overflows(client, folder):
    twin = DeepFM()
    model = convert(copy.deepcopy(twin))
    wrapped, scaler = Ddp(model, gradient_as_bucket_view=True), torch.amp.GradScaler("cpu")
    optimizers = hybrid(client, wrapped)

    def overflow(module, ids, rows):
        if step in (1, 2) and dist.get_rank() == step - 1:
            rows.register_hook(lambda grad: grad * torch.inf)

    model.deep.register_forward_hook(overflow)
    for step in range(4):
        scaler.scale(loss_of(wrapped, *own(step))).backward()
        for optimizer in optimizers[:: 1 if step % 2 else -1]:
            scaler.step(optimizer)
        scaler.update()
        wrapped.zero_grad()
    assert scaler.get_scale() == 2**14
    follow(twin, [0, 3])
    assert_same(client, model, twin)


@scenario
def gradients_may_be_averaged_by_hand(client, folder):
    def one_by_one(model):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.data)
            parameter.grad /= 2

    def flat(model):
        grads = [parameter.grad for parameter in model.parameters()]
        dist.all_reduce(joined := torch.cat([grad.flatten() for grad in grads]))
        for grad, piece in zip(grads, joined.split([g.numel() for g in grads]), strict=True):
            grad.copy_(piece.view_as(grad)).mul_(0.5)

    twin = DeepFM()
    model = convert(copy.deepcopy(twin))
    for average in (one_by_one, flat):
        with pytest.warns(RuntimeWarning, match="rounds average already"):
            run(model, hybrid(client, model), range(3), before_step=average)
        follow(twin, range(3))
        assert_same(client, model, twin)


@scenario
def ddp_with_all_layers_on_the_shards_needs_rounds(client, folder):
    twin = DeepFM()
    model = Ddp(convert(copy.deepcopy(twin)))
    optimizers = [Optimizer(client, model, ps.Sgd(0.5))]
    run(model, optimizers, range(3), before_step=clipper(ps.torch.clip_grad_norm_))
    follow(twin, range(3), before_step=clipper(nn.utils.clip_grad_norm_))
    assert_same(client, model.module, twin)
    dist.barrier()
    with ps.connect(namespace=client.namespace) as loose, pytest.warns(match="mode='sync'"):
        run(model, [Optimizer(loose, model, ps.Sgd(0.5))], [0])


@scenario
def fsdp_trains_the_tables(client, folder):
    twin = DeepFM()
    twin.bias = nn.Parameter(torch.zeros(1))  # FSDP takes no scalar.
    model = convert(copy.deepcopy(twin))
    shard(model.tags)
    optimizers = hybrid(client, shard(model))
    for net, data in [(model, own), (twin, batch)]:
        loss_of(net, *data(50)).backward()
        net.zero_grad()
        loss_of(net, *data(51)).backward()
    run(model, optimizers, range(3), before_step=clipper(ps.torch.clip_grad_norm_))
    follow(twin, range(3), before_step=clipper(nn.utils.clip_grad_norm_))
    run(model, optimizers, range(3), before_step=clipper(nn.utils.clip_grad_norm_))
    follow(twin, range(3), before_step=clipper(nn.utils.clip_grad_norm_))
    scaler = torch.amp.GradScaler("cpu")
    for step, factor in enumerate([1, torch.inf if dist.get_rank() else 1, 1]):
        scaler.scale(loss_of(model, *own(step)) * factor).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad(set_to_none=False)
    follow(twin, [0, 2])
    torch.testing.assert_close(scores(model), scores(twin))
    np.testing.assert_allclose(client.pull("deep", range(60)), twin.deep.weight.detach(), atol=1e-6)

    with pytest.raises(ps.InvalidError, match="dense=False"):
        Optimizer(client, model, ps.Sgd(0.5))
    with pytest.raises(ps.InvalidError, match="materialize a new one"):
        ps.torch.materialize(model, client)


if __name__ == "__main__":
    top = Path(sys.argv[1])
    torch.set_num_threads(1)
    warnings.simplefilter("error", RuntimeWarning)
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{top}/store", world_size=2, rank=rank)
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        (top / name).mkdir(exist_ok=True)
        try:
            with ps.connect(mode="sync", namespace=name) as client:
                function(client, top / name)
                dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # The other rank then fails in its next collective.
        (top / name / f"passed-{rank}").touch()
    dist.destroy_process_group()
