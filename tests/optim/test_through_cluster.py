"""The same arithmetic through the real client, sockets and shards."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ps
from ps.kernels.cuda.gpu import HEADROOM
from tests.kernels.backends import OPTIMIZERS, WIDTHS, normal
from tests.kernels.emulator import emulated_gpu
from tests.local import LocalCluster
from tests.optim.golden import CASES, IGNORED_BETA2, Trajectory
from tests.optim.parameter import Parameter
from tests.optim.test_ema import averaged, emas
from tests.optim.test_torch_rules import PAIRS, check_against_torch

pytestmark = pytest.mark.filterwarnings(IGNORED_BETA2, "ignore:Sparse invariant checks")
names = (f"p{number}" for number in itertools.count())


@pytest.fixture(scope="module", autouse=True)
def split_even_tiny_parameters():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWELL_SPLIT_BYTES", "0")
        yield


@pytest.fixture(scope="module")
def client_of():
    """The client of a cluster with that many shards on that device, started when first needed."""
    clients = {}

    def find(shards, device="cpu"):
        if (shards, device) not in clients:
            with emulated_gpu() if device == "cuda" else contextlib.nullcontext():
                cluster = stack.enter_context(LocalCluster(shards, device=device))
                clients[shards, device] = stack.enter_context(cluster.connect())
        return clients[shards, device]

    with contextlib.ExitStack() as stack:
        yield find


class Remote:
    """A new parameter, or a table whose ids 0, 1, ... have the same rows."""

    def __init__(self, client, optimizer, first, table=False, name=None, **options):
        self.client, self.shape, self.table = client, first.shape, table
        self.name = name or next(names)
        self.ids = np.arange(len(first)) if table else None
        if table:
            rows = self.ids, first.reshape(len(first), -1)
            client.create_table(
                self.name, rows[1].shape[1], optimizer=optimizer, rows=rows, **options
            )
        else:
            client.create_parameter(self.name, first, optimizer=optimizer)

    def push(self, indices, values, lr=None):
        if self.table:
            values = values.reshape(len(values), np.prod(self.shape[1:], dtype=int))
        gradient = values if indices is None else ps.GradientSlice(indices, values)
        self.client.push({self.name: gradient}, lr=None if lr is None else {self.name: lr})
        return self.pull()

    def pull(self, source="weights"):
        return self.client.pull(self.name, self.ids, source=source).reshape(self.shape)

    def state(self):
        return self.client.state(self.name, self.ids)


def check_trajectory(client, name, table=False):
    golden = Trajectory(name)
    remote = Remote(client, golden.optimizer, golden.first, table)
    golden.check_weights([remote.push(*gradient) for gradient in golden.gradients()])
    state = remote.state()
    assert state.pop("step") == CASES[name]["steps"]
    golden.check_state(state)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CASES)
def test_trajectory(client_of, device, name):
    check_trajectory(client_of(3, device), name)


# A table is never 1-D, so it has no part in Caffe2's exception from weight decay.
@pytest.mark.parametrize(
    "name", [n for n in CASES if CASES[n]["sparse"] and "decay_vector" not in n]
)
def test_trajectory_in_a_table(client_of, name):
    check_trajectory(client_of(3), name, table=True)


@pytest.mark.ray
@pytest.mark.long
def test_every_trajectory_on_ray():
    with ps.launch(shards=3) as cluster, ps.connect(cluster.address) as client:
        for name in CASES:
            check_trajectory(client, name)


def test_those_parameters_really_are_split(client_of):
    def held():
        return np.array([shard["bytes"] for shard in client_of(3).status()["shards"]])

    before = held()
    Remote(client_of(3), ps.Adam(), np.zeros((19, 1), np.float32))
    assert sorted(held() - before) == [6 * 12, 6 * 12, 7 * 12]  # The three are w, m and v.


@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_torch(client_of, name):
    def create(optimizer, first):
        return Remote(client_of(3), optimizer, first, table=PAIRS[name][-1])

    check_against_torch(create, name, (13, 7), scheduled=True)


@pytest.mark.parametrize("width", WIDTHS)
@settings(max_examples=20)
@given(
    name=st.sampled_from(list(OPTIMIZERS)),
    dedup=st.sampled_from(["sum", "mean", None]),
    kind=st.sampled_from(["dense", "slices", "float32", "bfloat16"]),
    pushes=st.lists(st.lists(st.integers(0, 10), max_size=15), min_size=2, max_size=3),
    seed=st.integers(0, 2**32),
)
def test_no_bit_depends_on_the_shards(client_of, width, name, dedup, kind, pushes, seed):
    optimizer = dataclasses.replace(OPTIMIZERS[name], dedup=dedup)
    rng, label = np.random.default_rng(seed), next(names)
    first, dense = normal(rng, 11, width), kind == "dense" and not optimizer.refusal(False)
    gradients = [
        (None if dense else i, normal(rng, 11 if dense else len(i), width)) for i in pushes
    ]
    options = {"table": True, "dtype": kind} if "float" in kind else {}

    def run(client):
        remote = Remote(client, optimizer, first, name=label, **options)
        weights = [remote.push(*gradient) for gradient in gradients][-1]
        return {key: np.array(x).tobytes() for key, x in {"w": weights, **remote.state()}.items()}

    alone = run(client_of(1, "numpy"))
    assert [run(client_of(*each)) for each in [(3,), (5,), (3, "cuda")]] == [alone] * 3
    if kind != "bfloat16":
        bare = Parameter("numpy", optimizer, first)
        assert [bare.push(*gradient) for gradient in gradients][-1].tobytes() == alone["w"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["dense", "slices", "float32", "bfloat16"])
@settings(max_examples=10)
@given(ema=emas(), offset=st.integers(0, 3), seed=st.integers(0, 2**32))
def test_averages_follow_the_rule_for_every_row(client_of, device, kind, ema, offset, seed):
    rng, options = np.random.default_rng(seed), {"table": True, "dtype": kind}
    optimizer = ps.Sgd(0.5, ema=ema, first_step=1 + offset)
    first = normal(rng, 9, 3)
    remote = Remote(client_of(3, device), optimizer, first, **options if "float" in kind else {})
    expected = dict.fromkeys(ema.alphas, remote.pull())
    for t in range(1 + offset, 15 + offset):
        indices = None if kind == "dense" else rng.integers(0, 9, rng.integers(0, 4))
        weights = remote.push(indices, normal(rng, 9 if indices is None else len(indices), 3))
        for source, alpha in ema.alphas.items():
            expected[source] = averaged(ema, alpha, t, expected[source], weights)
            if t % 4 == 2:
                np.testing.assert_allclose(remote.pull(source), expected[source], atol=1e-5)


def test_the_average_of_a_row_that_is_first_pushed_late(client_of):
    client, name = client_of(3), next(names)
    client.create_table(name, 1, optimizer=ps.Sgd(1.0, ema=ps.Ema(0.5)), init=ps.Constant(8.0))
    for id_ in (1, 1, 2, 1):
        client.push({name: ps.GradientSlice([id_], [[4.0]])})
    assert client.pull(name, [1, 2, 3], source="ema").ravel().tolist() == [-1.5, 5, 8]


def test_lars_scales_each_row_of_a_table(client_of):
    first = np.float32([[3, 4], [6, 8], [0, 0]])
    remote = Remote(client_of(3), ps.Sgd(0.5, lars=0), first, table=True)
    after = remote.push([0, 1, 2, 0], np.float32([[0.5, 0], [0, 5], [2, 2], [0.5, 0]]))
    np.testing.assert_allclose(after, [[0.5, 4], [6, 3], [-1, -1]], rtol=1e-6)


def test_dense_gradients_and_slices_mix_where_the_state_is_the_same(client_of):
    first, ones = np.zeros((6, 2), np.float32), np.ones((6, 2), np.float32)
    remote, bare = (
        Remote(client_of(3), ps.Adam(0.1), first),
        Parameter("numpy", ps.Adam(0.1), first),
    )
    for gradient in [(None, ones), ([4], ones[:1]), (None, -ones)]:
        np.testing.assert_array_equal(remote.push(*gradient), bare.push(*gradient))
    remote = Remote(client_of(3), ps.DecayAdagrad(0.1), first)
    before = remote.push(None, ones)
    with pytest.raises(ps.Error, match=remote.name):
        remote.push([4], ones[:1])
    np.testing.assert_array_equal(remote.pull(), before)
    assert remote.state()["step"] == 1


@pytest.mark.parametrize(
    ("build", "constructor", "arguments"),
    [
        ("build_sgd", "SgdOptimizer", {"momentum": 0.9, "policy": "exp", "gamma": 0.9}),
        ("build_adagrad", "AdagradOptimizer", {"weight_decay": 0.1, "engine": "SIMD"}),
        ("build_adam", "AdamOptimizer", {"iter_val": 5}),
        ("build_ftrl", "FtrlOptimizer", {"alpha": 0.5, "lambda1": 0.01}),
    ],
)
def test_builders_put_a_whole_model_under_one_optimizer(client_of, build, constructor, arguments):
    rate, name = () if build == "build_ftrl" else (0.1,), next(names)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 2)})
    optimizer = getattr(ps.caffe2, build)(client_of(3), model, *rate, **arguments)
    rule = getattr(ps.caffe2, constructor)(*rate, **arguments)
    bare = {p: Parameter("numpy", rule, p.detach().numpy()) for p in model.parameters()}
    for _ in range(3):
        optimizer.zero_grad()
        model[name](torch.ones(3)).square().sum().backward()
        expected = {p: twin.push(None, p.grad.numpy()) for p, twin in bare.items()}
        optimizer.step()
        for parameter, weights in expected.items():
            np.testing.assert_array_equal(parameter.detach(), weights)


def test_build_adagrad_trains_only_the_given_parameters(client_of):
    layer = torch.nn.Linear(3, 2)
    weight, bias = (p.detach().clone() for p in layer.parameters())
    model = torch.nn.ModuleDict({next(names): layer})
    optimizer = ps.caffe2.build_adagrad(client_of(3), model, 0.1, parameters=[layer.bias])
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    assert torch.equal(layer.weight, weight)
    torch.testing.assert_close(layer.bias, bias - 0.1 / (1 + 1e-4))


def test_a_full_gpu_refuses_the_push_and_loses_nothing():
    def push(ids):
        gradient = ps.GradientSlice(ids, np.ones((len(ids), 64), np.float32))
        client.push({"w": np.ones(4, np.float32), "t": gradient})

    few, many = np.arange(10), np.arange(50_000)
    with (
        emulated_gpu() as card,
        LocalCluster(1, device="cuda") as cluster,
        cluster.connect() as client,
    ):
        client.create_table("t", 64, optimizer=ps.Sgd(1.0, momentum=0.5), init=ps.Zeros())
        client.create_parameter("w", np.zeros(4, np.float32), optimizer=ps.Sgd(1.0))
        push(few)
        card.capacity = card.used + HEADROOM + (1 << 20)
        with pytest.raises(ps.errors.LimitError, match="memory"):
            push(many)
        assert client.status()["parameters"]["t"]["rows"] == 10
        assert client.state("t", few)["step"] == 1
        assert client.pull("t", many)[:, 0].tolist() == [-1] * 10 + [0] * 49_990
        assert client.pull("w").tolist() == [-1] * 4
        push(few)
        card.capacity = 1 << 30
        push(many)
        assert client.pull("t", many)[:, 0].tolist() == [-4.25] * 10 + [-1] * 49_990


@pytest.mark.parametrize("penalties", [{}, {"l1": 0.1, "l2": 0.1}], ids=str)
@pytest.mark.parametrize("kind", ["parameter", "float32", "bfloat16"])
def test_a_warm_ftrl_keeps_given_and_assigned_weights(client_of, kind, penalties):
    client, ids, ones = client_of(3), np.arange(2), np.ones((2, 7), np.float32)
    options = {} if kind == "parameter" else {"table": True, "dtype": kind}
    remote = Remote(client, ps.Ftrl(warm_start=True, **penalties), ones / 2, **options)
    # Stochastic rounding may take a bfloat16 weight to its neighbour.
    rtol = 2**-7 if kind == "bfloat16" else 1e-3
    np.testing.assert_allclose(remote.push(ids, ones * 1e-6), 0.5, rtol=rtol)
    assert (remote.push(ids, ones) < 0.495).all()
    assigned = ones * np.float32([[5], [0]])
    client.assign(remote.name, remote.ids, assigned)
    np.testing.assert_allclose(remote.push(ids, ones * 1e-6), assigned, rtol=rtol, atol=1e-7)
