"""Takes a checkpoint of a namespace, on request or periodically.

The leader holds back synchronous rounds while every shard marks the instant that it will save. The
shards then write their chunks while training goes on, and the coordinator writes the manifest last.
"""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from ps import limits
from ps.arrays import NO_BYTES, Bytes
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState, LastCheckpoint
from ps.coordinator.state_file import StateFile
from ps.errors import ConflictError, Error, LimitError, NotFoundError, UnavailableError
from ps.kernels.index.tags import GENERATION_MASK
from ps.protocol.catalog import Entry, StoreRecord
from ps.protocol.clock import Clock
from ps.protocol.control import BeginSave, CancelSave, HoldRounds, PollSave, SaveBegun
from ps.protocol.messages import Answer, to_payload
from ps.protocol.v1.ps_pb2 import ReadAttachment, Reply, Save
from ps.protocol.view import LEADER
from ps.settings import Settings
from ps.storage.checkpoint.attachment import read_piece, write_attachment
from ps.storage.checkpoint.manifest import (
    Checkpoint,
    Manifest,
    commit_checkpoint,
    discard,
    prune,
)
from ps.storage.checkpoint.state import CheckpointState
from ps.storage.checkpoint.weights import find_checkpoint
from ps.storage.fs.failures import NoAnswerError
from ps.storage.fs.folder import Folder, Opener
from ps.storage.fs.paths import NAMESPACE_FOLDER, resolve

_ATTEMPTS = 8  # A shard that restarts spoils one attempt.
_HOLD_SECONDS = 15.0  # Rounds go on by themselves after this long, should the coordinator die.
_DISCARD_SECONDS = 2.0
PERIODIC = "periodic-"  # The name of every periodic checkpoint starts with this.

_log = logging.getLogger(__name__)


class SaveResult(TypedDict):
    """What `Client.save` returns."""

    path: str
    bytes: int
    rows: int


class _Save(NamedTuple):
    """What is to be saved. The keys of `entries` are plain names."""

    namespace: str
    entries: dict[str, Entry]
    path: str
    base: Checkpoint | None
    based: list[str]  # These names build on the base. There is none unless some do.
    attachment: Bytes = NO_BYTES


