"""The backends and optimizers that the conformance tests run over."""

import functools

import numpy as np
import pytest

from ps.errors import DeviceError
from ps.kernels.devices import open_backend
from ps.optim import Adagrad, Adam, DecayAdagrad, Ftrl, Lars, Sgd, Storm
from tests.kernels.emulator import emulated_gpu

COMPILED = ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES = ["numpy", *COMPILED]
WIDTHS = [1, 7, 64, 1000]

# Between them, every rule.
OPTIMIZERS = {
    "sgd": Sgd(0.1),
    "sgd-lars": Sgd(0.1, lars=0.5),
    "momentum": Sgd(0.1, momentum=0.9),
    "momentum-lars": Sgd(0.1, momentum=0.9, lars=Lars(trust=0.3, lr_min=0.2, lr_max=0.4)),
    "nesterov": Sgd(0.1, momentum=0.9, nesterov=True, fold_rate=True),
    "nesterov-lars": Sgd(0.1, momentum=0.9, nesterov=True, lars=0),
    "adagrad": Adagrad(0.1, weight_decay=0.1),
    "adagrad-lars": Adagrad(0.1, lars=0.1),
    "rowwise-adagrad": Adagrad(0.1, rowwise=True, weight_decay=0.1),
    "rowwise-adagrad-lars": Adagrad(0.1, rowwise=True, lars=0.1),
    "ftrl": Ftrl(0.5, beta=0.5, l1=0.7, l2=0.2),
    "adam": Adam(0.1),
    "rowwise-adam": Adam(0.1, rowwise=True),
    "storm": Storm(0.4),
    "storm-lars": Storm(0.4, lars=0.5),
    "decay-adagrad": DecayAdagrad(0.1, beta1=0.8, weight_decay=0.1),
}
DENSE = [name for name, optimizer in OPTIMIZERS.items() if optimizer.refusal(False) is None]


@functools.cache
def backend_for(device):
    if device == "emulated":
        with emulated_gpu():
            return open_backend("cuda")
    try:
        return open_backend(device)
    except DeviceError as error:
        pytest.skip(str(error))


def filled(backend, optimizer, weights, dtype="float32", table=True):
    """Rows that hold `weights`, with the optimizer's state at 0."""
    count, width = weights.shape
    state = optimizer.state(width, table)
    rows = backend.rows({"w": width, **state}, dtype)
    rows.resize(count)
    rows.write("w", slice(0, count), weights)
    for column in state:
        rows.write(column, slice(0, count), 0.0)
    return rows


def bits(rows):
    everything = slice(0, rows.capacity)
    return {column: rows.read(column, everything).tobytes() for column in rows.columns}


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)
