"""A client's connections, and its calls to the shards, with arguments that are already checked."""

import contextlib
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np

from ps.arrays import Floats, Ints
from ps.bags import Features
from ps.client.changes import ChangeReader
from ps.client.directory import Directory
from ps.client.membership import Membership
from ps.client.pending import PendingPush
from ps.client.pieces import pull_in_pieces
from ps.client.pull_request import PullRequest, Selection
from ps.client.routing import Router
from ps.client.scanning import RowReader
from ps.client.sender import PushSender
from ps.client.small_pull import SmallPuller
from ps.client.warmup import Warmup
from ps.errors import ConflictError, Error, InvalidError, LostPushWarning, OutOfMemoryError
from ps.kernels import wire
from ps.protocol.caller import Caller, MapChanged
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.failover import FAILOVER_PATIENCE, Failover
from ps.protocol.messages import Answer
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint, Transport
from ps.protocol.v1.ps_pb2 import Attend, State

_CONNECT_SECONDS = 5.0  # This outlasts a coordinator's restart, and a wrong address fails soon.
_CLOSE_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    """The settings of one client, which `ps.connect` checks and documents."""

    mode: str = "async"
    rank: int = 0
    workers: int = 1
    max_staleness: int | None = None
    timeout: float = 60.0
    wire: str = "float32"
    namespace: str = ""


class Session:
    """Everything behind a `Client`: its view of the cluster, its links and its unfinished push.

    It is for one thread at a time, except for `directory`, `membership` and `deadline`.
    """

    def __init__(
        self, address: str, client: str, options: ClientOptions, transport: Transport, clock: Clock
    ) -> None:
        """`address` may list several model servers, with commas between them."""
        self.options, self._clock = options, clock
        several = "," in address
        coordinator = (
            Failover(transport, address.split(","), clock)
            if several
            else Peer(transport, Endpoint(address), "the coordinator")
        )
        self.directory = Directory(
            coordinator, options.namespace, partial(Failover, transport, clock=clock)
        )
        self._caller = Caller(transport, self.directory, FAILOVER_PATIENCE if several else None)
        self._caller.on_unreachable = self.directory.note_unreachable
        self.changes = ChangeReader(self._caller, self.directory)
        self._router = Router(self.directory.check)
        self._small = SmallPuller(self._caller, self.directory)
        self.rows = RowReader(self._caller, self.directory, self.deadline)
        self._encoding = wire.ENCODINGS.index(options.wire)
        self.membership: Membership | None = None
        if options.mode == "sync" or options.max_staleness is not None:
            identity = Attend(
                client=client,
                rank=options.rank,
                workers=options.workers,
                max_staleness=options.max_staleness,
            )
            self.membership = Membership(identity, transport, self.directory, clock)
        self._sender = PushSender(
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
            if several and not self.directory.serving:
                raise InvalidError(
                    f"{coordinator.address} is a cluster; only model servers can be given as a list"
                )
            if self.membership:
                self.membership.beat(options.timeout)
        except BaseException:
            if self.membership:
                self.membership.hang_up()
            self.directory.coordinator.close()
            raise
        self.warmup: Warmup | None = None
        if options.mode == "warmup" and options.workers > 1 and not self.directory.read_only:
            self.warmup = self._sender.warmup = Warmup(
                client, options.rank, options.workers, self._caller, self.directory, clock
            )

    def deadline(self) -> Deadline:
        """Returns the deadline of a call that begins now."""
        return Deadline(self._clock, self.options.timeout)

    def pull(self, wanted: Selection, deadline: Deadline) -> dict[str, Floats]:
        """Reads weights, in a turn if the model is warming up."""
        if self.warmup:
            self.warmup.await_turn(deadline)
        return self.read(wanted, deadline)

    def read(self, wanted: Selection, deadline: Deadline) -> dict[str, Floats]:
        """Reads weights at once. If the map changes meanwhile, the pull starts again."""
        try:
            while True:
                try:
                    short_cut = self.directory.serving and not self._encoding
                    if short_cut and (rows := self._small.pull(wanted, deadline)):
                        return rows
                    request = PullRequest(self._router, self.directory.view, wanted, self._encoding)
                    if not request.is_huge:
                        return request.finish(self._fetch(request, {}, deadline))
                except MapChanged:
                    continue
                before = self.directory.view.entries
                rows = {n: self._pull_pieces(n, ids, "")[0] for n, ids in wanted.items()}
                after = self.directory.view.entries
                if all(before[name].restored == after[name].restored for name in wanted):
                    return rows
                if deadline.left() <= 0:  # The pieces may be of two models.
                    raise ConflictError("the rows were replaced while they were pulled; pull again")
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None

    def pull_column(
        self, name: str, wanted: Ints | Features | None, column: str
    ) -> tuple[Floats, State]:
        """Reads one stored column, such as an average, and the name's step count and sums."""
        try:
            if isinstance(wanted, np.ndarray):
                # The request is built only to refuse at once what is past the limit.
                PullRequest(self._router, self.directory.view, {name: wanted}, wire.FLOAT32, column)
            return self._pull_pieces(name, wanted, column)
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None

    def push(
        self, push: PendingPush, wanted: Selection | None, deadline: Deadline
    ) -> dict[str, Floats]:
        """Sends a push, and then pulls what is `wanted`, in the same messages where it can."""
        if not wanted:
            self._sender.send(push, deadline, None)
            if self.warmup:
                self.warmup.pass_turn()
            return {}
        try:
            request = PullRequest(self._router, self.directory.view, wanted, self._encoding)
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None
        answers = self._sender.send(push, deadline, None if request.is_huge else request)
        try:
            if self.warmup:
                self.warmup.await_turn(deadline)
                self.warmup.pass_turn()  # This does something only if the warm-up has just ended.
            if not request.is_huge:
                with contextlib.suppress(MapChanged):
                    return request.finish(self._fetch(request, answers, deadline))
            return self.pull(wanted, deadline)
        except (Error, MemoryError) as error:
            cause = OutOfMemoryError.of(error) if isinstance(error, MemoryError) else error
            raise type(cause)(f"the push was applied, but the pull failed: {cause}") from None

    def settle(self, deadline: Deadline) -> None:
        """Finishes the push that an error interrupted, if there is one."""
        self._sender.settle(deadline)

    def audit(self, deadline: Deadline) -> None:
        """Warns of lost pushes now, where no further push may come to find them."""
        self._sender.receipts.audit(deadline)
        self._sender.receipts.warn()

    def close(self) -> None:
        """Finishes any interrupted push, warns of losses, leaves the group and disconnects."""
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
        """Pulls one name. Each piece that arrives is progress, so each has its own deadline."""
        encoding = wire.FLOAT32 if column else self._encoding
        states: list[State] = []

        def pull(ids: Ints | None) -> Floats:
            deadline = self.deadline()
            while True:
                request = PullRequest(
                    self._router, self.directory.view, {name: ids}, encoding, column
                )
                with contextlib.suppress(MapChanged):
                    answers = self._fetch(request, {}, deadline)
                    states.extend(answer.reply.state for answer in answers.values())
                    return request.finish(answers)[name]

        rows = pull_in_pieces(pull, wanted, self.directory.view.entries[name].spec.width)
        return rows, max(states, key=lambda state: state.step, default=State())

    def _fetch(
        self, request: PullRequest, answers: dict[int, Answer], deadline: Deadline
    ) -> dict[int, Answer]:
        """Returns `answers` together with those of the shards that are missing from it."""
        if messages := request.messages(answers, self._caller.scratch):
            return answers | self._caller.exchange(request.version, messages, deadline)
        return answers
