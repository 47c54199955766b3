"""`ps.torch.save` and `load`, and binding to what they write."""

import copy
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import ps
from ps import limits
from ps.torch import Optimizer, bind, convert, load, save
from ps.torch.encoding import decode, encode
from tests.local import LocalCluster
from tests.shared import ROOT
from tests.torch.twins import DeepFM, Normed, batch, loss_of, scores, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Job:
    """A model with everything that has state."""

    def __init__(self, client, dense=False, model=None):
        self.client, self.model = client, convert(model or Normed())
        optimizers = [Optimizer(client, self.model, ps.Adam(0.05), dense=dense)]
        optimizers += [] if dense else [torch.optim.Adam(self.model.parameters(), 0.01)]
        schedulers = [lr_scheduler.MultiStepLR(one, [2, 5, 5], 0.5) for one in optimizers]
        self.parts = {"optimizers": optimizers, "schedulers": schedulers}

    def train(self, steps):
        for step in steps:
            loss_of(self.model, *batch(step)).backward()
            for each in (*self.parts["optimizers"], *self.parts["schedulers"]):
                each.step()
            self.model.zero_grad()
        return scores(self.model)

    def sample(self):
        """Some weights of each optimizer. Those before the batch norm vary with the processor."""
        return self.model.wide(torch.arange(60)).detach(), self.model.mlp[
            -1
        ].weight.detach().clone()

    def save(self, path, **options):
        return save(self.client, self.model, path, **self.parts, **options)

    def load(self, path):
        return load(self.client, self.model, path, **self.parts)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize("dense", [False, True])
def test_a_loaded_model_continues_bit_for_bit_also_on_a_new_cluster(client, path, dense):
    job = Job(client, dense)
    saved = job.train(range(3))
    job.save(path, extra={"epoch": 3})
    later = job.train(range(3, 8))
    loss_of(job.model, *batch(50)).backward()
    with LocalCluster(3) as cluster, cluster.connect() as other:
        for one in (job, Job(other, dense)):
            assert one.load(path) == {"epoch": 3}
            assert torch.equal(scores(one.model), saved)
            assert torch.equal(one.train(range(3, 8)), later)
    assert torch.equal(scores(bind(ps.load(path), convert(Normed()))), saved)


def test_a_large_part_travels_in_pieces_on_every_transport(cluster, transport, path, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 1000)
    with cluster.connect(transport=transport) as client:
        job = Job(client)
        saved = job.train(range(2))
        job.save(path)
        assert len(list(path.glob("*attachment*"))) > 5
        cluster.stop_coordinator()
        cluster.start_coordinator()
        served = convert(Normed())
        load(client, served, path)
        assert torch.equal(scores(served), saved)


def test_saving_again_leaves_one_checkpoint_and_an_increment_has_all_the_layers(client, tmp_path):
    job = Job(client)
    for step in range(2):
        job.train([step])
        job.save(tmp_path / "full")
    assert len(list((tmp_path / "full").glob("*attachment*"))) == 1
    saved = job.train([2])
    assert 0 < job.save(tmp_path / "changes", base=tmp_path / "full")["rows"] < 180
    job.train([3])
    job.load(tmp_path / "changes")
    assert torch.equal(scores(job.model), saved)
    with LocalCluster(1, restore=tmp_path / "changes") as cluster, cluster.connect() as other:
        assert torch.equal(
            job.model.deep(torch.arange(9)), torch.tensor(other.pull("deep", range(9)))
        )


def test_only_the_models_names_are_rolled_back_wherever_its_optimizer_began(client, path):
    client.create_parameter("other", [0.0], optimizer=ps.Sgd(1.0))
    outer = nn.ModuleDict({"inner": torch.compile(convert(DeepFM()), backend="eager")})
    inner = outer["inner"]._orig_mod
    optimizer = Optimizer(client, inner, ps.Adagrad(0.1))
    save(client, outer, path)
    losses = train(inner, optimizer, 2)
    client.push({"other": [1.0]})
    load(client, outer, path)
    assert train(inner, optimizer, 2) == losses and client.pull("other") == -1
    unwrapped = bind(ps.load(path), nn.ModuleDict({"inner": convert(DeepFM())}))
    assert loss_of(unwrapped["inner"], *batch(0)).item() == losses[0]


