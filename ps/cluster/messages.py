"""The messages that the launcher, the supervisor and the driver send one another.

A launch goes like this:

    launcher -> supervisor    StartCluster
    driver -> supervisor      RayConnected, which the supervisor answers with Proceed
    driver -> supervisor      ClusterReady, which the supervisor passes on to the launcher

The driver may send `FolderSeeded` in place of `ClusterReady`, and the launcher then begins again.
Its last message, once it has been told to stop, is `ClusterClosed`.

`shardwell up` may send `Detach`, and gets `Detached`. `shardwell run` sends the driver a
`WorkerCommand`, and gets any number of `WorkerEvents` and then `WorkersFinished`. So does
`shardwell train`, which sends `WorkerInput` in between. A `Failure` may come in place of any
answer. Nothing here is stored, and both ends run the same installation.
"""

from dataclasses import dataclass, field

from ps.cluster.launch_config import LaunchConfig


@dataclass(frozen=True)
class StartCluster:
    """Tells a new supervisor what to start."""

    config: LaunchConfig
    owner_pid: int  # The cluster stops when this process ends, unless it has been detached.
    writes_up_files: bool  # This is set by `shardwell up`; see `ps.cluster.up_files`.


@dataclass(frozen=True)
class RayConnected:
    """Says that the driver has started or joined Ray."""


@dataclass(frozen=True)
class Proceed:
    """Says that the supervisor has read `RayConnected`, so the driver may send its next message."""


@dataclass(frozen=True)
class ClusterReady:
    """Says that every shard is serving, and where the cluster listens."""

    address: str
    metrics_address: str | None


@dataclass(frozen=True)
class FolderSeeded:
    """Says that nothing was started, because the state folder has just got a cluster's files."""

    source: str  # This is the address of the node that had them.


@dataclass(frozen=True)
class ClusterClosed:
    """Says that the driver has ended all of the cluster's actors."""


@dataclass(frozen=True)
class Detach:
    """Asks the supervisor to keep the cluster running after the launcher has ended."""


@dataclass(frozen=True)
class Detached:
    """Confirms a `Detach`."""


@dataclass(frozen=True, kw_only=True)
class WorkerCommand:
    """Asks the driver to run the workers of `shardwell run`."""

    argv: list[str]
    workers: int
    gpus_per_worker: int
    keep_going: bool  # If this is set, the other workers may finish after one has failed.
    folder: str  # The workers run with this as their working directory.
    # If this is given, it replaces the node's environment. It is given only for a private Ray,
    # whose one node is this machine.
    inherited: dict[str, str] | None = field(repr=False)
    variables: dict[str, str] = field(repr=False)  # These are set on top of that environment.
    # With this, `argv` goes to the node's own Python, followed by the rank and the descriptor of a
    # `multiprocessing` connection. Standard input stays open while the node's runner lives.
    connected: bool = False


@dataclass(frozen=True)
class WorkerInput:
    """A message for the connections of all workers, in base64."""

    data: str = field(repr=False)


@dataclass(frozen=True)
class WorkerMessage:
    """A message from a worker's connection, in base64."""

    rank: int
    data: str = field(repr=False)


@dataclass(frozen=True)
class WorkerOutput:
    """One line that a worker has printed, without its line ending."""

    rank: int
    stream: str  # This is "stdout" or "stderr".
    line: str


@dataclass(frozen=True)
class WorkerExit:
    """The end of a worker. As in a shell, one that signal N has killed has the code 128 + N."""

    rank: int
    code: int


WorkerEvent = WorkerOutput | WorkerExit | WorkerMessage


@dataclass(frozen=True)
class WorkerEvents:
    """What the workers of one node have done since the last such message, in order."""

    events: list[WorkerEvent]


@dataclass(frozen=True)
class WorkersFinished:
    """Says that every worker has ended."""

    exit_code: int  # This is the first code that was not 0, or else 0.


@dataclass(frozen=True)
class Failure:
    """Carries an error to the other end, which raises it."""

    kind: str  # This names a class in `ps.errors`.
    text: str


Message = (
    StartCluster
    | RayConnected
    | Proceed
    | ClusterReady
    | FolderSeeded
    | ClusterClosed
    | Detach
    | Detached
    | WorkerCommand
    | WorkerInput
    | WorkerEvents
    | WorkersFinished
    | Failure
)
