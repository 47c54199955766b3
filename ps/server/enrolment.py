"""A shard's process, seen from the coordinator: getting an epoch, recovering and reporting."""

import logging
from collections.abc import Callable
from typing import Any

from ps.arrays import NO_BYTES, Bytes
from ps.errors import Error, FencedError, LimitError, UnavailableError
from ps.protocol.messages import Retry, control, reply_to
from ps.protocol.peer import Peer
from ps.protocol.transport import Allocate, Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.server.shard import Shard

REPORT_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_TIMEOUT = 5.0
_MOST_REPORTS = 30  # between attempts to recover, whose failure may pass or be mended

_log = logging.getLogger(__name__)


class Enrolment:
    """Call `step` over and over, pausing for as long as it says, until `replaced`."""

    def __init__(
        self,
        key: str,
        index: int,
        coordinator: Peer,
        make_shard: Callable[[dict[str, Any]], Shard],
        facts: Callable[[], dict[str, Any]],
    ) -> None:
        """`facts` describes the process for the cluster's status."""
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
            verdict = self._report(self._terms["epoch"])
        except Error as error:
            _log.debug("shard %d cannot report: %s", self._index, error)
            return _RETRY_SECONDS
        if verdict == "replaced":
            self.replaced = True
            self._retire()
        elif verdict == "again" or (self.shard and self.shard.finished):
            self._retire()
        elif self.shard:
            return REPORT_SECONDS
        elif self._reports < self._patience:
            self._reports += 1
            if self._reports == self._patience:
                self._retire()
            return REPORT_SECONDS
        else:
            self._recover(self._terms)
        return 0.0

    def _recover(self, terms: dict[str, Any]) -> None:
        try:
            self.shard = self._make_shard(terms)
            self._failure, self._patience = Reply(), 0
            return
        except FencedError:
            self._failure = reply_to(UnavailableError("another incarnation took over its files"))
        except Exception as error:
            _log.error("shard %d cannot serve", self._index, exc_info=error)
            lacks_memory = isinstance(error, MemoryError)
            self._failure = reply_to(
                LimitError(f"out of memory: {error}") if lacks_memory else error
            )
        self._reports, self._patience = 0, min(2 * self._patience + 2, _MOST_REPORTS)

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
