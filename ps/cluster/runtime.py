"""Starts a private Ray that contacts nobody, or joins a running one."""

import json
import os
import secrets
import site
import socket
from pathlib import Path

from ps.cluster import discovery
from ps.cluster.launch_config import LaunchConfig
from ps.errors import AuthError, LaunchError
from ps.transport.addresses import split_address

REAL_HOME = "SHARDWELL_REAL_HOME"

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray finds its address by way of public DNS
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else `uv run` makes it upload the working folder
}

# These are passed as RAY_* variables, of which Ray ignores those that it does not know. The same
# name in `_system_config` would end a later Ray that has dropped it.
_PRIVATE = {
    "worker_niceness": 0,  # by default a shard would yield to every other process
    "prestart_worker_first_driver": False,  # by default one for each core
    "enable_worker_prestart": False,
    "memory_monitor_refresh_ms": 0,  # it kills shards first; they have a budget of their own
    "health_check_period_ms": 30_000,  # the only node cannot be replaced, however busy it seems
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
    """Set this process's environment, which a private Ray's processes inherit."""
    if config.ray_address is None:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]  # they describe some other Ray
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
    """Credentials and caches are in the real home, and Ray has by now read the private one."""
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home


def connect(config: LaunchConfig) -> None:
    if config.ray_address is None:
        _start(config)
    else:
        _join(config.ray_address)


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
        object_store_memory=80 << 20,  # the least; no tensor goes through it
        _temp_dir=config.scratch,
    )
    restore_home()


def _join(address: str) -> None:
    import ray

    _probe(address)
    if not discovery.local_heads():
        raise LaunchError(
            f"no Ray node runs on this machine, so it cannot join the Ray at {address}: "
            "launch from one of its nodes, best the head"
        )
    try:
        ray.init(address=address, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise AuthError(
            f"the Ray at {address} needs its own token: put it in ~/.ray/auth_token, "
            "or name its file in RAY_AUTH_TOKEN_PATH"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise LaunchError(f"cannot join the Ray at {address}: {error.__cause__ or error}") from None


def _probe(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        socket.create_connection(split_address(address), timeout=5).close()
    except OSError as error:
        raise LaunchError(f"no Ray head answers at {address}: {error}") from None
