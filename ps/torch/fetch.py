"""What one lookup asks the shards for, and how its output is made from their answer."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from ps.arrays import Floats, aligned_floats
from ps.bags import Bags, Feature, unchecked_bags
from ps.kernels.cpu.sums import sum_rows
from ps.kernels.grouping import distinct
from ps.kernels.pooling import groups_of
from ps.torch.memory import empty_rows


class RowRequest(NamedTuple):
    """Asks for the pooled rows of some bags of the table `name`, for a model on `device`."""

    name: str
    dim: int
    device: torch.device
    bags: Bags
    by_id: bool = False  # If this is set, each distinct id's own row is needed too.
    out: Floats | None = None  # If this is given, the pooled rows must be written into it.

    def destination(self) -> Floats:
        """Returns the array that is to hold the pooled rows."""
        return empty_rows(len(self.bags), self.dim, self.device) if self.out is None else self.out


class Fetch:
    """The buffer that a pull fills for one request, perhaps ahead of the forward pass.

    The pull fills `feature` with the pooled rows or, for a request `by_id`, with the row of each
    distinct id. In that case `places` gives the row for each of the bags' ids.
    """

    def __init__(self, request: RowRequest) -> None:
        self.request = request
        if request.by_id:
            ids, self.places = distinct(request.bags.ids)
            self.feature = Feature(unchecked_bags(ids), aligned_floats(len(ids), request.dim))
        else:
            self.feature = Feature(request.bags, request.destination())

    def copy(self) -> Self:
        """Returns a finished fetch with rows of its own, since a model may overwrite its output."""
        twin = copy.copy(self)
        twin.request = self.request._replace(out=None)
        twin.feature = Feature(self.feature.bags, aligned_floats(*self.feature.out.shape))
        twin.feature.out[:] = self.feature.out
        return twin

    @staticmethod
    def all_serve(fetches: Sequence["Fetch"], requests: Sequence[RowRequest]) -> bool:
        return len(fetches) == len(requests) and all(map(Fetch.serves, fetches, requests))

    def serves(self, request: RowRequest) -> bool:
        """Says whether these rows can answer `request`.

        Distinct rows serve any bags of the same ids, with any weights. Pooled rows serve only the
        same bags.
        """
        ours, theirs = self.request.bags, request.bags
        if request.name != self.request.name or not np.array_equal(ours.ids, theirs.ids):
            return False
        if self.request.by_id or request.by_id:
            return self.request.by_id
        if (ours.mode, ours.pool) != (theirs.mode, theirs.pool):
            return False
        if ours.weights is None or theirs.weights is None:
            return ours.weights is theirs.weights and np.array_equal(ours.bounds, theirs.bounds)
        same = np.array_equal(ours.weights, theirs.weights, equal_nan=True)
        return same and np.array_equal(ours.bounds, theirs.bounds)

    def pooled(self, request: RowRequest) -> Floats:
        """Returns the pooled rows for a request that this serves. The pull must have finished."""
        rows = self.feature.out
        if self.request.by_id:
            out = request.destination()
            sum_rows(rows, groups_of(request.bags, self.places), out)
            return out
        if request.out is None or request.out is rows:
            return rows
        request.out[:] = rows
        return request.out