def test_synchronous_workers_may_each_load_at_their_own_time(cluster, path):
    def work(rank):
        job = jobs[rank]
        if rank:  # The other has staged its first push by now.
            with pytest.raises(TimeoutError):
                first.result(1.0)
        job.load(path)
        return job.train(range(3 + 10 * rank, 6 + 10 * rank))

    with (
        cluster.connect(mode="sync", rank=0, workers=2) as a,
        cluster.connect(mode="sync", rank=1, workers=2) as b,
        ThreadPoolExecutor(2) as pool,
    ):
        jobs = [Job(client, True, DeepFM()) for client in (a, b)]
        list(pool.map(Job.train, jobs, [range(3), range(10, 13)]))
        jobs[0].save(path)
        later = list(pool.map(Job.train, jobs, [range(3, 6), range(13, 16)]))
        first = pool.submit(work, 0)
        assert torch.equal(work(1), later[1]) and torch.equal(first.result(), later[0])


@pytest.mark.parametrize("rule", [ps.Sgd(0.01), ps.Adam(0.01)])
def test_an_optimizer_that_load_is_not_given_keeps_its_rule(client, cluster, path, rule):
    job = Job(client, dense=True)
    job.train(range(2))
    job.save(path)
    with cluster.connect(namespace="tuning") as other:
        model = convert(Normed())
        replaced = Optimizer(other, model, ps.Sgd(9.0))
        optimizer = Optimizer(other, model, rule, on_conflict="reset")
        declared = other.parameters()
        load(other, model, path)
        assert other.parameters() == declared and replaced is not optimizer
        assert torch.equal(scores(model), scores(job.model))


@pytest.mark.parametrize("dense", [False, True])
def test_layers_may_move_to_or_from_the_shards(client, cluster, path, dense):
    job = Job(client, not dense)
    saved = job.train(range(2))
    job.save(path)
    with cluster.connect(namespace="other") as other:
        moved = Job(other, dense)
        load(other, moved.model, path)
        for expected in (lambda: saved, lambda: moved.train([2])):
            expected = expected()
            torch.testing.assert_close(scores(ps.torch.materialize(moved.model, other)), expected)


