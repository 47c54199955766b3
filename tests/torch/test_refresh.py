"""Models that are bound to a model server, and `bind(..., refresh=)`."""

import copy
import inspect
import io
import threading

import pytest
import torch
from torch import nn

import ps
from ps.torch import Embedding, Optimizer, bind, binding, convert, materialize, refreshing
from tests.cluster.support import in_thread, wait_until
from tests.serving.support import QUICK, catch_up, follow, reader_of
from tests.torch.test_saving import Job
from tests.torch.twins import DeepFM, Normed, batch, on_servers, scores, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def trained(client, model):
    optimizer = Optimizer(client, model, ps.Adagrad(0.1))
    train(model, optimizer, 2)
    return lambda: (train(model, optimizer, 2), scores(model))[1]


@pytest.fixture
def reader(cluster):
    with cluster.connect(token=cluster.read_token) as reader:
        yield reader


def test_a_model_on_a_follower_scores_as_the_trainer_does(cluster, trained):
    with follow(cluster) as server, reader_of(server) as reader:
        fresh = bind(reader, on_servers(DeepFM()), refresh=0)
        stale = bind(reader, on_servers(DeepFM()))
        for _ in range(2):
            expected = trained()
            catch_up(server)
            assert torch.equal(scores(fresh), expected) and not torch.equal(scores(stale), expected)
        assert torch.allclose(scores(materialize(fresh, reader)), expected, atol=1e-6)


def test_the_layers_are_pulled_only_when_they_are_due(reader, trained, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(refreshing, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    served = bind(reader, on_servers(DeepFM()), refresh=10)
    expected, now[0] = trained(), 9.9
    assert not torch.equal(scores(served), expected)
    now[0] = 10.0
    with torch.inference_mode():
        assert torch.equal(served.forward(*batch(99)[:2]), expected)
    now[0] = 100.0
    with pytest.warns(RuntimeWarning, match="did not come through the bound model's forward"):
        served.deep(torch.tensor([1]))
    bind(reader, served)
    assert "forward" not in vars(served) and not torch.equal(trained(), scores(served))
    served.deep(torch.tensor([1]))


class Paused(nn.Module):
    """It reads its one weight before and after a pause."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, pause=lambda: None):
        return self.weight.item(), (pause(), self.weight.item())[1]


def test_the_layers_never_change_during_a_pass(client, reader):
    client.create_parameter("weight", 1.0, optimizer=None)
    model, inside, go = bind(reader, Paused(), refresh=0), threading.Event(), threading.Event()
    slow = in_thread(model, lambda: (inside.set(), go.wait(30)))
    assert inside.wait(30)
    client.assign("weight", None, 2.0)
    other = in_thread(model)
    wait_until(model.forward._passes._turnstile.locked)
    go.set()
    assert (slow.result(30), other.result(30)) == ((1, 1), (2, 2))
    assert model(lambda: (client.assign("weight", None, 3.0), model())) == (2, 2)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model(interrupt)
    assert in_thread(model).result(30) == model() == (3, 3)


def test_no_pass_mixes_two_checkpoints(client, tmp_path):
    job = Job(client)  # Its layers and their statistics are only in the checkpoint's attachment.
    first = job.train(range(2))
    job.save(tmp_path / "1")
    with ps.serve(tmp_path, interval=QUICK) as server, reader_of(server) as own:
        served = bind(own, convert(Normed()), refresh=1e6)
        assert torch.equal(scores(served), first)
        second = job.train(range(2, 5))
        job.save(tmp_path / "2")
        wait_until(lambda: server.status()["loads"] == 2)
        assert torch.equal(scores(served), second)


def test_a_rollback_of_a_cluster_brings_its_layers_at_once(client, reader, trained, tmp_path):
    expected = trained()
    client.save(tmp_path)
    trained()
    served = bind(reader, on_servers(DeepFM()), refresh=1e6)
    client.restore(tmp_path)
    assert torch.equal(scores(served), expected)


def test_it_can_be_copied_pickled_compiled_and_inspected(client, reader, trained, tmp_path):
    served = bind(reader, on_servers(DeepFM()), refresh=0)
    assert [*inspect.signature(served.forward).parameters] == ["ids", "tags"]
    other, compiled = copy.deepcopy(served), torch.compile(served, backend="eager")
    for _ in range(2):
        expected = trained()
        assert torch.equal(scores(other), expected) and not torch.equal(served.bias, other.bias)
        assert torch.equal(scores(compiled), expected)
    torch.save(served, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.forward.__self__ is loaded
    client.save(tmp_path)
    assert torch.equal(scores(bind(ps.load(tmp_path), loaded, refresh=0)), expected)


def test_it_ends_when_an_optimizer_of_another_client_takes_the_model(cluster, reader, trained):
    served = bind(reader, on_servers(DeepFM()), refresh=0)
    with cluster.connect(namespace="other") as other:
        train(served, Optimizer(other, served, ps.Sgd(0.5)), 2)
        scores(served)
        assert served.bias.item() == other.pull("bias") != reader.pull("bias")


def test_it_says_what_it_cannot_refresh(client):
    model = nn.Sequential(Embedding("t", 2), nn.Linear(2, 1))
    optimizer = Optimizer(client, model, ps.Sgd(0.1), dense=False)
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    with pytest.warns(RuntimeWarning, match=r"refresh= cannot keep '1\.weight' fresh"):
        bind(client, model, refresh=1)
    for bad in (-1, float("nan"), "1", True):
        with pytest.raises(ps.InvalidError, match="refresh must be"):
            bind(client, model, refresh=bad)


def test_a_checkpoint_that_comes_during_a_bind_is_not_missed(client, tmp_path, monkeypatch):
    job, load_entries, expected = Job(client), binding.load_entries, []
    job.train(range(2))
    job.save(tmp_path / "1")
    with ps.serve(tmp_path, interval=QUICK) as server, reader_of(server) as own:

        def load_and_swap(*arguments):
            if not expected:
                expected.append(job.train(range(2, 5)))
                job.save(tmp_path / "2")
                wait_until(lambda: server.status()["loads"] == 2)
                own.pull("deep", [0])  # Another thread's pull finds out.
            load_entries(*arguments)

        monkeypatch.setattr(binding, "load_entries", load_and_swap)
        assert torch.equal(scores(bind(own, convert(Normed()), refresh=1e6)), expected[0])


def test_a_server_of_an_average_gives_the_layers_average_too(client, model, tmp_path):
    train(model, Optimizer(client, model, ps.Sgd(0.5, ema=ps.Ema(0.5))), 3)
    with torch.no_grad():
        model.bias.add_(1)  # The checkpoint now keeps the worker's own value too.
    ps.torch.save(client, model, tmp_path)
    expected = scores(bind(ps.load(tmp_path), on_servers(DeepFM()), source="ema"))
    with ps.serve(tmp_path, source="ema") as server, reader_of(server) as own:
        assert torch.equal(scores(bind(own, on_servers(DeepFM()))), expected)


def test_it_leaves_a_model_in_training_to_its_optimizer(client, model, trained):
    bind(client, model, refresh=0)
    (model(*batch(1)[:2]) + model(*batch(2)[:2])).sum().backward()
    assert torch.equal(trained(), scores(bind(client, on_servers(DeepFM()))))


def test_a_hook_that_would_see_old_layers_is_refused(client):
    model = Paused()
    model.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ps.InvalidError, match=r"bind nn\.Sequential\(model\)"):
        bind(client, model, refresh=1)
