"""Turns a rule into a list of float32 operations, for the backends that generate code."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ps.optim.step import Rule, row_mean

ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_OTHERS = ("sqrt", "absolute", "negative")


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. A `wide` result has a number for each element; any other has one per row.

    The leaves are "gradient", "constant" (`index` has its bits), "coefficient", and "column"
    (`index` 0 is the weights). Besides numpy's names there are "where" and "mean".
    """

    operation: str
    arguments: tuple["Node", ...] = ()
    wide: bool = False
    index: int = 0


class Pass(NamedTuple):
    """One sweep over a row: compute `once`, then `each` for every element.

    It ends by adding up the argument of `mean`. The last pass has none, and stores the results.
    """

    once: list[Node]
    each: list[Node]
    mean: Node | None


class Trace(NamedTuple):
    """A rule as passes over a row.

    For each column, the weights first, `results` has its new value and `wide` says whether it has
    the row's width.
    """

    passes: list[Pass]
    results: list[Node]
    wide: list[bool]

    @property
    def elementwise(self) -> bool:
        """Whether no element needs the rest of its row."""
        return len(self.passes) == 1 and all(self.wide)


class _Symbol(NDArrayOperatorsMixin):
    """Stands in for an array, and records what is done to it."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value; use np.where")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options:
            raise TypeError(f"a rule cannot use np.{name} in place or as a reduction")
        if name in ("minimum", "maximum"):
            first, second = inputs
            beyond = "greater" if name == "minimum" else "less"
            return _apply("where", _apply(beyond, first, second), second, first)
        if name not in (*ARITHMETIC, *COMPARISONS, *_OTHERS):
            raise TypeError(f"a rule cannot use np.{name}; ps.optim.step lists what it can")
        return _apply(name, *inputs)

    def __array_function__(self, function: Any, _types: Any, inputs: Any, _options: Any) -> Any:
        return _apply("where", *inputs) if function is np.where else NotImplemented


@row_mean.register
def _(x: _Symbol) -> _Symbol:
    return _Symbol(Node("mean", (x.node,))) if x.node.wide else x


def _node(value: Any) -> Node:
    if isinstance(value, _Symbol):
        return value.node
    return Node("constant", index=int(np.float32(value).view(np.uint32)))


def _apply(operation: str, *inputs: Any) -> _Symbol:
    arguments = tuple(map(_node, inputs))
    return _Symbol(Node(operation, arguments, any(argument.wide for argument in arguments)))


def _in_order(roots: Iterable[Node], seen: set[Node]) -> list[Node]:
    """The nodes not yet `seen` that `roots` need, each after its arguments."""
    nodes = []
    for node in roots:
        if node not in seen:
            seen.add(node)
            nodes += [*_in_order(node.arguments, seen), node]
    return nodes


@functools.cache
def trace(rule: Rule) -> Trace:
    """Run the rule's formula on symbols, and order what it did into passes."""
    wide = [True, *(name not in rule.per_row for name in rule.state)]
    w, *state = (_Symbol(Node("column", (), each, index)) for index, each in enumerate(wide))
    coefficients = {
        name: _Symbol(Node("coefficient", index=index))
        for index, name in enumerate(rule.coefficients)
    }
    gradient = _Symbol(Node("gradient", wide=True))
    results = [_node(value) for value in rule.formula(w, gradient, *state, **coefficients)]
    if len(results) != len(wide) or any(
        r.wide > each for r, each in zip(results, wide, strict=True)
    ):
        raise TypeError(f"{rule.name} must return the weights, then each state in its own shape")

    passes, known = [], set[Node]()
    means = [node for node in _in_order(results, set()) if node.operation == "mean"]
    for mean in [*means, None]:
        # Values of single elements are computed again in each pass rather than kept.
        nodes = _in_order(mean.arguments if mean else results, set(known))
        once = [node for node in nodes if not node.wide]
        passes.append(Pass(once, [node for node in nodes if node.wide], mean))
        known.update(once, [mean] if mean else [])
    return Trace(passes, results, wide)
