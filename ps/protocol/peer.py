"""Calls to a single server whose address does not change."""

from collections.abc import Callable

from ps.errors import Error, UnavailableError
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.retry import BYTES_PER_SECOND, PATIENCE, RetryLoop, asks_to_repeat
from ps.protocol.transport import Endpoint, Link, Transport
from ps.protocol.v1.ps_pb2 import Reply, Request


class Peer:
    """Calls one server, such as the coordinator.

    It is safe for several threads, because each call borrows a link of its own.
    """

    def __init__(self, transport: Transport, endpoint: Endpoint, name: str) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._name = f"{name} at {endpoint.address}"
        self._idle: list[Link] = []
        self._closed = False

    @property
    def address(self) -> str:
        return self._endpoint.address

    def attempt(
        self, message: Message, timeout: float, on_transfer: Callable[[float], None] | None = None
    ) -> Answer:
        """Tries once, and returns a reply of any status but RETRY, which raises `UnavailableError`.

        `on_transfer` is told for how many seconds the request and the reply were on their way.
        """
        try:
            link = self._idle.pop()
        except IndexError:
            link = self._transport.connect(self._endpoint, timeout)
        try:
            try:
                link.send(message.body, message.payload, timeout)
                header, payload = link.receive(timeout)
            finally:
                if on_transfer:
                    on_transfer(link.transfer_seconds())
            answer = Answer(Reply.FromString(header), payload.copy())
        except BaseException:
            link.close()
            raise
        self._idle.append(link)
        if self._closed:
            self.close()
        if answer.reply.status == Reply.RETRY:
            raise UnavailableError(answer.reply.message)
        return answer

    def call(self, message: Message, deadline: Deadline) -> Answer:
        """Repeats the request until it is answered with OK or refused."""
        return _PeerCall(self, self._name, message, deadline).run()

    def close(self) -> None:
        """Closes the links. One that is in use is closed when its call ends."""
        self._closed = True
        self.hang_up()

    def hang_up(self) -> None:
        """Closes the links that are not in use."""
        while True:
            try:
                self._idle.pop().close()
            except IndexError:
                return


class _PeerCall(RetryLoop[Answer]):
    """The attempts of one `Peer.call`."""

    def __init__(self, peer: Peer, name: str, message: Message, deadline: Deadline) -> None:
        work = len(message.payload) / BYTES_PER_SECOND
        # Let the server hold a large request for longer, because every repeat sends it again.
        hold = min(1 + work, deadline.seconds / 3)
        body = Request(wait_seconds=hold).SerializeToString() + message.body
        self._peer, self._name = peer, name
        self._message = Message(body, message.payload, message.into)
        self.deadline, self.fixed_patience = deadline, PATIENCE + hold + work
        self._failure: str | None = None  # Why the latest attempt got no answer, if it got none.
        # What to report on giving up. The server is not blamed if it said what it is waiting for.
        self._reason, self._blamed = "", name

    def attempt(self, patience: float) -> Answer | None:
        try:
            answer = self._peer.attempt(self._message, patience, self._note_transfer)
        except UnavailableError as error:
            self._failure = str(error)
            return None
        reply = answer.reply
        if reply.status == Reply.OK:
            return answer
        if not asks_to_repeat(reply, self._name, self.deadline):
            raise error_from(reply.status, reply.message)
        self._failure, self._reason, self._blamed = None, reply.message, ""
        return None

    def back_off(self) -> None:
        if self._failure is not None:
            self._reason, self._blamed = self._failure, self._name
            self.deadline.pause()
            if self.deadline.left() <= 0:  # Unlike a shard's, this address cannot have changed.
                raise self.give_up()

    def give_up(self) -> Error:
        # An attempt that the deadline cut short says less than an earlier one.
        if self._failure is not None and not self._reason:
            return self.timeout_error(self._failure, self._name)
        return self.timeout_error(self._reason, self._blamed)

    def _note_transfer(self, seconds: float) -> None:
        self.transfer_seconds = seconds
