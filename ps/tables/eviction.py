"""Decides which rows leave a table that has a `max_age` or `max_rows`."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_INTS, Ints, is_among
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.tags import STEP_SHIFT, USES_MASK
from ps.layout import BUCKETS, buckets_of, mix
from ps.protocol.spec import Spec

# Finding rows to evict reads every row's tag, so it is done in batches: once per this fraction of
# `max_age`, and for this fraction of the cap at a time.
_BATCHES = 32


def evicts(spec: Spec) -> bool:
    return spec.max_age is not None or spec.max_rows is not None


def too_old(spec: Spec, index: HashIndex, step: int, owned: NDArray[np.bool_] | None) -> Ints:
    """Returns the slots of rows that none of the last `max_age` steps updated.

    `owned` has the shard's buckets if the table has rows of others, which are passed over.
    """
    if spec.max_age is None or step < spec.max_age or step % max(spec.max_age // _BATCHES, 1):
        return NO_INTS
    slots = np.flatnonzero(index.tags < (step - spec.max_age + 1) << STEP_SHIFT)
    return slots if owned is None else slots[owned[buckets_of(index.ids[slots])]]


def row_cap(spec: Spec, buckets: int) -> int | None:
    """Returns the share of `max_rows` that falls to a shard with so many buckets."""
    return None if spec.max_rows is None else max(spec.max_rows * buckets // BUCKETS, 1)


def excess_rows(spec: Spec, rows: int, buckets: int) -> int:
    """Returns how many of its rows a shard with so many buckets must evict for the cap."""
    cap = row_cap(spec, buckets)
    return 0 if cap is None or rows <= cap else rows - cap + cap // _BATCHES


def least_worth(
    spec: Spec,
    index: HashIndex,
    count: int,
    step: int,
    written: Ints,
    owned: NDArray[np.bool_] | None,
) -> Ints:
    """Returns the sorted slots of so many rows to evict, chosen without regard to slots.

    Assignments take no step, so their rows tie with others; the ids just `written` then go last.
    `owned` is as for `too_old`.
    """
    own = None if owned is None else np.flatnonzero(owned[buckets_of(index.ids.copy())])
    ids, tags = (index.ids, index.tags) if own is None else (index.ids[own], index.tags[own])
    worth = tags >> STEP_SHIFT
    if spec.evict == "lfu":
        # What this step wrote goes last, or no new id could ever displace an old one.
        worth |= np.where(worth < step, tags & USES_MASK, USES_MASK) << (63 - STEP_SHIFT)
    bar = np.partition(worth, count - 1)[count - 1]
    below, level = np.flatnonzero(worth < bar), np.flatnonzero(worth == bar)
    tied = ids[level]
    draw = np.lexsort((mix(mix(tied.view(np.uint64))), is_among(tied, written)))
    chosen = np.sort(np.concatenate([below, level[draw[: count - len(below)]]]))
    return chosen if own is None else own[chosen]
