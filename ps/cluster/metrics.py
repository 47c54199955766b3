"""Turns a cluster's status into Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Metric

from ps.node.metrics import Data, families, render, summary
from ps.protocol.namespaces import DEFAULT

# Each of these tables maps a key of the status to its metric's name, type and help text.
_CLUSTER = {
    "map_version": ("map_version", "gauge", "Version of the map from buckets to shards."),
    "scaling": ("scaling", "gauge", "1 while rows are moving between shards."),
    "restarts": ("coordinator_restarts", "counter", "Restarts of the coordinator."),
    "skew": ("skew_ratio", "gauge", "Rows of the fullest shard over the mean."),
    "failed": ("checkpoint_failed", "gauge", "1 if the last periodic checkpoint failed."),
    "replicas": ("replicas", "gauge", "Copies that each shard should have."),
    "min_replicas": ("min_replicas", "gauge", "With fewer copies, a shard refuses writes."),
}
_MIRRORS = {
    "wanted": ("mirrors_wanted", "gauge", "Disks that should hold the catalog."),
    "current": ("mirrors_current", "gauge", "Disks that hold the latest catalog."),
}
_HOST = {
    "answers": ("host_up", "gauge", "1 while the host answers."),
    "drained": ("host_drained", "gauge", "1 if the host is to hold no copy."),
    "copies": ("host_copies", "gauge", "Copies of shards on the host."),
    "primaries": ("host_primaries", "gauge", "Primaries on the host."),
}
_COPY = {
    "up": ("copy_up", "gauge", "1 while the copy has every acknowledged write."),
    "primary": ("copy_primary", "gauge", "1 for a primary, and 0 for a backup."),
    "lag": ("copy_lag_records", "gauge", "Records of the log that the copy is behind."),
    "cpu_seconds": ("copy_cpu_seconds", "counter", "CPU time of the copy's process."),
}
_CHECKPOINT = {
    "age_seconds": ("checkpoint_age_seconds", "gauge", "Time since the last checkpoint."),
}
_GROUP = {
    "workers": ("group_workers_expected", "gauge", "Workers that the group was declared with."),
    "present": ("group_workers", "gauge", "Workers now in the group."),
    "round": ("group_round", "gauge", "The group's current round."),
    "staleness": ("group_staleness_steps", "gauge", "Lead of the fastest worker on the slowest."),
}
_PARAMETER = {
    "step": ("parameter_steps", "counter", "Updates of a parameter or table."),
    "rows": ("parameter_rows", "gauge", "Stored rows of a parameter or table."),
    "bytes": ("parameter_stored_bytes", "gauge", "Its weights, state, index and counts."),
    "nonfinite_rows": ("parameter_nonfinite_rows", "gauge", "Its rows with NaN or infinity."),
    "partial": ("parameter_partial", "gauge", "1 while a shard that holds some of it is silent."),
}
_SHARD = {
    "up": ("shard_up", "gauge", "1 while the shard serves."),
    "restarts": ("shard_restarts", "counter", "Restarts of the shard."),
    "failovers": ("shard_failovers", "counter", "Times that a backup has taken over."),
    "copies": ("shard_copies", "gauge", "Copies that have every acknowledged write."),
    "short": ("shard_short", "gauge", "1 while the shard has fewer copies than it should."),
    "shares_host": ("shard_shares_host", "gauge", "1 if two of its copies are on one host."),
    "rows": ("shard_rows", "gauge", "Stored rows."),
    "nonfinite_rows": ("shard_nonfinite_rows", "gauge", "Rows whose weights have NaN or infinity."),
    "buckets": ("shard_buckets", "gauge", "Buckets that the shard owns."),
    "bytes": ("shard_stored_bytes", "gauge", "What counts toward the memory limit."),
    "memory_limit": ("shard_memory_limit_bytes", "gauge", "Beyond this, new rows are refused."),
    "resident_bytes": ("shard_resident_bytes", "gauge", "Resident memory of the process."),
    "cpu_seconds": ("shard_cpu_seconds", "counter", "CPU time of the process."),
    "uptime_seconds": ("shard_uptime_seconds", "gauge", "Time since the shard last started."),
    "log_bytes": ("shard_log_bytes", "gauge", "Size of the log since the last snapshot."),
    "journal_bytes": ("shard_journal_bytes", "gauge", "Memory of the ids kept for followers."),
    "log_syncs": ("shard_log_syncs", "counter", "Syncs of the log, which pushes can share."),
    "snapshot_age_seconds": ("shard_snapshot_age_seconds", "gauge", "Age of the last snapshot."),
    "pulls": ("shard_pulls", "counter", "Pulls served."),
    "pushes": ("shard_pushes", "counter", "Pushes applied."),
    "refused_pushes": ("shard_refused_pushes", "counter", "Pushes refused."),
    "lost_pushes": ("shard_lost_pushes", "counter", "Pushes that a restart did not recover."),
    "rollbacks": ("shard_rollbacks", "counter", "Restarts that lost pushes which had no log."),
    "evicted_rows": ("shard_evicted_rows", "counter", "Rows evicted by age or by a row cap."),
    "bytes_in": ("shard_received_bytes", "counter", "Bytes of requests."),
    "bytes_out": ("shard_sent_bytes", "counter", "Bytes of replies."),
    "longest_growth_seconds": (
        "shard_longest_growth_seconds",
        "gauge",
        "The longest pause for a table to grow.",
    ),
}
_SUMMARIES = {
    "pull_seconds": "Time to serve a pull.",
    "push_seconds": "Time to serve a push.",
    "staleness": "Updates between an asynchronous push and the pull that it was computed from.",
}
# Kubernetes' Prometheus attaches a label "namespace" of its own.
_NAMESPACE_LABEL = "ps_namespace"


def exposition(status: Data | None) -> bytes:
    """Returns Prometheus's text format. `status` is None while the coordinator is down."""
    return render(_metrics(status))


