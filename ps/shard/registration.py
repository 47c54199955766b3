"""Takes a shard's process through getting an epoch, recovering and reporting to the coordinator."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ps.arrays import NO_BYTES, Bytes
from ps.errors import DeviceError, Error, FencedError, LimitError, UnavailableError
from ps.protocol.control import (
    ControlMessage,
    MemoryShare,
    ProcessFacts,
    Register,
    Report,
    ReportReply,
    ShardAssignment,
    Verdict,
)
from ps.protocol.messages import Retry, reply_to
from ps.protocol.peer import Peer
from ps.protocol.transport import Allocate, Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.shard.service import Shard

R = TypeVar("R")

REPORT_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_TIMEOUT = 5.0
# The most reports between two attempts to recover. A failure may pass, or someone may mend it.
_MOST_REPORTS = 30

_log = logging.getLogger(__name__)


class Registration:
    """Keeps a process's shard registered, and makes a new incarnation whenever one is needed.

    One thread calls `step` over and over, pausing for as long as it says, until `replaced`.
    `handle` may be called from many threads.
    """

    def __init__(
        self,
        key: str,
        index: int,
        coordinator: Peer,
        make_shard: Callable[[ShardAssignment, MemoryShare | None], Shard],
        facts: Callable[[], ProcessFacts],
    ) -> None:
        """`make_shard` recovers an incarnation. It gets no share if the memory limit is fixed."""
        self._key, self._index, self._coordinator = key, index, coordinator
        self._make_shard, self._facts = make_shard, facts
        self.endpoint = Endpoint("")
        self.shard: Shard | None = None
        self.replaced = False
        self._assignment: ShardAssignment | None = None
        self._failure = Reply()
        self._reports = 0  # How many have been sent since recovery last failed.
        self._reports_before_retry = 0

    def handle(self, header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        if shard := self.shard:
            return shard.handle(header, payload, allocate)
        return reply_to(Retry("it is recovering")).SerializeToString(), NO_BYTES

    def step(self) -> float:
        """Reports once, acts on the answer, and returns the seconds until the next step."""
        try:
            if self._assignment is None:
                self._assignment = self._ask(Register(self._index))
            # Reporting before recovery makes this the current incarnation before it fences the
            # last one, which therefore learns that it was replaced and does not fight back.
            reply = self._report(self._assignment.epoch)
        except Error as error:
            _log.debug("shard %d cannot report: %s", self._index, error)
            return _RETRY_SECONDS
        if reply.verdict is Verdict.REPLACED:
            self.replaced = True
            self._retire()
        elif reply.verdict is Verdict.REGISTER_AGAIN or (self.shard and self.shard.finished):
            self._retire()
        elif self.shard:
            self.shard.note_report()
            if reply.share:
                self.shard.accept_share(reply.share)
            return REPORT_SECONDS
        elif self._reports < self._reports_before_retry:
            self._reports += 1
            if self._reports == self._reports_before_retry:
                self._retire()
            return REPORT_SECONDS
        else:
            self._recover(self._assignment, reply.share)
        return 0.0

    def give_up(self) -> float:
        """Stops serving, and returns how long to pause before the process ends.

        To lose a shard that was serving is no more than a crash. But the coordinator hears of a
        failed recovery, because the next process may fail likewise and nobody would learn why.
        """
        failed = self._failure.status != Reply.OK
        if failed and self._assignment:
            with contextlib.suppress(Error):
                self._report(self._assignment.epoch)
        self._retire()
        return REPORT_SECONDS if failed else 0.0

    def _recover(self, assignment: ShardAssignment, share: MemoryShare | None) -> None:
        index, started = self._index, time.perf_counter()
        event = f"restarts (restart {assignment.starts})" if assignment.starts else "starts"
        source = _describe_source(assignment)
        _log.info("shard %d %s with epoch %d, from %s", index, event, assignment.epoch, source)
        try:
            shard = self._make_shard(assignment, share)
        except Exception as error:
            self._failure, self._reports = reply_to(_explained(error)), 0
            self._reports_before_retry = min(2 * self._reports_before_retry + 2, _MOST_REPORTS)
            _log.error(
                "shard %d failed to recover after %.2f s: %s",
                index,
                time.perf_counter() - started,
                self._failure.message,
                exc_info=not isinstance(error, FencedError),
            )
        else:
            seconds = time.perf_counter() - started
            _log.info("shard %d recovered in %.2f s: %s", index, seconds, shard.summary())
            self.shard, self._failure, self._reports_before_retry = shard, Reply(), 0

    def _retire(self) -> None:
        """Ends this incarnation, so that the next step registers a new one."""
        shard, self.shard, self._assignment = self.shard, None, None
        if shard:
            shard.close()

    def _report(self, epoch: int) -> ReportReply:
        serving = self.shard is not None and not self.shard.finished
        endpoint, failure = self.endpoint if serving else None, self._failure
        return self._ask(
            Report(self._index, epoch, endpoint, failure.status, failure.message, self._facts())
        )

    def _ask(self, message: ControlMessage[R]) -> R:
        answer = self._coordinator.attempt(message.encode(self._key), _TIMEOUT)
        if answer.reply.status != Reply.OK:
            raise UnavailableError(answer.reply.message)
        return message.read(answer)


def _describe_source(assignment: ShardAssignment) -> str:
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
