"""The fused path of the bag modules, against `nn.EmbeddingBag`."""

import copy
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import ps
from ps.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, bind, fetch
from ps.torch import lookup as lookups
from tests.local import LocalCluster
from tests.torch.twins import requests

ROWS, DIM, BATCH = 400, 24, 12
POOLS = ["worker", "shards"]
# Each feature's table and its longest bag. Two of them share a table.
FEATURES = {"long": ("a", 60), "short": ("a", 3), "mean": ("b", 60), "given": ("c", 60)}
FEATURES |= {"learned": ("d", 60)}


def batch(step):
    generator, features = torch.Generator().manual_seed(step), {}
    for name, (_, longest) in FEATURES.items():
        sizes = torch.randint(longest + 1, (BATCH,), generator=generator)
        sizes[step % BATCH] = 0
        ids = torch.randint(ROWS, (int(sizes.sum()),), generator=generator)
        features[name] = ids, sizes.cumsum(0) - sizes
    features["given"] += (torch.rand(len(features["given"][0]), generator=generator),)
    return features, torch.randn(BATCH, generator=generator)


class Model(nn.Module):
    """A model on PyTorch's own bags, from which `on_servers` makes a twin on ours."""

    def __init__(self):
        super().__init__()
        modes = {"a": "sum", "b": "mean", "c": "sum", "d": "sum"}
        self.bags = nn.ModuleDict(
            {n: nn.EmbeddingBag(ROWS, DIM, mode=mode, padding_idx=3) for n, mode in modes.items()}
        )
        for bag in self.bags.values():
            nn.init.normal_(bag.weight, std=0.05)
        self.importance = nn.Parameter(torch.rand(7))
        self.top = nn.Linear(len(FEATURES) * DIM, 1)
        self.concat = False

    def on_servers(self, pool, concat):
        ours = copy.deepcopy(self)
        bags = {n: EmbeddingBag.from_pretrained(n, b, freeze=False) for n, b in self.bags.items()}
        tables = {feature: bags[table] for feature, (table, _) in FEATURES.items()}
        ours.bags, ours.concat = EmbeddingBagCollection(tables, pool=pool), concat
        return ours

    def pooled(self, features):
        ids, offsets = features["learned"]
        features = features | {"learned": (ids, offsets, self.importance[ids % 7])}
        if isinstance(self.bags, nn.ModuleDict):
            return torch.cat([self.bags[FEATURES[n][0]](*f) for n, f in features.items()], 1)
        if self.concat:
            return self.bags(features, concat=True)
        return torch.cat(list(self.bags(features).values()), 1)

    def forward(self, features):
        return self.top(self.pooled(features).tanh())[:, 0]


def train(model, optimizer, steps, clip):
    """Two backward passes a step, clipped together. Returns the outputs and the norms."""
    history = []
    for step in range(steps):
        optimizer.zero_grad()
        for half in range(2):
            features, targets = batch(2 * step + half)
            history.append(model(features))
            (history[-1] - targets).square().mean().backward()
        history.append(clip(model.parameters(), 2.0)[None])
        optimizer.step()
    return torch.cat(history).detach()


@pytest.mark.parametrize(("pool", "concat"), [("worker", False), ("shards", True)])
def test_outputs_and_rows_follow_pytorch_for_200_steps(client, pool, concat):
    twin = Model()
    ours = twin.on_servers(pool, concat)
    theirs = torch.optim.Adagrad(twin.parameters(), 0.01, eps=1e-3)
    expected = train(twin, theirs, 200, nn.utils.clip_grad_norm_)
    optimizer = Optimizer(client, ours, ps.Adagrad(0.01, epsilon=1e-3))
    found = train(ours, optimizer, 200, ps.torch.clip_grad_norm_)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.importance, twin.importance, atol=1e-4, rtol=0)
    real = np.delete(np.arange(ROWS), 3)
    for name, bag in twin.bags.items():
        rows = bag.weight.detach()[real]
        np.testing.assert_allclose(client.pull(name, real), rows, atol=1e-4, rtol=0)