def _metrics(status: Data | None) -> Iterator[Metric]:
    up = {"up": ("coordinator_up", "gauge", "1 while the coordinator answers.")}
    yield from families(up, [({}, {"up": status is not None})])
    if status is None:
        return
    unknown = {"skew": None} if status["partial"] else {}
    failed = {"failed": bool((status["checkpoint"] or {}).get("error"))}
    yield from families(_CLUSTER, [({}, status | unknown | failed)])
    namespaces = [
        ({} if name == DEFAULT else {_NAMESPACE_LABEL: name}, data)
        for name, data in status["namespaces"].items()
    ]
    yield from families(_CHECKPOINT, [(labels, own["checkpoint"]) for labels, own in namespaces])
    groups = [
        (labels | {"mode": group["mode"]}, group | {"present": len(group["ranks"])})
        for labels, own in namespaces
        if (group := own["group"])
    ]
    if groups:
        yield from families(_GROUP, groups)
    # A sum over some shards would look like lost rows, and a step of 0 like a counter's reset.
    parameters = [
        (labels | {"parameter": name}, {"partial": True} if data["partial"] else data)
        for labels, own in namespaces
        for name, data in own["parameters"].items()
    ]
    yield from families(_PARAMETER, parameters)
    shards = [
        ({"shard": str(shard["index"])}, shard | {"up": shard["state"] == "serving"})
        for shard in status["shards"]
    ]
    yield from families(_SHARD, shards)
    for key, text in _SUMMARIES.items():
        yield summary(f"shard_{key}", key, text, shards)
    yield from _replication(status)


def _replication(status: Data) -> Iterator[Metric]:
    yield from families(_MIRRORS, [({}, status["mirrors"])])
    # The id tells apart two nodes of one address, as there are just after a host has rejoined.
    hosts = [({"host": host["address"], "id": host["id"][:8]}, host) for host in status["hosts"]]
    yield from families(_HOST, hosts)
    copies = [
        (
            {"shard": str(shard["index"]), "copy": str(copy["copy"])},
            copy | {"up": copy["state"] == "serving", "primary": copy["role"] == "primary"},
        )
        for shard in status["shards"]
        for copy in shard.get("replicas", ())
    ]
    yield from families(_COPY, copies)
