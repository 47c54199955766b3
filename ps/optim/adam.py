"""The Adam optimizer, with its row-wise form."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ps.optim.base import Optimizer, Push, ScheduleOption
from ps.optim.fields import BelowOne, Count, Flag, NonNegative, Positive
from ps.optim.step import Rule, Step, Value, finite, row_mean, row_rule, rule


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015): `torch.optim.Adam` if dense, `torch.optim.SparseAdam` on slices.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g²
        w = w - lr * sqrt(b2) / b1 * m / (sqrt(v) + e)

    where b1 and b2 are 1 - beta ** (t + bias_offset). For a slice e is epsilon. For a dense
    gradient it is epsilon * sqrt(b2), or epsilon with `correct_epsilon=False`, as in Caffe2.
    `rowwise` keeps one v for each row, fed with the row's mean of g², and takes only slices.

    >>> optimizer = Adam(0.001, beta2=0.99)
    """

    lr: NonNegative = 0.001
    _: KW_ONLY
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-8
    rowwise: Flag = False
    bias_offset: Count = 0
    correct_epsilon: Flag = True
    schedule: ScheduleOption = None

    _varies = True

    def _rule(self, sparse: bool) -> Rule:
        return _rowwise_adam if self.rowwise else _adam

    def _step(self, push: Push) -> Step:
        steps = push.t + self.bias_offset
        root = math.sqrt(1 - self.beta2**steps)
        rate = push.rate * root / (1 - self.beta1**steps)
        epsilon = self.epsilon * root if self.correct_epsilon and not push.sparse else self.epsilon
        return self._rule(push.sparse).step(rate, self.beta1, self.beta2, epsilon)


@rule
def _adam(
    w: Value,
    g: Value,
    m: Value,
    v: Value,
    *,
    rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
) -> tuple[Value, ...]:
    m = beta1 * m + (1 - beta1) * g
    v = finite(beta2 * v + (1 - beta2) * (g * g))
    return w - rate * m / (np.sqrt(v) + epsilon), m, v


@row_rule("v")
def _rowwise_adam(
    w: Value,
    g: Value,
    m: Value,
    v: Value,
    *,
    rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
) -> tuple[Value, ...]:
    m = beta1 * m + (1 - beta1) * g
    v = finite(beta2 * v + (1 - beta2) * row_mean(g * g))
    return w - finite(rate / (np.sqrt(v) + epsilon)) * m, m, v
