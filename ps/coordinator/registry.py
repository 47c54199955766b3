"""Hands out epochs, and knows which incarnation of each shard is the current one."""

import logging
import threading
import time
from dataclasses import replace
from typing import cast

from ps.coordinator.memory import share_of
from ps.coordinator.state import ClusterState, ShardRecord
from ps.coordinator.state_file import StateFile
from ps.errors import Error
from ps.protocol.control import (
    ProcessFacts,
    Report,
    ReportReply,
    RestoreSource,
    ShardAssignment,
    Verdict,
)
from ps.protocol.messages import Retry, status_of
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import ShardInfo, View

_log = logging.getLogger(__name__)


class ShardRegistry:
    """Knows where each shard serves, or why it cannot. Any thread may use it.

    It is the only writer of the state's `shard_records`. It is also the `ViewSource` through which
    the coordinator's own calls find the shards.
    """

    def __init__(self, state_file: StateFile) -> None:
        self._state_file = state_file
        # The lock guards changes to the shard records and to the fields below, whose keys are
        # shards. Looking up one shard needs no lock, so the status never waits for the disk.
        self._lock = threading.Lock()
        self._facts: dict[int, ProcessFacts] = {}
        self._failures: dict[int, tuple[Reply.Status, str]] = {}
        # When each shard last said that it serves or, if it has not, when it first reported.
        self._heard: dict[int, float] = {}

    def register(self, index: int) -> ShardAssignment:
        """Issues an epoch. That displaces nobody yet, so a late repeat only wastes a number."""
        with self._lock:
            state = self._state_file.state
            if index >= state.running_shards:
                raise Retry(f"the cluster has no shard {index}")
            record = state.shard_record(index)
            record = self._store(index, replace(record, issued=record.issued + 1))
        restore = None
        if state.restored and state.layout.version == 1 and index < state.layout.shards:
            homes = {name: entry.home for name, entry in state.entries.items()}
            restore = RestoreSource(state.restored.path, state.restored.id, homes)
        return ShardAssignment(
            state.cluster, record.issued, not record.has_state, record.starts, state.layout, restore
        )

    def report(self, report: Report) -> ReportReply:
        """Takes a heartbeat. The first one of a higher epoch makes that incarnation current."""
        index, epoch, endpoint = report.index, report.epoch, report.endpoint
        with self._lock:
            state = self._state_file.state
            record = state.shard_record(index)
            if index >= state.running_shards or epoch < record.epoch:
                return ReportReply(Verdict.REPLACED)
            # A later incarnation was also told to start afresh, and may yet wipe the files.
            if not record.has_state and epoch < record.issued:
                return ReportReply(Verdict.REGISTER_AGAIN)
            if epoch > record.epoch:
                record = self._store(index, replace(record, epoch=epoch, endpoint=None))
            if endpoint and endpoint != record.endpoint:
                starts = record.starts + 1
                self._store(
                    index, replace(record, endpoint=endpoint, has_state=True, starts=starts)
                )
                self._log_arrival(index, endpoint.address, record.starts)
            if endpoint or index not in self._heard:
                self._heard[index] = time.perf_counter()
            failure = cast(Reply.Status, report.failure), report.message
            if report.failure == Reply.OK:
                self._failures.pop(index, None)
            elif self._failures.get(index) != failure:
                self._failures[index] = failure
                _log.warning("shard %d cannot serve: %s", index, report.message)
            self._facts[index] = report.facts
            return ReportReply(Verdict.CURRENT, share_of(index, state, self._facts))

    def note_failure(self, index: int, error: Error) -> None:
        """Shows `error` to all who wait for the shard, until the shard's next report."""
        with self._lock:
            self._failures[index] = status_of(error), str(error)

    def forget(self, index: int) -> None:
        """Fences a retired shard that has been stopped. The next with its index starts afresh."""
        with self._lock:
            state = self._state_file.state
            epoch = state.shard_record(index).issued + 1
            self._state_file.update(
                shard_records=state.shard_records_with(index, ShardRecord(epoch, epoch)),
                retired=[other for other in state.retired if other != index],
            )
            self._failures.pop(index, None)
            self._facts.pop(index, None)
            self._heard.pop(index, None)

    def facts(self, index: int) -> ProcessFacts | None:
        """Returns what the shard last reported of its process, if it has reported."""
        return self._facts.get(index)

    def why_silent(self, index: int) -> str:
        """Returns the word that the status shows for a shard that does not answer."""
        if index in self._failures:
            return "failed"
        starting = self._state_file.state.shard_record(index).endpoint is None
        return "recovering" if starting and index in self._facts else "down"

    @property
    def view(self) -> View:
        """The current view, which includes the shards that a move is adding."""
        return self._view_of(self._state_file.state)

    def state_and_view(self) -> tuple[ClusterState, View]:
        """Returns both as of one instant, at which no report is half recorded."""
        with self._lock:
            state = self._state_file.state
            return state, self._view_of(state)

    def refresh(self, _: object) -> None:
        """The view is always up to date, so this only ends the calls of a closed coordinator."""
        self._state_file.check_open()

    def _view_of(self, state: ClusterState) -> View:
        shards = []
        for index in range(state.running_shards):
            record, failure = state.shard_record(index), self._failures.get(index, ())
            shards.append(ShardInfo(record.endpoint or Endpoint(""), record.epoch, *failure))
        return View(state.cluster, state.layout, tuple(shards), state.entries)

    def _store(self, index: int, record: ShardRecord) -> ShardRecord:
        records = self._state_file.state.shard_records_with(index, record)
        self._state_file.update(shard_records=records)
        return record

    def _log_arrival(self, index: int, address: str, restarts: int) -> None:
        now = time.perf_counter()
        seconds = now - self._heard.get(index, now)
        if restarts:
            message = "shard %d is back at %s after %.1f s (restart %d)"
            _log.info(message, index, address, seconds, restarts)
        else:
            _log.info("shard %d serves at %s after %.1f s", index, address, seconds)
