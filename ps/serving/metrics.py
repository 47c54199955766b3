"""Turns a model server's status into Prometheus metrics."""

from ps.node.metrics import Data, families, render, summary

# Each of these tables maps a key of the status to its metric's name, type and help text.
_SERVER = {
    "ready": ("server_ready", "gauge", "1 once the server has a model."),
    "failing": ("server_failing", "gauge", "1 while it cannot follow, or refuses a checkpoint."),
    "lag_seconds": ("server_lag_seconds", "gauge", "Age of the oldest write that may be missing."),
    "gaps": ("server_gaps", "counter", "Times that all of a shard's rows had to be read again."),
    "age_seconds": ("server_checkpoint_age_seconds", "gauge", "Age of the served checkpoint."),
    "loads": ("server_checkpoint_loads", "counter", "Checkpoints that have been served."),
    "uptime_seconds": ("server_uptime_seconds", "gauge", "Time since the server started."),
    "pulls": ("server_pulls", "counter", "Pulls served."),
    "bytes_in": ("server_received_bytes", "counter", "Bytes of requests."),
    "bytes_out": ("server_sent_bytes", "counter", "Bytes of replies."),
}
_PARAMETER = {
    "step": ("server_parameter_step", "gauge", "The step at which a parameter or table is served."),
    "rows": ("server_parameter_rows", "gauge", "Its served rows."),
    "bytes": ("server_parameter_bytes", "gauge", "Their size, without the index."),
}


def exposition(status: Data) -> bytes:
    own = [(dict[str, str](), status | {"failing": status["error"] is not None})]
    parameters = [({"parameter": name}, data) for name, data in status["parameters"].items()]
    latency = summary("server_pull_seconds", "pull_seconds", "Time to serve a pull.", own)
    return render([*families(_SERVER, own), latency, *families(_PARAMETER, parameters)])
