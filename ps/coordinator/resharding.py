"""Changes the number of shards or edits the catalog, in the phases that `MovePhase` lists.

The phase is on disk, so a restarted coordinator carries on. If copying fails once writes are
frozen, the old map is committed under a new version. Either way the old version ends, and clients
learn the fate of their pushes from `ps.coordinator.push_summary`.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

from ps.coordinator.copying import Copier
from ps.coordinator.freezing import freeze
from ps.coordinator.memory import share_of
from ps.coordinator.move import CatalogEdit, Move, MovePhase
from ps.coordinator.placement import Placer
from ps.coordinator.push_summary import with_version
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState, EditOutcome
from ps.coordinator.state_file import StateFile
from ps.errors import Error, LimitError, StorageError
from ps.protocol.clock import Clock
from ps.protocol.control import DropStore, GetStatus
from ps.protocol.dropped import with_names
from ps.protocol.moves import (
    AwaitPurge,
    AwaitSnapshots,
    BeginPrecopy,
    CommitMove,
    PrepareEdits,
    PrepareMove,
    RemoveShard,
    SetMemoryShare,
    Thaw,
)

_SNAPSHOT_WAITS = 4  # An edit looks so often for a moment when no shard is writing a snapshot.
_AT_ONCE = 0.1  # Shards that answer within so many seconds had none to wait for.
_log = logging.getLogger(__name__)


class Resharder:
    """Directs the shards through a move. Only the coordinator's working thread uses it."""

    def __init__(
        self,
        state_file: StateFile,
        registry: ShardRegistry,
        caller: ShardCaller,
        clock: Clock,
        start_shards: Callable[[range], None],
    ) -> None:
        """`start_shards` also waits, for a while, until they have their backups."""
        self._state_file, self._registry, self._caller = state_file, registry, caller
        self._clock, self._start_shards = clock, start_shards

    def plan(self, shards: int) -> None:
        """Records a move to that many shards for `resume`, unless the cluster has so many."""
        state = self._state_file.state
        if shards == state.layout.shards:
            return
        placer, homes = Placer(shards, state.entries.values()), {}
        for name, entry in state.entries.items():
            homes[name] = (
                entry if placer.fits(entry) else placer.add(placer.place(entry.spec))
            ).home
        move = Move(MovePhase.START, state.layout.resized(shards), homes, state.serial + 1)
        self._state_file.update(move=move, serial=move.attempt)

    def plan_edit(self, edit: CatalogEdit) -> None:
        """Records a move for `resume` that edits the catalog and leaves the buckets in place."""
        state = self._state_file.state
        homes = {name: entry.home for name, entry in edit.applied_to(state.entries).items()}
        target = replace(state.layout, version=state.layout.version + 1)
        move = Move(MovePhase.START, target, homes, state.serial + 1, edit=edit)
        self._state_file.update(move=move, serial=move.attempt)

    def resume(self) -> None:
        """Finishes or abandons the move. After an error the move may remain, for another call."""
        state, started = self._state_file.state, self._clock.monotonic()
        if state.move is None:
            return
        what = f"scaling from {state.layout.shards} to {state.move.target.shards} shards"
        if edit := state.move.edit:
            what = _describe(edit)
        try:
            self._run_phases()
        except Error as error:
            seconds = self._clock.monotonic() - started
            _log.warning("%s failed after %.1f s: %s", what, seconds, error)
            raise
        _log.info("%s took %.1f s", what, self._clock.monotonic() - started)

    def _run_phases(self) -> None:
        failure: Error | None = None  # It is raised once the cluster serves again.
        while move := (state := self._state_file.state).move:
            match move.phase:
                case MovePhase.START:
                    self._start(state, move)
                    move = replace(move, phase=MovePhase.FREEZE if move.edit else MovePhase.PRECOPY)
                case MovePhase.PRECOPY:
                    try:
                        self._precopy(state, move)
                        move = replace(move, phase=MovePhase.FREEZE)
                    except Error as error:
                        failure, move = error, replace(move, phase=MovePhase.THAW)
                case MovePhase.FREEZE:
                    try:
                        point = freeze(state, move.attempt, self._caller)
                        move = replace(move, phase=MovePhase.COPY, freeze_point=point)
                    except (LimitError, StorageError) as error:
                        failure, move = error, replace(move, phase=MovePhase.THAW)
                case MovePhase.THAW:
                    thaw = Thaw(state.layout.version, move.attempt)
                    self._caller.tell(range(state.layout.shards), thaw)
                    if move.edit and move.edit.staged:
                        self._caller.tell(range(state.layout.shards), DropStore(move.edit.serial))
                    self._send_shares(state, state.layout.shards)
                    self._give_up(state)
                    break
                case MovePhase.COPY:
                    try:
                        self._copy(state, move)
                    except Error as error:
                        failure = error
                    move = replace(move, phase=MovePhase.COMMIT, abandoned=failure is not None)
                case MovePhase.COMMIT:
                    self._commit(state, move)
                    break
            self._state_file.update(move=move)
        with contextlib.suppress(Error):  # The move is over, and whatever needs the purge waits.
            self._caller.tell(range(self._state_file.state.layout.shards), AwaitPurge())
        if failure:
            raise failure

    def _start(self, state: ClusterState, move: Move) -> None:
        """Starts the new shards, and waits until every shard is ready for the move."""
        try:
            self._start_shards(range(state.layout.shards, state.running_shards))
            self._caller.tell(range(state.running_shards), AwaitPurge())
            # While one shard finishes a snapshot, another may begin one. A scaling cancels them.
            for _ in range(_SNAPSHOT_WAITS if move.edit else 0):
                began = self._clock.monotonic()
                self._caller.tell(range(state.running_shards), AwaitSnapshots())
                if self._clock.monotonic() - began < _AT_ONCE:
                    break
        except Error:
            self._give_up(state)
            raise

    def _give_up(self, state: ClusterState) -> None:
        """Ends a move that has left the old shards as they were, and retires the new ones."""
        added = [*range(state.layout.shards, state.running_shards)]
        self._state_file.update(move=None, retired=added)

    def _precopy(self, state: ClusterState, move: Move) -> None:
        tables = [entry for entry in state.entries.values() if entry.spec.is_table]
        self._send_shares(state, state.running_shards)
        begin = BeginPrecopy(state.layout.version, move.attempt, move.target, tables)
        self._caller.tell(range(state.running_shards), begin)
        Copier(state, move, self._registry, self._caller).precopy()

    def _copy(self, state: ClusterState, move: Move) -> None:
        entries = move.carried(state.entries)
        self._send_shares(state, state.running_shards)
        prepare = PrepareMove(state.layout.version, move.target, list(entries.values()))
        self._caller.tell(range(state.running_shards), prepare)
        Copier(state, move, self._registry, self._caller).finish()
        if move.edit and move.edit.stores:
            edits = PrepareEdits(state.layout.version, move.edit.stores)
            self._caller.tell(range(state.layout.shards), edits)

    def _commit(self, state: ClusterState, move: Move) -> None:
        version, point = state.layout.version, move.freeze_point
        assert point
        layout, progress = move.target, point.progress
        if move.abandoned:
            layout = replace(state.layout, version=version + 1)
        elif edit := move.edit:
            state = _edited(state, edit)
            progress = progress | {one.spec.qualified_name: one.progress for one in edit.staged}
        else:
            state = replace(state, entries=move.carried(state.entries))
        self._send_shares(state, layout.shards)
        commit = CommitMove(
            version,
            layout,
            move.abandoned,
            state.checkpoint_generation,
            point.round,
            rollbacks=sum(point.rollbacks[layout.shards :]),
            rounds=point.rounds,
            dropped=state.dropped,
            progress=progress,
        )
        self._caller.tell(range(layout.shards), commit)
        retired = [*range(layout.shards, state.running_shards)]
        if self._registry.view.replicated:  # Workers may reach a host that is silent to this one.
            self._caller.tell(retired, RemoveShard(version))
        else:
            with contextlib.suppress(Error):  # The removal of its folder fences a silent shard.
                self._caller.tell(retired, RemoveShard(version), seconds=2.0)
        summaries = with_version(state.push_summaries, version, point.pushes)
        self._state_file.update(
            layout=layout,
            entries=state.entries,
            dropped=state.dropped,
            outcomes=state.outcomes,
            creating=None,
            push_summaries=summaries,
            move=None,
            retired=retired,
        )

    def _send_shares(self, state: ClusterState, shards: int) -> None:
        """Gives the first `shards` shards their memory limits for the phase that the move is in.

        It asks where they are, because a coordinator that has just restarted has had no reports.
        """
        statuses = self._caller.tell(range(shards), GetStatus())
        facts = {index: status.facts for index, status in statuses.items()}
        backups = self._registry.backup_facts()
        shares = {index: share_of(index, state, facts, backups) for index in facts}
        self._caller.tell_each({i: SetMemoryShare(share) for i, share in shares.items() if share})


def _edited(state: ClusterState, edit: CatalogEdit) -> ClusterState:
    specs = (state.entries[name].spec for name in edit.dropped)
    names = [spec.name for spec in specs if not spec.namespace]
    return replace(
        state,
        entries=edit.applied_to(state.entries),
        dropped=with_names(state.dropped, names, state.layout.version + 1),
        outcomes=state.outcomes_with(edit.id, EditOutcome(serial=edit.serial)),
    )


def _describe(edit: CatalogEdit) -> str:
    verb = "dropping" if edit.dropped else "restoring" if edit.staged else "altering"
    names = edit.dropped or [entry.spec.qualified_name for entry in edit.entries]
    shown = ", ".join(repr(name.lstrip("\0").replace("\0", "/")) for name in names[:3])
    return f"{verb} {shown}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
