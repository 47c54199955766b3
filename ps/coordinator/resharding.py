"""Changes the number of shards or edits the catalog, in the phases that `MovePhase` lists.

The phase is on disk, so a restarted coordinator carries on. If copying fails, the old map is
committed under a new version. Either way the old version ends, and clients learn the fate of their
pushes from `ps.coordinator.push_summary`.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

from ps.coordinator.freezing import freeze
from ps.coordinator.memory import share_of
from ps.coordinator.move import CatalogEdit, Move, MovePhase
from ps.coordinator.placement import Placer
from ps.coordinator.push_summary import with_version
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState, EditOutcome
from ps.coordinator.state_file import StateFile
from ps.errors import Error, LimitError, StorageError, UnavailableError
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.clock import Clock
from ps.protocol.control import (
    AwaitSnapshots,
    CommitMove,
    DropStore,
    FetchChunk,
    GetStatus,
    MoveCursor,
    PrepareEdits,
    PrepareMove,
    RemoveShard,
    SetMemoryShare,
    Thaw,
)
from ps.protocol.dropped import with_names

_SNAPSHOT_WAITS = 4  # A move looks so often for a moment when no shard is writing a snapshot.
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
        start_shard: Callable[[int], None],
    ) -> None:
        self._state_file, self._registry, self._caller = state_file, registry, caller
        self._clock, self._start_shard = clock, start_shard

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
                    self._start(state)
                    move = replace(move, phase=MovePhase.FREEZE)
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
        if failure:
            raise failure

    def _start(self, state: ClusterState) -> None:
        """Starts the new shards, and waits until every shard is ready to stop writes."""
        try:
            for index in range(state.layout.shards, state.running_shards):
                self._start_shard(index)
            # While one shard finishes a snapshot, another may begin one.
            for _ in range(_SNAPSHOT_WAITS):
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

    def _copy(self, state: ClusterState, move: Move) -> None:
        entries = move.carried(state.entries)
        self._send_shares(state, state.running_shards)
        prepare = PrepareMove(state.layout.version, move.target, list(entries.values()))
        self._caller.tell(range(state.running_shards), prepare)
        self._fetch_all(state.layout.version, _sources(state, move.target, entries))
        if move.edit and move.edit.stores:
            edits = PrepareEdits(state.layout.version, move.edit.stores)
            self._caller.tell(range(state.layout.shards), edits)

    def _fetch_all(self, version: int, sources: dict[int, list[int]]) -> None:
        """Has every taker fetch from each of its sources in turn, a chunk at a time."""
        fetches: dict[int, FetchChunk] = {}  # Each taker's next request to its current source.
        deadline = self._caller.deadline()
        while sources:
            view = self._registry.view
            for taker, (source, *_) in sources.items():
                shard, last = view.shards[source], fetches.get(taker)
                # Recovery reorders a shard's rows, so a source that has restarted is read anew.
                cursor = last.cursor if last and last.epoch == shard.epoch else MoveCursor()
                fetches[taker] = FetchChunk(version, source, shard.endpoint, shard.epoch, cursor)
            replies = self._caller.tell_each({taker: fetches[taker] for taker in sources})
            for taker, reply in replies.items():
                if reply.trouble is not None:
                    continue
                self._caller.advance()
                deadline = self._caller.deadline()
                if reply.cursor is not None:
                    fetches[taker] = replace(fetches[taker], cursor=reply.cursor)
                else:
                    del fetches[taker], sources[taker][0]
                    if not sources[taker]:
                        del sources[taker]
            if all(reply.trouble is not None for reply in replies.values()):
                if deadline.left() <= 0:
                    taker, reply = replies.popitem()
                    source = sources[taker][0]
                    raise UnavailableError(f"no rows from shard {source}: {reply.trouble}")
                deadline.pause()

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
        with contextlib.suppress(Error):  # A shard that does not answer serves nobody either.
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
        shares = {index: share_of(index, state, facts) for index in facts}
        self._caller.tell_each({i: SetMemoryShare(share) for i, share in shares.items() if share})


def _sources(state: ClusterState, target: Layout, moved: dict[str, Entry]) -> dict[int, list[int]]:
    """Returns, for each shard that gains anything, the shards that it gains from."""
    pairs = set(zip(target.owners, state.layout.owners, strict=True))
    for name, new in moved.items():
        if (old := state.entries.get(name)) and not new.spec.is_table:
            spans = {shard: old.span(state.layout, shard) for shard in old.holders(state.layout)}
            for taker in new.holders(target):
                start, stop = new.span(target, taker)
                pairs.update((taker, s) for s, (a, b) in spans.items() if a < stop and start < b)
    sources: dict[int, list[int]] = {}
    # Takers start from different sources, so that they do not queue up at one.
    for taker, source in sorted(pairs, key=lambda p: (p[0], (p[1] - p[0]) % state.layout.shards)):
        if taker != source:
            sources.setdefault(taker, []).append(source)
    return sources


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
