"""Puts together the cluster's status, as the plain data that users see."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ps.coordinator.mirrors import Mirrors
from ps.coordinator.provisioner import Host
from ps.coordinator.records import ShardRecord
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.state import ClusterState, LastCheckpoint
from ps.coordinator.state_file import FILE
from ps.protocol.codec import to_data
from ps.protocol.control import ProcessFacts, ShardStatus, StoreStatus
from ps.protocol.copies import CopyId
from ps.protocol.namespaces import DEFAULT
from ps.protocol.replication import CopyStatus
from ps.protocol.view import LEADER, View
from ps.settings import Settings
from ps.storage.fs.paths import shard_folder

PROBE_SECONDS = 2.0  # The longest that the status waits for the shards.


def cluster_status(
    settings: Settings,
    state: ClusterState,
    view: View,
    registry: ShardRegistry,
    replies: Mapping[int, ShardStatus],
    backups: Mapping[CopyId, CopyStatus],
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
        "replicas": settings.replicas,
        "min_replicas": settings.min_replicas,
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
        "shards": _shards(settings, state, view, registry, replies, backups),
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
    settings: Settings,
    state: ClusterState,
    view: View,
    registry: ShardRegistry,
    replies: Mapping[int, ShardStatus],
    backups: Mapping[CopyId, CopyStatus],
) -> list[dict[str, Any]]:
    shards = []
    for index, shard in enumerate(view.shards):
        reply, record = replies.get(index), state.shard_record(index)
        first = record.copy(record.primary) or record.members[0]
        facts = reply.facts if reply else registry.facts(CopyId(index, first.number))
        copies = _copies(settings, index, record, registry, reply, backups)
        level = sum(copy["state"] == "serving" for copy in copies)
        hosts = [registry.hosts.get(CopyId(index, copy.number)) for copy in record.members]
        silence = registry.why_silent(index, first)
        shards.append(
            {
                "index": index,
                "state": "serving" if reply else "failed" if shard.failure else silence,
                "error": shard.message or None,
                "address": shard.endpoint.address or None,
                "restarts": max(record.starts - 1, 0),
                "failovers": record.failovers,
                "copies": level,
                "short": level < settings.replicas,
                "shares_host": len({*hosts}) < len(hosts),
                "replicas": copies,
                **(to_data(facts) if facts else dict.fromkeys(("pid", "node", "device"))),
                **(reply.figures if reply else {}),
            }
        )
    return shards


def _copies(
    settings: Settings,
    index: int,
    record: ShardRecord,
    registry: ShardRegistry,
    reply: ShardStatus | None,
    backups: Mapping[CopyId, CopyStatus],
) -> list[dict[str, Any]]:
    """Lists a shard's copies, the primary first."""
    copies = []
    for copy in filter(None, [record.copy(record.primary), *record.backups]):
        id_, leads = CopyId(index, copy.number), copy.number == record.primary
        facts, pinged = registry.facts(id_) or ProcessFacts(), backups.get(id_)
        state, lag, cpu = registry.why_silent(index, copy), None, pinged and pinged.cpu_seconds
        if leads and reply:
            state, lag, facts, cpu = "serving", 0, reply.facts, reply.figures.get("cpu_seconds")
        elif pinged and copy.member and pinged.intact:
            state, lag = "serving", 0  # No write is acknowledged before every member has it.
        elif pinged:
            state = "catching up"
            lag = max(reply.position - pinged.position, 0) if reply else None
        copies.append(
            {
                "copy": copy.number,
                "role": "primary" if leads else "backup",
                "state": state,
                "error": registry.failure(id_),
                "lag": lag,
                "pid": facts.pid,
                "node": facts.node,
                "address": copy.endpoint and copy.endpoint.address,
                "folder": f"{settings.state_dir}/{shard_folder(*id_)}",
                "cpu_seconds": cpu,
            }
        )
    return copies


def host_status(
    state: ClusterState, registry: ShardRegistry, hosts: Sequence[Host], mirrors: Mirrors | None
) -> dict[str, Any]:
    """Returns the part of the status that is about hosts."""
    places, answering = dict(registry.hosts), mirrors.disks() if mirrors else None
    leading = [
        h for id_, h in places.items() if state.shard_record(id_.shard).primary == id_.number
    ]
    holding = mirrors.holding(state.stamp) & {*state.mirrors.disks} if mirrors else [FILE]
    return {
        "mirrors": {"wanted": max(len(state.mirrors.disks), 1), "current": len(holding)},
        "hosts": [
            {
                "id": host.id,
                "address": host.address,
                "name": host.name,
                "drained": host.id in state.drained,
                "answers": answering is None or host.id in answering,
                "copies": [*places.values()].count(host.id),
                "primaries": leading.count(host.id),
            }
            for host in hosts
        ],
    }
