"""Arithmetic on the gradients of bags that needs no table."""

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.checks import check_groups, check_indices
from ps.kernels.jit import F32, I64, VOID, kernel, reads, writes

_LANES = 16


def safe_magnitude(limit: float, ids: int, largest_weight: float) -> float:
    """Returns a bound on bags' gradients under which no sum of `ids` terms can exceed `limit`.

    Rounding adds to a sum at most the term's own size, and the other factor of 2 is to spare.
    """
    return limit / (4 * max(ids, 1) * max(largest_weight, 1.0))


def weight_gradients(rows: Floats, places: Ints, bounds: Ints, gradients: Floats) -> Floats:
    """Returns for each id the dot product of its row, `rows[places[i]]`, and its bag's gradient."""
    if gradients.shape != (len(bounds) - 1, rows.shape[1]):
        raise ValueError(f"{len(bounds) - 1} bags cannot have a gradient of {gradients.shape}")
    check_groups(bounds, len(places))
    check_indices(places, len(rows))
    out = np.empty(len(places), np.float32)
    _dot_rows(rows, places, bounds, gradients, np.empty(_LANES, np.float32), out)
    return out


@kernel(VOID(reads(F32, 2), reads(I64), reads(I64), reads(F32, 2), writes(F32), writes(F32)))
def _dot_rows(
    rows: Floats, places: Ints, bounds: Ints, gradients: Floats, lanes: Floats, out: Floats
) -> None:
    width = rows.shape[1]
    whole = width - width % _LANES
    for bag in range(len(bounds) - 1):
        gradient = gradients[bag]
        for i in range(bounds[bag], bounds[bag + 1]):
            row, total = rows[places[i]], np.float32(0)
            lanes[:] = 0
            for start in range(0, whole, _LANES):
                for j in range(_LANES):
                    lanes[j] += row[np.uint64(start + j)] * gradient[np.uint64(start + j)]
            for j in range(_LANES if whole else 0):
                total += lanes[j]
            for j in range(whole, width):
                total += row[j] * gradient[j]
            out[i] = total
