"""Answers the coordinator's messages."""

from collections.abc import Callable
from typing import Any

from ps.protocol import control, moves
from ps.protocol.clock import Clock
from ps.protocol.control import ProcessFacts, ShardStatus, StoreStatus
from ps.protocol.messages import Answer
from ps.shard import validation
from ps.shard.budget import MemoryBudget
from ps.shard.compaction import Compactor
from ps.shard.erasing import Eraser
from ps.shard.leader import Leaders
from ps.shard.migration import Migration
from ps.shard.saving import Saver
from ps.shard.writer import Writer
from ps.storage.chunks import Chunk
from ps.storage.fs.folder import Opener


class ControlHandler:
    """Hands each control message to the part of the shard that it is for, under the writer's lock.

    A message that is a plain write needs no case here: it goes to `validation` and the writer.
    """

    def __init__(
        self,
        writer: Writer,
        compactor: Compactor,
        leaders: Leaders,
        clock: Clock,
        opener: Opener,
        facts: Callable[[], ProcessFacts],
        counters: Callable[[], dict[str, Any]],
    ) -> None:
        """`facts` and `counters` describe the process for the cluster's status."""
        self._writer, self._state, self._compactor = writer, writer.state, compactor
        self._leaders, self._clock, self._facts, self._counters = leaders, clock, facts, counters
        self.budget = MemoryBudget(writer.state.parameters)
        self.saver = Saver(writer, compactor, clock, opener)
        self.migration = Migration(writer, compactor, clock)
        self.eraser = Eraser(writer, compactor)

    def handle(self, message: control.ControlMessage[Any]) -> Answer:
        state = self._state
        result: Any = None
        match message:
            case moves.ExportBatch():  # It refuses a late repeat, which must get no batch.
                result = self.migration.export(message)
            case control.MapStep() if message.version != state.parameters.context.layout.version:
                pass
            case control.GetStatus():
                result = self._status()
            case moves.SetMemoryShare():
                self.budget.accept(message.share)
            case control.HoldRounds():
                result = self._leaders[message.namespace].hold(message.seconds)
            case control.BeginSave():
                result = self.saver.begin(message)
            case control.PollSave():
                result = self.saver.poll(message.id)
            case control.CancelSave():
                self.saver.cancel(message.id)
            case control.EraseFiles():
                self.eraser.erase(message)
            case moves.AwaitSnapshots():
                validation.wait_for_snapshots(state)
            case moves.AwaitPurge():
                validation.wait_for_purge(state)
            case moves.BeginPrecopy():
                self.migration.begin_precopy(message)
            case moves.Drain():
                result = self.migration.drain(message)
            case moves.Freeze():
                result = self.migration.freeze(message)
            case moves.PrepareMove():
                self.migration.prepare(message)
            case moves.Thaw() | moves.CommitMove() | moves.RemoveShard():
                self.migration.end(message)
            case control.CreateStore():
                self._writer.commit(validation.failed_attempt(message, state))
                self._writer.commit(validation.validate_control(message, state))
            case _:
                self._writer.commit(validation.validate_control(message, state))
        return message.answer(result)

    def load(self, message: control.LoadChunk, chunk: Chunk) -> None:
        """Takes the chunk that `message` names, which was read under no lock."""
        if message.version == self._state.parameters.context.layout.version:
            self._writer.commit(validation.validate_restored(message, chunk, self._state))

    def _status(self) -> ShardStatus:
        """docs/monitoring.md explains the figures."""
        parameters, log = self._state.parameters, self._writer.log
        stores = parameters.stores.values()
        figures = {
            "rows": sum(store.own_rows for store in stores if store.spec.is_table),
            "bytes": parameters.bytes,
            "memory_limit": parameters.memory_limit,
            "buckets": parameters.context.buckets,
            "journal_bytes": parameters.context.journal.bytes,
            "log_bytes": log.log_bytes,
            "log_syncs": log.syncs,
            "snapshot_age_seconds": self._clock.monotonic() - self._compactor.taken_at,
            "nonfinite_rows": sum(store.nonfinite.count for store in stores),
            "rollbacks": self._state.rollbacks,
            "evicted_rows": sum(store.evicted for store in stores),
            "longest_growth_seconds": max((store.longest_growth for store in stores), default=0.0),
            "staleness": self._state.staleness.figures(),
            **self._counters(),
        }
        parts = {
            name: StoreStatus(store.step, store.own_rows, store.bytes, store.nonfinite.count)
            for name, store in parameters.stores.items()
        }
        groups = {name: one for name, leader in self._leaders.items() if (one := leader.status())}
        return ShardStatus(self._facts(), parts, figures, groups, self._state.lineage.position)
