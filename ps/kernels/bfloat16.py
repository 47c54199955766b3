"""bfloat16, the upper half of a float32. Every backend rounds exactly as this file does."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints

Halves: TypeAlias = NDArray[np.uint16]

LARGEST = float(np.uint32(0x7F7F0000).view(np.float32))
# These odd multipliers make the hash that spreads a row's random word over its columns.
COLUMN_STRIDE, FIRST_MIX, SECOND_MIX = 0x9E3779B9, 0x7FEB352D, 0x846CA68B


def widen(halves: Halves) -> Floats:
    """Convert to float32, which is exact."""
    return (halves.astype(np.uint32) << 16).view(np.float32)


def round_nearest(values: Floats | float) -> Halves:
    """Round to the nearest bfloat16. Ties go to the even neighbour."""
    bits = _bits(values)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def round_stochastic(values: Floats, noise: Ints) -> Halves:
    """Round away from zero with the probability that makes the result unbiased.

    `values` has shape (rows, width), and `noise` one random word for each row.
    """
    seeds = (noise ^ (noise >> 32)).astype(np.uint32)
    x = seeds[:, None] + np.arange(values.shape[1], dtype=np.uint32) * np.uint32(COLUMN_STRIDE)
    x = (x ^ (x >> 16)) * np.uint32(FIRST_MIX)
    x = (x ^ (x >> 15)) * np.uint32(SECOND_MIX)
    halves: Halves = ((_bits(values) + (x >> 16)) >> 16).astype(np.uint16)
    return halves


def _bits(values: Floats | float) -> NDArray[np.uint32]:
    # Values are clipped first, or the carry could turn a finite number into infinity.
    clipped: Floats = np.clip(np.atleast_1d(np.asarray(values, np.float32)), -LARGEST, LARGEST)
    return clipped.view(np.uint32)
