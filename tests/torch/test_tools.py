"""PyTorch's tools that touch parameters, gradients or state: each works, or says what to do."""

import copy
import io
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import ps
from ps.torch import Embedding, EmbeddingBagCollection, Optimizer, bind, convert
from tests.shared import ROOT
from tests.torch.twins import (
    DeepFM,
    Normed,
    assert_same,
    batch,
    loss_of,
    on_servers,
    requests,
    scores,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# The tests of each row of the manual's table, by the words that the row begins with.
ROWS = {
    "`DistributedDataParallel`": "test_ddp_keeps_the_dense_layers ddp_saves_and_loads",
    "`fully_shard`": "fsdp_trains_the_tables fsdp_saves_and_loads",
    "`FullyShardedDataParallel`": "test_the_first_fsdp_has_to_ignore_the_tables",
    "`nn.DataParallel`": "test_replicas_of_data_parallel_train_the_tables",
    "`all_reduce`": "gradients_may_be_averaged_by_hand",
    "`clip_grad_norm_`": "test_a_change_to_grad_reaches_the_tables ddp_clips_as_one_worker_would",
    "`GradScaler`": "test_a_grad_scaler_skips_and_steps_as_with_stock_tables",
    "`autocast`": "test_lightning_clips_the_tables",
    "Stock optimizers": "test_dense_layers_can_stay_with_a_stock_optimizer",
    "Optimizers in the backward": "test_an_optimizer_in_the_backward_pass_is_refused",
    "Hooks": "test_what_misses_a_tables_gradient_is_reported",
    "Schedulers": "test_stock_schedulers_act_on_the_servers",
    "Activation checkpointing": "test_a_recomputed_pass_sees_the_rows_of_the_first",
    "`torch.compile`": "test_a_compiled_step_trains_alike",
    "`fullgraph=True`": "test_one_whole_graph_is_refused_with_the_reason",
    "`torch.export`": "test_a_trace_is_refused test_the_saved_model_is_served_without_shardwell",
    "`torch.onnx.export`": "test_onnx_is_refused_with_the_reason",
    "`torch.func`": "test_function_transforms_are_refused test_a_functional_call_reads_the_rows",
    "`load_state_dict`": "test_an_older_state_dict_is_reported",
    "`torch.distributed.checkpoint`": "test_a_distributed_checkpoint_takes_no_step",
    "`copy.deepcopy`": "test_a_copy_that_training_has_left_behind_is_reported",
    "`pickle`": "test_a_pickle_holds_no_connection",
    "`prune`": "test_tools_that_need_the_weight_are_refused",
    "`DataLoader`": "test_a_forking_data_loader_works_beside_a_live_client",
    "Lightning": "test_lightning_resumes_and_tests_from_its_checkpoints",
    "Accelerate": "test_accelerate_saves_and_loads_its_state",
}


def test_each_row_of_the_manuals_table_has_a_test():
    section = (
        (ROOT / "docs/pytorch.md").read_text().split("## PyTorch's tools")[1].split("\n## ")[0]
    )
    rows = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[2:]
    assert [row for row, start in zip(rows, ROWS, strict=True) if not row.startswith(start)] == []
    source = "".join(path.read_text() for path in (ROOT / "tests/torch").glob("*.py"))
    assert [name for name in " ".join(ROWS.values()).split() if f"def {name}(" not in source] == []


def replicate(model):
    """Does on one device what `torch.nn.parallel.replicate` can do only on several GPUs."""
    replica = model._replicate_for_data_parallel()
    for name, child in model._modules.items():
        replica._modules[name] = replicate(child)
    for name, parameter in model._parameters.items():
        setattr(replica, name, parameter.clone())
    return replica


def test_replicas_of_data_parallel_train_the_tables(client, model, twin, pairs):
    for step in range(3):
        halves = zip(*(part.chunk(2) for part in batch(step)), strict=True)
        with ThreadPoolExecutor(2) as pool:
            losses = list(pool.map(lambda half: loss_of(replicate(model), *half), halves))
        model.zero_grad()
        (sum(losses) / 2).backward()
        pairs[0][1].step()
    train(*pairs[1], 3)
    assert_same(client, model, twin)
    replica = replicate(EmbeddingBagCollection([model.deep]))
    assert replica["deep"] is replica.tables[0] is not model.deep


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("original", [False, True])
def test_the_first_fsdp_has_to_ignore_the_tables(client, model, twin, process_group, original):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def wrap(model, **options):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=original, **options)

    model.bias = nn.Parameter(torch.zeros(1))  # FSDP takes no scalar.
    wrapped = wrap(model, ignored_modules=[model.wide, model.deep, model.tags])
    sparse = Optimizer(client, wrapped, ps.Sgd(0.5), dense=False)
    dense = torch.optim.SGD(wrapped.parameters(), 0.5)
    for step in range(3):
        wrapped.zero_grad()
        loss_of(wrapped, *batch(step)).backward()
        sparse.step()
        dense.step()
    train(twin, torch.optim.SGD(twin.parameters(), 0.5), 3)
    torch.testing.assert_close(scores(wrapped), scores(twin))
    early = Optimizer(client, taken := convert(Normed(), prefix="x"), ps.Sgd(0.5), dense=False)
    wrapped = wrap(taken)
    for call in (early.step, lambda: Optimizer(client, wrapped, ps.Sgd(0.5), dense=False)):
        with pytest.raises(ps.InvalidError, match="ignored_modules"):
            call()


