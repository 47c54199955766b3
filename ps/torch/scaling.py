"""The optimizer's side of a `GradScaler`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ps.torch.gradient import GradientGroup


def unscale(
    optimizer: torch.optim.Optimizer, tables: GradientGroup, dense: Iterable[Tensor]
) -> bool:
    """Takes the scale out of the gradients, and returns False if the step is to be skipped.

    The scaler sets both attributes for the length of a step. `grad_scale` is None if the script
    has called `unscale_`.
    """
    found_inf, scale = (vars(optimizer).get(name) for name in ("found_inf", "grad_scale"))
    if found_inf is None:
        return True
    if tables.overflowed_in_step() or found_inf:
        return False
    if scale is not None:
        factor = float(scale.double().reciprocal().float())
        for gradient in tables.gradients:
            gradient.unscale(gradient.parts(), factor)
        for grad in (parameter.grad for parameter in dense if parameter.grad is not None):
            grad.mul_(factor)
    return True


def forget_scaler(optimizer: torch.optim.Optimizer) -> None:
    """Removes those attributes, as the scaler does only if the step returns."""
    for name in ("found_inf", "grad_scale"):
        vars(optimizer).pop(name, None)
