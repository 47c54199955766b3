"""Loads a checkpoint into a live cluster, beside what it will replace.

The shards fill stores in a namespace that no worker can name, and log every chunk. Training goes on
meanwhile, and a failure leaves nothing but those stores. An edit then gives them their names.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from ps.coordinator.catalog import check_room
from ps.coordinator.move import CatalogEdit
from ps.coordinator.placement import Placer
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState
from ps.coordinator.state_file import StateFile
from ps.errors import ConflictError, Error, InvalidError, LimitError
from ps.kernels.index.sizing import BYTES_PER_ROW
from ps.layout import BUCKETS, Layout
from ps.protocol.catalog import ChunkEntry, StoreRecord
from ps.protocol.control import CreateStore, DropStore, GetStatus, LoadChunk
from ps.protocol.moves import StoreEdit
from ps.protocol.namespaces import STAGING
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Restore
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from ps.storage.checkpoint.weights import find_checkpoint
from ps.storage.fs.failures import damaged
from ps.storage.fs.folder import Opener

_LEAST_SHARE = 0.9  # Of a large table, hashing gives no shard less than this part of its share.


class CheckpointLoader:
    """Has the shards load what a restore asks for. Only the working thread uses it."""

    def __init__(
        self, state_file: StateFile, caller: ShardCaller, root: str | None, opener: Opener
    ) -> None:
        self._state_file, self._caller, self._root, self._opener = state_file, caller, root, opener

    def load(self, namespace: str, request: Restore) -> CatalogEdit:
        """Returns the edit that puts the loaded stores in place. After an error, `clean_up`."""
        checkpoint = find_checkpoint(request.path, self._root, self._opener)
        if request.checkpoint not in ("", checkpoint.manifest.id):
            raise ConflictError(f"a later save replaced {checkpoint.path} meanwhile; try again")
        specs, state = _chosen(checkpoint, namespace, request), self._state_file.state
        check_room(state, specs.values())
        if not specs:
            return CatalogEdit(request.id)
        edit = _edit(state, checkpoint, specs, request.id, state.serial + 2)
        staged = dict(zip(specs, edit.staged, strict=True))
        # A restore takes two serials. The first is for freeing what failed restores have left, so
        # that a late repeat of that message cannot free what this one loads under the second.
        self._state_file.update(serial=edit.serial, creating=edit.serial)
        layout = state.layout
        self._caller.tell(range(layout.shards), DropStore(edit.serial - 1))
        self._check_memory(layout, edit.staged)
        for record in edit.staged:
            create = CreateStore(layout.version, edit.serial, record.spec, record.home, 0)
            self._caller.tell(record.entry.holders(layout), create)
            self._caller.advance()
        piece, starts = 0, dict[ChunkEntry, int]()
        for link, entries in checkpoint.entries():
            with link.reading():
                for chunks in _turns(layout, link, entries, staged):
                    piece += 1
                    replies = self._caller.tell_each(
                        {
                            shard: LoadChunk(
                                layout.version,
                                edit.serial,
                                staged[chunk.name].spec.qualified_name,
                                piece,
                                link.path,
                                chunk,
                            )
                            for shard, chunk in chunks.items()
                        }
                    )
                    starts |= {chunks[shard]: start for shard, start in replies.items()}
                    self._caller.advance()
        _check_ranges(checkpoint, specs, starts)
        return edit

    def clean_up(self) -> None:
        """Frees what a failed restore has loaded. A silent shard does so at the next move."""
        state = self._state_file.state
        if state.creating is not None:
            with contextlib.suppress(Error):
                self._caller.tell(
                    range(state.layout.shards), DropStore(state.creating), seconds=5.0
                )
                self._state_file.update(creating=None)

    def _check_memory(self, layout: Layout, records: list[StoreRecord]) -> None:
        """Refuses at once what plainly cannot fit. The shards check each chunk exactly."""
        shares = np.bincount(layout.owner_array, minlength=layout.shards) / BUCKETS
        for shard, status in self._caller.tell(range(layout.shards), GetStatus()).items():
            needed = 0
            for record in records:
                if record.spec.is_table:
                    rows = _LEAST_SHARE * shares[shard] * record.rows - 4 * record.rows**0.5
                    needed += max(int(rows), 0) * (record.spec.row_bytes + BYTES_PER_ROW)
                else:
                    start, stop = record.entry.span(layout, shard)
                    needed += (stop - start) * record.spec.row_bytes
            held, limit = status.figures["bytes"], status.figures["memory_limit"]
            if needed and held + needed > limit:
                raise LimitError(
                    f"no memory for the restore: shard {shard} holds {held:,} bytes and would need "
                    f"at least {needed:,} more, since it keeps the old rows until all the new ones "
                    f"are loaded, and its memory_limit is {limit:,}; restore fewer names at a "
                    "time, client.drop the old ones first, or add shards"
                )


def _chosen(checkpoint: Checkpoint, namespace: str, request: Restore) -> dict[str, Spec]:
    """Returns the spec that each of the checkpoint's names will have in the cluster."""
    names = dict.fromkeys(request.names or checkpoint.manifest.state.parameters)
    for name in sorted(request.rename):
        checkpoint.record(name)
        if name not in names:
            raise InvalidError(f"rename has {name!r}, which is not among the names to restore")
    specs = {
        name: checkpoint.record(name).spec.moved(namespace, request.rename.get(name))
        for name in names
    }
    for name, times in Counter(spec.name for spec in specs.values()).most_common(1):
        if times > 1:
            raise InvalidError(f"{times} of the checkpoint's names would be restored as {name!r}")
    return specs


