"""Rewrites the state folder, so that no file in it holds a row that the cluster no longer has."""

import logging
from collections.abc import Callable, Iterator
from typing import TypedDict

from ps.coordinator.checkpoints import PERIODIC, Checkpointer
from ps.coordinator.copy_calls import ask_copies
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state_file import StateFile
from ps.errors import Error, UnavailableError
from ps.protocol.control import EraseFiles
from ps.protocol.copies import CopyId
from ps.protocol.messages import error_from
from ps.protocol.retry import PATIENCE, asks_to_repeat
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Reply
from ps.settings import Settings
from ps.storage.checkpoint.manifest import Checkpoint, prune
from ps.storage.chunks import prefix_of
from ps.storage.fs.folder import Folder, Opener
from ps.storage.fs.paths import NAMESPACE_FOLDER, copy_of_folder

_log = logging.getLogger(__name__)


class EraseResult(TypedDict):
    """What `Client.erase` returns."""

    checkpoints: list[str]  # These earlier ones are still inside the state folder.


def erase(
    settings: Settings,
    state_file: StateFile,
    caller: ShardCaller,
    checkpointer: Checkpointer,
    opener: Opener,
    transport: Transport,
    stale_folders: Callable[[], list[str]],
) -> EraseResult:
    """`stale_folders` names those of retired copies that the live hosts may still have."""
    state = state_file.state
    state = state_file.update(serial=state.serial + 1, erased=state.checkpoint_generation)
    caller.tell(range(state.layout.shards), EraseFiles(state.serial))
    _erase_backups(EraseFiles(state.serial), state_file, caller, transport, stale_folders)
    top = opener(settings.state_dir)
    periodic = opener(settings.checkpoint_dir) if settings.checkpoint_dir else None
    if periodic and f"{periodic.path}/".startswith(f"{top.path}/"):
        for namespace in state.namespaces:
            checkpointer.save_periodic(periodic.path, namespace, keep=1)
        # A namespace that has no names left gets no new checkpoint, and loses all its old ones.
        folders = {"": periodic.path} | {
            name.removeprefix(NAMESPACE_FOLDER): f"{periodic.path}/{name}"
            for name in periodic.names()
            if name.startswith(NAMESPACE_FOLDER)
        }
        for namespace in sorted(folders.keys() - state.namespaces.keys()):
            prune(folders[namespace], 0, PERIODIC, opener)
            last = state.last_checkpoint(namespace)
            if last and last.path.startswith(f"{folders[namespace]}/{PERIODIC}"):
                _forget_checkpoint(state_file, namespace)
    shards = {f"{top.path}/{name}" for name in top.names() if copy_of_folder(name)}
    earlier = []
    for folder in _with_chunks(top, shards):
        try:
            saved = Checkpoint(folder, None, opener).manifest.state
            if saved.cluster == state.cluster and saved.checkpoint_generation > state.erased:
                continue
        except Error:
            pass  # A save that is unfinished or damaged holds rows all the same.
        earlier.append(folder.path)
    _log.info("erased the state folder, which still has %d earlier checkpoints", len(earlier))
    return EraseResult(checkpoints=earlier)


def _erase_backups(
    message: EraseFiles,
    state_file: StateFile,
    caller: ShardCaller,
    transport: Transport,
    stale_folders: Callable[[], list[str]],
) -> None:
    """Every copy has its own files. One that is not level yet may not have deleted the rows."""
    erased, deadline = set[CopyId](), caller.deadline()
    while True:
        state_file.check_open()
        state = state_file.state
        records = {index: state.shard_record(index) for index in range(state.layout.shards)}
        copies = {
            CopyId(index, copy.number): copy
            for index, record in records.items()
            for copy in record.copies
            if len(record.copies) > 1 or record.numbered
        }
        level = [id_ for id_, copy in copies.items() if copy.member and id_ not in erased]
        for id_, (reply, _) in ask_copies(transport, state, level, message, PATIENCE).items():
            if reply.status == Reply.OK:
                erased.add(id_)
            elif not asks_to_repeat(reply, id_, deadline):
                raise error_from(reply.status, f"{id_}: {reply.message}")
        if not (left := [*map(str, copies.keys() - erased), *stale_folders()]):
            return
        if deadline.left() <= 0:
            raise UnavailableError(f"the files of {min(left)} are not erased yet; try again")
        deadline.pause()


def _forget_checkpoint(state_file: StateFile, namespace: str) -> None:
    """Keeps the status from naming a checkpoint that has been removed."""
    if namespace:
        others = state_file.state.checkpoints.items()
        state_file.update(checkpoints={name: one for name, one in others if name != namespace})
    else:
        state_file.update(checkpoint=None)


def _with_chunks(folder: Folder, skipped: set[str]) -> Iterator[Folder]:
    """Yields the folders from this one down that hold rows. It follows no symbolic link."""
    names = folder.names()
    if any(map(prefix_of, names)):
        yield folder
    for name in names:
        path = f"{folder.path}/{name}"
        if not (prefix_of(name) or path in skipped) and (child := folder.child(name)).path == path:
            yield from _with_chunks(child, skipped)
