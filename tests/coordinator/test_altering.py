"""`alter`, against torch.optim, the averages' formula, and runs that were never altered."""

import re
import warnings

import numpy as np
import pytest
import torch

import ps
from tests import training
from tests.kernels.emulator import emulated_gpu
from tests.local import LocalCluster
from tests.scans import contents, scanned
from tests.training import counter, ones

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
ROWS, DIM = 12, 4
ALL = np.arange(ROWS)


class Twins:
    """A table or a parameter called "x", and a tensor that gets the same gradients."""

    def __init__(self, client, table, optimizer):
        self.client, self.table, self.rng = client, table, np.random.default_rng(0)
        first = self.rng.standard_normal((ROWS, DIM), np.float32)
        self.tensor = torch.nn.Parameter(torch.tensor(first))
        if table:
            client.create_table("x", DIM, optimizer=optimizer, rows=(ALL, first))
        else:
            client.create_parameter("x", first, optimizer=optimizer)

    def train(self, oracle):
        for _ in range(4):
            gradient = self.rng.standard_normal((ROWS, DIM), np.float32)
            self.client.push({"x": ps.GradientSlice(ALL, gradient) if self.table else gradient})
            sparse = isinstance(oracle, torch.optim.SparseAdam)
            self.tensor.grad = (
                torch.tensor(gradient).to_sparse(1) if sparse else torch.tensor(gradient)
            )
            oracle.step()
        found = self.client.pull("x", ALL)
        np.testing.assert_allclose(found, self.tensor.detach(), rtol=1e-5, atol=1e-6)


RULES = {
    "momentum": (ps.Sgd, torch.optim.SGD, {"momentum": 0.9}),
    "adagrad": (ps.Adagrad, torch.optim.Adagrad, {}),
    "adam": (ps.Adam, torch.optim.Adam, {}),
}


def go_through_rules(client, table):
    twins = Twins(client, table, ps.Sgd(0.1))
    twins.train(torch.optim.SGD([twins.tensor], 0.1))
    for ours, theirs, options in RULES.values():
        theirs = torch.optim.SparseAdam if table and ours is ps.Adam else theirs
        client.alter("x", optimizer=ours(0.1, **options), reset_state=True)
        twins.train(oracle := theirs([twins.tensor], 0.1, **options))
        client.alter("x", optimizer=ours(0.03, **options))
        oracle.param_groups[0]["lr"] = 0.03
        twins.train(oracle)
        client.alter("x", reset_state=True)
        twins.train(theirs([twins.tensor], 0.03, **options))
    assert client.state("x")["step"] == 40


@pytest.mark.parametrize("table", [True, False])
def test_a_new_rate_keeps_the_state_and_a_reset_is_a_new_torch_optimizer(connect, table):
    go_through_rules(connect(), table)


def test_other_columns_on_the_emulated_gpu():
    with emulated_gpu(), LocalCluster(1, device="cuda") as cluster, cluster.connect() as client:
        twins = Twins(client, True, ps.Sgd(0.1))
        twins.train(torch.optim.SGD([twins.tensor], 0.1))
        client.alter("x", optimizer=ps.Adagrad(0.1, initial_accumulator=2), reset_state=True)
        oracle = torch.optim.Adagrad([twins.tensor], 0.1, initial_accumulator_value=2)
        twins.train(oracle)
        client.alter("x", optimizer=ps.Adagrad(0.1, initial_accumulator=2, ema=ps.Ema(0.5)))
        assert scanned(client, "x", source="ema") == scanned(client, "x")
        twins.train(oracle)
        before = scanned(client, "x")
        client.delete("x", ALL[:5])
        assert scanned(client, "x") == {id_: before[id_] for id_ in ALL[5:]}


def test_adam_becomes_adamw_with_its_moments(connect):
    twins = Twins(client := connect(), False, ps.Adam(0.1))
    twins.train(oracle := torch.optim.AdamW([twins.tensor], 0.1, weight_decay=0))
    client.alter("x", optimizer=ps.AdamW(0.1, weight_decay=0.3))
    oracle.param_groups[0]["weight_decay"] = 0.3
    twins.train(oracle)


