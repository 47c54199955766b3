"""Divides each machine's memory among the shards that are on it now.

A *pool* is memory that processes compete for: a machine's, or that of a control group with a limit.
Each shard reports the size of its pools, and its limit is the least of its equal shares of them. A
shard that was given a `memory_limit` reports no pools, and keeps that limit.

The coordinator sends the limit in answer to every report. A move cannot wait for the next report,
so it also sends the limits itself, before it copies and before it commits.
"""

from collections.abc import Mapping

from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import Records, State
from ps.protocol.codec import from_data
from ps.protocol.control import MemoryShare, ProcessFacts, ShardStatus


def share_of(index: int, state: State, facts: Mapping[int, ProcessFacts]) -> MemoryShare | None:
    """Returns None for a shard whose limit is fixed."""
    pools = facts[index].memory_pools
    if not pools:
        return None
    shards, stage = _sharers(state)
    if index >= shards:  # The move is adding or removing this shard.
        shards = state.wanted
    known = [facts[other].memory_pools for other in range(shards) if other in facts]
    limit = min(size // sum(pool in each for each in known) for pool, size in pools.items())
    return MemoryShare(limit, len(known) == shards, stage)


def send_shares(records: Records, fleet: ShardCaller, shards: int) -> None:
    """Gives the first `shards` shards their limits for the phase that a move is in.

    It asks them where they are, because a coordinator that has just restarted has had no reports.
    """
    answers = fleet.tell(range(shards), "status")
    facts = {index: from_data(data, ShardStatus).facts for index, data in answers.items()}
    shares = {index: share_of(index, records.state, facts) for index in facts}
    fleet.send({i: fleet.message("share", share=share) for i, share in shares.items() if share})


def _sharers(state: State) -> tuple[int, int]:
    """Returns the number of shards that memory is divided among, and the stage for a `Share`."""
    move, before, stage = state.move, state.layout.shards, 2 * state.layout.version
    if move and move["phase"] == "copy":
        # A shard takes its new rows before it drops any, so it gets the larger of its two limits.
        return min(before, move["target"]["shards"]), stage + 1
    if move and move["phase"] == "commit":
        return before if move["abandoned"] else move["target"]["shards"], stage + 2
    return before, stage
