"""A client's connections, and its calls to the shards, with arguments that are already checked."""

import contextlib
import warnings
from dataclasses import dataclass

import numpy as np

from ps.arrays import Floats, Ints
from ps.bags import Features
from ps.client.directory import Directory
from ps.client.membership import Membership
from ps.client.pieces import pull_in_pieces
from ps.client.pull_request import PullRequest, Wanted
from ps.client.routing import Router
from ps.client.sender import Job, Sender
from ps.errors import Error, LostPushWarning, OutOfMemoryError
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
        try:
            while True:
                reading = PullRequest(self._router, self.directory.view, wanted, self._encoding)
                if reading.is_huge:
                    return {n: self._pull_pieces(n, ids, "")[0] for n, ids in wanted.items()}
                try:
                    return reading.finish(self._fetch(reading, {}, deadline))
                except Moved:
                    continue
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None

    def pull_column(
        self, name: str, wanted: Ints | Features | None, column: str
    ) -> tuple[Floats, State]:
        try:
            if isinstance(wanted, np.ndarray):  # only to refuse at once what is past the limit
                PullRequest(self._router, self.directory.view, {name: wanted}, wire.FLOAT32, column)
            return self._pull_pieces(name, wanted, column)
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None

    def push(self, job: Job, wanted: Wanted | None, deadline: Deadline) -> dict[str, Floats]:
        if not wanted:
            self._sender.send(job, deadline, None)
            return {}
        try:
            reading = PullRequest(self._router, self.directory.view, wanted, self._encoding)
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None
        answers = self._sender.send(job, deadline, None if reading.is_huge else reading)
        try:
            if not reading.is_huge:
                with contextlib.suppress(Moved):
                    return reading.finish(self._fetch(reading, answers, deadline))
            return self.pull(wanted, deadline)
        except (Error, MemoryError) as error:
            cause = OutOfMemoryError.of(error) if isinstance(error, MemoryError) else error
            raise type(cause)(f"the push was applied, but the pull failed: {cause}") from None

    def settle(self, deadline: Deadline) -> None:
        self._sender.settle(deadline)

    def audit(self, deadline: Deadline) -> None:
        """Warn of lost pushes now, where no further push may come to find them."""
        self._sender.receipts.audit(deadline)
        self._sender.receipts.warn()

    def close(self) -> None:
        deadline = Deadline(self._clock, min(self.options.timeout, _CLOSE_SECONDS))
        try:
            self.settle(deadline)
        except Error as error:
            message = f"the client has closed, and {self._sender.describe_unfinished()}: {error}"
            warnings.warn(message, LostPushWarning, stacklevel=2)
            self._sender.receipts.warn()
        else:
            self.audit(deadline)
        finally:
            if self.membership:
                self.membership.leave(self._caller)
            self._caller.close()
            self.directory.coordinator.close()

    def _pull_pieces(
        self, name: str, wanted: Ints | Features | None, column: str
    ) -> tuple[Floats, State]:
        """Each piece that arrives is progress, so each has a deadline of its own."""
        encoding = wire.FLOAT32 if column else self._encoding
        states: list[State] = []

        def pull(ids: Ints | None) -> Floats:
            deadline = self.deadline()
            while True:
                reading = PullRequest(
                    self._router, self.directory.view, {name: ids}, encoding, column
                )
                with contextlib.suppress(Moved):
                    answers = self._fetch(reading, {}, deadline)
                    states.extend(answer.reply.state for answer in answers.values())
                    return reading.finish(answers)[name]

        rows = pull_in_pieces(pull, wanted, self.directory.view.entries[name].spec.width)
        return rows, max(states, key=lambda state: state.step, default=State())

    def _fetch(
        self, reading: PullRequest, answers: dict[int, Answer], deadline: Deadline
    ) -> dict[int, Answer]:
        if messages := reading.messages(answers, self._caller.scratch):
            return answers | self._caller.exchange(reading.version, messages, deadline)
        return answers
