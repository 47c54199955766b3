"""Stops all writes for a move, at a point where the shards agree as far as they can be made to."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ps.coordinator.move import FreezePoint
from ps.coordinator.push_summary import PushSummary
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState
from ps.protocol.moves import Drain, Freeze, Frozen
from ps.protocol.view import LEADER

# A push that has reached only some shards gets this long to reach the others, so that an edit of
# the catalog comes wholly before or after it. Its worker may be dead, and all others are waiting.
DRAIN_SECONDS = 2.0


def freeze(state: ClusterState, attempt: int, caller: ShardCaller) -> FreezePoint:
    shards, version = range(state.layout.shards), state.layout.version
    frozen = caller.tell(shards, Drain(version, attempt))
    decisions, deadline = frozen[LEADER].decisions, caller.deadline(DRAIN_SECONDS)
    while (pushes := _unfinished(state, frozen)) and deadline.left() > 0:
        frozen = caller.tell(shards, Drain(version, attempt, pushes))
        deadline.pause()
    for namespace, decision in decisions.items():
        if namespace in state.namespaces:
            caller.finish_round(namespace, decision)
    frozen = caller.tell(shards, Freeze(version, attempt))
    pushes_by_client, behind = _summarise(state, frozen)
    steps = Counter(part for parts in behind.values() for part in parts)
    # A half-applied push counts as a step from now on. Its rest will come marked as `resumed`.
    progress = {}
    for name, entry in state.entries.items():
        parts = {shard: frozen[shard].progress[name] for shard in entry.holders(state.layout)}
        progress[name] = replace(
            max(parts.values(), key=lambda part: part.step),
            step=max(part.step + steps[name, shard] for shard, part in parts.items()),
            shrunk=max(part.shrunk for part in parts.values()),
        )
    rounds = {name: decision.round for name, decision in decisions.items() if decision.round}
    rollbacks = tuple(one.rollbacks for one in frozen.values())
    return FreezePoint(pushes_by_client, progress, rounds.pop("", 0), rollbacks, rounds)


def _unfinished(state: ClusterState, frozen: Mapping[int, Frozen]) -> dict[str, int]:
    """Returns, by client, the number of each push that has stepped a name on only some shards."""
    pushes, behind = _summarise(state, frozen)
    return {client: pushes[client].number for client, parts in behind.items() if parts}


def _summarise(
    state: ClusterState, frozen: Mapping[int, Frozen]
) -> tuple[dict[str, PushSummary], dict[str, list[tuple[str, int]]]]:
    """Returns each client's summary, and the names and shards that its push has yet to step."""
    histories = {shard: reply.history.receipts() for shard, reply in frozen.items()}
    pushes, behind = {}, {}
    for client in sorted({client for history in histories.values() for client in history}):
        receipts = {s: history[client] for s, history in histories.items() if client in history}
        pushes[client] = summary = PushSummary.of(receipts)
        if unreached := frozen.keys() - summary.applied_by:
            stepped = {name for shard in summary.applied_by for name in receipts[shard].stepped}
            behind[client] = [
                (name, shard)
                for name in stepped & state.entries.keys()
                for shard in unreached.intersection(state.entries[name].holders(state.layout))
            ]
    return pushes, behind