def trained_bits(shards, pool, concat=False, transport="auto"):
    torch.manual_seed(0)
    model = Model().on_servers(pool, concat)
    with LocalCluster(shards) as cluster, cluster.connect(transport=transport) as client:
        history = train(model, Optimizer(client, model, ps.Adagrad()), 5, ps.torch.clip_grad_norm_)
        rows = client.pull_many(dict.fromkeys("abcd", np.arange(ROWS))).values()
        return [history.numpy().tobytes(), *(each.tobytes() for each in rows)]


def test_default_pooling_has_the_same_bits_on_any_shards_and_in_either_form():
    first = trained_bits(1, "worker")
    assert trained_bits(2, "worker") == first
    assert trained_bits(5, "worker", concat=True) == first


def test_pooling_on_the_shards_has_the_same_bits_on_every_transport():
    first, *others = (trained_bits(2, "shards", transport=t) for t in ("grpc", "tcp", "shm"))
    assert others == [first, first]
    assert first != trained_bits(2, "worker")


@pytest.mark.parametrize("pool", POOLS)
def test_no_step_makes_a_row_for_each_id(client, pool):
    bag = EmbeddingBag("t", 256, mode="sum", pool=pool)
    optimizer = Optimizer(client, bag, ps.Adagrad())
    ids = torch.randint(500, (16, 4000))
    weights = torch.rand(ids.shape, requires_grad=True)
    for arguments in [(ids,), (ids,), (ids, None, weights)]:  # The first one compiles.
        tracemalloc.start()
        with torch.profiler.profile(profile_memory=True) as profile:
            bag(*arguments).sum().backward()
            ps.torch.clip_grad_norm_(bag, 1.0)
            optimizer.step()
        # The peak includes the shards, which run in this process.
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        optimizer.zero_grad()
        largest = max(event.cpu_memory_usage for event in profile.events())
        assert peak + largest < ids.numel() * 256 * 4 / 4


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("with_step", [False, True])
def test_prefetched_bags_need_no_trip_and_change_no_bit(client, pool, with_step):
    model = Model().on_servers(pool, concat=True)
    optimizer, (features, _) = Optimizer(client, model, ps.Sgd(0.1)), batch(0)
    ids, offsets = features["learned"]
    model.bags.prefetch(
        features | {"learned": (ids, offsets, model.importance[ids % 7])}, with_step=with_step
    )
    optimizer.step()
    before = requests(client)
    found = model.pooled(features)
    assert (requests(client) == before).all()
    assert torch.equal(found, model.pooled(features))


@pytest.mark.parametrize("pool", POOLS)
def test_a_prefetch_never_answers_for_other_bags(client, pool):
    bag = EmbeddingBag("t", 16, mode="sum", pool=pool, init=ps.Constant(1.0))
    Optimizer(client, bag, ps.Sgd(0.1))
    ids, halves = torch.arange(200), torch.tensor([0, 100])
    for ahead, arguments, expected in [
        ((ids, halves), (ids, torch.tensor([0, 50])), [50, 150]),
        ((ids, halves), (ids, halves, torch.full((200,), 2.0)), [200, 200]),
        ((ids, halves, torch.ones(200)), (ids, halves, torch.full((200,), 3.0)), [300, 300]),
        ((ids, halves, torch.zeros(200)), (ids, halves), [100, 100]),
    ]:
        bag.prefetch(*ahead)
        assert bag(*arguments)[:, 0].tolist() == expected


