"""What the processes of one cluster are started with."""

from dataclasses import dataclass, field

from ps.tls import Tls

DURABILITIES = ("checkpoint", "log", "fsync")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Already checked, with absolute paths. `ps.launch` documents the options."""

    state_dir: str
    token: str = field(repr=False)
    run: str  # random per launch: tells a restart of a process from a second cluster
    durability: str = "log"
    restore: str | None = None
    port: int = 0  # the coordinator's; 0 picks one, which then stays through restarts
    tls: Tls | None = None
    checkpoint_root: str | None = None  # clients save below it; None allows any path
    checkpoint_dir: str | None = None  # where periodic checkpoints go
    checkpoint_every: float | None = None  # seconds
    checkpoint_keep: int = 3
    snapshot_every: float = 300.0  # seconds; the most that durability="checkpoint" loses
    memory_limit: int | None = None  # bytes per shard; None derives it from the machine
    threads: int | None = None  # per shard; None uses the cores that are spare
    worker_timeout: float = 30.0  # seconds of silence after which a worker leaves its group