def test_a_frozen_model_thaws_bit_for_bit_after_a_restart_and_a_checkpoint(undisturbed, tmp_path):
    optimizers = {name: options["optimizer"] for name, options in training.TABLES.items()}
    optimizers |= {name: optimizer for name, (_, optimizer) in training.PARAMETERS.items()}
    with LocalCluster(2) as cluster, cluster.connect() as client, cluster.connect() as worker:
        training.create(worker)
        training.train(worker, range(6))
        before = training.everything(client)
        for name in optimizers:
            client.alter(name, optimizer=None)
        with pytest.raises(ps.InvalidError, match=r"takes no gradients; client\.alter"):
            training.train(worker, [6])
        client.save(tmp_path)
        cluster.restart(0)
        client.scale(3)
        assert not training.differences(training.everything(client), before)
        with cluster.connect(namespace="copy") as copy:
            copy.restore(tmp_path)
            for operator, trainer in ((client, worker), (copy, copy)):
                for name, optimizer in optimizers.items():
                    operator.alter(name, optimizer=optimizer)
                training.train(trainer, range(6, 12))
                assert not training.differences(training.everything(trainer), undisturbed)


@pytest.mark.parametrize("rule", [ps.Adagrad, ps.Adam, ps.Storm, ps.Ftrl])
def test_a_rate_of_zero_stops_the_weights_and_keeps_the_state(connect, rule):
    client = connect()
    client.create_table("t", 1, optimizer=rule(0.1))
    client.push(ones(ALL, "t"))
    before, total = contents(client), client.state("t").get("S")
    client.alter("t", optimizer=rule(0.0))
    client.push(ones(ALL, "t"))
    assert contents(client)["t"] == before["t"]
    client.alter("t", optimizer=rule(0.1))
    assert (contents(client), client.state("t").get("S")) == (before, total)


def test_lazy_averages_follow_the_formula_through_every_change(connect, tmp_path):
    client, rng = connect(), np.random.default_rng(0)
    client.create_table("t", DIM, optimizer=ps.Sgd(0.5), init=ps.Normal(1.0))
    client.create_parameter("w", client.pull("t", ALL), optimizer=ps.Sgd(0.5))
    average, base = None, None
    for link, (alpha, reset) in enumerate(
        [(None, False), (0.5, False), (0.5, False), (0.9, False), (0.7, True), (0.2, False)]
    ):
        for name in "tw":
            client.alter(
                name, optimizer=ps.Sgd(0.5, ema=alpha and ps.Ema(alpha)), reset_state=reset
            )
        if average is None or reset:
            average = alpha and client.pull("t", ALL).astype(np.float64)
        for step in range(4):
            ids = rng.choice(ROWS, 2, replace=False)
            client.push(dict.fromkeys("tw", ps.GradientSlice(ids, rng.normal(size=(2, DIM)))))
            if alpha:
                kept = 0 if reset and not step else alpha  # A new optimizer's first step copies.
                average = kept * average + (1 - kept) * client.pull("t", ALL)
        base = client.save(tmp_path / str(link), base=base)["path"]
        for source in (client, ps.load(base)) if alpha else ():
            for name in "tw":
                found = source.pull(name, ALL, source="ema")
                np.testing.assert_allclose(found, average, rtol=1e-5, atol=1e-6)
    (copy := connect("copy")).restore(base)
    assert contents(copy) == contents(client)


def test_another_client_reads_an_average_that_was_added(connect):
    client, other = connect(), connect()
    counter(client)
    other.push(ones(ALL))
    client.alter("count", optimizer=ps.Sgd(1.0, ema=ps.Ema(0.5)))
    assert other.pull("count", [0], source="ema").tolist() == [[1]]
    client.alter("count", optimizer=ps.Adagrad(1.0), reset_state=True)
    with pytest.raises(ps.InvalidError, match="ema"):
        other.pull("count", [0], source="ema")
    assert other.state("count", [0])["h"].tolist() == [[0]]


@pytest.mark.parametrize(
    "optimizer",
    [
        ps.Sgd(0.1, momentum=0.9, lars=0.5),
        ps.Sgd(0.1, momentum=0.9, ema=ps.Ema(0.5)),
        ps.Storm(0.1),
    ],
    ids=["lars", "ema", "storm"],
)
def test_a_spread_parameter_comes_together_for_a_rule_that_needs_it_whole(
    connect, monkeypatch, optimizer
):
    outcomes = []
    for split, holders in ((1, 3), (10**9, 1)):
        monkeypatch.setenv("SHARDWELL_SPLIT_BYTES", str(split))
        client, worker, rng = connect(str(split)), connect(str(split)), np.random.default_rng(0)
        client.create_parameter(
            "w", rng.normal(size=(ROWS, DIM)), optimizer=ps.Sgd(0.1, momentum=0.9)
        )
        view = client._directory.view
        assert len(view.entries["w"].holders(view.layout)) == holders
        for step in range(6):
            worker.push({"w": rng.normal(size=(ROWS, DIM))})
            if step == 2:
                client.alter("w", optimizer=optimizer, reset_state=not optimizer.ema)
        found = client.state("w") | {"w": client.pull("w")}
        found["ema"] = optimizer.ema and client.pull("w", source="ema")
        outcomes.append(found)
    np.testing.assert_equal(*outcomes)


