"""The FTRL ("follow the regularised leader") optimizer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ps.optim.base import Optimizer, Push
from ps.optim.fields import NonNegative
from ps.optim.step import Rule, Step, Value, finite, rule


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term makes weights exactly 0.

        z = z + g - w * (sqrt(n + g²) - sqrt(n)) / lr
        n = n + g²
        w = (l1 * sign(z) - z) / ((beta + sqrt(n)) / lr + l2)  if |z| > l1,  else 0

    The weights are rebuilt from z and n, so an element whose first gradient is 0 becomes 0.

    >>> optimizer = Ftrl(0.1, beta=1.0, l1=0.5)
    """

    _: KW_ONLY
    beta: NonNegative = 1e-4
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0

    def _rule(self, sparse: bool) -> Rule:
        return _ftrl

    def _step(self, push: Push) -> Step | None:
        return _ftrl.step(1 / push.rate, self.beta, self.l1, self.l2) if push.rate > 0 else None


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
    w = np.where(abs(z) > l1, (np.where(z > 0, l1, -l1) - z) / divisor, 0)
    # With beta and l2 at 0, a gradient whose square underflows leaves nothing to divide by.
    return np.where(divisor > 0, w, 0), n, z
