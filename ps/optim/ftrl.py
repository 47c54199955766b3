"""The FTRL ("follow the regularised leader") optimizer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ps.optim.base import Optimizer, Push
from ps.optim.fields import Flag, NonNegative
from ps.optim.step import Rule, Step, Value, finite, rule


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term makes weights exactly 0.

        z = z + g - w * (sqrt(n + g²) - sqrt(n)) / lr
        n = n + g²
        w = (l1 * sign(z) - z) / ((beta + sqrt(n)) / lr + l2)  if |z| > l1,  else 0

    The weights are rebuilt from z and n, as in Caffe2, so initial and assigned weights are lost.
    With `warm_start` each update first sets z to the value that gives the present weight, and so
    goes on from whatever weights are there.

    >>> optimizer = Ftrl(0.1, beta=1.0, l1=0.5)
    """

    _: KW_ONLY
    beta: NonNegative = 1e-4
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    warm_start: Flag = False

    _added = ("warm_start",)

    @property
    def rebuilds_weights(self) -> bool:
        return self.enabled and not self.warm_start

    def _rule(self, sparse: bool) -> Rule:
        return _warm_ftrl if self.warm_start else _ftrl

    def _step(self, push: Push) -> Step | None:
        if push.rate <= 0:
            return None
        return self._rule(push.sparse).step(1 / push.rate, self.beta, self.l1, self.l2)


@rule
def _ftrl(
    w: Value,
    g: Value,
    n: Value,
    z: Value,
    *,
    inverse_rate: Value,
    beta: Value,
    l1: Value,
    l2: Value,
) -> tuple[Value, ...]:
    before = np.sqrt(n)
    n = finite(n + g * g)
    root = np.sqrt(n)
    z = z + g - w * ((root - before) * inverse_rate)
    divisor = (beta + root) * inverse_rate + l2
    return _weights(z, divisor, l1), n, z


@rule
def _warm_ftrl(
    w: Value,
    g: Value,
    n: Value,
    z: Value,
    *,
    inverse_rate: Value,
    beta: Value,
    l1: Value,
    l2: Value,
) -> tuple[Value, ...]:
    n = finite(n + g * g)
    divisor = (beta + np.sqrt(n)) * inverse_rate + l2
    # A weight other than 0 implies z = -l1 * sign(w) - w * (the divisor before this push), and the
    # update's own term in w turns that divisor into the new one. A weight of 0 fits any z within
    # l1, which is kept. A z beyond l1 means that the 0 was assigned.
    at_zero = np.where(abs(z) > l1, 0, z)
    z = np.where(w > 0, -l1, np.where(w < 0, l1, at_zero)) + g - w * divisor
    # While a weight keeps its sign, l1 cancels. Going through z would round a small weight away
    # beside a large l1, and lose any weight while the divisor is 0.
    moved = np.where(divisor > 0, w - g / divisor, w)
    keeps_sign = np.where(w > 0, moved, np.where(w < 0, -moved, 0)) > 0
    return np.where(keeps_sign, moved, _weights(z, divisor, l1)), n, z


def _weights(z: Value, divisor: Value, l1: Value) -> Value:
    w = np.where(abs(z) > l1, (np.where(z > 0, l1, -l1) - z) / divisor, 0)
    # With beta and l2 at 0, a gradient whose square underflows leaves nothing to divide by.
    return np.where(divisor > 0, w, 0)