def test_convert_must_come_before_ddp(twin, process_group):
    with pytest.raises(ps.InvalidError, match="before DDP"):
        convert(nn.parallel.DistributedDataParallel(twin))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_sees_the_rows_of_the_first(client, model, twin, pairs, reentrant):
    def loss(net, step):
        def scaled(factor):
            ids, tags, labels = batch(step)
            return factor * (loss_of(net, ids, tags, labels) + net.deep(ids).mul_(2).sin().mean())

        return checkpoint(scaled, torch.ones((), requires_grad=True), use_reentrant=reentrant)

    for step in range(2):
        for net, optimizer in pairs:
            optimizer.zero_grad()
            total = loss(net, step) + loss(net, 10 + step)
            if net is model:
                rows = client.pull("deep", range(60))
                client.assign("deep", range(60), rows + 1)  # This is another worker's doing.
                before = requests(client)
                total.backward()
                assert (requests(client) == before).all()
                client.assign("deep", range(60), rows)
            else:
                total.backward()
            optimizer.step()
    assert_same(client, model, twin)
    earlier = loss(model, 0)
    client.assign("wide", range(60), torch.ones(60, 1))
    late = loss(model, 0)
    assert late != earlier
    Optimizer(client, model, ps.Sgd(0.5))
    with pytest.warns(RuntimeWarning, match="read in a backward pass"):
        late.backward()


@pytest.mark.parametrize("dense", [False, True])
def test_a_compiled_step_trains_alike(client, model, twin, dense):
    ours = [Optimizer(client, model, ps.Sgd(0.5), dense=dense)]
    ours[:0] = [] if dense else [torch.optim.SGD(model.parameters(), 0.5)]

    def step(net, optimizers, parts, clip):
        loss_of(net, *parts).backward()
        clip(net.parameters(), 0.05)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    for number, clip in enumerate([ps.torch.clip_grad_norm_, *[nn.utils.clip_grad_norm_] * 2]):
        compiled(model, ours, batch(number), clip)
        stock = torch.optim.SGD(twin.parameters(), 0.5)
        step(twin, [stock], batch(number), nn.utils.clip_grad_norm_)
    assert_same(client, model, twin)


INPUTS = batch(0)[:2]


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: torch.jit.trace(model, INPUTS),
        lambda model: torch.jit.script(model),
        lambda model: torch.export.export(model, INPUTS),
        lambda model: torch.fx.symbolic_trace(model),
        lambda model: make_fx(model)(*INPUTS),
        lambda model: torch.onnx.export(model, INPUTS, io.BytesIO(), dynamo=False),
    ],
)
def test_a_trace_is_refused(model, pairs, tool):
    with pytest.raises(ps.InvalidError, match=r"ps\.torch\.materialize"):
        tool(model)


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True)(*INPUTS),
        lambda model: torch.export.export(model, INPUTS, strict=True),
    ],
)
def test_one_whole_graph_is_refused_with_the_reason(model, pairs, tool):
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"ps\.torch\.materialize"):
        tool(model)


def test_onnx_is_refused_with_the_reason(model, pairs):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"ps\.torch\.materialize"):
        torch.onnx.export(model, INPUTS, verbose=False)


def test_function_transforms_are_refused(model, pairs):
    with pytest.raises(ps.InvalidError, match=r"torch\.func"):
        torch.func.vmap(model.deep)(INPUTS[0])
    with pytest.raises(ps.InvalidError, match=r"torch\.func"):
        torch.func.grad(lambda factor: (factor * model(*INPUTS)).sum())(torch.ones(()))
    with torch.no_grad():  # The lookup itself is not transformed here.
        scaled = torch.func.vmap(lambda factor: factor * model(*INPUTS))(torch.ones(2))
    assert torch.equal(scaled[1], model(*INPUTS))


def test_a_functional_call_reads_the_rows(client, model, twin, pairs):
    for net, optimizer in pairs:
        given = {name: p.detach().requires_grad_() for name, p in net.named_parameters()}
        torch.func.functional_call(net, given, INPUTS).sum().backward()
        torch.func.functional_call(net, dict(net.named_parameters()), INPUTS).mean().backward()
        optimizer.step()
    assert_same(client, model, twin)


