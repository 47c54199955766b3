"""The benchmark rig's judgement: which answers it accepts, and which ratios it reports."""

import numpy as np
import pytest
import torch

from benchmarks import our_kernels
from benchmarks.compare import KERNELS, ratios
from benchmarks.reference import Reference, WrongAnswerError, check_dense
from benchmarks.workload import LR, Workload, first_rows

WORK = Workload.generate(quick=True)


def torch_step(optimizer_class, *, lr=LR, lose_push=None):
    first = torch.from_numpy(first_rows(np.arange(WORK.rows)))
    table = torch.nn.Embedding.from_pretrained(first, freeze=False, sparse=True)
    optimizer = optimizer_class([table.weight], lr=lr)

    def step(k):
        rows = table(torch.from_numpy(WORK.ids[k]))
        rows.backward(torch.from_numpy(WORK.gradient))
        if k != lose_push:
            optimizer.step()
        optimizer.zero_grad()
        return rows.detach().numpy()

    return step


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("rule", "optimizer"), [("adagrad", torch.optim.Adagrad), ("adam", torch.optim.SparseAdam)]
)
def test_the_reference_accepts_only_the_right_answer(rule, optimizer):
    assert Reference(WORK, rule).check(torch_step(optimizer)) < 1e-5
    for fault in ({"lr": 1.02 * LR}, {"lose_push": 2}):
        with pytest.raises(WrongAnswerError):
            Reference(WORK, rule).check(torch_step(optimizer, **fault))


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_dense_step_that_does_nothing_is_refused(value):
    with pytest.raises(WrongAnswerError):
        check_dense(lambda: np.full_like(WORK.dense, value), WORK.dense)


def test_ratios_are_against_the_fastest_peer_on_the_same_path():
    peers = {"PyTorch RPC, tcp": 12, "MXNet, tcp": 10, "TensorFlow, tcp": 20, "PyTorch RPC, shm": 6}
    ours = {"Shardwell, tcp": 5, "Shardwell, tcp, log": 8, "Shardwell, shm": 2}
    found = ratios({"W": peers | ours, "26 tables": {"Shardwell, tcp": 7}})
    assert [(each["value"], each.get("met")) for each in found] == [
        (2.0, False),
        (1.25, None),
        (3.0, True),
        (1.4, False),
    ]
    assert found[0]["name"] == "W over TCP, against MXNet, tcp"


def test_our_kernels_are_measured_and_right(tmp_path):
    """That rig reaches into the client and the shard, so it breaks when they change."""
    WORK._replace(seconds=0.0).save(tmp_path / "work.npz")
    for samples in our_kernels.measure(tmp_path / "work.npz").values():
        assert set(samples) == set(KERNELS)
        assert all(sample["error"] < 1e-5 for sample in samples.values())
