"""The control messages by which the coordinator directs a move: a scaling or an edit."""

from dataclasses import dataclass, field
from typing import Annotated

from cattrs import override

from ps.arrays import Bytes
from ps.layout import Layout
from ps.protocol.catalog import Entry, Progress
from ps.protocol.codec import CheckpointGeneration
from ps.protocol.control import Bulk, ControlMessage, MapStep, MemoryShare
from ps.protocol.push_history import PushHistory
from ps.protocol.spec import Spec
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Decision


@dataclass(frozen=True)
class Frozen:
    """Where a shard stood when it stopped taking writes."""

    decisions: dict[str, Decision]  # The latest of each namespace, if this is the leader.
    history: Annotated[PushHistory, override(rename="ledger")]
    rollbacks: int
    progress: dict[str, Progress]


@dataclass(frozen=True)
class AwaitSnapshots(ControlMessage[None], action="await"):
    """Is answered once the shard writes no snapshot. It does not keep another from starting."""


@dataclass(frozen=True)
class AwaitPurge(ControlMessage[None], action="purged"):
    """Is answered once the shard has removed the rows that a move has left behind."""


@dataclass(frozen=True)
class BeginPrecopy(MapStep[None], action="precopy"):
    """Lets the shard hand over and take the rows of these tables, while pushes go on.

    It is answered once a restart would lose none of the shard's pushes.
    """

    attempt: int
    target: Layout
    entries: Bulk[list[Entry]] = field(default_factory=list)


@dataclass(frozen=True)
class Drain(MapStep[Frozen], action="drain"):
    """Stops writes for a move, except for some pushes that other shards have applied already."""

    attempt: int
    pushes: Bulk[dict[str, int]] = field(default_factory=dict)  # Their numbers, by client.


@dataclass(frozen=True)
class Freeze(MapStep[Frozen], action="freeze"):
    """Stops all writes for a move."""

    attempt: int = 0


@dataclass(frozen=True)
class Thaw(MapStep[None], action="thaw"):
    """Gives up an attempt to move, because the pre-copy or the freeze has failed."""

    attempt: int = 0


@dataclass(frozen=True)
class PrepareMove(MapStep[None], action="prepare"):
    """Makes room for what the shard will hold under the target map."""

    target: Layout
    entries: Bulk[list[Entry]] = field(default_factory=list)


@dataclass(frozen=True)
class StoreEdit:
    """Gives a store another spec, which may have another name."""

    name: str  # The qualified name that it has until then.
    spec: Spec
    reset_state: bool = False


@dataclass(frozen=True)
class PrepareEdits(MapStep[None], action="edit"):
    """Makes room for the edits that the move will carry out when it is committed."""

    edits: Bulk[list[StoreEdit]] = field(default_factory=list)


@dataclass(frozen=True)
class Fetched:
    """How a `FetchBatch` ended."""

    # The source has caught up with its pushes or, if the fetch was final, has no more to give.
    done: bool = False
    trouble: str | None = None  # Why the source gave nothing, if it should be asked again.


@dataclass(frozen=True)
class FetchBatch(MapStep[Fetched], action="fetch"):
    """Makes a shard take the next batch of the rows that it gains from another."""

    attempt: int
    shard: int
    endpoint: Endpoint
    epoch: int
    final: bool  # Every shard is frozen and prepared.


@dataclass(frozen=True)
class ExportBatch(MapStep[Bytes], action="export"):
    """Shard `to` asks the source for a batch. Their numbers start from 0 in each of its epochs."""

    attempt: int
    to: int
    number: int
    final: bool


@dataclass(frozen=True)
class CommitMove(MapStep[None], action="commit"):
    """Takes up the new map. For an abandoned move, that is the old one under a new version."""

    layout: Layout
    abandoned: bool
    checkpoint_generation: CheckpointGeneration
    round: int  # That of the default namespace; `rounds` has the others'.
    rollbacks: int = 0  # Those of the shards that are removed, which the leader takes over.
    rounds: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)  # See `ps.protocol.dropped`.
    progress: Bulk[dict[str, Progress]] = field(default_factory=dict)


@dataclass(frozen=True)
class RemoveShard(MapStep[None], action="remove"):
    """Tells a shard that the map has lost it, so that it serves no old rows until it is stopped."""


@dataclass(frozen=True)
class SetMemoryShare(ControlMessage[None], action="share"):
    """Gives a shard its memory limit at once, where a move cannot wait for its next report."""

    share: MemoryShare
