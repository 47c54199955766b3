"""The arithmetic of a table's gradient, which is a list of parts with duplicate ids."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Floats, aligned_floats
from ps.bags import Bags, joined, unchecked_bags
from ps.kernels.cpu.sums import sum_rows
from ps.kernels.grouping import distinct, transposed
from ps.kernels.pooling import groups_of

Elementwise = Callable[[Tensor], Tensor]


class Part(NamedTuple):
    """What one lookup's backward pass has left: bags to be summed, and the gradient of each sum."""

    bags: Bags
    values: Floats
    unscaled: bool = False  # A GradScaler's factor has been taken out.

    def mapped(self, function: Elementwise) -> "Part":
        return self._replace(values=function(torch.from_numpy(self.values)).numpy())


def concatenated(parts: Sequence[Part]) -> Part:
    """Returns one part with all the bags, in order. There must be at least one part."""
    if len(parts) == 1:
        return parts[0]
    bags, values, unscaled = zip(*parts, strict=True)
    return Part(joined(bags), np.concatenate(values), all(unscaled))


def by_row(parts: Sequence[Part], *, add_duplicates: bool = True) -> Part:
    """Returns the same gradient with a row for each distinct id, or else for each occurrence."""
    bags, values, unscaled = concatenated(parts)
    ids, places = distinct(bags.ids) if add_duplicates else (bags.ids, np.arange(len(bags.ids)))
    sums = aligned_floats(len(ids), values.shape[1])
    sum_rows(values, transposed(groups_of(bags, places), len(ids)), sums)
    return Part(unchecked_bags(ids), sums, unscaled)


def norm(parts: Sequence[Part], order: float) -> float:
    """Returns the norm of the gradient, in which each id counts once, with its sum."""
    if not parts or not (rows := by_row(parts).values).size:
        return 0.0
    return float(torch.linalg.vector_norm(torch.from_numpy(rows), order))


def are_finite(parts: Sequence[Part]) -> bool:
    """Says whether no row would get NaN or infinity. An empty bag's gradient reaches no row."""
    return all(
        (np.isfinite(values).all(axis=1) | (bags.sizes == 0)).all() and bags.largest_weight < np.inf
        for bags, values, _ in parts
    )
