"""A table's gradient between `backward()` and `step()`.

PyTorch finds gradients through parameters, so every table module has an empty one, its *handle*.
The rows' gradient is an attribute of the handle, and lives as long as the handle's `.grad` does.
That makes `model.zero_grad()` and `requires_grad_()` reach a table.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ps.arrays import Floats
from ps.bags import Bags, joined
from ps.errors import InvalidError

GradientPart = tuple[Bags, Floats]  # A part pairs bags to be summed with the gradient of each sum.

_ATTRIBUTE = "table_gradient"
_SCALINGS = ("mul", "div", "imul", "itruediv", "idiv", "multiply", "divide", "true_divide")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clip", "nan_to_num")
NO_SCALER = (
    "a GradScaler cannot unscale the tables' gradients: autocast to bfloat16, which needs no scaler"
)


class _SentinelGrad(torch.Tensor):
    """The empty tensor that stands in as a handle's `.grad`.

    It has no element to change, so it intercepts in-place operations instead: it records zeroing,
    and warns of scaling or clamping, which cannot reach the table's gradient.
    """

    zeroed = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is torch._C.TensorBase.data:
            return args[0]  # This makes `.grad.data.zero_()` visible here too.
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            raise InvalidError(NO_SCALER)
        if name.endswith("_") and args:
            changed = args[0] if isinstance(args[0], list | tuple) else args[:1]
            sentinels = [tensor for tensor in changed if isinstance(tensor, _SentinelGrad)]
            operation = name.removeprefix("_foreach").strip("_")
            if operation == "zero":
                for sentinel in sentinels:
                    sentinel.zeroed = True
            elif sentinels and operation in _SCALINGS + _CLAMPS:
                warnings.warn(
                    "changing .grad does not reach a table's gradient: clip with"
                    " ps.torch.clip_grad_norm_, and for any other factor scale the loss",
                    RuntimeWarning,
                    stacklevel=2,
                )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class TableGradient:
    """Holds what each backward pass left for one module, in order and with duplicate ids."""

    def __init__(self, name: str, handle: torch.Tensor) -> None:
        self.name = name
        self._handle = handle
        self._parts: list[GradientPart] = []
        self._sentinel: _SentinelGrad | None = None
        self._pushed = False
        # If this is False, the optimizer has to see every occurrence of an id, so they cannot be
        # summed beforehand.
        self.adds_duplicates = True
        # This is set while a stock optimizer has stepped on this gradient and ours has not.
        self.awaits_push = False
        setattr(handle, _ATTRIBUTE, self)
        _watch_optimizers()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # It is copied and pickled as None, as no optimizer trains a copy.

    def add(self, bags: Bags, values: Floats) -> None:
        self._parts = [*self.parts(), (bags, values)]
        self._pushed = False
        self.set_sentinel()

    def set_sentinel(self) -> None:
        """Gives the handle a `.grad` that stands for the parts held now."""
        self._sentinel = self._handle.new_empty(0).as_subclass(_SentinelGrad)
        self._handle.grad = self._sentinel

    def parts(self) -> list[GradientPart]:
        """Returns the gradient so far, which is empty if the handle's `.grad` has been cleared."""
        if self._sentinel is not None:
            # DDP may put a tensor of its own in the sentinel's place, even after a zero_grad().
            grad = self._handle.grad
            if (
                self._sentinel.zeroed
                or grad is None
                or (self._pushed and grad is not self._sentinel)
            ):
                self.clear()
        return self._parts

    def clear(self) -> None:
        self._parts, self._sentinel, self.awaits_push = [], None, False

    def mark_stock_step(self) -> None:
        self.awaits_push = bool(self.parts()) and not self._pushed

    def mark_pushed(self) -> None:
        self._pushed, self.awaits_push = True, False


def gradient_of(parameter: torch.Tensor) -> TableGradient | None:
    """Returns the gradient on a trained table's handle, and None for any other parameter."""
    return getattr(parameter, _ATTRIBUTE, None)


def drop_gradient(handle: torch.Tensor) -> None:
    setattr(handle, _ATTRIBUTE, None)


def by_table(gradients: Iterable[TableGradient]) -> dict[str, GradientPart]:
    """Returns the bags and values of each table, joined over all the modules that read it."""
    parts: dict[str, list[GradientPart]] = {}
    for gradient in gradients:
        parts.setdefault(gradient.name, []).extend(gradient.parts())
    return {name: _joined(found) for name, found in parts.items() if found}


def _joined(parts: list[GradientPart]) -> GradientPart:
    if len(parts) == 1:
        return parts[0]
    bags, values = zip(*parts, strict=True)
    return joined(bags), np.concatenate(values)


@functools.cache
def _watch_optimizers() -> None:
    """Installs, once, the hook that keeps a stock optimizer from clearing unpushed gradients."""
    # A stock optimizer made from model.parameters() has the handles too. Without this,
    # `stock.step(); stock.zero_grad(); ours.step()` would silently train no table.
    wrapped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if getattr(optimizer, "_pushes_tables", False):
            return
        gradients = _gradients_in(optimizer)
        for gradient in gradients:
            gradient.mark_stock_step()
        if gradients and optimizer not in wrapped:
            wrapped.add(optimizer)
            sparing = functools.partial(_zero_grad_except_tables, optimizer, optimizer.zero_grad)
            vars(optimizer)["zero_grad"] = functools.update_wrapper(sparing, optimizer.zero_grad)

    register_optimizer_step_post_hook(after_step)


def _zero_grad_except_tables(
    optimizer: torch.optim.Optimizer, zero_grad: Any, *args: Any, **kwargs: Any
) -> None:
    """Calls a stock optimizer's `zero_grad`, and keeps the gradients that await a push.

    It needs this wrapper because a handle cannot tell that call from the model's `zero_grad`.
    """
    spared = [each for each in _gradients_in(optimizer) if each.parts() and each.awaits_push]
    zero_grad(*args, **kwargs)
    for gradient in spared:
        gradient.set_sentinel()


def _gradients_in(optimizer: torch.optim.Optimizer) -> list[TableGradient]:
    found = (gradient_of(p) for group in optimizer.param_groups for p in group["params"])
    return [gradient for gradient in found if gradient is not None]
