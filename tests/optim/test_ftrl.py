"""Ftrl with `warm_start`, which goes on from whatever weights are there."""

import dataclasses

import numpy as np
import pytest

from ps.optim import Ftrl
from tests.kernels.backends import DEVICES, normal
from tests.optim.parameter import Parameter

PENALTIES = [{}, {"beta": 0.5, "l1": 0.7, "l2": 0.2}, {"beta": 0}]


def published_update(optimizer, w, g, n, z):
    """Returns w, n and z after one step of McMahan's algorithm, in float64."""
    z = z + g - w * (np.sqrt(n + g * g) - np.sqrt(n)) / optimizer.lr
    n = n + g * g
    shrunk = np.sign(z) * np.maximum(abs(z) - optimizer.l1, 0)
    return -shrunk / ((optimizer.beta + np.sqrt(n)) / optimizer.lr + optimizer.l2), n, z


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("penalties", PENALTIES, ids=str)
def test_it_is_ftrl_from_the_z_that_gives_the_first_weights(device, penalties):
    optimizer, rng = Ftrl(0.5, warm_start=True, **penalties), np.random.default_rng(0)
    first = normal(rng, 20, 7)
    first[::2] = 0
    parameter, w, n = Parameter(device, optimizer, first), first.astype(float), 0
    z = -w * (optimizer.beta / optimizer.lr + optimizer.l2) - np.sign(w) * optimizer.l1
    for _ in range(30):
        g = normal(rng, 20, 7)
        w, n, z = published_update(optimizer, w, g.astype(float), n, z)
        found = parameter.push(np.arange(20), g)
        np.testing.assert_allclose(found, w, rtol=1e-5, atol=1e-6)
        assert ((found == 0) == (w == 0)).all()
    np.testing.assert_allclose(parameter.read("z"), z, rtol=1e-5, atol=1e-5)
    assert (w == 0).any() == bool(optimizer.l1)


@pytest.mark.parametrize("penalties", PENALTIES, ids=str)
def test_from_zero_it_follows_plain_ftrl(penalties):
    rng, zeros = np.random.default_rng(0), np.zeros((20, 7), np.float32)
    plain = Parameter("numpy", Ftrl(0.1, **penalties), zeros)
    warm = Parameter("numpy", Ftrl(0.1, warm_start=True, **penalties), zeros)
    for _ in range(200):
        g = normal(rng, 20, 7)
        np.testing.assert_allclose(warm.push(None, g), plain.push(None, g), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("penalties", [*PENALTIES, {"l1": 1000}], ids=str)
def test_a_gradient_of_zero_moves_no_weight(device, penalties):
    first = np.array([[0.5, -0.5, 1e-12, -1e-12, 0, 3e4, -7]], np.float32)
    parameter = Parameter(device, Ftrl(warm_start=True, **penalties), first)
    assert parameter.push(None, np.zeros_like(first)).tolist() == first.tolist()


@pytest.mark.parametrize("change", [{"lr": 0.01}, {"beta": 9}, {"l1": 0}, {"l1": 5}, {"l2": 9}])
def test_other_settings_make_no_weight_jump(change):
    optimizer = Ftrl(0.5, l1=0.7, warm_start=True)
    g = normal(np.random.default_rng(0), 9, 7)
    parameter = Parameter("numpy", dataclasses.replace(optimizer, warm_start=False), 0 * g)
    trained = parameter.push(None, g)
    parameter.optimizer = dataclasses.replace(optimizer, **change)
    assert parameter.push(None, 0 * g).tolist() == trained.tolist()


def test_only_plain_ftrl_rebuilds_weights():
    assert Ftrl().rebuilds_weights
    assert not Ftrl(0).rebuilds_weights and not Ftrl(warm_start=True).rebuilds_weights
