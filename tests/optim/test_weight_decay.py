"""Weight decay and Adagrad's initial accumulator on slices, and together with other settings."""

import dataclasses

import numpy as np
import pytest
import torch

from ps.optim import Adagrad, Adam, AdamW, Lars, Sgd
from tests.kernels.backends import DEVICES, normal
from tests.optim.parameter import Parameter

optim = torch.optim
DECAY = {"weight_decay": 0.3}
PAIRS = {
    "sgd": (Sgd(0.1, **DECAY), optim.SGD, DECAY),
    "sgd-unmerged": (Sgd(0.1, dedup=None, **DECAY), optim.SGD, DECAY),
    "nesterov": (
        Sgd(0.1, momentum=0.9, nesterov=True, **DECAY),
        optim.SGD,
        DECAY | {"momentum": 0.9, "nesterov": True},
    ),
    "folded": (
        Sgd(0.1, momentum=0.9, fold_rate=True, **DECAY),
        optim.SGD,
        DECAY | {"momentum": 0.9},
    ),
    "adam": (Adam(0.1, epsilon=0.01, **DECAY), optim.Adam, DECAY),
    "adamw": (AdamW(0.1, epsilon=0.01, **DECAY), optim.AdamW, DECAY),
    "rowwise-adam": (Adam(0.1, rowwise=True, **DECAY), optim.Adam, DECAY),
    "rowwise-adamw": (AdamW(0.1, rowwise=True, **DECAY), optim.AdamW, DECAY),
    "rowwise-adagrad": (
        Adagrad(0.1, rowwise=True, initial_accumulator=2, **DECAY),
        optim.Adagrad,
        DECAY | {"initial_accumulator_value": 2},
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PAIRS)
def test_a_slice_is_torchs_update_of_each_listed_row(device, name):
    """PyTorch refuses to decay a sparse gradient, so each row is a tensor of its own there."""
    ours, kind, options = PAIRS[name]
    rng = np.random.default_rng(0)
    # A row-wise rule is PyTorch's only where a row has one number.
    first = normal(rng, 9, 1 if name.startswith("rowwise") else 7)
    parameter, rows = Parameter(device, ours, first), [torch.tensor(row) for row in first]
    theirs = kind(rows, lr=0.1, **options)
    for t in range(1, 9):
        indices, values = rng.integers(0, 8, 6), normal(rng, 6, first.shape[1])
        updates = list(zip(indices, values, strict=True))
        if ours.dedup:
            updates = [(index, values[indices == index].sum(0)) for index in set(indices)]
        for index, gradient in updates:
            row = rows[index]
            if isinstance(ours, Adam):
                # A row uses the parameter's step number, and SparseAdam's place for epsilon.
                moments = {"exp_avg": torch.zeros_like(row), "exp_avg_sq": torch.zeros_like(row)}
                theirs.state[row] = moments | theirs.state[row] | {"step": torch.tensor(t - 1.0)}
                theirs.param_groups[0]["eps"] = ours.epsilon / (1 - ours.beta2**t) ** 0.5
            theirs.zero_grad()
            row.grad = torch.tensor(gradient)
            theirs.step()
        weights = parameter.push(indices, values)
        np.testing.assert_allclose(weights, torch.stack(rows), rtol=1e-5, atol=1e-6)
    assert weights[8].tobytes() == first[8].tobytes()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "slices"])
@pytest.mark.parametrize("fold_rate", [False, True])
def test_lars_with_the_same_decay_is_the_papers_algorithm(sparse, fold_rate):
    lars = Lars(trust=0.2, weight_decay=0.3)
    optimizer = Sgd(0.5, momentum=0.9, fold_rate=fold_rate, lars=lars, weight_decay=0.3)
    rng = np.random.default_rng(0)
    first = normal(rng, 5, 7)
    parameter, w, m = Parameter("numpy", optimizer, first), first.astype(float), 0
    for lr in (0.5, 0.25, 1.0, 0.125):
        g = normal(rng, 5, 7)
        size, slope = (np.linalg.norm(x, axis=1 if sparse else None, keepdims=True) for x in (w, g))
        inner, outer = (lr, 1) if fold_rate else (1, lr)
        m = 0.9 * m + inner * 0.2 * size / (slope + 0.3 * size) * (g + 0.3 * w)
        w = w - outer * m
        found = parameter.push(np.arange(5) if sparse else None, g, lr)
        np.testing.assert_allclose(found, w, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rowwise", [False, True])
def test_adamw_without_decay_runs_adams_own_rule(rowwise):
    plain = Adam(rowwise=rowwise)
    same = AdamW(**dataclasses.asdict(plain))
    assert same != plain
    assert same.step(3, sparse=True, ndim=2) == plain.step(3, sparse=True, ndim=2)
