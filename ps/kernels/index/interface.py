"""What a `HashIndex` and a `StaticIndex` share."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints


class Index(Protocol):
    """Reads a table's map from id to slot. `HashIndex` documents the methods."""

    def __len__(self) -> int: ...

    def find(self, ids: Ints) -> Ints: ...

    def select(self, slots: slice, buckets: NDArray[np.bool_], first: int, last: int) -> Ints: ...
