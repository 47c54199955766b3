"""Checks on what a forward pass is given, and the pooling of bags."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Ints
from ps.errors import InvalidError
from ps.slices import as_ids

MODES = ("sum", "mean", "max")


def integers(value: object, table: str, what: str = "ids") -> Ints:
    """A copy, because the caller may refill its buffer before the step."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidError(
            f"table {table!r}: {what} must be integers that fit int64, not {array.dtype}"
        )
    return as_ids(array, table).copy()


@dataclass(frozen=True)
class Bags:
    ids: Ints  # flat, without the padding
    sizes: Ints
    weights: Tensor | None

    def pool(self, rows: Tensor, mode: str) -> Tensor:
        count = len(self.sizes)
        if self.weights is not None:
            rows = rows * self.weights.to(rows).unsqueeze(1)
        if count == len(self.ids) and self.sizes.all():
            return rows
        if mode == "max":
            starts = torch.from_numpy(self.sizes.cumsum() - self.sizes).to(rows.device)
            positions = torch.arange(len(rows), device=rows.device)
            return torch.nn.functional.embedding_bag(positions, rows, starts, mode="max")
        # Forward and backward together, this is faster than embedding_bag, which sorts.
        owners = torch.from_numpy(np.repeat(np.arange(count), self.sizes)).to(rows.device)
        sums = rows.new_zeros(count, rows.shape[1]).index_add(0, owners, rows)
        if mode == "sum":
            return sums
        return sums / torch.from_numpy(np.maximum(self.sizes, 1)).to(sums).unsqueeze(1)


def read_bags(
    table: str,
    input: object,
    offsets: object | None,
    weights: Tensor | None,
    *,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Bags:
    ids = integers(input, table)
    if weights is not None:
        weights = torch.as_tensor(weights)
        if weights.shape != ids.shape:
            raise InvalidError(
                f"table {table!r}: per_sample_weights has shape {tuple(weights.shape)};"
                f" give it the shape of the ids, {ids.shape}"
            )
        weights = weights.reshape(-1)
    bounds = _bounds(table, ids, offsets, include_last_offset)
    ids = ids.reshape(-1)
    if padding_idx is not None:
        real = ids != padding_idx
        bounds = np.concatenate([[0], real.cumsum()])[bounds]
        ids = ids[real]
        if weights is not None:
            weights = weights[torch.from_numpy(real).to(weights.device)]
    return Bags(ids, bounds[1:] - bounds[:-1], weights)


def _bounds(table: str, ids: Ints, offsets: object | None, include_last_offset: bool) -> Ints:
    """Where each bag starts in the flat ids, and then where the last one ends."""
    if ids.ndim == 2 and offsets is None:
        return np.arange(len(ids) + 1, dtype=np.int64) * int(ids.shape[1])
    if ids.ndim != 1 or offsets is None:
        raise InvalidError(
            f"table {table!r}: give 2-D ids, or 1-D ids and offsets; these are {ids.ndim}-D"
            f" {'without' if offsets is None else 'with'} offsets"
        )
    bounds = integers(offsets, table, "offsets")
    if bounds.ndim != 1:
        raise InvalidError(f"table {table!r}: offsets must be 1-D, not {bounds.ndim}-D")
    if not include_last_offset:
        bounds = np.append(bounds, len(ids))
    ends = len(bounds) and bounds[0] == 0 and bounds[-1] == len(ids)
    if not ends or (bounds[1:] < bounds[:-1]).any():
        raise InvalidError(
            f"table {table!r}: offsets must start at 0, never fall, and"
            f" {'end at' if include_last_offset else 'stay within'} the number of ids, {len(ids)}"
        )
    return bounds
