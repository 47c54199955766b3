"""Weight decay as a wrapper around a rule, so that the rule costs nothing extra without it."""

import functools

from ps.optim.step import Rule, Value


@functools.cache
def coupled(inner: Rule) -> Rule:
    """Returns a rule that adds `weight_decay * w` to the gradient and then applies `inner`."""

    def formula(
        w: Value, g: Value, *state: Value, weight_decay: Value, **rest: Value
    ) -> tuple[Value, ...]:
        return inner.formula(w, g + weight_decay * w, *state, **rest)

    coefficients = (*inner.coefficients, "weight_decay")
    return Rule(f"{inner.name}_coupled", formula, inner.state, coefficients, inner.per_row)


@functools.cache
def decoupled(inner: Rule) -> Rule:
    """Returns a rule that takes `shrink * w` from the weights and then applies `inner`."""

    def formula(
        w: Value, g: Value, *state: Value, shrink: Value, **rest: Value
    ) -> tuple[Value, ...]:
        # A factor of 1 - shrink would keep only a few digits of a small shrink in float32.
        return inner.formula(w - shrink * w, g, *state, **rest)

    coefficients = (*inner.coefficients, "shrink")
    return Rule(f"{inner.name}_decoupled", formula, inner.state, coefficients, inner.per_row)
