"""The client's end of the direct lane."""

import contextlib
import os
import socket
from typing import NoReturn

from ps.arrays import Bytes
from ps.errors import Error, InvalidError, UnavailableError
from ps.transport import handshake
from ps.transport.addresses import split_address
from ps.transport.shared import SharedWire
from ps.transport.wire import Wire

FORKED = "this connection belongs to the parent process; connect again after the fork"


class LaneLink:
    """A `Link`, once `greet` has returned."""

    def __init__(self, wire: Wire, address: str, door: str) -> None:
        self.kind = wire.kind
        self._wire = wire
        self._alarm = wire.alarm
        self._address = address
        self._door = door

    def greet(self, token: str, timeout: float) -> "LaneLink":
        self._alarm.set(timeout)
        try:
            handshake.answer(self._wire, token, self._door)
        except BaseException as error:
            self.close()
            self._fail(error, timeout)
        self._alarm.clear()
        return self

    def scratch(self, size: int) -> Bytes:
        if self._wire.owner != os.getpid():
            raise InvalidError(FORKED)
        return self._wire.outgoing.take(size)

    def send(self, head: bytes, payload: Bytes, timeout: float) -> None:
        if self._wire.owner != os.getpid():
            raise InvalidError(FORKED)
        self._alarm.set(timeout)
        try:
            self._wire.send(head, payload)
        except OSError as error:
            if not self._alarm.rang:
                with contextlib.suppress(OSError):
                    self._wire.receive()  # raises the refusal, if the server left one
            self._fail(error, timeout)
        finally:
            self._alarm.clear()

    def receive(self, timeout: float, into: Bytes | None = None) -> tuple[bytes, Bytes]:
        self._alarm.set(timeout)
        try:
            return self._wire.receive(into)
        except (OSError, Error) as error:
            self._fail(error, timeout)
        finally:
            self._alarm.clear()

    def close(self) -> None:
        self._wire.close()

    def _fail(self, error: BaseException, timeout: float) -> NoReturn:
        if isinstance(error, Error):
            raise type(error)(f"{self._address}: {error}") from None
        if not isinstance(error, OSError):
            raise error
        if self._alarm.rang:
            raise UnavailableError(f"{self._address} did not answer in {timeout:.3g} s") from None
        raise UnavailableError(f"lost the connection to {self._address}: {error}") from None


def dial_tcp(address: str, timeout: float) -> LaneLink:
    host, port = split_address(address)
    try:
        wire = Wire(socket.create_connection((host, port), max(timeout, 0.001)))
    except OSError as error:
        raise UnavailableError(f"cannot connect to {address}: {error}") from None
    return LaneLink(wire, address, str(port))


def dial_local(name: str, address: str, timeout: float) -> LaneLink:
    """`address` names the server in errors."""
    try:
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(max(timeout, 0.001))
            connection.connect("\0" + name)
            cleanup.pop_all()
    except OSError as error:
        raise UnavailableError(f"cannot connect to {address} on this host: {error}") from None
    return LaneLink(SharedWire(connection), address, name)
