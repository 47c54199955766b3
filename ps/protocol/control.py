"""The typed messages between the coordinator and the shards. Clients never send them.

Each travels as a `Control` request: its action, its fields as JSON, and its one bulky field as the
payload. A shard logs some of them in the same form, so their actions and fields are a stored
format. Every message may be repeated, and may arrive late. Those of a move are in `moves.py`.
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
from ps.protocol.catalog import ChunkEntry, StoreRecord
from ps.protocol.codec import CheckpointGeneration, from_data, to_data
from ps.protocol.copies import Configuration
from ps.protocol.messages import Answer, Message, from_payload, to_payload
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
