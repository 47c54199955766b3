"""Divides each machine's memory among the shards that are on it now.

A *pool* is memory that processes compete for: a machine's, or that of a control group with a limit.
Each shard reports the size of its pools, and its limit is the least of its equal shares of them. A
shard that was given a `memory_limit` reports no pools, and keeps that limit.

The coordinator sends the limit in answer to every report. A move cannot wait for the next report,
so it also sends the limits itself, before it copies and before it commits.
"""

from collections.abc import Mapping

from ps.coordinator.move import MovePhase
from ps.coordinator.state import ClusterState
from ps.protocol.control import MemoryShare, ProcessFacts


def share_of(
    index: int, state: ClusterState, facts: Mapping[int, ProcessFacts]
) -> MemoryShare | None:
    """Returns a shard's share, or None if its limit is fixed. The keys of `facts` are shards."""
    pools = facts[index].memory_pools
    if not pools:
        return None
    shards, stage = _sharers(state)
    if index >= shards:  # The move is adding or removing this shard.
        shards = state.running_shards
    known = [facts[other].memory_pools for other in range(shards) if other in facts]
    limit = min(size // sum(pool in each for each in known) for pool, size in pools.items())
    return MemoryShare(limit, len(known) == shards, stage)


def _sharers(state: ClusterState) -> tuple[int, int]:
    """Returns the number of shards that memory is divided among, and the share's stage."""
    move, before, stage = state.move, state.layout.shards, 2 * state.layout.version
    if move and move.phase is MovePhase.COPY:
        # A shard takes its new rows before it drops any, so it gets the larger of its two limits.
        return min(before, move.target.shards), stage + 1
    if move and move.phase is MovePhase.COMMIT:
        return before if move.abandoned else move.target.shards, stage + 2
    return before, stage
