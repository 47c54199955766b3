"""Decides which rows leave a table that has a `max_age` or `max_rows`."""

import numpy as np

from ps.arrays import NO_INTS, Ints
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.tags import STEP_SHIFT, USES_MASK
from ps.layout import BUCKETS, mix
from ps.protocol.spec import Spec

# Finding rows to evict reads every row's tag, so it is done in batches: once per this fraction of
# `max_age`, and for this fraction of the cap at a time.
_BATCHES = 32


def evicts(spec: Spec) -> bool:
    return spec.max_age is not None or spec.max_rows is not None


def too_old(spec: Spec, index: HashIndex, step: int) -> Ints:
    """Returns the slots of rows that none of the last `max_age` steps updated."""
    if spec.max_age is None or step < spec.max_age or step % max(spec.max_age // _BATCHES, 1):
        return NO_INTS
    return np.flatnonzero(index.tags < (step - spec.max_age + 1) << STEP_SHIFT)


def row_cap(spec: Spec, buckets: int) -> int | None:
    """Returns the share of `max_rows` that falls to a shard with so many buckets."""
    return None if spec.max_rows is None else max(spec.max_rows * buckets // BUCKETS, 1)


def too_many(spec: Spec, index: HashIndex, buckets: int, step: int, written: Ints) -> Ints:
    """Returns the sorted slots of the rows to evict for the cap, chosen without regard to slots.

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
