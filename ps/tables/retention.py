"""Which ids get a row, and which rows leave."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_INTS, Bytes, Ints
from ps.kernels.index.admission import HEADER, screen
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.tags import STEP_SHIFT, USES_MASK
from ps.kernels.unsafe.arena import Arena
from ps.layout import BUCKETS, mix
from ps.protocol.spec import Spec

# Finding rows to evict reads every row's tag, so it is done in batches: once per this fraction of
# `max_age`, and for this fraction of the cap at a time.
_BATCHES = 32


class Admission:
    """The counts of ids that have no row yet."""

    def __init__(self, spec: Spec) -> None:
        self._min_count = spec.min_count
        self._repeats = not (spec.optimizer and spec.optimizer.slice_dedup)
        self.bucket_bytes = spec.counters // BUCKETS // HEADER * HEADER
        self._arena = Arena(BUCKETS * self.bucket_bytes)
        self.sketches: Bytes = self._arena.bytes.reshape(BUCKETS, -1)

    def screen(self, ids: Ints, slots: Ints) -> None:
        if not self._repeats:
            screen(self.sketches, ids, self._min_count, slots)
            return
        _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
        order = np.sort(firsts)
        verdicts = slots[order]
        screen(self.sketches, ids[order], self._min_count, verdicts)
        slots[order] = verdicts
        slots[:] = slots[firsts][groups]

    def export(self, buckets: Ints) -> dict[str, NDArray[np.generic]]:
        return {"buckets": buckets, "sketches": self.sketches[buckets]}


def too_old(spec: Spec, index: HashIndex, step: int) -> Ints:
    """The slots of rows that none of the last `max_age` steps updated."""
    if spec.max_age is None or step < spec.max_age or step % max(spec.max_age // _BATCHES, 1):
        return NO_INTS
    return np.flatnonzero(index.tags < (step - spec.max_age + 1) << STEP_SHIFT)


def row_cap(spec: Spec, buckets: int) -> int | None:
    return None if spec.max_rows is None else max(spec.max_rows * buckets // BUCKETS, 1)


def too_many(spec: Spec, index: HashIndex, buckets: int, step: int, written: Ints) -> Ints:
    """The sorted slots of the rows to evict for the cap. The choice does not depend on slots.

    Assignments take no step, so their rows tie with others; the ids just `written` then go last.
    """
    cap = row_cap(spec, buckets)
    if cap is None or len(index) <= cap:
        return NO_INTS
    excess = len(index) - cap + cap // _BATCHES
    worth = index.tags >> STEP_SHIFT
    if spec.evict == "lfu":
        # What this step wrote goes last, or no new id could ever displace an old one.
        worth |= np.where(worth < step, index.tags & USES_MASK, USES_MASK) << (63 - STEP_SHIFT)
    bar = np.partition(worth, excess - 1)[excess - 1]
    below, level = np.flatnonzero(worth < bar), np.flatnonzero(worth == bar)
    tied = index.ids[level]
    draw = np.lexsort((mix(mix(tied.view(np.uint64))), np.isin(tied, written)))
    return np.sort(np.concatenate([below, level[draw[: excess - len(below)]]]))
