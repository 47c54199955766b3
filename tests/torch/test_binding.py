"""Binding a model to a client or a saved model, and prefetching its rows."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ps
from ps.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, bind
from tests.torch.twins import DeepFM, batch, loss_of, on_servers, requests, train

INPUTS = batch(99)[:2]


@pytest.fixture
def trained(client):
    model = on_servers(DeepFM())
    optimizer = Optimizer(client, model, ps.Adagrad(0.1))
    train(model, optimizer, 3)
    return model, optimizer


def test_evaluation_needs_no_optimizer_and_changes_nothing(client, trained):
    before = client.status()["parameters"]
    fresh = bind(client, on_servers(DeepFM()))
    assert torch.equal(fresh(*INPUTS), trained[0](*INPUTS))
    assert not fresh.deep(torch.tensor([12345])).requires_grad
    assert client.status()["parameters"] == before


def test_a_saved_model_needs_no_cluster(client, trained, tmp_path):
    client.save(tmp_path / "saved")
    fresh = bind(ps.load(tmp_path / "saved"), on_servers(DeepFM()))
    fresh.deep.prefetch(INPUTS[0])
    assert torch.equal(fresh(*INPUTS), trained[0](*INPUTS))
    with pytest.raises(ps.InvalidError, match="needs a client"):
        Optimizer(ps.load(tmp_path / "saved"), fresh, ps.Sgd())


def test_the_average_can_be_evaluated(client):
    model = nn.Sequential(Embedding("t", 1, init=ps.Constant(1.0)), nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[1].weight)
    optimizer = Optimizer(client, model, ps.Sgd(0.5, ema=ps.Ema(0.5)))
    for _ in range(2):  # Both factors go 1, 0.5, 0.25.
        optimizer.zero_grad()
        model(torch.tensor(0)).backward()
        optimizer.step()
    assert bind(client, copy.deepcopy(model), source="ema")(torch.tensor(0)) == 0.375**2
    assert model(torch.tensor(0)) == 0.25**2


def test_binding_the_model_in_training_keeps_it_training(client, trained, tmp_path):
    model, optimizer = trained
    train(bind(client, model), optimizer, 1)
    assert client.state("deep", [0])["step"] == 4
    client.save(tmp_path / "saved")
    bind(ps.load(tmp_path / "saved"), model)
    with pytest.raises(ps.InvalidError, match="bound elsewhere"):
        optimizer.step()


def test_another_model_is_refused(client, trained):
    with pytest.raises(ps.NotFoundError, match="no table 'other'"):
        bind(client, Embedding("other", 2))
    with pytest.raises(ps.ConflictError, match="dim 8"):
        bind(client, Embedding("deep", 2))
    with pytest.raises(ps.NotFoundError, match=r"'0\.weight'"):
        bind(client, DeepFM().mlp)
    wider = on_servers(DeepFM())
    wider.mlp[2] = nn.Linear(16, 2)
    with pytest.raises(ps.ConflictError, match=r"mlp\.2\.weight"):
        bind(client, wider)


def test_a_copy_reads_the_same_rows_and_trains_nothing(client, trained):
    model, optimizer = trained
    optimizer.zero_grad()
    other = copy.deepcopy(model)
    expected = model(*INPUTS)
    loss_of(other, *batch(0)).backward()
    optimizer.step()
    assert torch.equal(model(*INPUTS), expected)
    assert torch.equal(other(*INPUTS), expected)


def test_a_pickle_holds_no_connection(cluster, client, trained):
    file = io.BytesIO()
    torch.save(trained[0], file)
    assert cluster.token.encode() not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(ps.InvalidError, match="not bound"):
        loaded(*INPUTS)
    assert torch.equal(bind(client, loaded)(*INPUTS), trained[0](*INPUTS))
    loaded.load_state_dict(trained[0].state_dict())


def test_threads_evaluate_one_model(trained):
    model = trained[0]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda step: model(*batch(step)[:2]), range(24)))
    assert all(torch.equal(out, model(*batch(step)[:2])) for step, out in enumerate(outputs))


class TestPrefetch:
    """Row 0 is the number of steps taken, so its value shows how stale a read is."""

    ids = torch.tensor([[0]])

    @pytest.fixture(params=["embedding", "bag", "collection"])
    def counter(self, request, client):
        kind = Embedding if request.param == "embedding" else EmbeddingBag
        table = kind("t", 1, init=ps.Zeros())
        whole = request.param == "collection"
        module = EmbeddingBagCollection({"a": table, "b": table}) if whole else table
        optimizer = Optimizer(client, module, ps.Sgd(1.0))
        given = {"a": self.ids + 1, "b": self.ids} if whole else self.ids

        def read_and_step():
            output = module(given)["b"] if whole else module(given)
            optimizer.zero_grad()
            (-output).sum().backward()
            optimizer.step()
            return output.item()

        return lambda **options: module.prefetch(given, **options), read_and_step, optimizer

    def test_rows_fetched_ahead_miss_one_step(self, counter):
        prefetch, read_and_step, _ = counter
        prefetch()
        seen = []
        for _ in range(4):
            prefetch()
            seen.append(read_and_step())
        assert seen == [0, 0, 1, 2]

    def test_rows_fetched_with_the_step_miss_none(self, counter):
        prefetch, read_and_step, _ = counter
        seen = []
        for _ in range(4):
            prefetch(with_step=True)
            seen.append(read_and_step())
        assert seen == [0, 1, 2, 3]

    def test_a_prefetched_forward_pass_makes_no_request(self, client):
        table = Embedding("t", 2)
        optimizer = Optimizer(client, table, ps.Sgd(1.0))
        table.prefetch(torch.arange(50), with_step=True)
        table.prefetch(torch.arange(60))
        optimizer.step()
        before = requests(client)
        assert torch.equal(table(torch.arange(50)), table(torch.arange(60))[:50])
        assert (requests(client) == before).all()

    def test_rows_that_missed_two_steps_are_fetched_again(self, client):
        table = Embedding("t", 1, init=ps.Zeros())
        optimizer = Optimizer(client, table, ps.Sgd(1.0))
        table.prefetch(self.ids)
        table.prefetch(self.ids, with_step=True)
        (-table(torch.tensor([0, 1]))).sum().backward()
        optimizer.step()
        optimizer.step()
        assert table(self.ids).item() == 2


def test_a_model_made_in_inference_mode_can_be_bound(client):
    trained = torch.nn.Linear(3, 2)
    Optimizer(client, trained, ps.Sgd(0.1))
    with torch.inference_mode():
        assert torch.equal(bind(client, torch.nn.Linear(3, 2)).weight, trained.weight)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_missing_running_statistics_are_reported(client):
    trained, served = (torch.nn.Sequential(torch.nn.BatchNorm1d(2)) for _ in range(2))
    Optimizer(client, trained, ps.Sgd(0.1))
    trained(torch.randn(4, 2))
    with pytest.warns(RuntimeWarning, match="'0' has no running statistics"):
        bind(client, served)
    served.load_state_dict(trained.state_dict())
    bind(client, served)
    bind(client, torch.nn.Sequential(torch.nn.BatchNorm1d(2, track_running_stats=False)))


@pytest.mark.parametrize("copies", [False, True])
def test_the_warning_of_layers_from_nowhere_names_the_callers_line(client, copies):
    client.create_table("t", 2, optimizer=None)
    model = nn.Sequential(Embedding("t", 2), nn.Linear(2, 1))
    for parameter in model[1].parameters():
        nn.init.ones_(parameter)  # They no longer look new, so nothing is raised.
    with pytest.warns(RuntimeWarning, match="is not stored with the rows") as caught:
        ps.torch.materialize(model, client) if copies else bind(client, model)
    assert [warning.filename for warning in caught] == [__file__]
