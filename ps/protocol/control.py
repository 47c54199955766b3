"""The typed messages between the coordinator and the shards. Clients never send them.

Each travels as a `Control` request: its action, its fields as JSON, and its one bulky field as the
payload. A shard logs some of them in the same form, so their actions and fields are a stored
format. Every message may be repeated, and may arrive late.
"""

import hmac
import json
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar, cast, get_args

import numpy as np
from cattrs import override

from ps.arrays import NO_BYTES, Bytes
from ps.errors import InvalidError
from ps.layout import Layout
from ps.protocol.catalog import ChunkEntry, Entry, Progress, StoreRecord
from ps.protocol.codec import CheckpointGeneration, from_data, to_data
from ps.protocol.copies import Configuration
from ps.protocol.messages import Answer, Message, from_payload, to_payload
from ps.protocol.push_history import PushHistory
from ps.protocol.spec import Spec
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Control, Decision, Records, Reply, Request

R = TypeVar("R")
_T = TypeVar("_T")

Bulk = Annotated[_T, override(omit=True)]  # Marks the field that travels as the payload.
RawRows = Bulk[Bytes]

_KINDS: dict[str, type["ControlMessage[Any]"]] = {}


class ControlMessage(Generic[R]):
    """The base of every message. `R` is the type of its reply."""

    action: ClassVar[str]
    _reply: ClassVar[Any]
    _bulk: ClassVar[tuple[str, Any] | None]

    def __init_subclass__(cls, action: str = "") -> None:
        super().__init_subclass__()
        if action:
            (cls._reply,) = get_args(vars(cls)["__orig_bases__"][0])
            cls.action, _KINDS[action] = action, cls
            cls._bulk = _bulk_field(cls)

    def encode(self, key: str = "") -> Message:
        """`key` proves that the sender belongs to the cluster. A log record has none."""
        payload = NO_BYTES
        if bulk := self._bulk:
            value = getattr(self, bulk[0])
            payload = value if bulk[1] is None else to_payload(to_data(value, bulk[1]))
        body = Control(key=key, action=self.action, arguments=json.dumps(to_data(self)))
        return Message(Request(control=body).SerializeToString(), payload)

    def answer(self, reply: R | None) -> Answer:
        """Packs the receiver's reply."""
        if isinstance(reply, np.ndarray):
            return Answer(Reply(), reply)
        return Answer.of_json(None if reply is None else to_data(reply, self._reply))

    def read(self, answer: Answer) -> R:
        """Unpacks what `answer` packed."""
        if self._reply == Bytes:
            return cast(R, answer.payload)
        return cast(R, None if self._reply is type(None) else from_data(answer.json(), self._reply))


def decode(control: Control, payload: Bytes) -> ControlMessage[Any]:
    """The inverse of `ControlMessage.encode`. Raw rows stay a view of `payload`."""
    if (kind := _KINDS.get(control.action)) is None:
        raise InvalidError(f"there is no control action {control.action!r}")
    message: Any = from_data(json.loads(control.arguments), kind)
    if (bulk := kind._bulk) and len(payload):
        value = payload if bulk[1] is None else from_data(from_payload(payload), bulk[1])
        message = replace(message, **{bulk[0]: value})
    return cast(ControlMessage[Any], message)


def authenticate(control: Control | Records, key: str) -> None:
    if not hmac.compare_digest(control.key.encode(), key.encode()):
        raise InvalidError("Control is for the cluster's own processes")


def _bulk_field(kind: Any) -> tuple[str, Any] | None:
    """Returns the name of the bulky field, and its type unless it is raw bytes."""
    for name, annotation in kind.__annotations__.items():
        if getattr(annotation, "__metadata__", None) == Bulk.__metadata__:
            return name, None if annotation == RawRows else get_args(annotation)[0]
    return None


# A shard sends these to the coordinator.


@dataclass(frozen=True)
class RestoreSource:
    """The checkpoint that a new shard takes its rows from."""

    path: str
    id: str
    homes: dict[str, int]  # Where each table and parameter lives in this cluster.


@dataclass(frozen=True)
class ShardAssignment:
    """What the coordinator tells a new incarnation of a shard, so that it can recover."""

    cluster: str
    epoch: int
    fresh: bool  # No earlier incarnation has served, so there are no files to recover from.
    starts: int  # How many incarnations have served since the launch.
    layout: Layout
    restore: RestoreSource | None = None
    copy: int = 0
    blank: bool = False  # It is to be filled from the primary.
    own_disk: bool = False  # It does not see the coordinator's state folder.


@dataclass(frozen=True)
class Register(ControlMessage[ShardAssignment], action="enlist"):
    """Asks for an epoch. It displaces nobody, so a late repeat only wastes a number."""

    index: int
    copy: int = 0
    blank: bool = False  # Its files are of no use. Only a copy that is no member may drop them.


@dataclass(frozen=True)
class ProcessFacts:
    """Where a shard's process runs."""

    pid: int | None = None
    node: str | None = None
    device: str | None = None
    # The size of each pool of memory that it competes for, or none if its limit is fixed.
    memory_pools: dict[str, int] = field(default_factory=dict)


