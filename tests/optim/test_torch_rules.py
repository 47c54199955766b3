"""With our defaults, the numbers are those of torch.optim."""

import functools

import numpy as np
import pytest
import torch

from ps.optim import Adagrad, Adam, AdamW, Sgd
from tests.kernels.backends import DEVICES, normal
from tests.optim.parameter import Parameter

optim = torch.optim
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

PAIRS = {
    "sgd": (Sgd(), optim.SGD, {}, False),
    "sgd-sparse": (Sgd(0.1), optim.SGD, {"lr": 0.1}, True),
    "momentum": (Sgd(0.1, momentum=0.9), optim.SGD, {"lr": 0.1, "momentum": 0.9}, False),
    "nesterov": (
        Sgd(0.1, momentum=0.9, nesterov=True),
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "nesterov": True},
        False,
    ),
    "adagrad": (Adagrad(), optim.Adagrad, {}, False),
    "adagrad-decay": (Adagrad(weight_decay=0.3), optim.Adagrad, {"weight_decay": 0.3}, False),
    "adagrad-sparse": (Adagrad(), optim.Adagrad, {}, True),
    "adam": (Adam(), optim.Adam, {}, False),
    "adam-epsilon": (Adam(0.1, epsilon=0.1), optim.Adam, {"lr": 0.1, "eps": 0.1}, False),
    "sparse-adam": (Adam(), optim.SparseAdam, {}, True),
    "sparse-epsilon": (Adam(0.1, epsilon=0.1), optim.SparseAdam, {"lr": 0.1, "eps": 0.1}, True),
    "sgd-decay": (Sgd(0.1, weight_decay=0.3), optim.SGD, {"lr": 0.1, "weight_decay": 0.3}, False),
    "momentum-decay": (
        Sgd(0.1, momentum=0.9, weight_decay=0.3),
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.3},
        False,
    ),
    "adam-decay": (Adam(weight_decay=0.3), optim.Adam, {"weight_decay": 0.3}, False),
    "adamw": (AdamW(), optim.AdamW, {}, False),
    "adamw-decay": (
        AdamW(0.1, weight_decay=0.3),
        optim.AdamW,
        {"lr": 0.1, "weight_decay": 0.3},
        False,
    ),
    "accumulator": (
        Adagrad(initial_accumulator=2),
        optim.Adagrad,
        {"initial_accumulator_value": 2},
        False,
    ),
    "accumulator-sparse": (
        Adagrad(initial_accumulator=2),
        optim.Adagrad,
        {"initial_accumulator_value": 2},
        True,
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(13,), (13, 7)], ids=str)
@pytest.mark.parametrize("scheduled", [False, True], ids=["constant", "scheduled"])
@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_torch(device, shape, scheduled, name):
    check_against_torch(functools.partial(Parameter, device), name, shape, scheduled)


def check_against_torch(create, name, shape, scheduled):
    ours, kind, options, sparse = PAIRS[name]
    rng = np.random.default_rng(0)
    first = normal(rng, *shape)
    parameter, tensor = create(ours, first), torch.tensor(first)
    theirs = kind([tensor], **options)
    for t in range(12):
        lr = ours.lr * (t % 3) if scheduled else None
        if scheduled:
            theirs.param_groups[0]["lr"] = lr
        indices = rng.integers(0, 13, 9) if sparse else None
        values = normal(rng, 9 if sparse else 13, *shape[1:])
        if sparse:
            tensor.grad = torch.sparse_coo_tensor(indices[None], values, shape)
        else:
            tensor.grad = torch.tensor(values)
        theirs.step()
        np.testing.assert_allclose(
            parameter.push(indices, values, lr), tensor, rtol=1e-5, atol=1e-6
        )
