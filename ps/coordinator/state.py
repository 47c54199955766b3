"""Everything that the coordinator must remember across a restart."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, NamedTuple

from cattrs import override

from ps.coordinator.move import Move
from ps.coordinator.push_summary import PushSummaries
from ps.coordinator.records import ShardRecord
from ps.layout import Layout
from ps.protocol.catalog import Entry, unknown_name
from ps.protocol.codec import CheckpointGeneration, Omittable


class Stamp(NamedTuple):
    """Puts the states of a cluster that has mirrors in order."""

    launch: int = 0
    change: int = 0


class MirrorSet(NamedTuple):
    """The disks that keep the state, of which `quorum` must store each change."""

    disks: tuple[str, ...] = ()
    quorum: int = 0

    def has_quorum(self, disks: Container[str]) -> bool:
        return sum(disk in disks for disk in self.disks) >= self.quorum


@dataclass(frozen=True)
class RestoredCheckpoint:
    """The checkpoint that a cluster began from."""

    path: str
    id: str


@dataclass(frozen=True)
class LastCheckpoint:
    """The checkpoint that a cluster saved most recently."""

    path: str
    created: float  # In seconds since 1970.


class EditOutcome(NamedTuple):
    """How a request to drop, alter or restore has ended."""

    status: int = 0  # It is a `Reply.Status`.
    message: str = ""
    serial: int = 0  # That of a restore.


_KEPT_OUTCOMES = 128
_NO_MIRRORS, _NO_STAMP = MirrorSet(), Stamp()


@dataclass(frozen=True)
class ClusterState:
    """The contents of cluster.json. Its fields, under their stored names, are a stored format."""

    cluster: str
    layout: Layout
    run: str = ""  # The secret of the current launch. It tells a restart from a new launch.
    port: int = 0  # Where the coordinator listens, so that a restarted one can do the same.
    restarts: int = 0  # How often the coordinator has restarted since the launch.
    # The number of shards that the launch asked for, until the cluster has been scaled to it.
    requested_shards: Annotated[int | None, override(rename="asked_for")] = None
    entries: dict[str, Entry] = field(default_factory=dict)  # The keys are qualified names.
    # Removed shards keep their records, because an epoch may never repeat.
    shard_records: Annotated[tuple[ShardRecord, ...], override(rename="seats")] = ()
    serial: int = 0  # The number of the last attempt to create, restore, erase or move.
    creating: int | None = None  # The serial of a create or restore that is unfinished or failed.
    checkpoint_generation: CheckpointGeneration = 0
    restored: RestoredCheckpoint | None = None
    checkpoint: LastCheckpoint | None = None  # `checkpoints` has those of the other namespaces.
    checkpoints: Omittable[dict[str, LastCheckpoint]] = field(default_factory=dict)
    move: Move | None = None
    # How far each client's pushes had got when each recent version of the map ended.
    push_summaries: Annotated[PushSummaries, override(rename="cuts")] = field(default_factory=dict)
    retired: list[int] = field(default_factory=list)  # Removed shards that have yet to be stopped.
    # The latest requests to edit the catalog, by their ids, so that none is carried out twice.
    outcomes: Omittable[dict[str, EditOutcome]] = field(default_factory=dict)
    # `ps.protocol.dropped` explains this one.
    dropped: Omittable[dict[str, int]] = field(default_factory=dict)
    # Checkpoints up to this generation may hold erased rows, so no increment builds on them.
    erased: Omittable[int] = -1
    mirrors: Omittable[MirrorSet] = _NO_MIRRORS  # `ps.coordinator.mirrors` explains these two.
    stamp: Omittable[Stamp] = _NO_STAMP
    drained: Omittable[tuple[str, ...]] = ()  # The ids of the hosts that are to hold no copy.

    @cached_property
    def namespaces(self) -> dict[str, dict[str, Entry]]:
        """The entries of each namespace that has any, by their plain names."""
        namespaces: dict[str, dict[str, Entry]] = {}
        for entry in self.entries.values():
            namespaces.setdefault(entry.spec.namespace, {})[entry.spec.name] = entry
        return namespaces

    def entry(self, namespace: str, name: str) -> Entry:
        """Raises `NotFoundError` if the namespace has no such name."""
        entries = self.namespaces.get(namespace, {})
        if name not in entries:
            raise unknown_name(name, entries, namespace)
        return entries[name]

    def last_checkpoint(self, namespace: str) -> LastCheckpoint | None:
        return self.checkpoints.get(namespace) if namespace else self.checkpoint

    def outcomes_with(self, id_: str, outcome: EditOutcome) -> dict[str, EditOutcome]:
        return dict([*self.outcomes.items(), (id_, outcome)][-_KEPT_OUTCOMES:])

    @property
    def running_shards(self) -> int:
        """How many shards should be running, with those that a move is adding or removing."""
        return max(self.layout.shards, self.move.target.shards if self.move else 0)

    @property
    def shards_with_state(self) -> int:
        """How many shards have served, and so have files in the state folder."""
        return sum(record.has_state for record in self.shard_records)

    def shard_record(self, index: int) -> ShardRecord:
        return self.shard_records[index] if index < len(self.shard_records) else ShardRecord()

    def shard_records_with(self, index: int, record: ShardRecord) -> tuple[ShardRecord, ...]:
        """Returns all the records, with `record` in place of that shard's."""
        count = max(index + 1, len(self.shard_records))
        return tuple(record if i == index else self.shard_record(i) for i in range(count))
