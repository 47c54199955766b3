"""Divides each machine's memory among the shards that are on it now.

A *pool* is memory that processes compete for: a machine's, or that of a control group with a limit.
Each shard reports the size of its pools, and its limit is the least of its equal shares of them. A
shard that was given a `memory_limit` reports no pools, and keeps that limit.

The coordinator sends the limit in answer to every report. A move cannot wait for the next report,
so it also sends the limits itself, before it copies and before it commits.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from ps.coordinator.move import MovePhase
from ps.coordinator.state import ClusterState
from ps.protocol.control import MemoryShare, ProcessFacts


def share_of(
    index: int,
    state: ClusterState,
    facts: Mapping[int, ProcessFacts],
    backups: Mapping[int, Sequence[ProcessFacts]] = MappingProxyType({}),
) -> MemoryShare | None:
    """Returns a shard's share, or None if its limit is fixed. The keys of both maps are shards.

    Every copy must be able to hold what the primary takes, so the share is the least of theirs.
    """
    if not facts[index].memory_pools:
        return None
    shards, stage = _sharers(state)
    if index >= shards:  # The move is adding or removing this shard.
        shards = state.running_shards
    copies = {i: [facts[i], *backups.get(i, ())] for i in range(shards) if i in facts}
    sharers = Counter(pool for own in copies.values() for one in own for pool in one.memory_pools)
    pools = [item for one in copies[index] for item in one.memory_pools.items()]
    limit = min(size // sharers[pool] for pool, size in pools)
    return MemoryShare(limit, len(copies) == shards, stage)


def _sharers(state: ClusterState) -> tuple[int, int]:
    """Returns the number of shards that memory is divided among, and the share's stage."""
    move, before = state.move, state.layout.shards
    stage = 4 * state.serial  # Every move has a higher serial, even after one that was given up.
    if move is None:
        return before, stage + 3
    match move.phase:
        case MovePhase.START:
            return before, stage
        case MovePhase.PRECOPY | MovePhase.FREEZE | MovePhase.COPY:
            # A shard takes new rows before it drops any, so it gets the larger of its two limits.
            return min(before, move.target.shards), stage + 1
        case MovePhase.COMMIT if not move.abandoned:
            return move.target.shards, stage + 2
    return before, stage + 2