class MemoryShare(NamedTuple):
    """A shard's share of its machine's memory."""

    limit: int
    exact: bool  # If not, some shard has yet to say where it is, and the true limit may be lower.
    stage: int  # This rises as moves go on, so that a delayed answer cannot undo a later one.

    def replacing(self, limit: int) -> int:
        """Returns the limit for a shard that has had `limit` until now."""
        return self.limit if self.exact else min(self.limit, limit)


class Verdict(StrEnum):
    """What the coordinator makes of the incarnation that has reported."""

    CURRENT = "ok"
    REPLACED = "replaced"
    REGISTER_AGAIN = "again"


@dataclass(frozen=True)
class ReportReply:
    """The coordinator's answer to a `Report`."""

    verdict: Verdict
    share: MemoryShare | None = None
    configuration: Configuration | None = None


@dataclass(frozen=True)
class Report(ControlMessage[ReportReply], action="report"):
    """A copy's heartbeat, and its vote in an election. It has an endpoint once it has recovered."""

    index: int
    epoch: int
    endpoint: Endpoint | None
    failure: int  # The `Reply.Status` with which its recovery failed, or OK.
    message: str
    facts: ProcessFacts
    copy: int = 0
    term: int = 0  # It acknowledges nothing from the primaries before this term.
    leads: bool = False  # It answers workers in that term.
    position: int = 0  # The number of its commands.
    intact: bool = False  # It has been level since it last started, so it has lost nothing.
    progress: int = 0  # This rises while it catches up.


# The coordinator sends these to a shard.


@dataclass(frozen=True)
class MapStep(ControlMessage[R]):
    """A message for one version of the map. Under a later one it is a late repeat, and ignored."""

    version: int


@dataclass(frozen=True)
class CreateStore(MapStep[None], action="create"):
    """Makes the shard's part of a table or parameter, with its first value if that is small."""

    serial: int  # The number of the attempt. A later attempt replaces what an earlier one left.
    spec: Spec
    home: int
    rows: int
    data: RawRows = field(default_factory=lambda: NO_BYTES)


@dataclass(frozen=True)
class FillStore(MapStep[None], action="fill"):
    """Brings one piece of a large first value."""

    serial: int
    name: str
    piece: int  # The pieces are numbered from 1.
    last: bool
    first: int  # The number of its first row, in a fixed-shape parameter.
    rows: int
    data: RawRows = field(default_factory=lambda: NO_BYTES)


@dataclass(frozen=True)
class LoadChunk(MapStep[int], action="load"):
    """Makes a shard read a checkpoint's chunk into a store that a restore has made for it.

    The reply is the number of the chunk's first row in a fixed-shape parameter, or else 0.
    """

    serial: int
    name: str  # The store's qualified name.
    piece: int  # The chunks of one restore are numbered from 1.
    path: str
    entry: ChunkEntry


@dataclass(frozen=True)
class EraseFiles(ControlMessage[None], action="erase"):
    """Replaces all of the shard's files by ones that hold only what it has now."""

    serial: int


@dataclass(frozen=True)
class DropStore(ControlMessage[None], action="undo"):
    """Frees what a failed attempt to create or restore has made, and what earlier restores left."""

    serial: int


@dataclass(frozen=True)
class HoldRounds(ControlMessage[Decision], action="hold"):
    """Makes the leader decide no round for so long. The reply is its latest decision."""

    seconds: float
    namespace: str = ""


@dataclass(frozen=True)
class SaveBegun:
    """What a shard held at the instant that it saves."""

    round: int
    stores: dict[str, StoreRecord]


@dataclass(frozen=True)
class BeginSave(ControlMessage[SaveBegun], action="save"):
    """Starts writing the shard's part of a checkpoint, in the background."""

    id: str
    checkpoint_generation: CheckpointGeneration
    path: str
    base: str | None = None
    # The base's generation, or None if any row may differ from the base's whatever its tag says.
    base_generation: Annotated[int | None, override(rename="base_era")] = None
    names: Bulk[list[str]] = field(default_factory=list)  # They are qualified.
    based: int = 0  # The first so many names build on the base. The others are saved whole.
    namespace: str = ""


@dataclass(frozen=True)
class SaveWritten:
    """The files that a shard has written for a checkpoint."""

    chunks: list[ChunkEntry]
    # The shard has no log and could not write its own snapshot, so a restart would take it back to
    # older rows than these.
    ahead_of_state: bool


@dataclass(frozen=True)
class PollSave(ControlMessage[SaveWritten], action="poll"):
    """Waits for the shard's part of a checkpoint to be written."""

    id: str


@dataclass(frozen=True)
class CancelSave(ControlMessage[None], action="cancel"):
    """Stops a save, and removes what the shard has written of it."""

    id: str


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


class StoreStatus(NamedTuple):
    """The figures of a shard's part of one table or parameter."""

    step: int = 0
    rows: int = 0
    bytes: int = 0
    nonfinite_rows: int = 0


@dataclass(frozen=True)
class ShardStatus:
    """A shard's part of the cluster's status. The plain dicts go to users as they are."""

    facts: ProcessFacts
    stores: dict[str, StoreStatus]
    figures: dict[str, Any]
    groups: dict[str, dict[str, Any]]  # The keys are the namespaces that have one.
    position: int = 0  # The number of its commands.


@dataclass(frozen=True)
class GetStatus(ControlMessage[ShardStatus], action="status"):
    """Asks a shard for its figures."""
