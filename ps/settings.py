"""The settings that the coordinator and the shards of one cluster are started with."""

from dataclasses import dataclass, field

from ps.tls import Tls

DURABILITIES = ("checkpoint", "log", "fsync")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `ps.launch` that the servers use, which are documented there.

    The values have been checked already, and the paths are absolute.
    """

    state_dir: str
    token: str = field(repr=False)
    read_token: str | None = field(default=None, repr=False)
    # This is random for each launch. It tells a restarted process from one of a second cluster.
    run: str
    durability: str = "log"
    replicas: int = 1  # Each shard has so many copies in all,
    min_replicas: int = 1  # and takes no writes while it has fewer than this.
    keepers: bool = False  # Each host has a keeper, so the hosts need not share `state_dir`.
    lost_hosts: int = 0  # So many of the hosts that kept the state are known to be gone for good.
    restore: str | None = None
    port: int = 0  # This is the coordinator's port. 0 picks one, which then stays through restarts.
    tls: Tls | None = None
    checkpoint_root: str | None = None  # Clients may save only below this. None allows any path.
    checkpoint_dir: str | None = None  # Periodic checkpoints go here.
    checkpoint_every: float | None = None  # This is in seconds. None takes no checkpoints.
    checkpoint_keep: int = 3
    # With durability="checkpoint", a shard takes a snapshot after this many seconds, which is the
    # most that it can lose.
    snapshot_every: float = 300.0
    # This is in bytes for each shard. None derives it from the machine.
    memory_limit: int | None = None
    threads: int | None = None  # This is for each shard. None uses the cores that are spare.
    worker_timeout: float = 30.0  # A worker that is silent for this many seconds leaves its group.
