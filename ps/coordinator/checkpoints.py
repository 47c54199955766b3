"""Taking a checkpoint of the whole cluster."""

import contextlib
import hashlib
import logging
import threading
import time
from typing import Any

from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import Records, State
from ps.errors import ConflictError, Error, NotFoundError, UnavailableError
from ps.kernels.index.tags import GENERATION_MASK
from ps.protocol.catalog import StoreRecord
from ps.protocol.view import LEADER
from ps.storage.checkpoint.manifest import Checkpoint, Manifest, commit_checkpoint, discard
from ps.storage.checkpoint.state import CheckpointState
from ps.storage.chunks import parse_entry
from ps.storage.fs.failures import NoAnswerError
from ps.storage.fs.folder import Folder, Opener

_ATTEMPTS = 8  # a shard that restarts spoils one
_HOLD_SECONDS = 15.0  # rounds go on by themselves after this, should the coordinator die
_DISCARD_SECONDS = 2.0

_log = logging.getLogger(__name__)


def save(
    records: Records, fleet: ShardCaller, opener: Opener, path: str, base_path: str | None
) -> dict[str, Any]:
    started = fleet.clock.monotonic()
    try:
        saved = _save(records, fleet, opener, path, base_path)
    except Error as error:
        seconds = fleet.clock.monotonic() - started
        _log.warning("the save to %s failed after %.2f s: %s", path, seconds, error)
        raise
    _log.info(
        "saved %s%s: %s bytes in %.2f s",
        saved["path"],
        f" as an increment on {base_path}" if base_path else "",
        f"{saved['bytes']:,}",
        fleet.clock.monotonic() - started,
    )
    return saved


def _save(
    records: Records, fleet: ShardCaller, opener: Opener, path: str, base_path: str | None
) -> dict[str, Any]:
    base = Checkpoint.open(base_path, opener=opener) if base_path else None
    if base:
        _check_base(records.state, base, path)
    folder = opener(path)
    for _ in range(_ATTEMPTS):
        state = records.update(era=records.state.era + 1)
        id_ = hashlib.sha256(f"{state.cluster} {state.run} {state.era}".encode()).hexdigest()[:16]
        manifest = None
        try:
            if manifest := _write(state, fleet, id_, path, base):
                commit_checkpoint(folder, manifest)
        except NoAnswerError:
            raise  # The manifest may still arrive, and would need its chunks.
        except Error:
            manifest = None
            raise
        finally:
            if manifest is None:
                with contextlib.suppress(Error):
                    cancel = fleet.message("cancel", id=id_)
                    fleet.send(dict.fromkeys(range(state.layout.shards), cancel), 5.0)
                _discard(folder, id_)
        if manifest:
            with contextlib.suppress(Error):  # only the status needs this
                records.update(checkpoint={"path": folder.path, "created": manifest.created})
            return {
                "path": folder.path,
                "bytes": sum(chunk.bytes for chunk in manifest.chunks),
                "rows": sum(chunk.rows for chunk in manifest.chunks if chunk.kind == "rows"),
            }
    raise UnavailableError(f"could not save {path}: shards kept restarting")


def _discard(folder: Folder, id_: str) -> None:
    """Goes on in the background if it is slow, since a silent store may be why the save failed."""
    ended = threading.Event()

    def run() -> None:
        discard(folder, id_)
        ended.set()

    threading.Thread(target=run, name="shardwell-discard", daemon=True).start()
    ended.wait(_DISCARD_SECONDS)


def _write(
    state: State, fleet: ShardCaller, id_: str, path: str, base: Checkpoint | None
) -> Manifest | None:
    """None if a restart spoiled the attempt."""
    shards = range(state.layout.shards)
    arguments = {"id": id_, "era": state.era, "path": path, "base": None}
    if base:
        era = (
            None
            if base.manifest.state.ahead_of_state
            else base.manifest.state.checkpoint_generation
        )
        arguments |= {"base": base.path, "base_era": era}
    try:
        try:
            fleet.finish_round(fleet.tell([LEADER], "hold", seconds=_HOLD_SECONDS)[LEADER])
            begun = fleet.tell(shards, "save", list(state.entries), **arguments)
        finally:
            with contextlib.suppress(Error):
                fleet.send({LEADER: fleet.message("hold", seconds=0)}, 5.0)
        if len({answer["round"] for answer in begun.values()}) > 1:
            return None
        written = fleet.tell(shards, "poll", id=id_)
    except NotFoundError:
        return None
    parameters = {}
    for name, entry in state.entries.items():
        parts = [answer["stores"][name] for answer in begun.values() if name in answer["stores"]]
        # Asynchronous pushes may have reached some shards and not yet others.
        latest = max(parts, key=lambda part: part["step"])
        rows = sum(part["rows"] for part in parts)
        parameters[name] = StoreRecord(
            *entry, rows, latest["step"], latest["sum"], latest["sparse"]
        )
    ahead = any(answer["ahead_of_state"] for answer in written.values())
    summary = CheckpointState(
        state.cluster, state.era, len(shards), state.layout, parameters, ahead
    )
    chunks = [parse_entry(e) for answer in written.values() for e in answer["chunks"]]
    link = (base.path, base.manifest.id) if base else None
    return Manifest(id_, time.time(), summary, chunks, link)


def _check_base(state: State, base: Checkpoint, path: str) -> None:
    manifest = base.manifest
    restored = state.restored is not None and state.restored["id"] == manifest.id
    ours = (
        manifest.state.cluster == state.cluster
        and manifest.state.checkpoint_generation <= state.era
    )
    if not (ours or restored):
        raise ConflictError(
            f"{base.path} cannot be the base: this cluster neither saved it nor started from it; "
            "save a full checkpoint"
        )
    if state.era - manifest.state.checkpoint_generation >= GENERATION_MASK - _ATTEMPTS:
        raise ConflictError(f"{base.path} is too many saves ago; save a full checkpoint")
    if any(link.path == path for link in base.chain):
        raise ConflictError(f"an increment cannot replace its own base {path}; use another path")
