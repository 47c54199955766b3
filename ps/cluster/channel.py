"""Carries the messages of `ps.cluster.messages` between two processes, as lines of JSON."""

import contextlib
import json
import socket
import threading
from typing import TypeVar, get_args

from ps import errors
from ps.cluster.messages import Failure, Message
from ps.protocol.codec import from_data, to_data

M = TypeVar("M", bound=Message)

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


class Channel:
    """One end of a socket pair. Any thread may send, and one thread at a time may receive."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._lines = end.makefile("rb")
        self._send_lock = threading.Lock()

    def send(self, message: Message) -> None:
        """Sends a message. If the peer has gone, it is dropped, and `receive` reports that."""
        line = json.dumps([type(message).__name__, to_data(message)]).encode() + b"\n"
        with self._send_lock, contextlib.suppress(OSError):
            self.socket.sendall(line, socket.MSG_NOSIGNAL)

    def send_error(self, error: errors.Error) -> None:
        self.send(Failure(type(error).__name__, str(error)))

    def receive(self, *expected: type[M]) -> M | None:
        """Returns the next message, or None once the peer has gone.

        The message must be of an `expected` kind. An error that the peer sent is raised.
        """
        try:
            line = self._lines.readline()
        except ConnectionError:
            return None
        if not line.endswith(b"\n"):
            return None
        kind, data = json.loads(line)
        message = from_data(data, _KINDS[kind])
        if isinstance(message, Failure):
            raise getattr(errors, message.kind, errors.LaunchError)(message.text)
        assert isinstance(message, expected), f"a {kind} message came out of turn"
        return message

    def wait_closed(self) -> None:
        """Returns once the peer has gone or stopped sending. An error that it sent is raised."""
        self.receive()

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
