"""Bags of ids whose rows are pooled into one, and their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.slices import as_choice, as_ids, as_values

MODES, POOLS = ("sum", "mean"), ("worker", "shards")


@dataclass(frozen=True, eq=False, init=False)
class Bags:
    """Lists of ids. Pulled in place of ids, each gives one row: the sum or mean of its ids' rows.

    ids: 2-D with a bag in each row, or 1-D with `offsets`, which say where each bag starts.
    weights: a factor for each id's row, in the shape of `ids`. The mode must be "sum".
    mode: "sum" or "mean". An empty bag gives zeros.
    pool: "shards" lets each shard add up its own rows where that moves fewer bytes, which changes
        the order of the additions. With "worker", the result does not depend on the shards.

    It keeps copies of its arguments and never changes, so a push that is given the bags of an
    earlier pull reuses that pull's routing.

        bags = ps.Bags([7, 42, 7], offsets=[0, 2])
        pooled = client.pull("items", bags)
        client.push({"items": ps.BagGradient(bags, np.ones_like(pooled))})
    """

    ids: Ints  # The ids of all the bags, end to end.
    bounds: Ints  # Bag i has the ids from bounds[i] up to bounds[i + 1].
    weights: Floats | None
    mode: str
    pool: str

    def __init__(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        mode: str = "sum",
        pool: str = "worker",
    ) -> None:
        as_choice(mode, "mode", MODES)
        as_choice(pool, "pool", POOLS)
        given = as_ids(ids, "ps.Bags")
        starts = None if offsets is None else as_ids(offsets, "ps.Bags", "offsets")
        bounds, factors = bounds_of("ps.Bags", given, starts), None
        if weights is not None:
            if mode != "sum":
                raise InvalidError("ps.Bags: weights need mode='sum'")
            factors = as_values(weights, "ps.Bags", given.shape, "weights").flatten()
            if not np.isfinite(factors).all():
                raise InvalidError("ps.Bags: the weights have NaN or infinity")
        self._adopt(given.flatten(), bounds, factors, mode, pool)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __repr__(self) -> str:
        return f"<{len(self)} bags of {len(self.ids)} ids, mode={self.mode!r}, pool={self.pool!r}>"

    def _adopt(self, ids: Ints, bounds: Ints, weights: Floats | None, mode: str, pool: str) -> None:
        for array in (ids, bounds) if weights is None else (ids, bounds, weights):
            array.setflags(write=False)
        vars(self).update(ids=ids, bounds=bounds, weights=weights, mode=mode, pool=pool)

    @property
    def sizes(self) -> Ints:
        """The number of ids in each bag."""
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def summed(self) -> "Bags":
        """The same bags with the mode "sum". It is always the same object, so caches can use it."""
        return self if self.mode == "sum" else self._summed

    @cached_property
    def _summed(self) -> "Bags":
        return unchecked_bags(self.ids, self.bounds, self.weights, "sum", self.pool)

    @cached_property
    def largest_weight(self) -> float:
        """The largest magnitude of a weight, or 1 if there are none.

        It is infinite if a weight is not finite, which `unchecked_bags` allows.
        """
        largest = 1.0 if self.weights is None else float(np.abs(self.weights).max(initial=0))
        return largest if math.isfinite(largest) else math.inf

    def gradient_of_sums(self, values: Floats) -> Floats:
        """Turns the gradient of the pooled rows into that of the sums, which differs for "mean"."""
        if self.mode == "sum":
            return values
        divisors = np.maximum(self.sizes, 1).astype(np.float32)
        quotients: Floats = np.divide(values, divisors[:, None], order="C")
        return quotients

    def keeping(self, kept: np.ndarray) -> "Bags":
        """Returns the same bags with only those ids for which `kept` is true."""
        bounds = np.concatenate([[0], kept.cumsum()])[self.bounds]
        weights = None if self.weights is None else self.weights[kept]
        return unchecked_bags(self.ids[kept], bounds, weights, self.mode, self.pool)


@dataclass(frozen=True, eq=False, slots=True)
class BagGradient:
    """The gradient of what a pull of `bags` gave: `values[i]` belongs to bag `i`.

    It has the same effect, bit for bit, as a `GradientSlice` with a row for each of the ids.
    """

    bags: Bags
    values: ArrayLike


class Feature(NamedTuple):
    """Bags to pull, and the float32 matrix to fill with a row for each.

    `out` may be some columns of a wider matrix.
    """

    bags: Bags
    out: Floats


class Features(list[Feature]):
    """All that one pull wants of one table. The pull's result is the first feature's `out`."""


def unchecked_bags(
    ids: Ints,
    bounds: Ints | None = None,
    weights: Floats | None = None,
    mode: str = "sum",
    pool: str = "worker",
) -> Bags:
    """Makes bags of arrays that the caller has checked, and will not change. They are not copied.

    Without `bounds`, each id is a bag.
    """
    bags = Bags.__new__(Bags)
    bags._adopt(ids, np.arange(len(ids) + 1) if bounds is None else bounds, weights, mode, pool)
    return bags


def joined(many: Sequence[Bags]) -> Bags:
    """Returns all of the bags in order, as one `Bags` with the mode "sum"."""
    if len(many) == 1:
        return many[0].summed
    bounds = np.concatenate([[0], *(bags.sizes for bags in many)]).cumsum()
    weights = None
    if any(bags.weights is not None for bags in many):
        weights = np.concatenate(
            [np.ones(len(b.ids), np.float32) if b.weights is None else b.weights for b in many]
        )
    return unchecked_bags(np.concatenate([bags.ids for bags in many]), bounds, weights)


def check_vectors(name: str, row_shape: tuple[int, ...]) -> None:
    """Raises unless rows of this shape can be pooled."""
    if len(row_shape) != 1:
        raise InvalidError(f"bags pool vectors, and the rows of {name!r} have shape {row_shape}")


def bounds_of(who: str, ids: Ints, offsets: Ints | None, include_last_offset: bool = False) -> Ints:
    """Returns where each bag starts in the flat ids, and then where the last one ends."""
    if ids.ndim == 2 and offsets is None:
        count, size = ids.shape
        return np.arange(0, ids.size + 1, size) if size else np.zeros(count + 1, np.int64)
    if ids.ndim != 1 or offsets is None:
        raise InvalidError(
            f"{who}: give 2-D ids, or 1-D ids and offsets; these are {ids.ndim}-D"
            f" {'without' if offsets is None else 'with'} offsets"
        )
    if offsets.ndim != 1:
        raise InvalidError(f"{who}: offsets must be 1-D, not {offsets.ndim}-D")
    bounds = offsets.copy() if include_last_offset else np.append(offsets, len(ids))
    ends = len(bounds) and bounds[0] == 0 and bounds[-1] == len(ids)
    if not ends or (bounds[1:] < bounds[:-1]).any():
        raise InvalidError(
            f"{who}: offsets must start at 0, never fall, and"
            f" {'end at' if include_last_offset else 'stay within'} the number of ids, {len(ids)}"
        )
    return bounds
