"""A host's keeper, which looks after that host's state folder for a coordinator on another.

It keeps a mirror of the coordinator's files there, and removes the folders of retired copies. As an
acceptor does in Paxos, it promises each launch to take nothing more from an earlier one.
"""

import logging
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

from ps.arrays import Bytes
from ps.coordinator.state import ClusterState, Stamp
from ps.coordinator.state_file import FILE as STATE
from ps.coordinator.state_file import Documents, read_documents, read_state, write_documents
from ps.errors import ConflictError, InvalidError
from ps.protocol.control import Bulk, ControlMessage, authenticate, decode
from ps.protocol.messages import Answer, reply_to_failure
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Request
from ps.storage.fs import documents
from ps.storage.fs.failures import parsing
from ps.storage.fs.folder import Folder
from ps.storage.fs.paths import copy_of_folder
from ps.storage.fs.reserve import Reserve

FILE = "disk.json"
_KIND = "disk"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Disk:
    """What a keeper finds in its state folder. Hosts that share the folder find the same."""

    id: str
    promised: int  # It takes no state from a launch with a lower number.
    stamp: Stamp | None  # That of its mirror, if it has one.
    cluster: str  # The id of the mirror's cluster, once any shard of that has served.
    folders: list[str]  # Those of the copies.


@dataclass(frozen=True)
class InspectDisk(ControlMessage[Disk], action="disk"):
    """Asks what the folder holds. One that has no id is given one."""


@dataclass(frozen=True)
class Promise(ControlMessage[Disk], action="promise"):
    """Makes the keeper refuse the launches before this one."""

    launch: int
    # These disks have promised already. Any other with such an id is a clone, and is renamed.
    promised: list[str]


@dataclass(frozen=True)
class ReadMirror(ControlMessage[Documents], action="mirror"):
    """Asks for the mirror's files."""


@dataclass(frozen=True)
class WriteMirror(ControlMessage[Disk], action="keep"):
    """Replaces the mirror, unless that is as new. Pages that the keeper has may be left out."""

    disk: str
    stamp: Stamp
    cluster: str  # This is as in `Disk`.
    files: Bulk[Documents] = field(default_factory=dict)


@dataclass(frozen=True)
class RemoveFolders(ControlMessage[Disk], action="sweep"):
    """Removes the folders of copies that the cluster no longer has."""

    disk: str
    names: list[str]


class Keeper:
    """Answers the coordinator. Any thread may use it."""

    def __init__(self, key: str, folder: Folder) -> None:
        self._key, self._folder, self._reserve = key, folder, Reserve(folder)
        self._lock = threading.Lock()  # It guards the files, other than the copies' folders.
        self._summary: tuple[bytes | None, Stamp | None, str] = None, None, ""

    def handle(self, header: bytes, payload: Bytes, _: Allocate) -> tuple[bytes, Bytes]:
        try:
            control = Request.FromString(header).control
            authenticate(control, self._key)
            message = decode(control, payload)
            answer = message.answer(self.serve(message))
        except Exception as error:
            answer = Answer(reply_to_failure(error, _log))
        return answer.reply.SerializeToString(), answer.payload

    def serve(self, message: ControlMessage[Any]) -> Any:
        if isinstance(message, RemoveFolders) and self.serve(InspectDisk()).id == message.disk:
            for name in filter(copy_of_folder, message.names):
                self._folder.child(name).remove_all()
        with self._lock:
            disk = self._inspect()
            match message:
                case InspectDisk() | RemoveFolders():
                    return disk
                case ReadMirror():
                    return read_documents(self._folder)
                case Promise() if message.launch > disk.promised:
                    cloned = disk.id in message.promised
                    self._label(secrets.token_hex(8) if cloned else disk.id, message.launch)
                case Promise():
                    check_launch(disk, message.launch)
                case WriteMirror():
                    self._write(disk, message)
                case _:
                    raise InvalidError(f"a keeper does not take {message.action!r}")
            return self._inspect()

    def _write(self, disk: Disk, message: WriteMirror) -> None:
        check_launch(disk, message.stamp.launch)
        if disk.id != message.disk:
            raise ConflictError("the host's state folder has been replaced")
        if disk.stamp is None or disk.stamp < message.stamp:
            write_documents(self._folder, message.files, self._reserve)
            self._summary = self._folder.read(STATE), message.stamp, message.cluster

    def _inspect(self) -> Disk:
        label = documents.read_document(self._folder, FILE, _KIND)
        label = label or self._label(secrets.token_hex(8), 0)
        with parsing(f"{self._folder.path}/{FILE}"):
            id_, promised = documents.field(label, "id", str), documents.field(label, "launch", int)
        if (raw := self._folder.read(STATE)) != self._summary[0]:
            state = read_state(self._folder)
            self._summary = (raw, state.stamp, cluster_in(state)) if state else (raw, None, "")
        _, stamp, cluster = self._summary
        folders = [name for name in self._folder.names() if copy_of_folder(name)]
        return Disk(id_, max(promised, stamp.launch if stamp else 0), stamp, cluster, folders)

    def _label(self, id_: str, launch: int) -> dict[str, Any]:
        label = {"id": id_, "launch": launch}
        self._reserve.spend(lambda: documents.write_document(self._folder, FILE, _KIND, label))
        return label


def cluster_in(state: ClusterState) -> str:
    """Returns `Disk.cluster` for a mirror of that state."""
    return state.cluster if state.shards_with_state else ""


def check_launch(disk: Disk, launch: int) -> None:
    if launch < disk.promised:
        raise ConflictError("a later launch has taken over this cluster's state")
