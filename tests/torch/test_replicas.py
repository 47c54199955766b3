"""DDP and FSDP on two real ranks, and serving what they saved where Shardwell is not."""

import os
import subprocess
import sys

import pytest
import torch

import ps
from tests.local import LocalCluster
from tests.shared import ROOT
from tests.torch.ranks import SCENARIOS
from tests.torch.twins import Normed, batch, scores

SERVER = """
import sys
sys.modules["ps"] = None  # Importing it would fail.
import onnxruntime, torch

exported = torch.export.load("model.pt2").module()
traced = torch.jit.load("model.pt")
session = onnxruntime.InferenceSession("model.onnx")
for (ids, tags), expected in torch.load("cases.pt"):
    (onnx,) = session.run(None, {"ids": ids.numpy(), "tags": tags.numpy()})
    for found in exported(ids, tags), traced(ids, tags), torch.tensor(onnx):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with LocalCluster(2) as first, LocalCluster(3) as second, open(folder / "log", "w") as log:
        common = os.environ | {
            "SHARDWELL_ADDRESS": first.address,
            "SECOND_CLUSTER": f"{second.address} {second.token}",
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, "-m", "tests.torch.ranks", folder]
        ranks = [
            subprocess.Popen(command, env=common | {"RANK": rank}, cwd=ROOT, stderr=log)
            for rank in "01"
        ]
        try:
            for rank in ranks:
                rank.wait(250)
        finally:
            for rank in ranks:
                rank.kill()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(results, name):
    assert len(list(results.glob(f"{name}/passed-*"))) == 2, (results / "log").read_text()


class Ragged(torch.nn.Module):
    """It adds what else an exporter has to take: offsets, every mode and ids of any size."""

    def __init__(self, trained):
        super().__init__()
        self.trained, self.bags = trained, torch.nn.ModuleList()

    def forward(self, ids, tags):
        offsets = torch.arange(ids.shape[0]) * 2
        pooled = [bag(ids.flatten(), offsets).sum(1) for bag in self.bags]
        return torch.stack([self.trained(ids, tags), *pooled])


def test_the_saved_model_is_served_without_shardwell(results, client, tmp_path):
    folder = results / "ddp_saves_and_loads"
    trained = ps.torch.materialize(ps.torch.convert(Normed()), ps.load(folder / "saved"))
    torch.testing.assert_close(scores(trained), torch.load(folder / "scores.pt"), atol=1e-5, rtol=0)

    extremes = torch.tensor([-(2**63), 2**63 - 1, 2**63 - 2, 2**31, -1, 7])
    model = Ragged(None)
    rows = extremes[1:], torch.randn(5, 3)
    for mode in ("sum", "mean", "max"):
        model.bags.append(ps.torch.EmbeddingBag("t", 3, mode=mode, padding_idx=-1, rows=rows))
    ps.torch.Optimizer(client, model, ps.Sgd())
    plain = ps.torch.materialize(model, client)
    plain.trained = trained.eval()

    example, size = batch(0, 4)[:2], torch.export.Dim("batch")
    exported = torch.export.export(plain, example, dynamic_shapes=[{0: size}] * 2)
    torch.export.save(exported, tmp_path / "model.pt2")
    torch.jit.trace(plain, example).save(tmp_path / "model.pt")
    torch.onnx.export(exported, f=tmp_path / "model.onnx", verbose=False)
    inputs = [batch(99)[:2], batch(1, 1)[:2], (extremes.view(2, 3), extremes[:4].view(2, 2))]
    with torch.no_grad():
        torch.save([(one, plain(*one)) for one in inputs], tmp_path / "cases.pt")
    done = subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
