"""A copy's calls to the primary of one term."""

from collections.abc import Callable
from typing import Any, TypeVar

from ps.errors import UnavailableError
from ps.protocol.control import ControlMessage
from ps.protocol.copies import Incarnation
from ps.protocol.messages import Answer, error_from
from ps.protocol.peer import Peer
from ps.protocol.v1.ps_pb2 import Reply
from ps.shard.replication.identity import Identity, attempt

R = TypeVar("R")

_PATIENCE = 3.0
_MOST_ERRORS = 3
_PAUSE_SECONDS = 0.1


class Upstream:
    """Any thread may use it."""

    def __init__(
        self, identity: Identity, primary: Incarnation, term: int, is_over: Callable[[int], bool]
    ) -> None:
        """`is_over` says whether to stop waiting for the primary of a term."""
        self._identity, self.primary, self.term, self._is_over = identity, primary, term, is_over
        self._peer = Peer(identity.transport, primary.endpoint, "the primary")

    def attempt(self, message: ControlMessage[Any], seconds: float = _PATIENCE) -> Answer:
        request = self._identity.addresser.message(self.primary, self.term, message)
        return attempt(self._peer, request, seconds)

    def call(self, message: ControlMessage[R]) -> R:
        return message.read(self.exchange(message))

    def exchange(self, message: ControlMessage[Any]) -> Answer:
        """Repeats a request while the primary says to wait, and a few times if it says nothing."""
        request, errors = self._identity.addresser.message(self.primary, self.term, message), 0
        while not self._is_over(self.term):
            try:
                answer = self._peer.attempt(request, _PATIENCE * 2**errors)
            except UnavailableError:
                if (errors := errors + 1) >= _MOST_ERRORS:
                    raise
            else:
                if answer.reply.status == Reply.OK:
                    return answer
                if answer.reply.status != Reply.WAIT:
                    raise error_from(answer.reply.status, answer.reply.message)
            self._identity.clock.sleep(_PAUSE_SECONDS)
        raise UnavailableError(f"term {self.term} is over")

    def close(self) -> None:
        self._peer.close()
