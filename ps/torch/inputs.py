"""Checks what a forward pass is given, and turns it into bags."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Ints
from ps.bags import Bags, bounds_of, unchecked_bags
from ps.errors import InvalidError
from ps.slices import as_ids
from ps.torch.compiling import check_not_traced, check_not_transformed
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


def read_ids(input: object, table: str) -> Ints:
    """Returns the ids of a forward pass. Those of a nested tensor come end to end."""
    check_not_traced(table, input)
    try:
        return integers(_jagged(input, table).values() if is_nested(input) else input, table)
    except RuntimeError:
        check_not_transformed(table)
        raise


def arguments_of(given: Any) -> Sequence[Any]:
    """Returns the arguments of one feature of a collection, which may be just its ids."""
    # A DataLoader's collation turns tuples into lists.
    listed = isinstance(given, list) and given and isinstance(given[0], Tensor)
    return given if listed or isinstance(given, tuple) else (given,)


def is_nested(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_nested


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
    ids, factors = read_ids(input, table), None
    if is_nested(input):
        offsets, include_last_offset = _jagged(input, table).offsets(), True
        weights = _jagged(weights, table).values() if is_nested(weights) else weights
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
    if starts is not None and ids.ndim == starts.ndim == 1:
        # As in PyTorch, the ids beyond the end of the last bag belong to none.
        end = (starts[-1] if include_last_offset else len(ids)) if len(starts) else 0
        if 0 <= end < len(ids):
            ids, factors = ids[:end], None if factors is None else factors[:end]
            weights = None if weights is None else weights[:end]
    bounds = bounds_of(f"table {table!r}", ids, starts, include_last_offset)
    bags = unchecked_bags(ids.reshape(-1), bounds, factors, mode, pool)
    if padding_idx is None or (real := bags.ids != padding_idx).all():
        return bags, weights
    if weights is not None:
        weights = weights[torch.from_numpy(real).to(weights.device)]
    return bags.keeping(real), weights


def _jagged(nested: Any, table: str) -> Any:
    if nested.layout != torch.jagged or nested.lengths() is not None:
        raise InvalidError(
            f"table {table!r}: a nested tensor must have layout=torch.jagged, and be contiguous"
        )
    return nested