def test_caps_take_effect_at_once_and_can_be_lifted(connect):
    client = connect()
    counter(client)
    for first in range(0, 900, 100):
        client.push(ones(np.arange(first, first + 100)))
    client.alter("count", max_age=6)
    assert sorted(scanned(client, "count")) == [*range(300, 900)]
    client.alter("count", max_age=None, max_rows=300)
    kept = scanned(client, "count").keys()
    assert 280 <= len(kept) <= 300 and set(range(700, 900)) <= kept and min(kept) >= 500
    client.alter("count", max_rows=None)
    client.push(ones(np.arange(900)))
    assert client.status()["parameters"]["count"]["rows"] == 900


def test_admission_can_begin_change_and_end(connect):
    client = connect()
    counter(client)

    def push(id_):
        client.push(ones([0, id_]))
        return client.contains("count", id_).item()

    assert push(1)
    client.alter("count", min_count=3, counters=1 << 18)
    assert [push(2), push(2), push(2), push(3)] == [False, False, True, False]
    client.alter("count", min_count=2)  # The counts so far still hold.
    assert [push(3), push(4)] == [True, False]
    client.alter("count", min_count=1)
    assert push(5) and client.pull("count", [0]).tolist() == [[8]]


def test_a_full_shard_refuses_more_state_and_is_freed_by_a_cap():
    with LocalCluster(2, memory_limit=1 << 20) as cluster, cluster.connect() as client:
        counter(client, dim=64)
        with pytest.raises(ps.LimitError, match="max_rows"):
            for first in range(0, 20_000, 500):
                client.push(ones(more := np.arange(first, first + 500), dim=64))
        before = contents(client)
        for settings in ({"optimizer": ps.Adam(), "reset_state": True}, {"min_count": 2}):
            with pytest.raises(ps.LimitError, match="count"):
                client.alter("count", **settings)
        cluster.restart(0)
        assert contents(client) == before
        client.alter("count", max_rows=1500)
        client.push(ones(more, dim=64))
        assert client.contains("count", more).all()
        client.alter("count", optimizer=ps.Adam(), reset_state=True)


STEP = ps.schedules.Step(stepsize=3, gamma=0.5)
CONFLICTS = [
    {"optimizer": ps.Adagrad(0.2)},
    {"optimizer": None},
    {"optimizer": ps.Adagrad(0.1, rowwise=True), "max_rows": 1000, "evict": "lfu"},
    {"optimizer": ps.AdamW(0.1, schedule=STEP, ema=ps.Ema(0.9, teacher=0.5), dedup="mean")},
    {"optimizer": ps.Sgd(0.1, momentum=0.5, lars=ps.Lars(trust=0.3))},
    {
        "optimizer": ps.Adagrad(
            0.1, schedule=ps.schedules.Composite(schedules=[STEP] * 2, num_iters=[5, 9])
        )
    },
    {"min_count": 2, "counters": 1 << 18, "max_age": 7},
    {"dim": 3},
    {"init": ps.Zeros(), "max_rows": 5},
    {"dtype": "bfloat16"},
]


def follow_advice(error, client):
    (call,) = re.findall(r"client\.\w+\(.*\)", str(error.value))
    eval(call, {"ps": ps, "client": client})


@pytest.mark.parametrize("change", CONFLICTS)
def test_the_call_that_a_conflict_suggests_resolves_it(connect, change):
    name, first = "it's \\ é", {"dim": 2, "optimizer": ps.Adagrad(0.1)}
    connect().create_table(name, **first)
    client = connect()
    with pytest.raises(ps.ConflictError) as error:
        client.create_table(name, **first | change)
    follow_advice(error, client)
    client.create_table(name, **first | change)


def test_an_alter_that_needs_a_reset_suggests_it(connect):
    client = connect()
    client.create_table("t", 2, optimizer=ps.Adagrad(0.1, ema=ps.Ema(0.5)))
    for frozen, optimizer in ((False, ps.Adagrad(0.1)), (False, ps.Adam()), (True, ps.Sgd(0.1))):
        client.push(ones(ALL, "t", 2))
        if frozen:
            client.alter("t", optimizer=None)
        before = contents(client)
        with pytest.raises(ps.ConflictError, match="reset_state=True") as error:
            client.alter("t", optimizer=optimizer, max_age=50)
        assert contents(client) == before
        follow_advice(error, client)
        client.create_table("t", 2, optimizer=optimizer, max_age=50)