class Checkpointer:
    """Directs the shards through a save. Only the coordinator's working thread may save."""

    def __init__(
        self,
        settings: Settings,
        state_file: StateFile,
        caller: ShardCaller,
        clock: Clock,
        opener: Opener,
    ) -> None:
        self._settings, self._state_file, self._caller = settings, state_file, caller
        self._clock, self._opener = clock, opener
        self._periodic_at = clock.monotonic()  # When the last periodic save ended.
        self.periodic_error: str | None = None  # Why it failed. Any thread may read this.

    def prepare(self, namespace: str, request: Save, payload: Bytes) -> Callable[[], Answer]:
        """Checks a client's request, and returns the work that answers it."""
        if len(payload) > limits.ATTACHMENT_BYTES:
            raise LimitError(f"an attachment may have at most {limits.ATTACHMENT_BYTES:,} bytes")
        root, names, attachment = self._settings.checkpoint_root, request.names[:], payload.copy()
        path = resolve(request.path, root)
        base = resolve(request.base, root) if request.base else None
        reply = Reply(pieces=-(-len(attachment) // limits.PIECE_BYTES))
        return lambda: Answer(
            reply, to_payload(self.save(namespace, path, base, names, attachment))
        )

    def read_attachment(self, request: ReadAttachment) -> Answer:
        checkpoint = find_checkpoint(request.path, self._settings.checkpoint_root, self._opener)
        manifest = checkpoint.manifest
        reply = Reply(pieces=len(manifest.attachment), checkpoint=manifest.id)
        return Answer(reply, read_piece(checkpoint, request.piece) if reply.pieces else NO_BYTES)

    def save(
        self,
        namespace: str,
        path: str,
        base_path: str | None = None,
        names: Sequence[str] = (),
        attachment: Bytes = NO_BYTES,
    ) -> SaveResult:
        """Saves these names, or all. With a base, it saves what has changed since that."""
        started = self._clock.monotonic()
        try:
            save = self._plan(namespace, path, base_path, names)._replace(attachment=attachment)
            saved = self._save(save)
        except Error as error:
            seconds = self._clock.monotonic() - started
            _log.warning("the save to %s failed after %.2f s: %s", path, seconds, error)
            raise
        _log.info(
            "saved %s%s: %s bytes in %.2f s",
            saved["path"],
            f" as an increment on {base_path}" if save.base else "",
            f"{saved['bytes']:,}",
            self._clock.monotonic() - started,
        )
        return saved

    def save_if_due(self) -> bool:
        """Takes a periodic checkpoint and prunes the old ones. Returns whether it was time to."""
        folder, every = self._settings.checkpoint_dir, self._settings.checkpoint_every
        state = self._state_file.state
        if not (folder and every and state.entries):
            return False
        if self._clock.monotonic() - self._periodic_at < every:
            return False
        failure = None
        for namespace in state.namespaces:
            try:
                self.save_periodic(folder, namespace, self._settings.checkpoint_keep)
            except Error as error:
                _log.warning("the periodic checkpoint failed: %s", error)
                failure = str(error)
        self.periodic_error, self._periodic_at = failure, self._clock.monotonic()
        return True

    def save_periodic(self, top: str, namespace: str, keep: int) -> None:
        """Takes a namespace's periodic checkpoint, and prunes all but the newest `keep`."""
        folder = f"{top}/{NAMESPACE_FOLDER}{namespace}" if namespace else top
        now = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        generation = self._state_file.state.checkpoint_generation + 1
        self.save(namespace, f"{folder}/{PERIODIC}{now}-{generation}")
        prune(folder, keep, PERIODIC, self._opener)

    def _plan(
        self, namespace: str, path: str, base_path: str | None, names: Sequence[str]
    ) -> _Save:
        state = self._state_file.state
        entries = {name: state.entry(namespace, name) for name in names}
        entries = entries or state.namespaces.get(namespace, {})
        if not base_path:
            return _Save(namespace, entries, path, None, [])
        base = Checkpoint.open(base_path, opener=self._opener)
        _check_base(state, namespace, base, path)
        saved = base.manifest.state
        based = [
            name
            for name, entry in entries.items()
            if name in saved.parameters
            and saved.checkpoint_generation > max(entry.rewritten, state.erased)
        ]
        return _Save(namespace, entries, path, base if based else None, based)

    def _save(self, save: _Save) -> SaveResult:
        folder, file = self._opener(save.path), self._state_file
        for _ in range(_ATTEMPTS):
            if manifest := self._attempt(folder, save):
                last = LastCheckpoint(folder.path, manifest.created)
                with contextlib.suppress(Error):  # Only the status needs this.
                    if save.namespace:
                        file.update(checkpoints={**file.state.checkpoints, save.namespace: last})
                    else:
                        file.update(checkpoint=last)
                return SaveResult(
                    path=folder.path,
                    bytes=sum(chunk.bytes for chunk in manifest.chunks),
                    rows=sum(chunk.rows for chunk in manifest.chunks if chunk.kind == "rows"),
                )
        raise UnavailableError(f"could not save {save.path}: shards kept restarting")

    def _attempt(self, folder: Folder, save: _Save) -> Manifest | None:
        """Returns the committed manifest, or None if a restart spoiled the attempt."""
        generation = self._state_file.state.checkpoint_generation + 1
        state = self._state_file.update(checkpoint_generation=generation)
        id_ = hashlib.sha256(f"{state.cluster} {state.run} {generation}".encode()).hexdigest()[:16]
        manifest = None
        try:
            if manifest := self._write_chunks(state, id_, save):
                attached = write_attachment(folder, id_, save.attachment, self._caller.advance)
                manifest = replace(manifest, chunks=[*manifest.chunks, *attached])
                commit_checkpoint(folder, manifest, self._opener)
        except NoAnswerError:
            raise  # The manifest may still arrive, and would need its chunks.
        except Error:
            manifest = None
            raise
        finally:
            if manifest is None:
                with contextlib.suppress(Error):
                    self._caller.tell(range(state.layout.shards), CancelSave(id_), seconds=5.0)
                _discard(folder, id_)
        return manifest

    def _write_chunks(self, state: ClusterState, id_: str, save: _Save) -> Manifest | None:
        """Has the shards write. Returns the manifest for their chunks, unless one restarted."""
        caller, shards = self._caller, range(state.layout.shards)
        namespace, entries, path, base, based, _ = save
        names = [entries[name].spec.qualified_name for name in dict.fromkeys([*based, *entries])]
        begin = BeginSave(
            id_,
            state.checkpoint_generation,
            path,
            names=names,
            based=len(based),
            namespace=namespace,
        )
        if base:
            saved = base.manifest.state
            generation = None if saved.ahead_of_state else saved.checkpoint_generation
            begin = replace(begin, base=base.path, base_generation=generation)
        try:
            try:
                decision = caller.tell([LEADER], HoldRounds(_HOLD_SECONDS, namespace))[LEADER]
                caller.finish_round(namespace, decision)
                begun = caller.tell(shards, begin).values()
            finally:
                with contextlib.suppress(Error):
                    caller.tell([LEADER], HoldRounds(0.0, namespace), seconds=5.0)
            if len({reply.round for reply in begun}) > 1:
                return None
            written = caller.tell(shards, PollSave(id_)).values()
        except NotFoundError:
            return None
        summary = CheckpointState(
            state.cluster,
            state.checkpoint_generation,
            state.layout.shards,
            state.layout,
            {name: _merge_parts(entry, begun) for name, entry in entries.items()},
            any(reply.ahead_of_state for reply in written),
            namespace,
            frozenset(base.manifest.state.parameters if base else ()) & (entries.keys() - based),
            partial=len(entries) < len(state.namespaces.get(namespace, {})),
        )
        chunks = [chunk for reply in written for chunk in reply.chunks]
        link = (base.path, base.manifest.id) if base else None
        return Manifest(id_, time.time(), summary, chunks, link)


def _merge_parts(entry: Entry, begun: Collection[SaveBegun]) -> StoreRecord:
    """Describes a whole table or parameter, from what the shards said of their parts."""
    name = entry.spec.qualified_name
    parts = [reply.stores[name] for reply in begun if name in reply.stores]
    # Asynchronous pushes may have reached some shards and not yet others.
    latest, rows = max(parts, key=lambda part: part.step), sum(part.rows for part in parts)
    return StoreRecord.of(Entry(entry.spec.moved(""), entry.home), rows, latest.progress)


def _discard(folder: Folder, id_: str) -> None:
    """Removes a failed save's chunks.

    That goes on in the background if it is slow, since a silent store may be why the save failed.
    """
    ended = threading.Event()

    def run() -> None:
        discard(folder, id_)
        ended.set()

    threading.Thread(target=run, name="shardwell-discard", daemon=True).start()
    ended.wait(_DISCARD_SECONDS)


def _check_base(state: ClusterState, namespace: str, base: Checkpoint, path: str) -> None:
    """Refuses a base against which the rows' tags cannot tell what has changed."""
    saved = base.manifest.state
    age = state.checkpoint_generation - saved.checkpoint_generation
    restored = state.restored is not None and state.restored.id == base.manifest.id
    advice = "save a full checkpoint, with client.save(path) and no base"
    if not (restored or (saved.cluster == state.cluster and age >= 0)):
        raise ConflictError(
            f"{base.path} cannot be the base: this cluster neither saved it nor started from it; "
            + advice
        )
    if namespace != ("" if restored else saved.namespace):
        raise ConflictError(
            f"{base.path} is of another namespace, and cannot be the base; {advice}"
        )
    if age >= GENERATION_MASK - _ATTEMPTS:
        raise ConflictError(f"{base.path} is too many saves ago; {advice}")
    if any(link.path == path for link in base.chain):
        raise ConflictError(f"an increment cannot replace its own base {path}; use another path")
