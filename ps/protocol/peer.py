"""Calls to a single server whose address does not change."""

from ps.errors import UnavailableError
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.transport import Endpoint, Link, Transport
from ps.protocol.v1.ps_pb2 import Reply, Request

_PATIENCE = 5.0
_SLOW_LINK = 20e6  # bytes a second


class Peer:
    """Safe for several threads: each call borrows a link of its own."""

    def __init__(self, transport: Transport, endpoint: Endpoint, name: str) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._name = f"{name} at {endpoint.address}"
        self._idle: list[Link] = []
        self._closed = False

    def attempt(self, message: Message, timeout: float) -> Answer:
        """One try, which may end in any status but RETRY: that raises `UnavailableError`."""
        try:
            link = self._idle.pop()
        except IndexError:
            link = self._transport.connect(self._endpoint, timeout)
        try:
            link.send(message.body, message.payload, timeout)
            head, payload = link.receive(timeout)
            answer = Answer(Reply.FromString(head), payload.copy())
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
        # Let the server hold a large request for longer, because every repeat sends it again.
        hold = min(1 + len(message.payload) / _SLOW_LINK, deadline.seconds / 3)
        body = Request(wait_seconds=hold).SerializeToString() + message.body
        timeout = _PATIENCE + hold + len(message.payload) / _SLOW_LINK
        trouble = ""
        while True:
            try:
                answer = self.attempt(message._replace(body=body), deadline.within(timeout))
            except UnavailableError as error:
                if deadline.left() > 0 or not trouble:  # else it was only cut short
                    trouble = str(error)
                deadline.pause()
            else:
                reply = answer.reply
                if reply.status == Reply.OK:
                    return answer
                if reply.status != Reply.WAIT:
                    raise error_from(reply.status, reply.message)
                trouble = reply.message
                deadline.note(self._name, reply.progress)
            if deadline.left() <= 0:
                raise UnavailableError(
                    f"gave up on {self._name} after {deadline.seconds:g} s: {trouble}"
                )

    def close(self) -> None:
        self._closed = True
        while True:
            try:
                self._idle.pop().close()
            except IndexError:
                return