def test_an_optimizer_in_the_backward_pass_is_refused(model, pairs):
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.SGD, model.deep.parameters(), {"lr": 0.1})
    with pytest.raises(ps.InvalidError, match="'deep' has an optimizer in its backward"):
        train(*pairs[0], 1)


def test_tools_that_need_the_weight_are_refused(model):
    assert not hasattr(model.deep, "weight")
    for tool in (
        lambda table: prune.l1_unstructured(table, "weight", 0.5),
        lambda table: nn.init.normal_(table.weight),
    ):
        with pytest.raises(ps.InvalidError, match=r"client\.assign"):
            tool(model.deep)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def cloned(state):
    return {key: value.clone() for key, value in state.items()}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("keep", [copy.deepcopy, through_a_file, cloned])
def test_an_older_state_dict_is_reported(client, model, keep, dense):
    first = keep(model.state_dict())
    optimizers = [Optimizer(client, model, ps.Sgd(0.5), dense=dense)]
    optimizers += [] if dense else [torch.optim.SGD(model.parameters(), 0.5)]
    model.load_state_dict(first)
    for _ in range(2):
        best = keep(model.state_dict())
        model.load_state_dict(best)
        model.load_state_dict(model.state_dict())
        for optimizer in optimizers:
            train(model, optimizer, 1)
    for state in (best, first):
        with pytest.warns(RuntimeWarning, match=r"at step 2.*ps\.torch\.load") as seen:
            model.load_state_dict(state)
        assert len(seen) == 1


def test_an_older_state_dict_is_reported_by_an_optimizer_that_is_made_after_it(
    client, model, pairs
):
    best = through_a_file(model.state_dict())
    train(*pairs[0], 1)
    restarted = on_servers(DeepFM())
    restarted.load_state_dict(best)
    with pytest.warns(RuntimeWarning, match=r"step 0 .* step 1.*ps\.torch\.load"):
        Optimizer(client, restarted, ps.Sgd(0.5), dense=False)


def test_a_state_dict_of_tables_alone_is_reported_too(client):
    table = Embedding("t", 1)
    optimizer = Optimizer(client, table, ps.Sgd(0.5))
    best = table.state_dict()
    table(torch.tensor(0)).backward()
    optimizer.step()
    with pytest.warns(RuntimeWarning, match=r"ps\.torch\.load"):
        table.load_state_dict(best)


@pytest.mark.parametrize("ended", ["client", "cluster"])
def test_a_state_dict_needs_no_cluster_and_has_an_empty_entry_for_each_table(
    cluster, client, model, pairs, ended
):
    client.close() if ended == "client" else cluster.shutdown()
    state = model.state_dict()
    assert state["deep.handle"].shape == (0,)
    fresh = convert(DeepFM())
    fresh.load_state_dict(state)
    assert torch.equal(fresh.mlp[0].weight, model.mlp[0].weight)


@pytest.mark.parametrize("dense", [False, True])
def test_a_distributed_checkpoint_takes_no_step(client, model, tmp_path, dense):
    optimizers = [Optimizer(client, model, ps.Adam(0.05), dense=dense)]
    optimizers += [] if dense else [torch.optim.Adam(p for p in model.parameters() if p.numel())]

    def state():
        return dict(zip(("model", "optimizers"), get_state_dict(model, optimizers), strict=True))

    def load():
        dcp.load(loaded := state(), checkpoint_id=tmp_path)
        set_state_dict(
            model,
            optimizers,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizers"],
        )

    dcp.save(state(), checkpoint_id=tmp_path)
    load()
    state()
    assert not requests(client)[:, 1].any()
    for optimizer in optimizers:
        train(model, optimizer, 1)
    with pytest.warns(RuntimeWarning, match=r"ps\.torch\.load"):
        load()


def test_rates_that_a_distributed_checkpoint_has_merged_are_reported(client, model):
    ours = Optimizer(client, model, ps.Sgd(0.5), dense=False)
    both = [ours, torch.optim.Adam(model.parameters(), 0.001)]
    layers, states = get_state_dict(model, both)
    with pytest.warns(RuntimeWarning, match="one optimizer at a time"):
        set_state_dict(model, both, model_state_dict=layers, optim_state_dict=states)
    assert [one.param_groups[0]["lr"] for one in both] == [0.5, 0.001]


@pytest.mark.parametrize("make", [copy.deepcopy, torch.optim.swa_utils.AveragedModel])
def test_a_copy_that_training_has_left_behind_is_reported(client, model, pairs, make):
    copied, rebound = make(model), copy.deepcopy(model)
    scores(copied)
    train(*pairs[0], 1)
    with pytest.warns(RuntimeWarning, match="reads the live rows.*ema="):
        scores(copied)
    scores(copied)
    assert torch.equal(scores(bind(client, rebound)), scores(model))
