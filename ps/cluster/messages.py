"""What `shardwell run` asks of the driver."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WorkerCommand:
    argv: list[str]
    workers: int
    gpus_per_worker: int
    keep_going: bool  # let the others finish when one fails
    folder: str
    # In place of the node's environment. Only for a private Ray, whose one node is this machine.
    inherited: dict[str, str] | None = field(repr=False)
    variables: dict[str, str] = field(repr=False)  # set on top
