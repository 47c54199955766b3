"""Names a run that has detached actors, and shows whether its supervisor lives.

The supervisor binds an abstract Unix socket of the run's name. Any user on that host can see it,
even from another container of the same pod, and it ends with the process however that dies.
"""

import hashlib
import socket

from ps.cluster.launch_config import LaunchConfig


def folder_prefix(state_dir: str) -> str:
    """Returns how the names of all runs on this folder begin."""
    return f"shardwell-{_digest(state_dir)}-"


def run_name(config: LaunchConfig) -> str:
    """Returns the run's namespace in Ray. It does not give away `run`, which is a secret."""
    return folder_prefix(config.settings.state_dir) + _digest(f"name of {config.settings.run}")


def announce(name: str) -> socket.socket:
    """Shows that the run lives, until the returned socket is closed."""
    sign = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sign.bind(f"\0{name}")
    sign.shutdown(socket.SHUT_RD)
    return sign


def announced(names: list[str]) -> list[str]:
    """Returns those of the runs whose supervisors live on this host."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return [name for name in names if probe.connect_ex(f"\0{name}") == 0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
