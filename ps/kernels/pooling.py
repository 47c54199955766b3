"""Pools bags on the host, from any source that gives a row for each id."""

from collections.abc import Callable

import numpy as np

from ps.arrays import Floats, Ints, aligned_floats
from ps.bags import Bags, Feature, Features, check_vectors
from ps.errors import OutOfMemoryError
from ps.kernels.backend import Groups
from ps.kernels.cpu.sums import sum_rows
from ps.kernels.grouping import distinct


def features_of(name: str, wanted: Bags | Features, row_shape: tuple[int, ...]) -> Features:
    """Check what a pull was given for that name, and return it with memory for the result."""
    check_vectors(name, row_shape)
    if isinstance(wanted, Bags):
        try:
            return Features([Feature(wanted, aligned_floats(len(wanted), *row_shape))])
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None
    return wanted


def groups_of(bags: Bags, members: Ints) -> Groups:
    """The bags as sums, with `members[i]` standing for the row of their i-th id."""
    return Groups(bags.bounds, members, bags.weights, bags.mode == "mean")


def pool_from(pull: Callable[[Ints], Floats], features: Features) -> Floats:
    """Fill the features from one `pull` of their distinct ids."""
    ids, places = distinct(np.concatenate([feature.bags.ids for feature in features]))
    rows, start = pull(ids), 0
    for bags, out in features:
        sum_rows(rows, groups_of(bags, places[start : (start := start + len(bags.ids))]), out)
    return features[0].out
