"""The state that a coordinator starts with: new, restored from a checkpoint, or resumed."""

import hashlib
from dataclasses import replace

from ps.coordinator.placement import SPLIT_BYTES, Loads
from ps.coordinator.state import FILE, State, read_state
from ps.errors import ConflictError, Error, StorageError
from ps.layout import SPREAD, Layout
from ps.protocol.catalog import Entry
from ps.settings import Settings
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.fs.folder import Folder, Opener
from ps.storage.fs.paths import absolute


def starting_state(settings: Settings, shards: int, folder: Folder, opener: Opener) -> State:
    state = read_state(folder)
    if state and state.run == settings.run:
        return replace(state, restarts=state.restarts + 1)
    if state is None or not any(seat.has_state for seat in state.seats):
        if state is None and any(name.startswith("shard-") for name in folder.names()):
            raise StorageError(
                f"{folder.path}/{FILE} is missing, though shards' files are there; put it back, "
                "or launch on an empty state_dir with restore= a checkpoint"
            )
        seats = state.seats if state else ()  # of a launch that failed; epochs must not repeat
        unfinished = None if settings.restore or state is None else state.restored
        if unfinished:
            state = _restore_again(settings, shards, opener, unfinished["path"])
        else:
            state = _found(settings, shards, opener)
        state = replace(state, seats=seats)
    elif settings.restore and (state.restored or {}).get("path") != absolute(settings.restore):
        if state.restored and sum(seat.has_state for seat in state.seats) < state.layout.shards:
            raise ConflictError(
                f"{folder.path} holds an unfinished restore of {state.restored['path']}; to "
                f"restore {settings.restore} instead, empty it or choose another state_dir"
            )
        raise ConflictError(
            f"{folder.path} already holds a cluster, which restoring {settings.restore} would "
            "overwrite; leave out restore to resume it, or choose an empty state_dir"
        )
    seats = tuple(replace(seat, endpoint=None, starts=0) for seat in state.seats)
    return replace(state, run=settings.run, port=0, restarts=0, seats=seats, asked_for=shards)


def _restore_again(settings: Settings, shards: int, opener: Opener, path: str) -> State:
    try:
        return _found(replace(settings, restore=path), shards, opener)
    except Error as error:
        raise type(error)(
            f"{settings.state_dir} holds an unfinished restore of {path}, which cannot go on: "
            f"{error}. Give restore another checkpoint, or empty the folder to start afresh"
        ) from None


def _found(settings: Settings, shards: int, opener: Opener) -> State:
    cluster = hashlib.sha256(settings.run.encode()).hexdigest()[:16]
    state = State(cluster, Layout.even(shards))
    if not settings.restore:
        return state
    checkpoint = Checkpoint.open(settings.restore, opener=opener)
    manifest = checkpoint.manifest
    entries: dict[str, Entry] = {}
    loads = Loads(shards)
    saved = manifest.state
    if saved.shards == shards:  # A capped table evicts by which ids share a shard.
        state = replace(state, layout=replace(saved.layout, version=1))
    for name, record in saved.parameters.items():
        split_bytes = 0 if record.home == SPREAD else SPLIT_BYTES
        entries[name] = loads.add(loads.place(record.spec, split_bytes))
    restored = {"path": checkpoint.path, "id": manifest.id}
    return replace(state, entries=entries, era=saved.checkpoint_generation, restored=restored)
