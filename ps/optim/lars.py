"""Layer-wise adaptive rate scaling."""

from __future__ import annotations

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np

from ps.optim.fields import (
    FLOAT_MAX,
    BadValue,
    Flag,
    Hyperparameters,
    NonNegative,
    Positive,
    non_negative,
)
from ps.optim.step import Rule, Step, Value, finite, row_mean, rule


@dataclass(frozen=True)
class Lars(Hyperparameters):
    """Scales the rate by the ratio of the weights' norm to the gradient's (You et al., 2017).

        q = trust / (|g| / |w| + weight_decay + offset), or 1 if |w| is 0
        factor = max(min(q, lr_max), lr_min)

    A dense gradient uses the norms of the whole parameter. A slice scales each row by that row's
    norms, after duplicates are merged, unless `sparse` is False: then slices are not scaled.
    `weight_decay` enters only this ratio. An optimizer's `lars=0.5` is short for `Lars(0.5)`.
    """

    offset: NonNegative = 0.0
    _: KW_ONLY
    trust: Positive = 1.0
    weight_decay: NonNegative = 0.0
    lr_min: NonNegative = 0.0
    lr_max: NonNegative = FLOAT_MAX
    sparse: Flag = True

    def factor(self, weight_squares: float, gradient_squares: float) -> float:
        """Returns the factor for a whole parameter, from its sums of squares."""
        trust, damping, low, high = self._coefficients
        q = 1.0
        if weight_squares > 0:
            divisor = math.sqrt(gradient_squares / weight_squares) + damping
            # With no gradient and no offset q is infinite, which would wreck any stored momentum.
            q = trust / divisor if divisor > 0 else 1.0
        return max(min(q, high), low)

    def by_row(self, step: Step) -> Step:
        """Returns the same step, with its coefficient `rate` scaled for each row."""
        own = memoryview(step.packed).cast("f")[: len(step.rule.coefficients)]
        return _scaled_by_row(step.rule).step(*own, *self._coefficients)

    @functools.cached_property
    def _coefficients(self) -> tuple[float, float, float, float]:
        lars = self._rounded
        return lars.trust, lars.weight_decay + lars.offset, lars.lr_min, lars.lr_max


@rule
def _row_factor(
    w: Value, g: Value, *, trust: Value, damping: Value, lr_min: Value, lr_max: Value
) -> tuple[Value, ...]:
    size = np.sqrt(finite(row_mean(w * w)))
    divisor = np.sqrt(row_mean(g * g)) / size + damping
    q = np.where(size > 0, np.where(divisor > 0, trust / divisor, 1), 1)
    return (np.maximum(np.minimum(q, lr_max), lr_min),)


@functools.cache
def _scaled_by_row(inner: Rule) -> Rule:
    """Returns a rule that computes each row's LARS factor and then applies `inner`."""
    added = {name: f"lars_{name}" for name in _row_factor.coefficients}

    def formula(w: Value, g: Value, *state: Value, rate: Value, **rest: Value) -> tuple[Value, ...]:
        (factor,) = _row_factor.formula(w, g, **{name: rest.pop(added[name]) for name in added})
        return inner.formula(w, g, *state, rate=finite(rate * factor), **rest)

    coefficients = (*inner.coefficients, *added.values())
    return Rule(f"{inner.name}_lars", formula, inner.state, coefficients, inner.per_row)


def _lars(value: Any) -> Lars | None:
    if value is None or isinstance(value, Lars):
        return value
    try:
        return Lars(non_negative(value))
    except BadValue:
        raise BadValue("None, a ps.Lars, or an offset of 0 or more") from None


LarsOption: TypeAlias = Annotated[Lars | float | None, _lars]