def test_weights_have_a_gradient_without_touching_the_table(client):
    twin = nn.EmbeddingBag(50, 20, mode="sum")
    ours = EmbeddingBag.from_pretrained("t", twin, freeze=False, pool="shards")
    optimizer, ids = Optimizer(client, ours, ps.Sgd(1.0)), torch.randint(50, (3, 30))
    weights = torch.rand(3, 30, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(twin(ids, None, weights.float()).sin().sum(), weights)
    (found,) = torch.autograd.grad(ours(ids, None, weights).sin().sum(), weights)
    ours(ids, None, weights).sin().sum().backward(inputs=[weights])
    torch.testing.assert_close([found, weights.grad], [expected] * 2, atol=1e-4, rtol=0)
    optimizer.step()
    assert client.state("t")["step"] == 0


def test_a_penalty_on_the_weights_gradient_trains_the_table(client):
    twin = nn.Embedding(20, 4)
    ours = EmbeddingBag.from_pretrained("t", twin.weight, freeze=False, mode="sum")
    ids, given = torch.randint(20, (3, 5)), torch.rand(3, 5)
    gradients = []
    for pool, optimizer in [
        (lambda w: (twin(ids) * w[..., None]).sum(1), torch.optim.SGD(twin.parameters(), 0.1)),
        (lambda w: ours(ids, None, w), Optimizer(client, ours, ps.Sgd(0.1))),
    ]:
        weights = given.clone().requires_grad_()
        (slope,) = torch.autograd.grad(pool(weights).sin().sum(), weights, create_graph=True)
        slope.square().sum().backward()
        optimizer.step()
        gradients.append(weights.grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(client.pull("t", range(20)), twin.weight.detach(), atol=1e-4)


@pytest.mark.parametrize("pool", POOLS)
def test_weights_that_are_not_finite_spoil_the_output_and_are_never_pushed(client, pool):
    bag = EmbeddingBag("t", 16, mode="sum", pool=pool)
    optimizer, weights = Optimizer(client, bag, ps.Sgd(0.1)), torch.ones(2, 80)
    weights[1, 5] = torch.nan
    output = bag(torch.arange(160).view(2, 80), None, weights)
    assert output.isnan().all(1).tolist() == [False, True]
    output.backward(torch.ones_like(output))
    with pytest.raises(ps.InvalidError, match="NaN in the bags' weights for 't' at id 85"):
        optimizer.step()
    assert client.status()["parameters"]["t"]["rows"] == 0


def test_the_caller_may_overwrite_the_gradient_before_the_step(client):
    bags = EmbeddingBagCollection([EmbeddingBag("t", 1, mode="sum", init=ps.Zeros())])
    optimizer, gradient = Optimizer(client, bags, ps.Sgd(1.0)), torch.ones(1, 1)
    bags({"t": torch.tensor([[4]])}, concat=True).backward(gradient)
    gradient.zero_()
    optimizer.step()
    assert client.pull("t", [4]).tolist() == [[-1]]


@pytest.mark.parametrize("direct", [True, False])
def test_one_tensor_holds_every_kind_of_feature(client, direct):
    bags = EmbeddingBagCollection(
        [
            EmbeddingBag("bag", 3, mode="mean" if direct else "max"),
            Embedding("one", 2, padding_idx=0),
            EmbeddingBag("frozen", 1, freeze=True),
        ]
    )
    optimizer = Optimizer(client, bags, ps.Sgd(1.0))
    pairs = torch.tensor([[1, 2], [0, 3]])
    features = {"frozen": pairs, "one": pairs[:, 0] if direct else pairs, "bag": pairs}
    expected = torch.cat([output.flatten(1) for output in bags(features).values()], 1)
    with torch.profiler.profile() as profile:
        output = bags(features, concat=True)
    assert torch.equal(output, expected) and output.is_contiguous()
    assert any(event.name in ("aten::cat", "aten::copy_") for event in profile.events()) != direct
    before = client.pull("one", [1])
    (output * torch.arange(output.shape[1])).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(before - client.pull("one", [1]), [[1, 2]], atol=1e-6)
    with pytest.raises(ps.InvalidError, match="'frozen' has 2 and 'bag' has 1"):
        bags(features | {"bag": pairs[:1]}, concat=True)
    with pytest.raises(ps.InvalidError, match="at least one feature"):
        bags({}, concat=True)


def test_a_saved_model_pools_like_the_live_one(client, tmp_path):
    model = Model().on_servers("worker", concat=True)
    train(model, Optimizer(client, model, ps.Adagrad()), 2, ps.torch.clip_grad_norm_)
    client.save(tmp_path / "saved")
    served, (features, _) = bind(ps.load(tmp_path / "saved"), copy.deepcopy(model)), batch(9)
    assert torch.equal(served(features), model(features))


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A card, or the CPU treated as one, with ordinary memory for its pinned memory."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no GPU")
        return "cuda"
    monkeypatch.setattr("ps.torch.memory._CPU", None)
    monkeypatch.setattr("ps.torch.memory._pins", lambda _: True)
    monkeypatch.setattr("ps.torch.memory._pinned", lambda *shape: torch.empty(shape))
    return "cpu"


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "rows"])
def test_only_distinct_or_pooled_rows_cross_the_bus(client, device, monkeypatch, kind):
    crossed = []

    def counting(function):
        return lambda rows, *rest: crossed.append(len(rows)) or function(rows, *rest)

    for name in ("to_device", "to_host"):
        monkeypatch.setattr(lookups, name, counting(getattr(lookups, name)))
    if kind == "rows":
        twin, kind = nn.Embedding(9, 5, padding_idx=2), Embedding
    else:
        twin, kind = nn.EmbeddingBag(9, 5, mode=kind, padding_idx=2), EmbeddingBag
    ours = kind.from_pretrained("t", twin, freeze=False).to(device)
    optimizers = torch.optim.SGD(twin.parameters(), 0.01), Optimizer(client, ours, ps.Sgd(0.01))
    ids = torch.randint(9, (6, 40))
    outputs = twin(ids), ours(ids.to(device))
    for output, optimizer in zip(outputs, optimizers, strict=True):
        output.sin().sum().backward()
        optimizer.step()
    assert outputs[1].device.type == device
    torch.testing.assert_close(outputs[1].cpu(), outputs[0])
    real = [0, 1, *range(3, 9)]
    np.testing.assert_allclose(client.pull("t", real), twin.weight.detach()[real], atol=1e-5)
    assert len(crossed) == 2 and max(crossed) <= 9


