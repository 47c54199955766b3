"""Takes a shard's process through getting an epoch, recovering and reporting to the coordinator."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from ps.arrays import NO_BYTES, Bytes
from ps.errors import DeviceError, Error, FencedError, LimitError, UnavailableError
from ps.protocol.control import (
    ControlMessage,
    MemoryShare,
    ProcessFacts,
    Register,
    Report,
    ShardAssignment,
    Verdict,
)
from ps.protocol.copies import Configuration, CopyId
from ps.protocol.messages import Retry, reply_to
from ps.protocol.peer import Peer
from ps.protocol.threads import Latch, start_thread
from ps.protocol.transport import Allocate, Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.shard.service import Shard

R = TypeVar("R")

REPORT_SECONDS = 1.0
_RETRY_SECONDS = 0.1
# A copy that waits for a primary reports at first after the one time, and then ever less often.
_SOONEST, _LATEST = 0.02, 0.25
_TIMEOUT = 5.0
# The most reports between two attempts to recover. A failure may pass, or someone may mend it.
_MOST_REPORTS = 30

_NOTHING = contextlib.nullcontext()

_log = logging.getLogger(__name__)


class Registration:
    """Keeps a process's copy registered, and makes a new incarnation whenever one is needed.

    One thread calls `step` over and over, and `pause` for as long as that says, until `replaced`.
    `handle` may be called from many threads.
    """

    def __init__(
        self,
        key: str,
        copy: CopyId,
        coordinator: Peer,
        make_shard: Callable[[ShardAssignment, MemoryShare | None], Shard],
        facts: Callable[[], ProcessFacts],
    ) -> None:
        """`make_shard` recovers an incarnation. It gets no share if the memory limit is fixed."""
        self._key, self._copy, self._coordinator = key, copy, coordinator
        self._make_shard, self._facts = make_shard, facts
        self.endpoint = Endpoint("")
        self.shard: Shard | None = None
        self.replaced = False
        self._assignment: ShardAssignment | None = None
        self._failure = Reply()
        self._reports = 0  # How many have been sent since recovery last failed.
        self._reports_before_retry = 0
        self._wants_blank = False  # Its files are of no use, and the primary should replace them.
        self._woken = threading.Event()
        self._poll = _SOONEST

    def handle(self, header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        if shard := self.shard:
            return shard.handle(header, payload, allocate)
        return reply_to(Retry("it is recovering")).SerializeToString(), NO_BYTES

    def wake(self) -> None:
        """Ends the pause, because there is something to report or to ask."""
        self._woken.set()

    def pause(self, seconds: float) -> None:
        if seconds:
            self._woken.wait(seconds)
        self._woken.clear()

    def step(self) -> float:
        """Reports once, acts on the answer, and returns the seconds until the next step."""
        try:
            if self._assignment is None:
                self._assignment = self._ask(Register(*self._copy, self._wants_blank))
            # Reporting before recovery makes this the current incarnation before it fences the
            # last one, which therefore learns that it was replaced and does not fight back.
            report = self._report(self._assignment.epoch)
            reply = self._ask(report)
        except Error as error:
            _log.debug("%s cannot report: %s", self._copy, error)
            return _RETRY_SECONDS
        shard, configuration = self.shard, reply.configuration
        if configuration is None:
            self.replaced = reply.verdict is Verdict.REPLACED
            self._retire()
        elif shard and shard.finished:
            return self._replace(shard)
        elif shard:
            shard.note_report(reply.share)
            shard.replica.configure(configuration)
            return self._next_report(report, configuration)
        elif self._reports < self._reports_before_retry:
            self._reports += 1
            self._wants_blank = configuration.serves and not configuration.member(self._copy.number)
            if self._reports == self._reports_before_retry:
                self._retire()
            return REPORT_SECONDS
        else:
            self._recover(self._assignment, reply.share, configuration)
        return 0.0

    def give_up(self) -> float:
        """Stops serving, and returns how long to pause before the process ends.

        To lose a shard that was serving is no more than a crash. But the coordinator hears of a
        failed recovery, because the next process may fail likewise and nobody would learn why.
        """
        failed = self._failure.status != Reply.OK
        if failed and self._assignment:
            with contextlib.suppress(Error):
                self._ask(self._report(self._assignment.epoch))
        self._retire()
        return REPORT_SECONDS if failed else 0.0

    def _next_report(self, last: Report, configuration: Configuration) -> float:
        if configuration.serves:
            self._poll = _SOONEST
            return REPORT_SECONDS
        if configuration.term > last.term:  # Its vote is awaited.
            self._poll = _SOONEST
            return 0.0
        self._poll = min(1.3 * self._poll, _LATEST)
        return self._poll

    def _replace(self, shard: Shard) -> float:
        """Follows an incarnation that has stopped. One that has met a lasting trouble waits."""
        self._wants_blank = shard.replica.needs_snapshot
        if trouble := shard.replica.trouble:
            self._note_failure(trouble)
            self.shard = None
            shard.close()
        else:
            self._retire()
        return 0.0

    def _note_failure(self, error: Exception) -> None:
        self._failure, self._reports = reply_to(_explained(error)), 0
        self._reports_before_retry = min(2 * self._reports_before_retry + 2, _MOST_REPORTS)

    def _recover(
        self, assignment: ShardAssignment, share: MemoryShare | None, configuration: Configuration
    ) -> None:
        copy, started = self._copy, time.perf_counter()
        restarts = assignment.starts and not assignment.blank
        event = f"restarts (restart {assignment.starts})" if restarts else "starts"
        source = _describe_source(assignment)
        _log.info("%s %s with epoch %d, from %s", copy, event, assignment.epoch, source)
        try:
            with self._reporting(assignment.epoch) if not configuration.alone else _NOTHING:
                shard = self._make_shard(assignment, share)
        except Exception as error:
            self._note_failure(error)
            _log.error(
                "%s failed to recover after %.2f s: %s",
                copy,
                time.perf_counter() - started,
                self._failure.message,
                exc_info=not isinstance(error, FencedError),
            )
            return
        seconds = time.perf_counter() - started
        _log.info("%s recovered in %.2f s: %s", copy, seconds, shard.summary())
        self.shard, self._failure, self._wants_blank = shard, Reply(), False
        shard.replica.configure(configuration)
        if not assignment.blank:
            self._reports_before_retry = 0
        self._reports = self._reports_before_retry

    @contextlib.contextmanager
    def _reporting(self, epoch: int) -> Iterator[None]:
        """Keeps a copy that takes long to recover from being given up."""
        done, report = Latch(), replace(self._report(epoch), failure=Reply.OK, message="")

        def run() -> None:
            while not done.wait(REPORT_SECONDS):
                with contextlib.suppress(Error):
                    self._ask(report)

        start_thread(run, "shardwell-reports")
        try:
            yield
        finally:
            done.set()

    def _retire(self) -> None:
        """Ends this incarnation, so that the next step registers a new one."""
        shard, self.shard, self._assignment = self.shard, None, None
        if shard:
            shard.close()

    def _report(self, epoch: int) -> Report:
        shard, (index, number), failure = self.shard, self._copy, self._failure
        report = Report(index, epoch, None, failure.status, failure.message, self._facts(), number)
        if shard is None or shard.finished:
            return report
        replica = shard.replica
        if replica.trouble:
            failure = reply_to(replica.trouble)
        term = replica.promise.term  # The position is read afterwards, when it can be a vote.
        status = replica.status(term)
        return replace(
            report,
            endpoint=self.endpoint,
            failure=failure.status,
            message=failure.message,
            term=term,
            leads=replica.leads and status.leads,
            position=status.position,
            intact=status.intact,
            progress=replica.progress + status.position * (not status.intact),
        )

    def _ask(self, message: ControlMessage[R]) -> R:
        answer = self._coordinator.attempt(message.encode(self._key), _TIMEOUT)
        if answer.reply.status != Reply.OK:
            raise UnavailableError(answer.reply.message)
        return message.read(answer)


def _describe_source(assignment: ShardAssignment) -> str:
    if assignment.blank:
        return "the primary"
    if not assignment.fresh:
        return "its snapshot and log"
    return f"the checkpoint {assignment.restore.path}" if assignment.restore else "an empty state"


def _explained(error: Exception) -> Exception:
    """Returns the error that workers get from a shard whose recovery raised `error`."""
    if isinstance(error, DeviceError):  # A lost GPU also counts as fencing, but has its own cause.
        return DeviceError(str(error))
    if isinstance(error, FencedError):
        return UnavailableError("another incarnation took over its files")
    if isinstance(error, MemoryError):
        return LimitError(f"out of memory: {error}")
    return error
