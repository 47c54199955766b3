"""Puts together the cluster's status, as the plain data that users see."""

import time
from collections.abc import Mapping
from typing import Any

from ps.coordinator.registry import ShardRegistry
from ps.coordinator.state import ClusterState, LastCheckpoint
from ps.protocol.codec import to_data
from ps.protocol.control import ShardStatus, StoreStatus
from ps.protocol.namespaces import DEFAULT
from ps.protocol.view import LEADER, View
from ps.settings import Settings

PROBE_SECONDS = 2.0  # The longest that the status waits for the shards.


def cluster_status(
    settings: Settings,
    state: ClusterState,
    view: View,
    registry: ShardRegistry,
    replies: Mapping[int, ShardStatus],
    namespace: str,
) -> dict[str, Any]:
    """`replies` has the shards that answered. Figures that lack another's part are "partial"."""
    silent = set(range(state.layout.shards)) - replies.keys()
    counts = [reply.figures["rows"] for reply in replies.values()]
    groups = replies[LEADER].groups if LEADER in replies else {}
    namespaces: dict[str, dict[str, Any]] = {
        name or DEFAULT: {
            "checkpoint": _checkpoint(state.last_checkpoint(name)),
            "group": groups.get(name),
            "parameters": _parameters(state, name, replies, silent),
        }
        for name in sorted({"", namespace, *state.namespaces, *groups})
    }
    own = namespaces[namespace or DEFAULT]
    return {
        "cluster": state.cluster,
        "state_dir": settings.state_dir,
        "durability": settings.durability,
        "map_version": state.layout.version,
        "scaling": state.move is not None and state.move.edit is None,
        "restarts": state.restarts,
        "namespace": namespace or DEFAULT,
        "checkpoint": dict(own["checkpoint"]),
        "partial": bool(silent),
        "skew": max(counts) * len(counts) / sum(counts) if sum(counts) else 1.0,
        "group": own["group"],
        "parameters": own["parameters"],
        "namespaces": namespaces,
        "shards": _shards(state, view, registry, replies),
    }


def _checkpoint(saved: LastCheckpoint | None) -> dict[str, Any]:
    return {"path": saved and saved.path, "age_seconds": saved and time.time() - saved.created}


def _parameters(
    state: ClusterState, namespace: str, replies: Mapping[int, ShardStatus], silent: set[int]
) -> dict[str, dict[str, Any]]:
    parameters = {}
    for name, entry in state.namespaces.get(namespace, {}).items():
        spec, key = entry.spec, entry.spec.qualified_name
        parts = [reply.stores[key] for reply in replies.values() if key in reply.stores]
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
