"""Divides each machine's memory among the shards that are on it now.

A *pool* is memory that processes compete for: a machine's, or that of a control group with a limit.
Each shard reports the size of its pools, and its limit is the least of its equal shares of them. A
shard that was given a `memory_limit` reports no pools, and keeps that limit.

The coordinator sends the limit in answer to every report. A move cannot wait for the next report,
so it also sends the limits itself, before it copies and before it commits.
"""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import Records, State
from ps.tables.parameter_store import ParameterStore

POOLS = "memory_pools"  # The key of a shard's pools among the facts that it reports.

Facts = Mapping[int, Mapping[str, Any]]  # By shard.


class Share(NamedTuple):
    limit: int
    exact: bool  # If not, some shard has yet to say where it is, and the true limit may be lower.
    stage: int  # This rises as moves go on, so that a delayed answer cannot undo a later one.

    def replacing(self, limit: int) -> int:
        """Returns the limit for a shard that has had `limit` until now."""
        return self.limit if self.exact else min(self.limit, limit)


class Budget:
    """Keeps a shard's limit at its latest share. Rows beyond a lower limit stay where they are."""

    def __init__(self, model: ParameterStore) -> None:
        self._model = model
        self._lock = threading.Lock()  # It guards `_stage` and the writing of the model's limit.
        self._stage = 0

    def accept(self, share: Share) -> None:
        with self._lock:
            if share.stage >= self._stage:
                self._stage = share.stage
                self._model.memory_limit = share.replacing(self._model.memory_limit)

    def on_request(self, arguments: dict[str, Any], *_: object) -> None:
        self.accept(Share(*arguments["share"]))


def share_of(index: int, state: State, facts: Facts) -> Share | None:
    """Returns None for a shard whose limit is fixed."""
    pools = facts.get(index, {}).get(POOLS)
    if not pools:
        return None
    shards, stage = _sharers(state)
    if index >= shards:  # The move is adding or removing this shard.
        shards = state.wanted
    known = [facts[other].get(POOLS, {}) for other in range(shards) if other in facts]
    limit = min(size // sum(pool in each for each in known) for pool, size in pools.items())
    return Share(limit, len(known) == shards, stage)


def send_shares(records: Records, fleet: ShardCaller, shards: int) -> None:
    """Gives the first `shards` shards their limits for the phase that a move is in.

    It asks them where they are, because a coordinator that has just restarted has had no reports.
    """
    facts = fleet.tell(range(shards), "status")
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
