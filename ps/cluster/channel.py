"""Lines of JSON between the launcher, the supervisor and the driver."""

import contextlib
import json
import socket
import threading
from typing import Any

from ps import errors

Message = dict[str, Any]


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._lines = end.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """A peer that has gone is noticed on receiving."""
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def send_error(self, error: errors.Error) -> None:
        self.send({"error": type(error).__name__, "message": str(error)})

    def receive(self) -> Message | None:
        """The next message, or None once the peer has gone. Raises an error that the peer sent."""
        try:
            line = self._lines.readline()
        except ConnectionError:
            return None
        if not line.endswith(b"\n"):
            return None
        message: Message = json.loads(line)
        if "error" in message:
            raise getattr(errors, message["error"], errors.LaunchError)(message["message"])
        return message

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
