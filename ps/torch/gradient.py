"""A table's gradient between `backward()` and `step()`.

PyTorch finds gradients through parameters, so every table module has an empty one, its *handle*.
The rows' gradient hangs on the handle and lives as long as the handle's `.grad` does. That is
what makes `model.zero_grad()` and `requires_grad_()` reach a table.
"""

import functools
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ps.arrays import Floats, Ints

_ATTRIBUTE = "table_gradient"


class _Mark(torch.Tensor):
    """A handle's `.grad`. It has no element in which `zero_grad(set_to_none=False)` could show."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    zeroed = False

    def zero_(self) -> Self:
        self.zeroed = True
        return self

    def _scale(self, *_: Any, **__: Any) -> Self:
        warnings.warn(
            "scaling .grad does not reach a table's gradient: clip with ps.torch.clip_grad_norm_,"
            " and for any other factor scale the loss",
            RuntimeWarning,
            stacklevel=2,
        )
        return self

    mul_ = div_ = __imul__ = __itruediv__ = _scale


class TableGradient:
    """What each backward pass left for one module, duplicates and order kept."""

    def __init__(self, name: str, handle: torch.Tensor) -> None:
        self.name = name
        self._handle = handle
        self._parts: list[tuple[Ints, Floats]] = []
        self._mark: _Mark | None = None
        self._pushed = False
        self._held = False
        setattr(handle, _ATTRIBUTE, self)
        _watch_optimizers()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # no optimizer trains a copy

    def add(self, ids: Ints, values: Floats) -> None:
        self._parts = [*self.parts(), (ids, values)]
        self._pushed = self._held = False
        self._mark = self._handle.new_empty(0).as_subclass(_Mark)
        self._handle.grad = self._mark

    def parts(self) -> list[tuple[Ints, Floats]]:
        if self._mark is not None and not self._held:
            # DDP may put a tensor of its own in the mark's place, even after a zero_grad().
            grad = self._handle.grad
            if self._mark.zeroed or grad is None or (self._pushed and grad is not self._mark):
                self.clear()
        return self._parts

    def clear(self) -> None:
        self._parts, self._mark, self._held = [], None, False

    def hold(self) -> None:
        """Outlast the `zero_grad()` of a stock optimizer that has stepped before ours."""
        self._held = bool(self.parts()) and not self._pushed

    def mark_pushed(self) -> None:
        self._pushed, self._held = True, False


def gradient_of(parameter: torch.Tensor) -> TableGradient | None:
    """The gradient on a table's handle; None for any other parameter, or with no optimizer."""
    return getattr(parameter, _ATTRIBUTE, None)


def drop_gradient(handle: torch.Tensor) -> None:
    setattr(handle, _ATTRIBUTE, None)


def by_table(gradients: Iterable[TableGradient]) -> dict[str, tuple[Ints, Floats]]:
    """The ids and values of each table, over all the modules that read it."""
    parts: dict[str, list[tuple[Ints, Floats]]] = {}
    for gradient in gradients:
        parts.setdefault(gradient.name, []).extend(gradient.parts())
    return {name: _joined(found) for name, found in parts.items() if found}


def _joined(parts: list[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    if len(parts) == 1:
        return parts[0]
    ids, values = zip(*parts, strict=True)
    return np.concatenate(ids), np.concatenate(values)


@functools.cache
def _watch_optimizers() -> None:
    # A stock optimizer made from model.parameters() has the handles too. Without this,
    # `stock.step(); stock.zero_grad(); ours.step()` would silently train no table.
    def hold(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if getattr(optimizer, "_pushes_tables", False):
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := gradient_of(parameter)) is not None:
                    gradient.hold()

    register_optimizer_step_post_hook(hold)