def _check_ranges(
    checkpoint: Checkpoint, specs: dict[str, Spec], starts: dict[ChunkEntry, int]
) -> None:
    """Raises unless the chunks, with these first rows, have filled every fixed-shape parameter."""
    saved, filled = checkpoint.manifest.state, Counter[str]()
    for chunk, start in sorted(starts.items(), key=lambda item: item[1]):
        if chunk.kind == "range":
            # It was sent only to the shards that share rows with the one that had saved it.
            first, last = saved.parameters[chunk.name].entry.span(saved.layout, chunk.shard)
            if not first <= start == filled[chunk.name] <= last - chunk.rows:
                reason = f"it does not hold the next rows of {chunk.name!r}"
                raise damaged(f"{checkpoint.path}/{chunk.file}", reason)
            filled[chunk.name] += chunk.rows
    for name, spec in specs.items():
        if filled[name] != spec.rows:
            reason = f"its chunks do not hold each row of {name!r} once"
            raise damaged(f"{checkpoint.path}/{MANIFEST}", reason)


def _edit(
    state: ClusterState, checkpoint: Checkpoint, specs: dict[str, Spec], id_: str, serial: int
) -> CatalogEdit:
    edit, placer = (
        CatalogEdit(id_, serial=serial),
        Placer(state.layout.shards, state.entries.values()),
    )
    for name, spec in specs.items():
        record, old = checkpoint.record(name), state.entries.get(spec.qualified_name)
        if old and (old.spec.is_table, old.spec.shape) != (spec.is_table, spec.shape):
            raise ConflictError(
                f"{spec.name!r} is {_describe(old.spec)} in the cluster and {_describe(spec)} in "
                f"{checkpoint.path}. Restore it under another name with rename={{{name!r}: ...}}, "
                f"or call client.drop({spec.name!r}) first"
            )
        entry = (
            placer.keep_or_place(spec, old.home)
            if old
            else placer.place_restored(spec, record.home)
        )
        # It stays the same name to the workers that use it, so they go on after a rollback.
        created, generation = old.created if old else serial, state.checkpoint_generation
        edit.entries.append(entry._replace(created=created, restored=serial, rewritten=generation))
        edit.staged.append(replace(record, spec=spec.moved(STAGING), home=entry.home))
        edit.stores.append(StoreEdit(edit.staged[-1].spec.qualified_name, spec))
    return edit


def _turns(
    layout: Layout, link: Checkpoint, entries: list[ChunkEntry], staged: dict[str, StoreRecord]
) -> Iterator[dict[int, ChunkEntry]]:
    """Yields one chunk for each shard at a time, so that each gets all of its own, in order."""
    saved, queues = (
        link.manifest.state,
        {shard: list[ChunkEntry]() for shard in range(layout.shards)},
    )
    pairs = set(zip(saved.layout.owners, layout.owners, strict=True))
    for chunk in entries:
        if (record := staged.get(chunk.name)) is None:
            continue
        first, last = saved.parameters[chunk.name].entry.span(saved.layout, chunk.shard)
        for shard in record.entry.holders(layout):
            start, stop = record.entry.span(layout, shard)
            if (
                (chunk.shard, shard) in pairs
                if record.spec.is_table
                else start < last and first < stop
            ):
                queues[shard].append(chunk)
    for turn in zip_longest(*queues.values()):
        yield {shard: chunk for shard, chunk in enumerate(turn) if chunk}


def _describe(spec: Spec) -> str:
    return (
        f"a table of width {spec.width}" if spec.is_table else f"a parameter of shape {spec.shape}"
    )