def test_on_a_gpu_an_optimizer_that_counts_occurrences_still_sees_them(client, device):
    table = Embedding("t", 1, init=ps.Zeros()).to(device)
    optimizer = Optimizer(client, table, ps.Sgd(1.0, dedup="mean"))
    table(torch.tensor([5, 5, 5], device=device)).sum().backward()
    optimizer.step()
    assert client.pull("t", [5]).tolist() == [[-1]]


def test_a_bad_pool_is_refused():
    with pytest.raises(ps.InvalidError, match="table 't': pool must be worker or shards"):
        EmbeddingBag("t", 2, pool="server")
    with pytest.raises(ps.InvalidError, match="pool must be worker or shards"):
        EmbeddingBagCollection([], pool="server")


@pytest.fixture
def weighed():
    """A bag module as a function of its weights, and the same from plain indexing."""
    torch.manual_seed(0)
    rows, ids = torch.randn(ROWS, DIM), torch.randint(ROWS, (3, 5))
    with LocalCluster(2) as cluster, cluster.connect() as client:
        bag = EmbeddingBag.from_pretrained("t", rows, mode="sum", freeze=False)
        Optimizer(client, bag, ps.Sgd(lr=1.0))
        yield lambda w: bag(ids, None, w), lambda w: (rows[ids] * w[..., None]).sum(1)


def test_the_weights_have_batched_and_forward_mode_derivatives(weighed):
    weights, tangent = torch.rand(2, 3, 5)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(*(jacobian(f, weights, vectorize=True) for f in weighed))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(weights, tangent)
        torch.testing.assert_close(*(tuple(forward_ad.unpack_dual(f(dual))) for f in weighed))


def test_a_kept_loss_does_not_keep_the_distinct_rows(weighed, monkeypatch):
    made = []

    def watched(*shape):
        made.append(weakref.ref(rows := np.empty(shape, np.float32)))
        return rows

    monkeypatch.setattr(fetch, "aligned_floats", watched)
    loss = weighed[0](torch.ones(3, 5, requires_grad=True)).sum()
    gc.collect()
    assert made[0]() is not None
    loss.backward()
    gc.collect()
    assert made[0]() is None


def test_a_source_that_changes_the_rows_is_refused_rather_than_ignored():
    with LocalCluster(1) as cluster, cluster.connect() as client:
        client.create_table("t", DIM, optimizer=None)

        class Shifted:
            """A wrapper around a client that returns other arrays than those it was given."""

            parameters = staticmethod(client.parameters)

            def pull_many(self, wanted, source="weights"):
                return {name: rows + 1 for name, rows in client.pull_many(wanted).items()}

        with pytest.raises(ps.InvalidError, match=r"Shifted\.pull_many changed the rows"):
            bind(Shifted(), EmbeddingBag("t", DIM))(torch.tensor([[1, 2]]))
