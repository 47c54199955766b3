"""Update rules, and the step that hands one to a backend.

A rule is written once, as a numpy function:

    @rule
    def heavy_ball(w, g, m, *, rate, momentum):
        m = momentum * m + g
        return w - rate * m, m

It takes the weights, the gradient and its state columns by name, each of shape (rows, width), then
its float32 coefficients. It returns the new weights and the new state. The numpy backend calls it;
the others trace it and compile the trace. So it may use only `+ - * /`, comparisons, `abs`,
`np.sqrt`, `np.minimum`, `np.maximum`, `np.where` and `row_mean`, and may not branch on a value.
"""

import functools
import inspect
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ps.optim.fields import FLOAT_MAX, to_float32

Value: TypeAlias = Any  # A value is a float32 array or scalar, or the trace of one.
Formula: TypeAlias = Callable[..., tuple[Value, ...]]

MAX_STATE = 4
MAX_COEFFICIENTS = 16
SUM_LANES = 32


class Rule:
    """A formula and the names of its arguments. `per_row` state has one number for each row."""

    def __init__(
        self,
        name: str,
        formula: Formula,
        state: tuple[str, ...],
        coefficients: tuple[str, ...],
        per_row: tuple[str, ...],
    ) -> None:
        if len(state) > MAX_STATE or len(coefficients) > MAX_COEFFICIENTS:
            raise TypeError(
                f"{name}: a rule has at most {MAX_STATE} state columns "
                f"and {MAX_COEFFICIENTS} coefficients"
            )
        self.name, self.formula = name, formula
        self.state, self.coefficients, self.per_row = state, coefficients, per_row
        spare = 4 * (MAX_COEFFICIENTS - len(coefficients))
        self._layout = struct.Struct(f"={len(coefficients)}f{spare}x")

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def step(self, *coefficients: float) -> "Step":
        """Returns this rule with its coefficients, which are given in the formula's order."""
        try:
            return Step(self, self._layout.pack(*coefficients))
        except OverflowError:
            return Step(self, self._layout.pack(*map(to_float32, coefficients)))


class Step(NamedTuple):
    """One update as a backend takes it: a rule and the values of its coefficients."""

    rule: Rule
    packed: bytes  # These are `MAX_COEFFICIENTS` float32 numbers, with zeros after the rule's own.

    @property
    def coefficients(self) -> dict[str, np.float32]:
        values = np.frombuffer(self.packed, np.float32)
        return dict(zip(self.rule.coefficients, values, strict=False))


def rule(formula: Formula, per_row: tuple[str, ...] = ()) -> Rule:
    """Makes a rule of a formula, whose signature names the state and the coefficients."""
    arguments = inspect.getfullargspec(formula)
    state, coefficients = tuple(arguments.args[2:]), tuple(arguments.kwonlyargs)
    return Rule(formula.__name__.strip("_"), formula, state, coefficients, per_row)


def row_rule(*per_row: str) -> Callable[[Formula], Rule]:
    """Works like `rule`, but the named state columns have one number for each row."""
    return functools.partial(rule, per_row=per_row)


@functools.singledispatch
def row_mean(x: Value) -> Value:
    """Returns the mean of each row, with shape (rows, 1).

    Every backend adds in this order, and so gets the same bits: column j goes into lane
    j mod `SUM_LANES`, and then the upper half of the lanes is added to the lower until one is left.
    """
    rows, width = x.shape
    lanes = np.zeros((rows, SUM_LANES), np.float32)
    for start in range(0, width, SUM_LANES):
        part = x[:, start : start + SUM_LANES]
        lanes[:, : part.shape[1]] += part
    while (half := lanes.shape[1] // 2) > 0:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes / np.float32(width)


def finite(x: Value) -> Value:
    """Caps a value at float32's largest, as a sum that reached infinity would stay there."""
    return np.minimum(x, FLOAT_MAX)
