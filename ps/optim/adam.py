"""Adam and AdamW, with their row-wise forms."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ps.optim.base import Optimizer, Push, ScheduleOption
from ps.optim.fields import BelowOne, Count, Flag, NonNegative, Positive
from ps.optim.step import Rule, Step, Value, finite, row_mean, row_rule, rule
from ps.optim.weight_decay import coupled, decoupled


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015): `torch.optim.Adam` if dense, `torch.optim.SparseAdam` on slices.

        g = g + weight_decay * w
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
    weight_decay: NonNegative = 0.0

    _added: ClassVar[tuple[str, ...]] = ("weight_decay",)
    _varies = True

    def _state_meaning(self) -> object:
        return Adam

    def _rule(self, sparse: bool) -> Rule:
        plain = _rowwise_adam if self.rowwise else _adam
        return self._with_decay(plain) if self._rounded.weight_decay else plain

    def _with_decay(self, plain: Rule) -> Rule:
        return coupled(plain)

    def _decay_coefficient(self, push: Push) -> float:
        return self.weight_decay

    def _step(self, push: Push) -> Step:
        steps = push.t + self.bias_offset
        root = math.sqrt(1 - self.beta2**steps)
        rate = push.rate * root / (1 - self.beta1**steps)
        epsilon = self.epsilon * root if self.correct_epsilon and not push.sparse else self.epsilon
        decay = (self._decay_coefficient(push),) if self.weight_decay else ()
        return self._rule(push.sparse).step(rate, self.beta1, self.beta2, epsilon, *decay)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in `torch.optim.AdamW`.

        w = w - lr * weight_decay * w

    comes before Adam's update, and the decay stays out of g, m and v. A slice decays only the rows
    that it lists.

    >>> optimizer = AdamW(0.001, weight_decay=0.1)
    """

    _: KW_ONLY
    weight_decay: NonNegative = 0.01

    _added = ()

    def _with_decay(self, plain: Rule) -> Rule:
        return decoupled(plain)

    def _decay_coefficient(self, push: Push) -> float:
        return push.rate * self.weight_decay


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
