"""Hands out epochs, and alone decides which copies are members and which of them leads."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from ps.coordinator.election import Election
from ps.coordinator.memory import share_of
from ps.coordinator.records import CopyRecord, ShardRecord
from ps.coordinator.state import ClusterState
from ps.coordinator.state_file import StateFile
from ps.errors import Error
from ps.protocol.clock import Clock
from ps.protocol.control import (
    ProcessFacts,
    Register,
    Report,
    ReportReply,
    RestoreSource,
    ShardAssignment,
    Verdict,
)
from ps.protocol.copies import Configuration, CopyId
from ps.protocol.messages import Retry, status_of
from ps.protocol.replication import Reconfigure
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import ShardInfo, View

_RECENT_SECONDS = 5.0  # A copy that has reported within this time counts as alive in an election.
_LOCK_SECONDS = 2.0  # The lock is held for as long as too few mirrors of the state answer.

_log = logging.getLogger(__name__)


class ShardRegistry:
    """Knows where each shard serves, or why it cannot. Any thread may use it.

    It is the only writer of the state's `shard_records`. It is also the `ViewSource` through which
    the coordinator's own calls find the shards.
    """

    def __init__(self, state_file: StateFile, clock: Clock, own_disk: str = "") -> None:
        """`own_disk` is the id of the coordinator's disk, in a cluster that has keepers."""
        self._state_file, self._clock, self._own_disk = state_file, clock, own_disk
        # The lock guards changes to the shard records and to the fields below. Reading needs no
        # lock, so neither the view nor the status ever waits for a disk.
        self._lock = threading.Lock()
        self._reports: dict[CopyId, tuple[Report, float]] = {}  # The latest, with its time.
        self._failures: dict[CopyId, tuple[Reply.Status, str]] = {}
        self._elections: dict[int, Election] = {}
        # When each shard last said that it serves or, if it has not, when it first reported.
        self._served: dict[int, float] = {}
        self.hosts: dict[CopyId, str] = {}  # Where the copies run. `Repairer` fills this in.

    def register(self, request: Register) -> ShardAssignment:
        """Issues an epoch. That displaces nobody yet, so a late repeat only wastes a number."""
        index = request.index
        with self._locked():
            state = self._state_file.state
            record = state.shard_record(index)
            copy = record.copy(request.copy)
            if index >= state.running_shards or copy is None or copy.retired:
                raise Retry(f"the cluster has no {CopyId(index, request.copy)}")
            if self._own_disk and not copy.disk:
                raise Retry("it has yet to be recorded which disk the copy is on")
            blank = copy.blank or (request.blank and not copy.member)
            copy = replace(copy, issued=record.issued + 1, blank=blank)
            record = self._store(index, replace(record, issued=copy.issued).with_copy(copy))
        restore = None
        if state.restored and state.layout.version == 1 and index < state.layout.shards:
            homes = {name: entry.home for name, entry in state.entries.items()}
            restore = RestoreSource(state.restored.path, state.restored.id, homes)
        return ShardAssignment(
            state.cluster,
            copy.issued,
            record.starts_afresh(copy),
            record.starts,
            state.layout,
            restore,
            copy=copy.number,
            blank=blank,
            own_disk=copy.disk != self._own_disk,
        )

    def report(self, report: Report) -> ReportReply:
        """Takes a heartbeat. The first one of a higher epoch makes that incarnation current."""
        index, id_ = report.index, CopyId(report.index, report.copy)
        with self._locked():
            state, now = self._state_file.state, self._clock.monotonic()
            before = state.shard_record(index)
            copy = before.copy(report.copy)
            if index >= state.running_shards or not copy or copy.retired:
                return ReportReply(Verdict.REPLACED)
            if report.epoch < copy.epoch:
                return ReportReply(Verdict.REPLACED)
            # A later incarnation was also told to start afresh, and may yet wipe the files.
            if before.starts_afresh(copy) and report.epoch < copy.issued:
                return ReportReply(Verdict.REGISTER_AGAIN)
            self._reports[id_] = report, now
            self._note_outcome(id_, report)
            record = self._with_report(before, copy, report)
            if record.primary is None:
                record = self._elect(index, record) or record
            if record != before:
                self._store(index, record)
            if index not in self._served or (record.endpoint and record.primary == report.copy):
                self._served[index] = now
            facts = {index: report.facts} | self._facts_of_primaries(state)
            share = share_of(index, state, facts, self.backup_facts())
            return ReportReply(Verdict.CURRENT, share, record.configuration)

    def reconfigure(self, request: Reconfigure) -> Configuration:
        """Takes the members that a primary proposes, and returns the configuration in any case."""
        with self._locked():
            record = self._state_file.state.shard_record(request.index)
            if not is_current(record, request.version):
                return record.configuration
            # A copy that has restarted since it was level, or may be wiping its folder, is not.
            numbers = [
                copy.number
                for one in request.members
                if (copy := record.copy(one.number))
                and (copy.member or (copy.epoch == one.epoch and not copy.retired))
                and not (copy.blank and copy.issued > one.epoch)
            ]
            return self._store(request.index, record.with_members(numbers)).configuration

    def depose(self, index: int, term: int, heir: int | None = None) -> Configuration:
        """Ends that term, unless it is over. With an `heir`, its primary is well and votes too."""
        with self._locked():
            record = self._state_file.state.shard_record(index)
            if record.epoch == term and record.primary is not None and len(record.members) > 1:
                deposed = record.primary if heir is None else None
                self._elections[index] = Election(self._clock.monotonic(), deposed, heir)
                record = self._store(index, record.in_next_term(None))
            return record.configuration

    def change(self, index: int, edit: Callable[[ShardRecord], ShardRecord]) -> ShardRecord:
        """Replaces a shard's record with what `edit` makes of the current one."""
        with self._lock:
            before = self._state_file.state.shard_record(index)
            record = before if (record := edit(before)) == before else self._store(index, record)
            for copy in before.copies:
                if not record.copy(copy.number):
                    self._forget_copy(CopyId(index, copy.number))
            return record

    def note_failure(self, copy: CopyId, error: Error) -> None:
        """Shows `error` to all who wait for the copy, until its next report."""
        self._failures[copy] = status_of(error), str(error)

    def forget(self, index: int) -> None:
        """Fences a retired shard that has been stopped. The next with its index starts afresh."""
        with self._lock:
            state = self._state_file.state
            record = state.shard_record(index)
            self._state_file.update(
                shard_records=state.shard_records_with(index, record.forgotten()),
                retired=[other for other in state.retired if other != index],
            )
            for copy in record.copies:
                self._forget_copy(CopyId(index, copy.number))
            self._served.pop(index, None)
            self._elections.pop(index, None)

    def last_report(self, copy: CopyId) -> tuple[Report, float] | None:
        """Returns the copy's latest report, and when it came."""
        return self._reports.get(copy)

    def facts(self, copy: CopyId) -> ProcessFacts | None:
        """Returns what the copy last reported of its process, if it has reported."""
        last = self._reports.get(copy)
        return last[0].facts if last else None

    def backup_facts(self) -> dict[int, list[ProcessFacts]]:
        """Returns, by shard, the facts of those copies beside the primary that have reported."""
        state = self._state_file.state
        return {
            index: [f for copy in record.backups if (f := self.facts(CopyId(index, copy.number)))]
            for index, record in enumerate(state.shard_records[: state.running_shards])
            if len(record.copies) > 1
        }

    def failure(self, copy: CopyId) -> str | None:
        return failure[1] if (failure := self._failures.get(copy)) else None

    def why_silent(self, index: int, copy: CopyRecord) -> str:
        """Returns the word that the status shows for a copy that does not answer."""
        if (id_ := CopyId(index, copy.number)) in self._failures:
            return "failed"
        return "recovering" if copy.endpoint is None and id_ in self._reports else "down"

    @property
    def view(self) -> View:
        """The current view, which includes the shards that a move is adding."""
        return self.view_of(self._state_file.state)

    def view_of(self, state: ClusterState) -> View:
        """A report's failure is noted before its record, so none is older than `state`."""
        shards, replicated = [], False
        for index in range(state.running_shards):
            record = state.shard_record(index)
            replicated |= len(record.copies) > 1
            failure = self._failure_of(index, record) if self._failures else None
            shards.append(ShardInfo(record.endpoint or Endpoint(""), record.epoch, *failure or ()))
        return View(state.cluster, state.layout, tuple(shards), state.entries, "", replicated)

    def refresh(self, _: object) -> None:
        """The view is always up to date, so this only ends the calls of a closed coordinator."""
        self._state_file.check_open()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Copies repeat their requests, whose threads must not pile up behind the lock."""
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            raise Retry("the coordinator is waiting for its state to be stored")
        try:
            yield
        finally:
            self._lock.release()

    def _failure_of(self, index: int, record: ShardRecord) -> tuple[Reply.Status, str] | None:
        """A shard has failed only if all its members have, and one that is away may yet return."""
        known = (self._failures.get(CopyId(index, copy.number)) for copy in record.members)
        failures = [failure for failure in known if failure]
        if len(failures) < len(record.members):
            return None
        status, _ = max(failures, key=lambda failure: failure[0] == Reply.UNAVAILABLE)
        return status, "; and ".join(message for _, message in failures)

    def _facts_of_primaries(self, state: ClusterState) -> dict[int, ProcessFacts]:
        primaries = enumerate(record.primary for record in state.shard_records)
        return {
            index: facts
            for index, number in primaries
            if number is not None and (facts := self.facts(CopyId(index, number)))
        }

    def _note_outcome(self, copy: CopyId, report: Report) -> None:
        failure = cast(Reply.Status, report.failure), report.message
        if report.failure == Reply.OK:
            self._failures.pop(copy, None)
        elif self._failures.get(copy) != failure:
            self._failures[copy] = failure
            _log.warning("%s cannot serve: %s", copy, report.message)

    def _with_report(self, record: ShardRecord, copy: CopyRecord, report: Report) -> ShardRecord:
        if report.epoch > copy.epoch:
            if record.members == [copy]:
                record = record.in_next_term(copy.number, report.epoch)
            elif record.primary == copy.number:
                self._elections[report.index] = Election(self._clock.monotonic(), copy.number)
                record = record.in_next_term(None)
            copy = replace(copy, epoch=report.epoch, endpoint=None)
            record = record.with_copy(copy)
        if report.endpoint and not copy.endpoint:
            record = record.with_copy(replace(copy, endpoint=report.endpoint))
        leads = report.leads and (report.term, report.copy) == (record.epoch, record.primary)
        if leads and report.endpoint and not record.endpoint:
            starts = record.starts + 1
            record = replace(record, endpoint=report.endpoint, has_state=True, starts=starts)
        return record

    def _elect(self, index: int, record: ShardRecord) -> ShardRecord | None:
        now, state = self._clock.monotonic(), self._state_file.state
        ids = [CopyId(index, copy.number) for copy in record.members]
        recent = {
            id_.number: last[0]
            for id_ in ids
            if (last := self._reports.get(id_)) and now - last[1] < _RECENT_SECONDS
        }

        def load(number: int) -> int:
            host = self.hosts.get(CopyId(index, number))
            primaries = enumerate(other.primary for other in state.shard_records)
            return sum(n is not None and self.hosts.get(CopyId(i, n)) == host for i, n in primaries)

        hopeless = [id_.number for id_ in ids if id_ in self._failures]
        election = self._elections.setdefault(index, Election(now))
        if elected := election.outcome(record, now, recent, hopeless, load):
            del self._elections[index]
        return elected

    def _store(self, index: int, record: ShardRecord) -> ShardRecord:
        state = self._state_file.state
        self._state_file.update(shard_records=state.shard_records_with(index, record))
        self._log_change(index, state.shard_record(index), record)
        return record

    def _forget_copy(self, copy: CopyId) -> None:
        for known in (self._reports, self._failures, self.hosts):
            known.pop(copy, None)

    def _log_change(self, index: int, before: ShardRecord, record: ShardRecord) -> None:
        old, new = ([copy.number for copy in one.members] for one in (before, record))
        if record.primary is None and before.primary is not None:
            _log.warning("copy %d no longer leads shard %d", before.primary, index)
        if old != new and record.has_state:
            level = logging.INFO if {*old} <= {*new} else logging.WARNING
            _log.log(level, "shard %d now has the members %s, after %s", index, new, old)
        if record.endpoint and not before.endpoint:
            now, address = self._clock.monotonic(), record.endpoint.address
            seconds = now - self._served.get(index, now)
            if before.starts:
                message = "shard %d is back at %s after %.1f s (restart %d)"
                _log.info(message, index, address, seconds, before.starts)
            else:
                _log.info("shard %d serves at %s after %.1f s", index, address, seconds)


def is_current(record: ShardRecord, version: int) -> bool:
    """Returns whether a proposal was made from the configuration that still holds."""
    return record.version == version
