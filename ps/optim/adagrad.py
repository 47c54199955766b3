"""Adagrad, and DecayAdagrad, which adds momentum to it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ps.optim.base import Optimizer, Push, ScheduleOption
from ps.optim.fields import BelowOne, Count, Flag, Fraction, NonNegative, Positive
from ps.optim.lars import LarsOption
from ps.optim.step import Rule, Step, Value, finite, row_mean, row_rule, rule


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011), as in `torch.optim.Adagrad`.

        g = g + weight_decay * w
        h = decay * h + g²
        w = w - lr * g / (sqrt(h) + epsilon)

    `rowwise` keeps one h for each row, fed with the row's mean of g², and takes only slices.
    `decay` below 1 takes only dense gradients. With `decay_vectors=False` a 1-D parameter gets no
    weight decay, as in Caffe2. h starts at `initial_accumulator`.

    >>> optimizer = Adagrad(0.05, rowwise=True)
    """

    _: KW_ONLY
    epsilon: Positive = 1e-10
    decay: Fraction = 1.0
    weight_decay: NonNegative = 0.0
    decay_vectors: Flag = True
    rowwise: Flag = False
    schedule: ScheduleOption = None
    lars: LarsOption = None
    initial_accumulator: NonNegative = 0.0

    _added = ("initial_accumulator",)

    def _check(self) -> None:
        if self.rowwise and self.decay != 1:
            raise self._invalid(
                "rowwise takes only slices and decay only dense gradients; drop one of the two"
            )

    @property
    def initial_state(self) -> dict[str, float]:
        start = self._rounded.initial_accumulator
        return {"h": start} if start and self.enabled else {}

    def refusal(self, sparse: bool) -> str | None:
        if sparse and self.decay != 1:
            return f"Adagrad with decay={self.decay} takes only dense gradients; use decay=1"
        if not sparse and self.lars is not None and self.weight_decay:
            return "Adagrad takes no dense gradient with both lars and weight_decay; drop one"
        return super().refusal(sparse)

    def _rule(self, sparse: bool) -> Rule:
        return _rowwise_adagrad if self.rowwise else _adagrad

    def _step(self, push: Push) -> Step:
        weight_decay = self.weight_decay if self.decay_vectors or push.ndim != 1 else 0.0
        coefficients = push.rate * push.lars, self.epsilon, weight_decay
        if self.rowwise:
            return _rowwise_adagrad.step(*coefficients)
        return _adagrad.step(*coefficients, self.decay)


@dataclass(frozen=True)
class DecayAdagrad(Optimizer):
    """Caffe2's Adagrad with momentum and decoupled weight decay. For a dense gradient:

        m = beta1 * m + (1 - beta1) * g
        v = v + g²
        w = w - lr * (m / b / (sqrt(v) + epsilon) + weight_decay * w)

    where b is 1 - beta1 ** (t + bias_offset), or 1 without `bias_correction`. Slices get plain
    Adagrad, with neither momentum nor weight decay, so a parameter takes only one of the two kinds.

    >>> optimizer = DecayAdagrad(0.05, beta1=0.9, weight_decay=0.01)
    """

    _: KW_ONLY
    beta1: BelowOne = 0.0
    epsilon: Positive = 1e-10
    weight_decay: NonNegative = 0.0
    bias_correction: Flag = True
    bias_offset: Count = 0
    schedule: ScheduleOption = None

    _varies = True
    mixes = False

    def symbols(self, sparse: bool) -> dict[str, str]:
        return super().symbols(sparse) if sparse or not self.enabled else {"m": "m", "v": "h"}

    def _rule(self, sparse: bool) -> Rule:
        return _adagrad if sparse else _decay_adagrad

    def _step(self, push: Push) -> Step:
        if push.sparse:
            return _adagrad.step(push.rate, self.epsilon, 0.0, 1.0)
        bias = 1 - self.beta1 ** (push.t + self.bias_offset) if self.bias_correction else 1.0
        shrink = push.rate * self.weight_decay
        return _decay_adagrad.step(push.rate / bias, self.epsilon, shrink, self.beta1)


@rule
def _adagrad(
    w: Value, g: Value, h: Value, *, rate: Value, epsilon: Value, weight_decay: Value, decay: Value
) -> tuple[Value, ...]:
    g = g + weight_decay * w
    h = finite(decay * h + g * g)
    return w - rate * g / (np.sqrt(h) + epsilon), h


@row_rule("h")
def _rowwise_adagrad(
    w: Value, g: Value, h: Value, *, rate: Value, epsilon: Value, weight_decay: Value
) -> tuple[Value, ...]:
    g = g + weight_decay * w
    h = finite(h + row_mean(g * g))
    return w - finite(rate / (np.sqrt(h) + epsilon)) * g, h


@rule
def _decay_adagrad(
    w: Value,
    g: Value,
    m: Value,
    h: Value,
    *,
    rate: Value,
    epsilon: Value,
    shrink: Value,
    beta1: Value,
) -> tuple[Value, ...]:
    m = beta1 * m + (1 - beta1) * g
    h = finite(h + g * g)
    return w - (rate * m / (np.sqrt(h) + epsilon) + shrink * w), m, h
