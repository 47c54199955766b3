"""Lets a stock optimizer that was made from `model.parameters()` run beside ours.

It has the handles too, so `stock.step(); stock.zero_grad(); ours.step()` would silently train no
table. Only this order of calls needs a hook and a wrapper: to a handle, that `zero_grad` looks
exactly like the model's, which must clear.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ps.torch.compiling import eager
from ps.torch.gradient import TableGradient, gradient_of


@functools.cache
def watch_stock_optimizers(ours: type) -> None:
    """Installs the hook once. It passes over optimizers of the class `ours`."""

    @eager
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        gradients = [] if isinstance(optimizer, ours) else _gradients_in(optimizer)
        for gradient in gradients:
            gradient.mark_stock_step()
        if any(gradient.awaits_push for gradient in gradients):
            kind: Any = type(optimizer)
            _spare_tables(kind)

    register_optimizer_step_post_hook(after_step)


@functools.cache
def _spare_tables(kind: Any) -> None:
    """Wraps the class's `zero_grad`, since Lightning's stand-ins for an optimizer subclass it."""
    zero_grad: Callable[..., None] = kind.zero_grad

    @eager
    @functools.wraps(zero_grad)
    def sparing(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        spared = {g: g.parts()[:] for g in _gradients_in(optimizer) if g.parts() and g.awaits_push}
        zero_grad(optimizer, *args, **kwargs)
        for gradient, parts in spared.items():
            gradient.publish(parts)

    kind.zero_grad = sparing


def _gradients_in(optimizer: torch.optim.Optimizer) -> list[TableGradient]:
    found = (gradient_of(p) for group in optimizer.param_groups for p in group["params"])
    return [gradient for gradient in found if gradient is not None]
