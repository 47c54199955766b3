"""The state that a coordinator starts with: new, restored from a checkpoint, or resumed."""

import hashlib
from dataclasses import replace

from ps.coordinator.mirrors import Mirrors
from ps.coordinator.placement import Placer
from ps.coordinator.state import ClusterState, MirrorSet, RestoredCheckpoint
from ps.coordinator.state_file import FILE
from ps.coordinator.takeover import latest_state
from ps.errors import ConflictError, Error, StorageError
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.settings import Settings
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.fs.folder import Folder, Opener
from ps.storage.fs.paths import absolute


def starting_state(
    settings: Settings,
    shards: int | None,
    folder: Folder,
    opener: Opener,
    mirrors: Mirrors | None = None,
) -> ClusterState:
    """Resumes the cluster in `folder`, or begins a new one if no shard has served from there.

    With None for `shards`, it is to have as many as it has.
    """
    state, stamp = latest_state(settings, folder, mirrors)
    if state and state.run == settings.run:
        return replace(state, restarts=state.restarts + 1)
    last = state.mirrors if state and state.shards_with_state else MirrorSet()
    if shards is None:
        shards = (state.move.target if state.move else state.layout).shards if state else 1
    if state is None or not state.shards_with_state:
        if state is None and any(name.startswith("shard-") for name in folder.names()):
            raise StorageError(
                f"{folder.path}/{FILE} is missing, though shards' files are there; put it back, "
                "or launch on an empty state_dir with restore= a checkpoint"
            )
        # A launch that failed may have handed out epochs, and those must not repeat.
        records = state.shard_records if state else ()
        unfinished = None if settings.restore or state is None else state.restored
        if unfinished:
            state = _restore_again(settings, shards, opener, unfinished.path)
        else:
            state = _new_cluster(settings, shards, opener)
        state = replace(state, shard_records=records)
    elif settings.restore and (state.restored and state.restored.path) != absolute(
        settings.restore
    ):
        if state.restored and state.shards_with_state < state.layout.shards:
            raise ConflictError(
                f"{folder.path} holds an unfinished restore of {state.restored.path}; to "
                f"restore {settings.restore} instead, empty it or choose another state_dir"
            )
        raise ConflictError(
            f"{folder.path} already holds a cluster, which restoring {settings.restore} would "
            "overwrite; leave out restore to resume it, and call client.restore(path) to roll it "
            "back, or choose an empty state_dir"
        )
    return replace(
        state,
        run=settings.run,
        port=state.port if mirrors else 0,
        restarts=0,
        shard_records=tuple(record.relaunched(bool(mirrors)) for record in state.shard_records),
        requested_shards=shards,
        mirrors=mirrors.reachable(last, state.cluster) if mirrors else MirrorSet(),
        stamp=stamp,
        drained=(),
    )


def _restore_again(settings: Settings, shards: int, opener: Opener, path: str) -> ClusterState:
    """Starts over with a restore that an earlier launch began and no shard finished."""
    try:
        return _new_cluster(replace(settings, restore=path), shards, opener)
    except Error as error:
        raise type(error)(
            f"{settings.state_dir} holds an unfinished restore of {path}, which cannot go on: "
            f"{error}. Give restore another checkpoint, or empty the folder to start afresh"
        ) from None


def _new_cluster(settings: Settings, shards: int, opener: Opener) -> ClusterState:
    """Returns a state that is empty, or has the catalog of the checkpoint to restore."""
    cluster = hashlib.sha256(settings.run.encode()).hexdigest()[:16]
    state = ClusterState(cluster, Layout.even(shards))
    if not settings.restore:
        return state
    checkpoint = Checkpoint.open(settings.restore, opener=opener)
    manifest = checkpoint.manifest
    entries: dict[str, Entry] = {}
    placer = Placer(shards)
    saved = manifest.state
    # Keep the saved map if possible: what a capped table evicts depends on which ids share a shard.
    if saved.shards == shards:
        state = replace(state, layout=replace(saved.layout, version=1))
    for name, record in saved.parameters.items():
        entries[name] = placer.place_restored(record.spec, record.home)
    restored = RestoredCheckpoint(checkpoint.path, manifest.id)
    return replace(
        state, entries=entries, checkpoint_generation=saved.checkpoint_generation, restored=restored
    )
