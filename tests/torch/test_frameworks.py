"""Lightning and Accelerate, against the same runs with stock tables."""

import copy
import importlib
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import ps
from ps.torch import Optimizer, convert
from ps.torch.lightning import CheckpointIO, shards_of
from tests.local import LocalCluster
from tests.torch.twins import Normed, batch, loss_of, scores

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DATA = DataLoader([batch(step) for step in range(6)], batch_size=None)


class Lightning:
    """Makes modules and trainers of one of Lightning's two packages."""

    def __init__(self, package, folder):
        self.pl, self.folder = importlib.import_module(package), folder

    def module(self, client=None, seed=0):
        class Module(self.pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.lr, self.net = 0.5, Normed()

            def training_step(self, parts):
                return loss_of(self.net, *parts)

            def test_step(self, parts):
                self.log("loss", loss_of(self.net, *parts))

            def configure_optimizers(self):
                if client is None:
                    optimizer = torch.optim.SGD(self.parameters(), self.lr)
                else:
                    optimizer = Optimizer(client, self, ps.Sgd(self.lr))
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

        torch.manual_seed(seed)
        return Module() if client is None else convert(Module())

    def trainer(self, client=None, plugins=(), **options):
        return self.pl.Trainer(
            **{"enable_checkpointing": "callbacks" in options, "max_epochs": 3} | options,
            plugins=[*plugins, *([] if client is None else [CheckpointIO(client)])],
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            default_root_dir=self.folder,
        )


@pytest.fixture
def pl(tmp_path, request):
    return Lightning(getattr(request, "param", "lightning.pytorch"), tmp_path)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_lightning_clips_the_tables(pl, client, precision, algorithm):
    modules = pl.module(client), pl.module()
    for module, one in zip(modules, (client, None), strict=True):
        options = {"precision": precision}
        if precision == "scaled":
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
            options = {"plugins": [pl.pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}
        clip = {"gradient_clip_val": 0.004, "gradient_clip_algorithm": algorithm}
        pl.trainer(one, accumulate_grad_batches=2, **clip, **options).fit(module, DATA)
    assert 0 < client.state("net.deep")["step"] < (9 if precision == "scaled" else 10)
    rows = modules[0].net.deep(torch.arange(60))
    torch.testing.assert_close(rows, modules[1].net.deep.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_resumes_and_tests_from_its_checkpoints(pl, client, tmp_path, precision):
    keep = pl.pl.callbacks.ModelCheckpoint(monitor="step", mode="min", save_last=True)
    whole = pl.module(client)
    trainer = pl.trainer(client, callbacks=[keep], precision=precision)
    trainer.fit(whole, DATA)
    trainer.save_checkpoint(keep.last_model_path)
    final, first = scores(whole.net), keep.best_model_path
    files = sorted(path.name.partition(".shards-")[0] for path in Path(keep.dirpath).iterdir())
    assert files == [Path(first).name] * 2 + ["last.ckpt"] * 2

    with LocalCluster(1) as cluster, cluster.connect() as other:
        tested = pl.module(other, seed=1)
        pl.trainer(other).test(tested, DATA, ckpt_path=first, verbose=False)
        served = pl.module(other, seed=2)
        served.load_state_dict(torch.load(first)["state_dict"])
        ps.torch.bind(ps.load(shards_of(first)), served)
        assert torch.equal(scores(served.net), scores(tested.net))
        assert other.state("net.deep")["step"] == 6
        pl.trainer(other).test(served, DATA, ckpt_path=keep.last_model_path, verbose=False)
        assert torch.equal(scores(served.net), final)
        for one, module in [(other, pl.module(other, seed=3)), (client, whole)]:
            pl.trainer(one, precision=precision).fit(module, DATA, ckpt_path=first)
            assert torch.equal(scores(module.net), final)


@pytest.mark.parametrize("pl", ["lightning.pytorch", "pytorch_lightning"], indirect=True)
def test_lightnings_search_for_a_rate_leaves_no_trace(pl, client, tmp_path):
    modules = pl.module(client), pl.module()
    for module, one in zip(modules, (client, None), strict=True):
        trainer = pl.trainer(one, max_epochs=5)
        pl.pl.tuner.Tuner(trainer).lr_find(module, DATA, num_training=25)
        assert one is None or one.state("net.deep")["step"] == 0
        trainer.fit(module, DATA)
    assert modules[0].lr == modules[1].lr != 0.5
    torch.testing.assert_close(*(scores(one.net) for one in modules), atol=1e-4, rtol=0)
    assert not list(tmp_path.iterdir())


def test_lightnings_stand_ins_for_two_optimizers_spare_the_tables(pl, client):
    module, twin = pl.module(client), pl.module()

    def training_step(parts):
        module.manual_backward(loss_of(module.net, *parts))
        for optimizer in module.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    module.automatic_optimization, module.training_step = False, training_step
    module.configure_optimizers = lambda: [
        torch.optim.SGD(module.parameters(), 0.5),
        Optimizer(client, module, ps.Sgd(0.5), dense=False),
    ]
    for one in (module, twin):
        pl.trainer(max_epochs=1).fit(one, DATA)
    torch.testing.assert_close(scores(module.net), scores(twin.net))


def test_lightning_without_the_plugin_warns_of_half_a_model(pl, client, tmp_path):
    module, trainer = pl.module(client), pl.trainer(max_epochs=1)
    trainer.fit(module, DATA)
    trainer.save_checkpoint(tmp_path / "early.ckpt")
    pl.trainer(max_epochs=1).fit(module, DATA)
    with pytest.warns(RuntimeWarning, match=r"ps\.torch\.lightning"):
        pl.trainer().test(module, DATA, ckpt_path=tmp_path / "early.ckpt", verbose=False)
    with pytest.raises(ps.NotFoundError, match="no rows"):
        shards_of(tmp_path / "early.ckpt")


@pytest.mark.parametrize("registered", [False, True])
def test_accelerate_saves_and_loads_its_state(client, tmp_path, registered):
    from accelerate import Accelerator

    def run(net, optimizer):
        for parts in DATA:
            accelerator.backward(loss_of(net, *parts))
            accelerator.clip_grad_norm_(net.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
        return scores(net)

    accelerator, twin = Accelerator(cpu=True), Normed()
    model = convert(copy.deepcopy(twin))
    ours = accelerator.prepare(model, Optimizer(client, model, ps.Sgd(0.5)))
    if registered:
        ps.torch.accelerate.register(accelerator, client)
    torch.testing.assert_close(run(*ours), run(twin, torch.optim.SGD(twin.parameters(), 0.5)))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    later = run(*ours)
    if registered:
        accelerator.load_state(tmp_path)
        assert torch.equal(run(*ours), later)
    else:
        with pytest.warns(RuntimeWarning, match=r"ps\.torch\.accelerate"):
            accelerator.load_state(tmp_path)
