"""Checks what a forward pass is given, and turns it into bags."""

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Ints
from ps.bags import Bags, bounds_of, unchecked_bags
from ps.errors import InvalidError
from ps.slices import as_ids
from ps.torch.memory import host_floats

MODES = ("sum", "mean", "max")


def integers(value: object, table: str, what: str = "ids") -> Ints:
    """Returns an int64 copy, because the caller may refill its buffer before the step."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidError(
            f"table {table!r}: {what} must be integers that fit int64, not {array.dtype}"
        )
    return as_ids(array, table).copy()


def has_tangent(tensor: Tensor) -> bool:
    """Says whether the tensor takes part in forward-mode differentiation."""
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def read_bags(
    table: str,
    input: object,
    offsets: object | None,
    weights: Tensor | None,
    *,
    mode: str,
    pool: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[Bags, Tensor | None]:
    """Returns the bags without their padding, and their weights if those need a derivative."""
    ids, factors = integers(input, table), None
    if weights is not None:
        weights = torch.as_tensor(weights)
        if weights.shape != ids.shape:
            raise InvalidError(
                f"table {table!r}: per_sample_weights has shape {tuple(weights.shape)};"
                f" give it the shape of the ids, {ids.shape}"
            )
        factors = host_floats(weights).reshape(-1)
        learned = weights.requires_grad and torch.is_grad_enabled()
        weights = weights.reshape(-1) if learned or has_tangent(weights) else None
    starts = None if offsets is None else integers(offsets, table, "offsets")
    bounds = bounds_of(f"table {table!r}", ids, starts, include_last_offset)
    bags = unchecked_bags(ids.reshape(-1), bounds, factors, mode, pool)
    if padding_idx is None or (real := bags.ids != padding_idx).all():
        return bags, weights
    if weights is not None:
        weights = weights[torch.from_numpy(real).to(weights.device)]
    return bags.keeping(real), weights
