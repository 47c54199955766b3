"""Puts together the cluster's status, as the plain data that users see."""

import time
from collections.abc import Mapping
from typing import Any

from ps.coordinator.registry import ShardRegistry
from ps.coordinator.state import ClusterState
from ps.protocol.codec import to_data
from ps.protocol.control import ShardStatus, StoreStatus
from ps.protocol.view import LEADER, View
from ps.settings import Settings

PROBE_SECONDS = 2.0  # The longest that the status waits for the shards.


def cluster_status(
    settings: Settings,
    state: ClusterState,
    view: View,
    registry: ShardRegistry,
    replies: Mapping[int, ShardStatus],
) -> dict[str, Any]:
    """`replies` has the shards that answered. Figures that lack another's part are "partial"."""
    silent = set(range(state.layout.shards)) - replies.keys()
    counts = [reply.figures["rows"] for reply in replies.values()]
    saved = state.checkpoint
    return {
        "cluster": state.cluster,
        "state_dir": settings.state_dir,
        "durability": settings.durability,
        "map_version": state.layout.version,
        "scaling": state.move is not None,
        "restarts": state.restarts,
        "checkpoint": {
            "path": saved and saved.path,
            "age_seconds": saved and time.time() - saved.created,
        },
        "partial": bool(silent),
        "skew": max(counts) * len(counts) / sum(counts) if sum(counts) else 1.0,
        "group": replies[LEADER].group if LEADER in replies else None,
        "parameters": _parameters(state, replies, silent),
        "shards": _shards(state, view, registry, replies),
    }


def _parameters(
    state: ClusterState, replies: Mapping[int, ShardStatus], silent: set[int]
) -> dict[str, dict[str, Any]]:
    parameters = {}
    for name, entry in state.entries.items():
        spec = entry.spec
        parts = [reply.stores[name] for reply in replies.values() if name in reply.stores]
        steps, rows, sizes, nonfinite = zip(*parts or [StoreStatus()], strict=True)
        parameters[name] = {
            "kind": "table" if spec.is_table else "parameter",
            "shape": list(spec.shape),
            "optimizer": spec.optimizer and type(spec.optimizer).__name__,
            "step": max(steps),
            "rows": sum(rows),
            "bytes": sum(sizes),
            "nonfinite_rows": sum(nonfinite),
            "partial": not silent.isdisjoint(entry.holders(state.layout)),
        }
    return parameters


def _shards(
    state: ClusterState, view: View, registry: ShardRegistry, replies: Mapping[int, ShardStatus]
) -> list[dict[str, Any]]:
    shards = []
    for index, shard in enumerate(view.shards):
        reply = replies.get(index)
        facts = reply.facts if reply else registry.facts(index)
        shards.append(
            {
                "index": index,
                "state": "serving" if reply else registry.why_silent(index),
                "error": shard.message or None,
                "address": shard.endpoint.address or None,
                "restarts": max(state.shard_record(index).starts - 1, 0),
                **(to_data(facts) if facts else dict.fromkeys(("pid", "node", "device"))),
                **(reply.figures if reply else {}),
            }
        )
    return shards