def test_a_wrapper_for_activation_checkpointing_changes_no_key(client, path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped():
        model = DeepFM()
        model.mlp = checkpoint_wrapper(model.mlp)
        return model

    job = Job(client, model=wrapped())
    saved = job.train(range(2))
    job.save(path)
    for model in (wrapped(), DeepFM()):
        assert torch.equal(scores(bind(ps.load(path), convert(model))), saved)


def wider():
    model = Normed()
    model.mlp[-1] = nn.Linear(16, 2)
    return model


def test_a_load_that_fails_changes_nothing(client, path, tmp_path):
    job = Job(client)
    job.train(range(2))
    job.save(path)
    client.save(tmp_path / "rows")
    for name, pattern in [("layers", "*attachment*"), ("table", "chunk-*-0001-000000.*")]:
        broken = next(shutil.copytree(path, tmp_path / name).glob(pattern))
        broken.write_bytes(broken.read_bytes()[:-1] + b"?")
    job.train(range(2, 4))
    job.save(tmp_path / "now")
    sparse, dense = job.parts["optimizers"]
    short = torch.optim.Adam(job.model.mlp.parameters())
    for call, error, message in [
        (lambda: job.load(tmp_path / "none"), ps.NotFoundError, "no checkpoint"),
        (lambda: job.load(tmp_path / "rows"), ps.NotFoundError, r"client\.restore"),
        (lambda: job.load(tmp_path / "layers"), ps.StorageError, "attachment.*checksum"),
        (lambda: job.load(tmp_path / "table"), ps.StorageError, "checksum"),
        (lambda: load(client, convert(DeepFM()), path), ps.ConflictError, r"mlp\.2\.bias"),
        (lambda: load(client, convert(wider()), path), ps.ConflictError, "shape"),
        (lambda: load(client, convert(Normed(), prefix="x"), path), ps.ConflictError, "xdeep"),
        (lambda: load(client, job.model, path, optimizers=dense), ps.ConflictError, "same order"),
        (
            lambda: load(client, job.model, path, **job.parts | {"optimizers": [sparse, short]}),
            ps.ConflictError,
            "does not fit Adam",
        ),
        (lambda: load(ps.load(path), job.model, path), ps.InvalidError, "ps.torch.bind"),
    ]:
        with pytest.raises(error, match=message):
            call()
    after_failures = job.train(range(4, 7))
    job.load(tmp_path / "now")
    assert torch.equal(job.train(range(4, 7)), after_failures)


def test_a_checkpoint_that_is_replaced_while_it_loads_is_refused(client, path, monkeypatch):
    job = Job(client)
    job.save(path)
    read = client._checkpoints.attachment
    monkeypatch.setattr(client._checkpoints, "attachment", lambda p: [read(p), client.save(p)][0])
    with pytest.raises(ps.ConflictError, match="later save"):
        job.load(path)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(client, path, monkeypatch):
    with pytest.raises(ps.InvalidError, match="not bound"):
        save(client, convert(DeepFM()), path)
    with pytest.raises(ps.InvalidError, match=r"torch\.save"):
        save(client, nn.Linear(1, 1), path)
    job = Job(client)
    with pytest.raises(ps.InvalidError, match=r"\['extra'\]\[0\] is a range"):
        job.save(path, extra=[range(3)])
    with pytest.raises(ps.InvalidError, match="no state_dict"):
        save(client, job.model, path, optimizers=[ps.Sgd()])
    monkeypatch.setattr(limits, "ATTACHMENT_BYTES", 100)
    with pytest.raises(ps.LimitError, match="100"):
        job.save(path)
    assert not path.exists()


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
KEYS = st.text() | st.integers() | st.tuples(st.integers(), st.text())
TREES = st.recursive(
    LEAVES | st.text() | st.sets(KEYS) | st.lists(KEYS).map(Counter),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(TREES)
def test_plain_state_comes_back_with_its_types(tree):
    back = decode(encode({"tree": tree}), "here")["tree"]
    assert back == tree and type(back) is type(tree)


def test_tensors_and_arrays_come_back():
    grid = torch.arange(6.0).view(2, 3)
    state = {
        "views": [grid, grid.T, grid[0, 0], grid[:0]],
        "types": [grid.bfloat16(), grid > 1, grid.long(), grid * 1j, grid.to_sparse(1)],
        "numpy": [np.float32(0.5), np.arange(3)[::-1].copy()],
    }
    torch.testing.assert_close(decode(encode(state), "here"), state, atol=0, rtol=0)
    with pytest.raises(ps.StorageError, match="here"):
        decode(b"someone else's bytes", "here")


FIXTURE = ROOT / "tests/fixtures/torch-v1"


def test_the_first_format_still_loads(client):
    job = Job(client)
    assert json.loads((FIXTURE / "manifest.json").read_text())["version"] == 3
    saved, later = job.load(FIXTURE)
    torch.testing.assert_close(scores(job.model), saved)
    job.train([3])
    torch.testing.assert_close(job.sample(), later)


class TestLayersThatAreNotWithTheRows:
    @pytest.fixture
    def trained(self, client, path):
        job = Job(client, model=DeepFM())
        job.train(range(3))
        client.save(path)
        return job.model

    def test_serving_them_as_they_were_built_is_refused(self, client, trained, path):
        for source, trainable in [(client, True), (ps.load(path), False)]:
            with pytest.warns(RuntimeWarning, match="'bias' is not stored"):
                served = bind(source, convert(DeepFM()).requires_grad_(trainable))
            for _ in range(2):
                with pytest.raises(ps.InvalidError, match=r"ps\.torch\.save"):
                    scores(served)
            with pytest.raises(ps.InvalidError, match=r"ps\.torch\.save"):
                ps.torch.materialize(convert(DeepFM()), source)

    def test_they_may_come_from_elsewhere(self, trained, path):
        before, after, partly = (convert(DeepFM()) for _ in range(3))
        before.load_state_dict(trained.state_dict())
        partly.mlp.load_state_dict(trained.mlp.state_dict())
        partly.bias.data.copy_(trained.bias)
        for model in (before, copied := copy.deepcopy(trained)):
            bind(ps.load(path), model)
        for model in (after, partly):
            with pytest.warns(RuntimeWarning, match="not stored"):
                bind(ps.load(path), model)
        after.load_state_dict(trained.state_dict())
        for model in (before, after, partly, copied):
            assert torch.equal(scores(model), scores(trained))

    def test_they_may_be_new_on_purpose(self, trained, path):
        assert scores(bind(ps.load(path), convert(DeepFM()), strict=False)).isfinite().all()
        with pytest.warns(RuntimeWarning, match="not stored"):
            model = bind(ps.load(path), convert(DeepFM()))
        first, second = (train(model, torch.optim.SGD(model.parameters(), 0.1), 1) for _ in "12")
        assert second < first

    def test_later_layers_on_earlier_rows_are_reported(self, client, trained, path):
        train(trained, Optimizer(client, trained, ps.Adam(0.05), dense=False), 1)
        with pytest.warns(RuntimeWarning, match="step 4 .* at step 3"):
            bind(ps.load(path), trained)
