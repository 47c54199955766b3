"""What every part of a copy's replication needs to know: who it is, and how to reach the others."""

from dataclasses import dataclass
from typing import TypeVar

from ps.protocol.clock import Clock
from ps.protocol.control import ControlMessage
from ps.protocol.copies import CopyId, Incarnation
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.peer import Peer
from ps.protocol.replication import Addresser
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Reply

R = TypeVar("R")

_COORDINATOR_SECONDS = 3.0


@dataclass(frozen=True)
class Identity:
    """One incarnation of a copy, in its surroundings."""

    me: Incarnation
    addresser: Addresser
    transport: Transport
    clock: Clock
    coordinator: Peer

    @property
    def name(self) -> CopyId:
        return CopyId(self.addresser.shard, self.me.number)

    def ask_coordinator(self, message: ControlMessage[R]) -> R:
        """Tries once."""
        request = message.encode(self.addresser.key)
        return message.read(attempt(self.coordinator, request, _COORDINATOR_SECONDS))


def attempt(peer: Peer, message: Message, seconds: float) -> Answer:
    """Returns an answer that is OK, and raises for any other."""
    answer = peer.attempt(message, seconds)
    if answer.reply.status != Reply.OK:
        raise error_from(answer.reply.status, answer.reply.message)
    return answer
