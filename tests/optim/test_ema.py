"""The moving averages, against their rule applied one step at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.optim import Ema, Sgd


def averaged(ema, alpha, t, average, weights):
    """The rule for one step, as it is specified."""
    if ema.end is not None and t > ema.end:
        return average
    if t <= max(ema.start, 1):
        return weights
    return alpha * average + (1 - alpha) * weights if t % ema.step == 0 else average


@st.composite
def emas(draw):
    start, alphas = draw(st.integers(0, 8)), st.sampled_from([0, 0.3, 0.9, 1])
    end = draw(st.none() | st.integers(max(start, 1), 20))
    return Ema(
        draw(alphas), teacher=draw(alphas), start=start, end=end, step=draw(st.integers(1, 5))
    )


def test_the_worked_example():
    optimizer, average, seen = Sgd(ema=Ema(0.5, start=1, step=2, end=4)), 0, []
    for t, weight in enumerate([8, 4, 2, 2, 0, 0], 1):
        keep = optimizer.keep("ema", t, t)
        average = keep * average + (1 - keep) * weight
        seen.append(average)
    assert seen == [8, 6, 6, 4, 4, 4]


@settings(max_examples=150)
@given(ema=emas(), last=st.integers(0, 25), offset=st.integers(0, 6))
def test_catching_up_equals_running_every_step(ema, last, offset):
    optimizer, firsts = Sgd(ema=ema, first_step=1 + offset), np.arange(1, last + 3)
    for column, alpha in (("ema", ema.alpha), ("teacher", ema.teacher)):
        for first, keep in zip(firsts.tolist(), optimizer.keep(column, firsts, last), strict=True):
            left = 1.0
            for t in range(first, last + 1):
                left = averaged(ema, alpha, t + offset, left, 0.0)
            assert keep == pytest.approx(left, rel=1e-5)
            assert optimizer.keep(column, first, last) == keep


def test_a_long_absence():
    keep = Sgd(ema=Ema(0.999)).keep("ema", np.array([2, 10**9 - 999]), 10**9)
    np.testing.assert_allclose(keep, [0, float(np.float32(0.999)) ** 1000], rtol=1e-6)


def test_which_averages_are_kept():
    assert Sgd().averages(True) == ()
    assert Sgd(ema=Ema(teacher=0.5)).averages(True) == ("teacher",)
    dense_only = Sgd(ema=Ema(0.5, teacher=0.5, sparse=False))
    assert (dense_only.averages(False), dense_only.averages(True)) == (("ema", "teacher"), ())
