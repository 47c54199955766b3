"""Decides which ids get a row, in a table with a `min_count`."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Bytes, Ints
from ps.kernels.index.admission import HEADER, screen
from ps.kernels.unsafe.arena import Arena
from ps.layout import BUCKETS
from ps.protocol.spec import Spec


def bucket_bytes(spec: Spec) -> int:
    """Returns the size of each bucket's counts, or 0 if the table admits every id."""
    return spec.counters // BUCKETS // HEADER * HEADER if spec.min_count > 1 else 0


class Admission:
    """Counts the ids that have no row yet, in one sketch for each bucket so that they can move."""

    def __init__(self, spec: Spec, earlier: "Admission | None" = None) -> None:
        """It goes on with the counts of `earlier`, if those are of the same size."""
        self._min_count = spec.min_count
        self._repeats = not (spec.optimizer and spec.optimizer.slice_dedup)
        self.bucket_bytes: int = bucket_bytes(spec)
        if earlier and earlier.bucket_bytes == self.bucket_bytes:
            self._arena: Arena = earlier._arena
        else:
            self._arena = Arena(BUCKETS * self.bucket_bytes)
        self._sketches: Bytes = self._arena.bytes.reshape(BUCKETS, -1)

    def screen(self, ids: Ints, slots: Ints) -> None:
        """Counts each id that has no slot once, and marks it REJECTED unless it has earned one."""
        if not self._repeats:
            screen(self._sketches, ids, self._min_count, slots)
            return
        _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
        order = np.sort(firsts)
        verdicts = slots[order]
        screen(self._sketches, ids[order], self._min_count, verdicts)
        slots[order] = verdicts
        slots[:] = slots[firsts][groups]

    def export(self, buckets: Ints) -> dict[str, NDArray[np.generic]]:
        return {"buckets": buckets, "sketches": self._sketches[buckets]}

    def load(self, buckets: Ints, sketches: Bytes) -> None:
        self._sketches[buckets] = sketches
