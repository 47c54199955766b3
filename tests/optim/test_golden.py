"""The optimizers, against the numbers recorded from Caffe2."""

import numpy as np
import pytest

from ps import caffe2
from ps.optim import Lars, Sgd
from tests.kernels.backends import DEVICES
from tests.optim.golden import CASES, FOLDER, IGNORED_BETA2, POLICIES, Trajectory
from tests.optim.parameter import Parameter

each_device = pytest.mark.parametrize("device", DEVICES)


def test_the_whole_record_is_here():
    assert len(CASES) == 144
    assert len({policy["kwargs"]["policy"] for policy in POLICIES}) == 18


@each_device
@pytest.mark.filterwarnings("error", IGNORED_BETA2)
@pytest.mark.parametrize("name", CASES)
def test_trajectory(device, name):
    golden = Trajectory(name)
    parameter = Parameter(device, golden.optimizer, golden.first)
    golden.check_weights([parameter.push(*gradient) for gradient in golden.gradients()])
    golden.check_state(parameter.state(golden.sparse))


@each_device
@pytest.mark.parametrize("sparse", [False, True], ids=["whole", "row"])
def test_lars_operator(device, sparse):
    with np.load(FOLDER / "lars_op.npz") as file:
        keys = ("w", "g", "offset", "wd", "trust", "lr_min", "lr_max", "out")
        cases = list(zip(*(file[key] for key in keys), strict=True))
    for w, g, offset, wd, trust, lr_min, lr_max, out in cases:
        lars = Lars(offset, trust=trust, weight_decay=wd, lr_min=lr_min, lr_max=lr_max)
        # After one step the momentum is the scaled gradient.
        parameter = Parameter(device, Sgd(0.1, momentum=0.5, lars=lars), w[None])
        parameter.push([0] if sparse else None, g[None])
        np.testing.assert_allclose(parameter.read("m")[0], out * g, rtol=1e-5)
        if not sparse and (g.any() or offset + wd > 0):
            squares = (np.sum(x.astype(np.float64) ** 2) for x in (w, g))
            assert lars.factor(*squares) == pytest.approx(out, rel=1e-5)


@each_device
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy["name"])
def test_policy(device, policy):
    optimizer = caffe2.SgdOptimizer(policy["base_lr"], **policy["kwargs"])
    parameter = Parameter(device, optimizer, np.zeros(len(policy["t"]), np.float32))
    for index, t in enumerate(policy["t"]):
        parameter.t = t - 1
        rates = parameter.push([index], np.float32([-1]))
    np.testing.assert_allclose(rates, policy["lr"], rtol=1e-5, atol=1e-6 * policy["base_lr"])