def test_bad_settings_change_nothing(connect):
    client = connect()
    counter(client)
    client.create_parameter("w", [1.0], optimizer=ps.Sgd())
    before = contents(client)
    for name, settings, message in (
        ("cuont", {"max_rows": 1}, "did you mean 'count'"),
        ("count", {"max_rows": 0}, "max_rows"),
        ("count", {"min_count": None}, "min_count"),
        ("count", {"min_count": 200, "counters": 1 << 18}, "needs counters"),
        ("count", {"evict": "fifo"}, "evict"),
        ("count", {"optimizer": "adam"}, "optimizer"),
        ("count", {"reset_state": "no"}, "reset_state"),
        ("w", {"max_rows": 5}, "cannot be altered"),
    ):
        with pytest.raises(ps.InvalidError, match=message):
            client.alter(name, **settings)
    assert contents(client) == before


@pytest.mark.parametrize("table", [True, False])
def test_assign_with_a_reset_repairs_a_diverged_row(connect, transport, table):
    optimizer = ps.Sgd(0.1, momentum=0.9, ema=ps.Ema(0.5))
    client = Twins(connect(transport=transport), table, optimizer).client
    client.push({"x": ps.GradientSlice(ALL, np.ones((ROWS, DIM)))})
    with pytest.warns(ps.NonFiniteWarning):
        client.push({"x": ps.GradientSlice([3], np.full((1, DIM), 1e18))}, lr={"x": 1e30})
    assert client.status()["parameters"]["x"]["nonfinite_rows"] == 1
    client.assign("x", [3], np.full((1, DIM), 7), reset_state=True)
    assert client.status()["parameters"]["x"]["nonfinite_rows"] == 0
    assert client.state("x", [2, 3])["m"][:, 0].tolist() == [1, 0]
    client.push({"x": ps.GradientSlice([3], np.zeros((1, DIM)))})
    for source in ("weights", "ema"):
        assert client.pull("x", [3], source=source).tolist() == [[7] * DIM]


@pytest.mark.parametrize("warm", [False, True])
def test_ftrl_warns_just_where_it_would_wipe_weights(connect, warm):
    client, ftrl = connect(), ps.Ftrl(0.5, warm_start=warm)
    counter(client)
    for wipes, call in (
        (False, lambda: client.create_table("empty", 1, optimizer=ftrl)),
        (False, lambda: client.create_parameter("zeros", [0.0], optimizer=ftrl)),
        (True, lambda: client.create_parameter("w", [0.5], optimizer=ftrl)),
        (False, lambda: client.create_parameter("w", [0.5], optimizer=ftrl)),
        (True, lambda: client.create_table("t", 1, optimizer=ftrl, rows=([1], [[0.5]]))),
        (True, lambda: client.assign("t", [1], [[5]])),
        (True, lambda: client.assign("w", None, [5], reset_state=True)),
        (False, lambda: client.assign("t", [1], [[0]], reset_state=True)),
        (False, lambda: client.alter("t", max_rows=100)),
        (False, lambda: client.alter("t", optimizer=None)),
        (False, lambda: client.alter("t", optimizer=ftrl)),
        (True, lambda: client.alter("t", reset_state=True)),
        (True, lambda: client.alter("count", optimizer=ftrl, reset_state=True)),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
        found = [(one.category, one.filename) for one in caught]
        assert found == [(ps.WarmStartWarning, __file__)] * (wipes and not warm), call


def test_a_rest_does_not_change_the_kind_of_gradient_that_the_state_is_of(connect):
    client, optimizer = connect(), ps.DecayAdagrad(0.1)
    dense, sparse = np.ones((2, 1)), ps.GradientSlice([0], [[1.0]])
    client.create_parameter("w", dense, optimizer=optimizer)
    client.push({"w": dense})
    client.alter("w", optimizer=ps.Sgd(0))
    client.push({"w": sparse})
    client.alter("w", optimizer=optimizer)
    with pytest.raises(ps.InvalidError, match="has had dense gradients"):
        client.push({"w": sparse})
    client.push({"w": dense})


def test_resetting_a_whole_parameter_resets_storms_sum(connect):
    client = connect()
    client.create_parameter("w", [1.0], optimizer=ps.Storm(grad_sq_init=0.5))
    client.push({"w": [3.0]})
    assert client.state("w")["S"] == 9.5
    client.assign("w", None, [1.0], reset_state=True)
    assert client.state("w")["S"] == 0.5
