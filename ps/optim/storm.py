"""Stochastic recursive momentum."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from ps.optim.base import Optimizer, Push, ScheduleOption
from ps.optim.fields import NonNegative
from ps.optim.lars import LarsOption
from ps.optim.step import Rule, Step, Value, rule


@dataclass(frozen=True)
class Storm(Optimizer):
    """STORM (Cutkosky and Orabona, 2019) in Caffe2's form, which needs one gradient a step.

        S = S + the sum of g² over the whole gradient
        r = lr * (beta + S) ** (-1/3)
        m = g + (1 - momentum * r²) * (m - g)
        w = w - r * m

    S is one number for the parameter, and starts at `grad_sq_init`.

    >>> optimizer = Storm(0.1, momentum=10.0)
    """

    lr: NonNegative = 0.1
    _: KW_ONLY
    momentum: NonNegative = 10.0
    beta: NonNegative = 0.1
    grad_sq_init: NonNegative = 0.01
    schedule: ScheduleOption = None
    lars: LarsOption = None

    _varies = True

    def _check(self) -> None:
        if self._rounded.beta + self._rounded.grad_sq_init == 0:
            raise self._invalid("beta or grad_sq_init must be above 0, or the rate is infinite")

    @property
    def initial_sum(self) -> float | None:
        return self._rounded.grad_sq_init if self.enabled else None

    def _rule(self, sparse: bool) -> Rule:
        return _storm

    def _step(self, push: Push) -> Step:
        rate = push.rate * push.lars * (self.beta + push.total) ** (-1 / 3)
        return _storm.step(rate, self.momentum)


@rule
def _storm(w: Value, g: Value, m: Value, *, rate: Value, momentum: Value) -> tuple[Value, ...]:
    m = g + (1 - momentum * rate * rate) * (m - g)
    return w - rate * m, m
