"""A model whose names are altered, restored and dropped, by its script or under it."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import ps
from ps.torch import Embedding, Optimizer, bind
from ps.torch.gradient import gradient_of
from tests.local import LocalCluster
from tests.torch.twins import DeepFM, assert_same, batch, loss_of, on_servers, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IDS = torch.arange(8)
_namespaces = itertools.count()


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(shards=2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.connect(namespace=f"test{next(_namespaces)}") as client:
        yield client


@pytest.fixture
def operator(cluster, client):
    with cluster.connect(namespace=client.namespace) as operator:
        yield operator


def small(outputs=1, **options):
    return nn.Sequential(Embedding("t", 2, **options), nn.Linear(2, outputs))


def step(model, optimizer, inputs=IDS):
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()


def test_update_goes_on_from_the_state_as_pytorch_does(client):
    twin = DeepFM()
    model, fresh = on_servers(twin), on_servers(twin)
    train(model, Optimizer(client, model, ps.Adagrad(0.1)), 3)
    train(fresh, Optimizer(client, fresh, ps.Adagrad(0.02), on_conflict="update"), 3)
    train(twin, stock := torch.optim.Adagrad(twin.parameters(), 0.1), 3)
    stock.param_groups[0]["lr"] = 0.02
    train(twin, stock, 3)
    assert_same(client, fresh, twin)


def test_reset_starts_only_the_names_that_differ_afresh(client):
    twin = DeepFM()
    model = on_servers(twin)
    train(model, Optimizer(client, model, ps.Adagrad(0.1)), 3)
    rules = ps.Adagrad(0.1), {"deep": ps.Adagrad(0.05), "mlp": ps.Sgd(0.05)}
    train(model, Optimizer(client, model, *rules, on_conflict="reset"), 3)
    train(twin, stock := torch.optim.Adagrad(twin.parameters(), 0.1), 3)
    stock.param_groups[0]["params"] = [twin.bias, twin.wide.weight, twin.tags.weight]
    others = (
        torch.optim.Adagrad([twin.deep.weight], 0.05),
        torch.optim.SGD(twin.mlp.parameters(), 0.05),
    )
    for number in range(3):
        twin.zero_grad()
        loss_of(twin, *batch(number)).backward()
        for optimizer in (stock, *others):
            optimizer.step()
    assert_same(client, model, twin)


def _with_nan():
    model = small()
    nn.init.constant_(model[1].bias, torch.nan)
    return model


REFUSED = [
    (small, ps.Adagrad(0.2), "error", r"client\.alter.*on_conflict=\"update\""),
    (small, ps.Adam(), "error", r"reset_state=True.*on_conflict=\"reset\""),
    (small, ps.Adam(), "update", r"reset_state=True.*on_conflict=\"reset\""),
    (lambda: small(outputs=3), ps.Adam(), "reset", r"client\.drop\('1\.weight'\)"),
    (lambda: small(seed=1), ps.Adam(), "reset", r"client\.drop\('t'\)"),
    (lambda: [Embedding("t", 3, freeze=True)], ps.Adam(), "reset", r"client\.drop\('t'\)"),
    (lambda: [*small(), Embedding("t", 2, max_rows=9)], ps.Adam(), "reset", "twice.*max_rows"),
    (lambda: [*small(), Embedding("u", 2, evict="mru")], ps.Adam(), "reset", "evict"),
    (lambda: [*small(), Embedding("1.bias", 2)], ps.Adam(), "reset", "twice.*kind"),
    (_with_nan, ps.Adam(), "reset", "NaN"),
    (small, ps.Adam(), "replace", "on_conflict"),
]


def test_a_refused_optimizer_changes_neither_the_servers_nor_the_model(client):
    trained = small()
    step(trained, Optimizer(client, trained, ps.Adagrad(0.1)))
    before = client.parameters()
    for build, rule, on_conflict, message in REFUSED:
        model = nn.Sequential(*build(), Embedding("new", 2), nn.Linear(2, 2))
        weights = copy.deepcopy(model.state_dict())
        with pytest.raises(ps.InvalidError, match=message):
            Optimizer(client, model, rule, on_conflict=on_conflict)
        assert client.parameters() == before
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0, equal_nan=True)
        with pytest.raises(ps.InvalidError, match="not bound"):
            model[-2](IDS)


def test_a_model_that_does_not_fit_leaves_no_name_behind():
    with LocalCluster(shards=1, memory_limit=8 << 20) as cluster, cluster.connect() as client:
        model = nn.Sequential(*small(), nn.Linear(2048, 2048))
        with pytest.raises(ps.LimitError):
            Optimizer(client, model, ps.Adam())
        assert client.parameters() == {}
        step(model[:2], Optimizer(client, model[:2], ps.Sgd(0.1)))


def test_a_frozen_module_only_reads_and_update_thaws_a_frozen_table(client):
    def build(freeze):
        table = Embedding.from_pretrained("t", torch.ones(8, 2), freeze=freeze)
        return nn.Sequential(table, nn.Linear(2, 1))

    Optimizer(client, build(freeze=True), ps.Adagrad(0.1))
    model = build(freeze=False)
    with pytest.raises(ps.ConflictError, match='on_conflict="update"'):
        Optimizer(client, model, ps.Adagrad(0.1))
    step(model, Optimizer(client, model, ps.Adagrad(0.1), on_conflict="update"))
    before, rows = client.parameters(), model[0](IDS).detach()
    np.testing.assert_allclose((rows - 1).abs(), 0.1, atol=1e-3)
    for on_conflict in ("error", "update", "reset"):
        frozen = small(freeze=True, max_rows=3)
        step(frozen, Optimizer(client, frozen, ps.Adagrad(0.1), on_conflict=on_conflict))
        assert torch.equal(frozen[0](IDS), rows)
        assert client.parameters() == before


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("on_conflict", ["update", "reset"])
def test_workers_that_run_one_script_change_the_model_once(cluster, client, mode, on_conflict):
    """Every gradient is 1, so Adagrad's sum counts the steps since its state was started."""

    def build(*tables):
        modules = {name: Embedding(name, 1) for name in tables}
        return nn.ModuleDict({**modules, "layer": nn.Linear(1, 1)})

    def run(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            sum(
                m(IDS if n != "layer" else torch.ones(1)).sum() for n, m in model.items()
            ).backward()
            optimizer.step()

    old = build("t")
    run(old, Optimizer(client, old, ps.Adagrad(0.1)))
    together, trained = threading.Barrier(3), threading.Event()

    def work(rank):
        options = {"mode": mode, "rank": rank, "workers": 4, "namespace": client.namespace}
        with cluster.connect(**options) as own:
            model = build("t", "added")
            if rank < 3:
                together.wait(60)
            else:
                assert trained.wait(60)
            optimizer = Optimizer(own, model, ps.Adagrad(0.05), on_conflict=on_conflict)
            if mode == "sync":  # The others' first round waits for the late worker.
                trained.set()
            run(model, optimizer)
            trained.set()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    steps = 8 if mode == "async" else 2
    Optimizer(client, build("t", "added"), ps.Adagrad(0.05), on_conflict=on_conflict)  # A restart.
    kept = 2 if on_conflict == "update" else 0
    assert (client.state("t", IDS.numpy())["h"] == kept + steps).all()
    assert (client.state("layer.weight")["h"] == kept + steps).all()
    assert (client.state("added", IDS.numpy())["h"] == steps).all()


def test_an_altered_rate_applies_unless_the_script_sets_one(client, operator):
    table = Embedding("t", 1, init=ps.Zeros())
    optimizer = Optimizer(client, table, ps.Sgd(1.0))
    operator.alter("t", optimizer=ps.Sgd(0.25))
    step(table, optimizer)
    assert (table(IDS) == -0.25).all()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with pytest.warns(RuntimeWarning, match="'t' was altered to 0.25"):
        step(table, optimizer)
    scheduler.step()
    step(table, optimizer)
    assert (table(IDS) == -1.75).all()


def test_duplicates_follow_an_altered_rule(client, operator):
    table = Embedding("t", 1)
    optimizer = Optimizer(client, table, ps.Adagrad(0.1))
    assert gradient_of(table.handle).adds_duplicates
    operator.alter("t", optimizer=ps.Adagrad(0.1, dedup=None))
    step(table, optimizer)
    assert not gradient_of(table.handle).adds_duplicates


@pytest.mark.parametrize("by", ["the worker", "the operator"])
@pytest.mark.parametrize("dropped", [False, True])
def test_a_rollback_continues_bit_for_bit(client, operator, tmp_path, by, dropped):
    model = on_servers(DeepFM())
    optimizer = Optimizer(client, model, ps.Adam(0.05))
    train(model, optimizer, 2)
    client.save(tmp_path / "saved")
    losses, weights = train(model, optimizer, 3), copy.deepcopy(model.state_dict())
    model.deep.prefetch(batch(0)[0])
    model.wide.prefetch(batch(0)[0], with_step=True)
    optimizer.step()
    restorer = client if by == "the worker" else operator
    if dropped:
        restorer.drop("deep", "bias")
    restorer.restore(tmp_path / "saved")
    if restorer is operator:
        bind(client, model)
    assert train(model, optimizer, 3) == losses
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_gradient_of_weights_that_were_rolled_back_is_discarded(client, operator, tmp_path):
    model = small()
    optimizer = Optimizer(client, model, ps.Sgd(0.1))
    client.save(tmp_path / "saved")
    saved = model(IDS)
    step(model, optimizer)
    model[1].bias.requires_grad_(False)
    operator.restore(tmp_path / "saved")
    with pytest.warns(RuntimeWarning, match="discarded.*ps.torch.bind"):
        step(model, optimizer)
    assert torch.equal(model(IDS), saved)
    step(model, optimizer)
    assert not torch.equal(model(IDS), saved)


def test_a_model_without_tables_follows_a_restore(client, operator, tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = Optimizer(client, model, ps.Sgd(1.0))
    client.save(tmp_path / "saved")
    step(model, optimizer, torch.ones(1))
    operator.restore(tmp_path / "saved")
    step(bind(client, model), optimizer, torch.ones(1))
    assert model.weight == -1
    operator.restore(tmp_path / "saved")
    with pytest.warns(RuntimeWarning, match="may have been applied"):
        step(model, optimizer, torch.ones(1))


def test_a_restore_on_another_thread_spares_a_backward_pass(client, tmp_path):
    model = small()
    optimizer = Optimizer(client, model, ps.Sgd(0.1))
    client.save(tmp_path / "saved")
    saved = model(IDS)
    step(model, optimizer)
    loss = model(IDS).sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.restore, tmp_path / "saved").result()
    loss.backward()
    with pytest.warns(RuntimeWarning, match="discarded"):
        optimizer.step()
    assert torch.equal(model(IDS), saved)


@pytest.mark.parametrize("by", ["the worker", "the operator"])
def test_a_dropped_table_is_reported_and_its_successor_is_not_written(client, operator, by):
    model, dropper = small(), client if by == "the worker" else operator
    optimizer = Optimizer(client, model, ps.Sgd(0.1))
    model(IDS).sum().backward()
    dropper.drop("t")
    for use in (optimizer.step, lambda: model(IDS)):
        with pytest.raises(ps.NotFoundError, match=r"'t' has been dropped.*ps\.torch\.Optimizer"):
            use()
    dropper.create_table("t", 2, optimizer=ps.Sgd(0.1))
    client.parameters()
    for use in (optimizer.step, lambda: model(IDS)):
        with pytest.raises(ps.ConflictError, match=r"anew.*ps\.torch\.bind"):
            use()
    assert not dropper.contains("t", IDS.numpy()).any()
    step(bind(client, model), optimizer)
    assert dropper.contains("t", IDS.numpy()).all()


def test_plain_ftrl_warns_once_of_the_weights_that_it_will_discard(client):
    model = on_servers(DeepFM())
    with pytest.raises(ps.WarmStartWarning):  # This module turns warnings into errors.
        Optimizer(client, model, ps.Ftrl(0.1))
    assert client.parameters() == {}
    with pytest.warns(ps.WarmStartWarning, match="'wide'.*warm_start=True") as created:
        Optimizer(client, model, ps.Ftrl(0.1))
    Optimizer(client, model, ps.Ftrl(0.1), on_conflict="reset")
    Optimizer(client, model, ps.Ftrl(0.1, warm_start=True), on_conflict="reset")
    with pytest.warns(ps.WarmStartWarning) as altered:
        Optimizer(client, model, ps.Ftrl(0.1), on_conflict="reset")
    assert [warning.filename for warning in (*created, *altered)] == [__file__] * 2
