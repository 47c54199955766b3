"""A shard's process, seen from the coordinator: getting an epoch, recovering and reporting."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from ps.arrays import NO_BYTES, Bytes
from ps.coordinator.memory import Share
from ps.errors import DeviceError, Error, FencedError, LimitError, UnavailableError
from ps.protocol.messages import Retry, control, reply_to
from ps.protocol.peer import Peer
from ps.protocol.transport import Allocate, Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.shard.service import Shard

REPORT_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_TIMEOUT = 5.0
_MOST_REPORTS = 30  # between attempts to recover, whose failure may pass or be mended

_log = logging.getLogger(__name__)


class Registration:
    """Call `step` over and over, pausing for as long as it says, until `replaced`."""

    def __init__(
        self,
        key: str,
        index: int,
        coordinator: Peer,
        make_shard: Callable[[dict[str, Any]], Shard],
        facts: Callable[[], dict[str, Any]],
    ) -> None:
        """`facts` describes the process for the cluster's status.

        `make_shard` gets the coordinator's terms. Their "share" is a `Share` of memory, or None.
        """
        self._key, self._index, self._coordinator = key, index, coordinator
        self._make_shard, self._facts = make_shard, facts
        self.endpoint = Endpoint("")
        self.shard: Shard | None = None
        self.replaced = False
        self._terms: dict[str, Any] | None = None
        self._failure = Reply()
        self._reports = self._patience = 0  # since the last failure, and until the next attempt

    def handle(self, head: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        if shard := self.shard:
            return shard.handle(head, payload, allocate)
        return reply_to(Retry("it is recovering")).SerializeToString(), NO_BYTES

    def step(self) -> float:
        try:
            if self._terms is None:
                self._terms = self._ask("enlist")
            # Reporting before recovery makes this the current incarnation before it fences the
            # last one, which therefore learns that it was replaced and does not fight back.
            answer = self._report(self._terms["epoch"])
        except Error as error:
            _log.debug("shard %d cannot report: %s", self._index, error)
            return _RETRY_SECONDS
        verdict, share = answer["verdict"], answer.get("share") and Share(*answer["share"])
        if verdict == "replaced":
            self.replaced = True
            self._retire()
        elif verdict == "again" or (self.shard and self.shard.finished):
            self._retire()
        elif self.shard:
            if share:
                self.shard.budget.accept(share)
            return REPORT_SECONDS
        elif self._reports < self._patience:
            self._reports += 1
            if self._reports == self._patience:
                self._retire()
            return REPORT_SECONDS
        else:
            self._recover({**self._terms, "share": share})
        return 0.0

    def give_up(self) -> float:
        """Stops serving, and returns how long to pause before the process ends.

        To lose a shard that was serving is no more than a crash. But the coordinator hears of a
        failed recovery, because the next process may fail likewise and nobody would learn why.
        """
        failed = self._failure.status != Reply.OK
        if failed and self._terms:
            with contextlib.suppress(Error):
                self._report(self._terms["epoch"])
        self._retire()
        return REPORT_SECONDS if failed else 0.0

    def _recover(self, terms: dict[str, Any]) -> None:
        index, started = self._index, time.perf_counter()
        event = f"restarts (restart {terms['starts']})" if terms["starts"] else "starts"
        _log.info(
            "shard %d %s with epoch %d, from %s", index, event, terms["epoch"], _source(terms)
        )
        try:
            shard = self._make_shard(terms)
        except Exception as error:
            self._failure = reply_to(_explained(error))
            self._reports, self._patience = 0, min(2 * self._patience + 2, _MOST_REPORTS)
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
            self.shard, self._failure, self._patience = shard, Reply(), 0

    def _retire(self) -> None:
        shard, self.shard, self._terms = self.shard, None, None
        if shard:
            shard.close()

    def _report(self, epoch: int) -> Any:
        serving = self.shard is not None and not self.shard.finished
        return self._ask(
            "report",
            epoch=epoch,
            endpoint=self.endpoint if serving else None,
            failure=self._failure.status,
            message=self._failure.message,
            facts=self._facts(),
        )

    def _ask(self, action: str, **arguments: Any) -> Any:
        message = control(self._key, action, index=self._index, **arguments)
        answer = self._coordinator.attempt(message, _TIMEOUT)
        if answer.reply.status != Reply.OK:
            raise UnavailableError(answer.reply.message)
        return answer.json()


def _source(terms: dict[str, Any]) -> str:
    if not terms["fresh"]:
        return "its snapshot and log"
    return f"the checkpoint {terms['restore']['path']}" if terms["restore"] else "an empty state"


def _explained(error: Exception) -> Exception:
    """Returns the error that workers get from a shard whose recovery raised `error`."""
    if isinstance(error, DeviceError):  # A lost GPU also counts as fencing, but has its own cause.
        return DeviceError(str(error))
    if isinstance(error, FencedError):
        return UnavailableError("another incarnation took over its files")
    if isinstance(error, MemoryError):
        return LimitError(f"out of memory: {error}")
    return error
