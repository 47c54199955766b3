"""Starts a private Ray that contacts no outside address, or joins a running Ray."""

import json
import os
import secrets
import site
import socket
from pathlib import Path

from ps.cluster import discovery, presence
from ps.cluster.launch_config import LaunchConfig
from ps.errors import AuthError, LaunchError
from ps.transport.addresses import split_address

REAL_HOME = "SHARDWELL_REAL_HOME"

_QUIET = {  # These variables keep any Ray, private or joined, from contacting outside addresses.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Otherwise Ray finds its own address by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise, under `uv run`, Ray uploads the working folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# These settings of a private Ray are passed as RAY_* variables, because Ray ignores a variable that
# it does not know. The same name in `_system_config` would crash a later Ray that has dropped the
# setting.
_PRIVATE = {
    "worker_niceness": 0,  # By default a shard would yield to every other process.
    "prestart_worker_first_driver": False,  # By default Ray starts an idle process for each core.
    "enable_worker_prestart": False,
    # The monitor would kill shards first, and they have a memory limit of their own.
    "memory_monitor_refresh_ms": 0,
    # The only node cannot be replaced, so it must not be declared dead for being busy.
    "health_check_period_ms": 30_000,
    "health_check_timeout_ms": 600_000,
    "raylet_report_resources_period_milliseconds": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 30_000,
    "task_events_report_interval_ms": 0,
    "enable_metrics_collection": False,
    "event_stats": False,
    "debug_dump_period_milliseconds": 0,
    "local_fs_capacity_threshold": 1.0,
}


def prepare(config: LaunchConfig) -> None:
    """Sets this process's environment, which a private Ray's processes inherit."""
    if config.ray_address is None:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]  # These variables describe some other Ray.
        os.environ.update({f"RAY_{name}": json.dumps(value) for name, value in _PRIVATE.items()})
        # A head asks cloud metadata services where it runs unless its home has this file.
        Path(config.scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        os.environ.update(
            {REAL_HOME: os.path.expanduser("~"), "PYTHONUSERBASE": site.getuserbase()},
            HOME=config.scratch,
            OPENBLAS_NUM_THREADS="1",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
    os.environ.update(_QUIET)


def restore_home() -> None:
    """Points HOME back at the real home, which has the user's credentials and caches.

    Call it only once Ray has read its files from the private one.
    """
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home


def connect(config: LaunchConfig) -> None:
    """Makes this process a Ray driver. `prepare` must have run before Ray was imported."""
    if config.ray_address is None:
        _start(config)
    else:
        _join(config.ray_address, presence.run_name(config) if config.detached else None)


def _start(config: LaunchConfig) -> None:
    import ray
    from ray._private.node import Node

    # ray.init has no switch for these three processes, which only slow the start and take
    # memory. Should Ray rename the methods, the processes merely run again.
    for helper in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(Node, helper, lambda *args, **kwargs: None)
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=80 << 20,  # This is about Ray's minimum, and no tensor goes through it.
        _temp_dir=config.scratch,
    )
    restore_home()


def _join(address: str, namespace: str | None) -> None:
    import ray

    probe(address)
    if not discovery.local_heads():
        raise LaunchError(
            f"no Ray node runs on this machine, so it cannot join the Ray at {address}: "
            "launch from one of its nodes, best the head"
        )
    try:
        ray.init(address=address, namespace=namespace, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise AuthError(
            f"the Ray at {address} needs its own token: put it in ~/.ray/auth_token, "
            "or name its file in RAY_AUTH_TOKEN_PATH"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise LaunchError(f"cannot join the Ray at {address}: {error.__cause__ or error}") from None


def probe(address: str) -> None:
    """Fails quickly if nothing listens there. Ray itself would keep trying for minutes."""
    try:
        socket.create_connection(split_address(address), timeout=5).close()
    except OSError as error:
        raise LaunchError(f"no Ray head answers at {address}: {error}") from None
