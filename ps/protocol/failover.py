"""Calls to whichever of several equal servers answers."""

from collections.abc import Callable, Sequence

from ps.errors import AuthError, Error, UnavailableError
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint, Transport

# With another server to turn to, a silent one is doubted after this many seconds.
FAILOVER_PATIENCE = 1.0


class Failover(Peer):
    """Keeps to one server for as long as that answers, and then tries the others in their order."""

    def __init__(self, transport: Transport, addresses: Sequence[str], clock: Clock) -> None:
        super().__init__(transport, Endpoint(", ".join(addresses)), "the servers")
        self._peers = [Peer(transport, Endpoint(address), "the server") for address in addresses]
        self._clock = clock
        self._current = 0

    @property
    def address(self) -> str:
        """That of the server which has answered last, or is to be tried next."""
        return self._peers[self._current].address

    def attempt(
        self, message: Message, timeout: float, on_transfer: Callable[[float], None] | None = None
    ) -> Answer:
        """No server gets more than half of the time."""
        deadline, errors = Deadline(self._clock, timeout), list[Error]()
        while len(errors) < len(self._peers) and (deadline.left() > 0 or not errors):
            place = self._current
            try:
                peer = self._peers[place]
                return peer.attempt(message, deadline.within(timeout / 2), on_transfer)
            except (UnavailableError, AuthError) as error:
                errors.append(error)
                self._current = (place + 1) % len(self._peers)
        refused = all(isinstance(error, AuthError) for error in errors)
        raise (AuthError if refused else UnavailableError)("; ".join(map(str, errors)))

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    def hang_up(self) -> None:
        for peer in self._peers:
            peer.hang_up()
