"""The LARS factor, for whole parameters and for rows."""

import numpy as np
import pytest

from ps.optim import Adagrad, Lars, Sgd, Storm
from tests.kernels.backends import DEVICES, normal
from tests.optim.parameter import Parameter

each_device = pytest.mark.parametrize("device", DEVICES)


@each_device
def test_a_slice_scales_each_row_by_its_own_norms_after_dedup(device):
    first = np.float32([[3, 4], [6, 8], [0, 0], [1, 1]])
    parameter = Parameter(device, Sgd(0.5, lars=0), first)
    after = parameter.push([0, 1, 2, 0], np.float32([[0.5, 0], [0, 5], [2, 2], [0.5, 0]]))
    np.testing.assert_allclose(after, [[3 - 2.5, 4], [6, 8 - 5], [-1, -1], [1, 1]], rtol=1e-6)


@each_device
@pytest.mark.parametrize(
    "optimizer",
    [
        Sgd(0.1, momentum=0.9, lars=Lars(0.1, trust=0.5, weight_decay=0.2, lr_max=0.4)),
        Sgd(0.1, momentum=0.9, nesterov=True, fold_rate=True, lars=0.3),
        Adagrad(0.1, lars=Lars(lr_min=1.0)),
        Storm(0.3, lars=0.5),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_a_row_is_scaled_as_a_dense_parameter_of_one_row_is(device, optimizer):
    rng = np.random.default_rng(0)
    first = normal(rng, 1, 40)
    dense, sliced = Parameter(device, optimizer, first), Parameter(device, optimizer, first)
    for values in normal(rng, 6, 1, 40):
        np.testing.assert_allclose(sliced.push([0], values), dense.push(None, values), atol=2e-6)


@each_device
@pytest.mark.parametrize("indices", [None, [0]])
@pytest.mark.parametrize("optimizer", [Sgd(5.0, lars=0), Storm(lars=0)], ids=["sgd", "storm"])
def test_no_gradient_and_no_offset_do_not_overflow(device, optimizer, indices):
    first = np.float32([[1, 2]])
    after = Parameter(device, optimizer, first).push(indices, np.zeros_like(first))
    np.testing.assert_array_equal(after, first)
