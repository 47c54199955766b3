"""Looks up and tags the rows of many tables and dense slices in one compiled call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.index import loops
from ps.kernels.index.hash_index import HashIndex


class RowRange:
    """The index of a dense slice, which holds `count` rows: the slot of an id is `id - start`."""

    def __init__(self, start: int, count: int) -> None:
        if start < 0 or count < 0:
            raise ValueError(f"there is no range of {count} rows from row {start}")
        self._descriptor = np.zeros(loops.FIELDS, np.int64)
        self._descriptor[[loops.START, loops.COUNT]] = start, count

    def __len__(self) -> int:
        return int(self._descriptor[loops.COUNT])


class IndexSet:
    """The indexes that a request names, in its order. It stays valid as they grow and shrink.

    Ids and slots are laid end to end, with `counts[i]` of them for the i-th index. A call whose
    sizes do not agree raises `ValueError` and changes nothing.
    """

    def __init__(self, indexes: Sequence[HashIndex | RowRange]) -> None:
        self._indexes = tuple(indexes)  # This keeps the memory at the addresses alive.
        descriptors = (index._descriptor for index in self._indexes)
        self._addresses = np.array([each.ctypes.data for each in descriptors], np.int64)

    def find(self, counts: Ints, ids: Ints, owned: NDArray[np.bool_]) -> tuple[Ints, Ints, int]:
        """Return each id's slot or MISSING, the number missing from each index, and their total.

        `owned` says which buckets are this shard's. The total is `-1 - i` if `ids[i]` is outside
        its `RowRange`, or has no row and lies in another shard's bucket; the arrays then mean
        nothing. No index changes, so many threads may call this at once.
        """
        slots, missing = np.empty(len(ids), np.int64), np.empty(len(counts), np.int64)
        return slots, missing, loops.find(self._addresses, counts, ids, owned, slots, missing)

    def touch(self, counts: Ints, slots: Ints, steps: Ints, checkpoint_generation: int) -> None:
        """Note in their tags that the i-th index's rows were written at `steps[i]`.

        Negative slots are skipped, and so is a `RowRange`, which has no tags.
        """
        loops.touch(self._addresses, counts, slots, steps, checkpoint_generation)
