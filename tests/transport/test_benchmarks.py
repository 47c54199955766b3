"""The benchmark rig's judgement: which answers it accepts, and which ratios it reports."""

import numpy as np
import pytest
import torch

from benchmarks import our_kernels, timing
from benchmarks.bag_workload import BATCHES, Bags
from benchmarks.compare import KERNELS, ratios
from benchmarks.dlrm.compare import check_losses
from benchmarks.jobs import JobError
from benchmarks.reference import BagReference, Reference, WrongAnswerError, check_dense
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


def bag_step(work, *, lr=LR, lose_push=None):
    first = torch.from_numpy(first_rows(np.arange(work.rows)))
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(first.clone(), freeze=False, mode="sum")
        for _ in work.tables
    ]
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], lr=lr)

    def step(k):
        batch = [torch.from_numpy(ids[k]) for ids in work.ids]
        sums = torch.cat([bag(ids) for bag, ids in zip(bags, batch, strict=True)], 1)
        sums.backward(torch.from_numpy(work.flat_gradient()))
        if k != lose_push:
            optimizer.step()
        optimizer.zero_grad()
        return sums.detach().numpy()

    return step


@pytest.mark.parametrize("name", ["M", "H"])
def test_the_reference_for_bags_accepts_only_the_right_answer(name, tmp_path):
    work = Bags.generate(name, quick=True)
    work.save(tmp_path / "work.npz")
    reference, step = BagReference(Bags.load(tmp_path / "work.npz")), bag_step(work)
    reference.check(step)
    reference.check(step)  # it follows the same tables through a second check
    for fault in ({"lr": 1.02 * LR}, {"lose_push": 2}):
        with pytest.raises(WrongAnswerError):
            BagReference(work).check(bag_step(work, **fault))


def test_a_rank_is_checked_against_its_own_examples():
    work = Bags.generate("H", quick=True)

    def second_half():
        step = bag_step(work)
        return lambda k: step(k)[work.batch // 2 :]

    BagReference(work).check(second_half(), rank=1, ranks=2)
    with pytest.raises(WrongAnswerError):
        BagReference(work).check(second_half(), rank=0, ranks=2)


def test_ranks_take_the_number_of_steps_that_they_agree_on():
    taken = []
    assert timing.time_passes(taken.append, 1.0, agree=lambda _: 2.5)["steps"] == 3 * BATCHES
    assert taken == 4 * list(range(BATCHES))


def test_bags_are_set_against_the_fastest_peer_and_against_the_log():
    peers = {"TorchRec": 36, "PyTorch RPC, tcp": 40, "PyTorch RPC, shm": 30}
    ours = {
        "Shardwell, shm, pool=shards": 20,
        "Shardwell, shm, pool=shards, log": 30,
        "Shardwell, tcp, pool=shards": 30,
        "Shardwell, shm": 30,
        "Shardwell, tcp": 48,
    }
    assert [(f["value"], f.get("target"), f.get("met")) for f in ratios({"M": peers | ours})] == [
        (1.5, "at least 1.5", True),
        (1.0, None, None),
        (1.2, "at least 1.3", False),
        (1.0, "at least 1", True),
        (0.75, None, None),
        (1.5, "at most 1.25", False),
    ]


def test_the_dense_step_has_a_target_with_the_log():
    (found,) = ratios({"dense": {"PyTorch RPC, tcp": 11, "Shardwell, tcp, log": 10}})
    assert (found["target"], found["met"]) == ("at least 1.2", False)


@pytest.mark.parametrize("loss", [0.601, np.nan])
def test_models_whose_losses_differ_are_refused(loss):
    samples = {"one": [{"losses": [0.7, 0.6]}], "other": [{"losses": [0.7, 0.600001]}]}
    check_losses(samples)
    with pytest.raises(JobError):
        check_losses(samples | {"wrong": [{"losses": [0.7, loss]}]})


def test_our_kernels_are_measured_and_right(tmp_path):
    """That rig reaches into the client and the shard, so it breaks when they change."""
    WORK._replace(seconds=0.0).save(tmp_path / "work.npz")
    for samples in our_kernels.measure(tmp_path / "work.npz").values():
        assert set(samples) == set(KERNELS)
        assert all(sample["error"] < 1e-5 for sample in samples.values())
