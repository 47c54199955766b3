"""Stochastic gradient descent."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from ps.optim.base import Optimizer, Push, ScheduleOption
from ps.optim.fields import Flag, NonNegative
from ps.optim.lars import LarsOption
from ps.optim.step import Rule, Step, Value, rule
from ps.optim.weight_decay import coupled


@dataclass(frozen=True)
class Sgd(Optimizer):
    """Gradient descent, with momentum if asked for, as in `torch.optim.SGD`.

        g = g + weight_decay * w
        m = momentum * m + g
        w = w - lr * m,  or with nesterov  w - lr * (g + momentum * m)

    `lars` scales g, with the decay in it. With `fold_rate` the rate does too, before it enters m,
    as in Caffe2; the weights then differ only once the rate changes.

    >>> optimizer = Sgd(0.1, momentum=0.9, lars=0.5)
    """

    lr: NonNegative = 0.001
    _: KW_ONLY
    momentum: NonNegative = 0.0
    nesterov: Flag = False
    fold_rate: Flag = False
    schedule: ScheduleOption = None
    lars: LarsOption = None
    weight_decay: NonNegative = 0.0

    _added = ("weight_decay",)
    _squares = False

    @property
    def slice_dedup(self) -> str | None:
        # Plain descent is linear in g, so merging changes nothing but the bytes to send.
        linear = self._rule(True) is _sgd and not (self._lars and self._lars.sparse)
        return self.dedup or ("sum" if linear else None)

    def _state_meaning(self) -> object:
        if self._rounded.momentum == 0:
            return None
        if self.fold_rate:
            return Sgd, "steps"
        # LARS scales what enters m, often by orders of magnitude, and the rate makes up for it.
        return Sgd, "gradients", self._lars and self._lars.sparse

    def _rule(self, sparse: bool) -> Rule:
        rounded = self._rounded
        plain = _sgd if rounded.momentum == 0 else _nesterov if self.nesterov else _momentum
        return coupled(plain) if rounded.weight_decay else plain

    def _step(self, push: Push) -> Step:
        chosen = self._rule(push.sparse)
        decay = (self.weight_decay,) if self.weight_decay else ()
        if self.momentum == 0:
            return chosen.step(push.rate * push.lars, *decay)
        if self.fold_rate:
            return chosen.step(push.rate * push.lars, self.momentum, 1.0, *decay)
        return chosen.step(push.lars, self.momentum, push.rate, *decay)


@rule
def _sgd(w: Value, g: Value, *, rate: Value) -> tuple[Value, ...]:
    return (w - rate * g,)


@rule
def _momentum(
    w: Value, g: Value, m: Value, *, rate: Value, momentum: Value, outer_rate: Value
) -> tuple[Value, ...]:
    m = momentum * m + rate * g
    return w - outer_rate * m, m


@rule
def _nesterov(
    w: Value, g: Value, m: Value, *, rate: Value, momentum: Value, outer_rate: Value
) -> tuple[Value, ...]:
    g = rate * g
    m = momentum * m + g
    return w - outer_rate * (g + momentum * m), m
