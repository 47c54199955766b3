"""A client's connections, and its calls to the shards, with arguments that are already checked."""

import contextlib
import logging
from dataclasses import dataclass

from ps.arrays import Floats, Ints
from ps.client.directory import Directory
from ps.client.membership import Membership
from ps.client.reading import Reading, Wanted
from ps.client.routing import Router
from ps.client.sender import Job, Sender
from ps.errors import Error
from ps.kernels import wire
from ps.protocol.caller import Caller, Moved
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint, Transport
from ps.protocol.v1.ps_pb2 import Attend, State

_CONNECT_SECONDS = 5.0  # outlasts a coordinator's restart, and a wrong address still fails soon
_CLOSE_SECONDS = 5.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`ps.connect` checks and documents these."""

    mode: str = "async"
    rank: int = 0
    workers: int = 1
    max_staleness: int | None = None
    timeout: float = 60.0
    wire: str = "float32"


class Session:
    """For one thread at a time, except for `directory`, `membership` and `deadline`."""

    def __init__(
        self, address: str, client: str, options: Options, transport: Transport, clock: Clock
    ) -> None:
        self.options, self._clock = options, clock
        self.directory = Directory(Peer(transport, Endpoint(address), "the coordinator"))
        self._caller = Caller(transport, self.directory)
        self._router = Router()
        self._encoding = wire.ENCODINGS.index(options.wire)
        self.membership: Membership | None = None
        if options.mode == "sync" or options.max_staleness is not None:
            terms = Attend(
                client=client,
                rank=options.rank,
                workers=options.workers,
                max_staleness=options.max_staleness,
            )
            self.membership = Membership(terms, transport, self.directory, clock)
        self._sender = Sender(
            client,
            self._caller,
            self.directory,
            self._router,
            clock,
            self._encoding,
            self.membership,
        )
        try:
            self.directory.load(Deadline(clock, min(options.timeout, _CONNECT_SECONDS)))
            if self.membership:
                self.membership.beat(options.timeout)
        except BaseException:
            if self.membership:
                self.membership.hang_up()
            self.directory.coordinator.close()
            raise

    def deadline(self) -> Deadline:
        return Deadline(self._clock, self.options.timeout)

    def pull(self, wanted: Wanted, deadline: Deadline) -> dict[str, Floats]:
        while True:
            reading = Reading(self._router, self.directory.view, wanted, self._encoding)
            try:
                return reading.finish(self._fetch(reading, {}, deadline))
            except Moved:
                continue

    def pull_column(
        self, name: str, ids: Ints | None, column: str, deadline: Deadline
    ) -> tuple[Floats, State]:
        while True:
            reading = Reading(self._router, self.directory.view, {name: ids}, wire.FLOAT32, column)
            with contextlib.suppress(Moved):
                answers = self._fetch(reading, {}, deadline)
                state = max((a.reply.state for a in answers.values()), key=lambda s: s.step)
                return reading.finish(answers)[name], state

    def push(self, job: Job, wanted: Wanted | None, deadline: Deadline) -> dict[str, Floats]:
        if not wanted:
            self._sender.send(job, deadline, None)
            return {}
        reading = Reading(self._router, self.directory.view, wanted, self._encoding)
        answers = self._sender.send(job, deadline, reading)
        try:
            with contextlib.suppress(Moved):
                return reading.finish(self._fetch(reading, answers, deadline))
            return self.pull(wanted, deadline)
        except Error as error:
            raise type(error)(f"the push was applied, but the pull failed: {error}") from None

    def settle(self, deadline: Deadline) -> None:
        self._sender.settle(deadline)

    def close(self) -> None:
        try:
            self.settle(Deadline(self._clock, min(self.options.timeout, _CLOSE_SECONDS)))
        except Error as error:
            _log.warning("closing with a push that is applied only in part: %s", error)
        finally:
            if self.membership:
                self.membership.leave(self._caller)
            self._caller.close()
            self.directory.coordinator.close()

    def _fetch(
        self, reading: Reading, answers: dict[int, Answer], deadline: Deadline
    ) -> dict[int, Answer]:
        if messages := reading.messages(answers, self._caller.scratch):
            return answers | self._caller.exchange(reading.version, messages, deadline)
        return answers
