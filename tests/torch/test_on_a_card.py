"""Models on a real GPU, against stock twins on the same card."""

import numpy as np
import pytest
import torch
from torch import nn

import ps
from ps.torch import Embedding, EmbeddingBag, Optimizer, bind, convert, load, materialize, save
from tests.local import LocalCluster
from tests.torch.twins import DeepFM, Normed, assert_same, batch, loss_of, on_servers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.fixture
def twin():
    return DeepFM().cuda()


def on_card(step):
    return [part.cuda() for part in batch(step)]


def train(model, optimizers, steps, clip=None):
    for step in steps:
        loss_of(model, *on_card(step)).backward()
        if clip:
            clip(model.parameters(), 0.05)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def scores(model):
    with torch.no_grad():
        found = model.eval()(*on_card(99)[:2])
    model.train()
    return found


def sgd(client, model, dense):
    ours = [Optimizer(client, model, ps.Sgd(0.5), dense=dense)]
    return ours if dense else [torch.optim.SGD(model.parameters(), 0.5), *ours]


@pytest.mark.parametrize("shards_on", ["cpu", "cuda"])
@pytest.mark.parametrize("dense", [False, True])
def test_a_model_follows_its_twin(twin, model, transport, dense, shards_on):
    with (
        LocalCluster(2, device=shards_on) as cluster,
        cluster.connect(transport=transport) as client,
    ):
        train(model, sgd(client, model, dense), range(30))
        train(twin, [torch.optim.SGD(twin.parameters(), 0.5)], range(30))
        assert_same(client, model, twin)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (nn.utils.clip_grad_norm_, nn.utils.clip_grad_norm_),
        (nn.utils.clip_grad_value_, nn.utils.clip_grad_value_),
        (ps.torch.clip_grad_norm_, nn.utils.clip_grad_norm_),
        (ps.torch.clip_grad_value_, nn.utils.clip_grad_value_),
    ],
)
def test_clipping(client, twin, model, dense, ours, stock):
    train(model, sgd(client, model, dense), range(5), ours)
    train(twin, [torch.optim.SGD(twin.parameters(), 0.5)], range(5), stock)
    assert_same(client, model, twin)


@pytest.mark.parametrize("dense", [False, True])
def test_mixed_precision_skips_and_steps_as_with_stock_tables(client, twin, model, dense):
    stock = [torch.optim.SGD(twin.parameters(), 0.5)]
    scales = []
    for net, optimizers in [(model, sgd(client, model, dense)), (twin, stock)]:
        scaler = torch.amp.GradScaler("cuda", init_scale=256, growth_interval=3)
        for step in range(8):
            net.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = loss_of(net, *on_card(step))
            scaler.scale(loss * (torch.inf if step in (0, 4) else 1)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1]
    assert client.state("deep")["step"] == 6
    assert_same(client, model, twin, atol=1e-3)  # A last bit can round to another float16.


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_trains_alike(client, twin, model, backend):
    torch.compiler.reset()
    train(torch.compile(model, backend=backend), sgd(client, model, True), range(3))
    train(twin, [torch.optim.SGD(twin.parameters(), 0.5)], range(3))
    assert_same(client, model, twin)


def test_work_on_another_stream_is_waited_for(client, twin, model):
    optimizers, busy = sgd(client, model, True), torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(5):
            busy @ busy
            train(model, optimizers, [step])
    torch.cuda.synchronize()
    train(twin, [torch.optim.SGD(twin.parameters(), 0.5)], range(5))
    assert_same(client, model, twin)


def test_a_model_may_move_to_the_card_after_its_optimizer_is_made(client):
    twin = DeepFM()
    model = on_servers(twin)
    optimizers = sgd(client, model, True)
    train(model.cuda(), optimizers, range(5))
    train(twin.cuda(), [torch.optim.SGD(twin.parameters(), 0.5)], range(5))
    assert_same(client, model, twin)


@pytest.mark.parametrize("dense", [False, True])
def test_a_saved_model_continues_and_is_served_on_either_device(client, tmp_path, dense):
    model, path = convert(Normed().cuda()), tmp_path / "saved"
    optimizers = sgd(client, model, dense)
    train(model, optimizers, range(3))
    save(client, model, path, optimizers=optimizers)
    saved = scores(model)
    torch.testing.assert_close(scores(materialize(model, client)), saved)
    train(model, optimizers, range(3, 6))
    later = scores(model)
    load(client, model, path, optimizers=optimizers)
    assert torch.equal(scores(model), saved)
    train(model, optimizers, range(3, 6))
    torch.testing.assert_close(scores(model), later)
    assert torch.equal(scores(bind(ps.load(path), convert(Normed().cuda()))), saved)
    on_cpu = bind(ps.load(path), convert(Normed())).eval()
    torch.testing.assert_close(on_cpu(*batch(99)[:2]), saved.cpu())


@pytest.mark.parametrize("pool", ["worker", "shards"])
def test_weights_of_a_bag_learn(client, pool):
    twin = nn.EmbeddingBag(9, 5, mode="sum", padding_idx=2).cuda()
    ours = EmbeddingBag.from_pretrained("t", twin, freeze=False, pool=pool).cuda()
    Optimizer(client, ours, ps.Sgd(0.5))
    ids, offsets = torch.randint(9, (20,)).cuda(), torch.tensor([0, 3, 3, 11]).cuda()
    found = []
    for module in (ours, twin):
        weights = torch.linspace(-1, 1, 20).cuda().requires_grad_()
        output = module(ids, offsets, weights)
        output.sin().sum().backward()
        found.append([output, weights.grad])
    torch.testing.assert_close(*found)


def test_outputs_that_are_kept_stay_right_while_later_ones_are_made(client):
    rows = torch.randn(5000, 64)
    table = Embedding.from_pretrained("t", rows, freeze=False).cuda()
    Optimizer(client, table, ps.Sgd(0.5))
    ids, busy = torch.randint(5000, (20, 4000)), torch.ones(8192, 8192, device="cuda")
    busy @ busy
    outputs = [table(own) for own in ids]
    np.testing.assert_array_equal(torch.stack(outputs).numpy(force=True), rows[ids])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_dense_layers_may_be_wrapped_over_nccl(client, twin, tmp_path, monkeypatch, wrapper):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        twin.bias = nn.Parameter(torch.zeros(1, device="cuda"))  # FSDP takes no scalar.
        model = on_servers(twin)
        wrap = nn.parallel.DistributedDataParallel if wrapper == "ddp" else fully_shard
        model = wrap(model)
        train(model, sgd(client, model, False), range(5), ps.torch.clip_grad_norm_)
        train(twin, [torch.optim.SGD(twin.parameters(), 0.5)], range(5), nn.utils.clip_grad_norm_)
        torch.testing.assert_close(scores(model), scores(twin))
    finally:
        torch.distributed.destroy_process_group()
