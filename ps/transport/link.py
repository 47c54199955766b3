"""A client's connection to one server, on any transport."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NoReturn

from ps.arrays import Bytes
from ps.errors import Error, InvalidError, UnavailableError
from ps.transport.busy_poll import BusyPoller
from ps.transport.direct.wire import Wire
from ps.transport.grpc.wire import GrpcWire

_FORKED = "this connection belongs to the parent process; connect again after the fork"


class SocketLink:
    """The real `Link`, which adds to a wire deadlines, and errors that name the server."""

    def __init__(
        self, wire: Wire | GrpcWire, address: str, handshake: Callable[[], None], timeout: float
    ) -> None:
        """Run `handshake` within `timeout`, and close the wire if it fails."""
        self.kind = wire.kind
        self._wire = wire
        self._alarm = wire.alarm
        self._address = address
        self._asked_at = time.monotonic()
        self._poller: BusyPoller | None = None
        self._alarm.set(timeout)
        try:
            handshake()
        except BaseException as error:
            wire.close()
            self._fail(error, timeout)
        self._alarm.clear()
        wire.watch_progress()

    def expect_quick_replies(self) -> None:
        """From now on it polls briefly for each. Over gRPC, one may lie in a buffer already."""
        if isinstance(self._wire, Wire):
            self._poller = BusyPoller(self._wire.socket)

    def scratch(self, size: int) -> Bytes:
        if self._wire.owner != os.getpid():
            raise InvalidError(_FORKED)
        return self._wire.outgoing.take(size)

    def send(self, header: bytes, payload: Bytes, timeout: float) -> None:
        if self._wire.owner != os.getpid():
            raise InvalidError(_FORKED)
        self._asked_at = time.monotonic()
        self._alarm.set(timeout)
        try:
            try:
                self._wire.send(header, payload)
            except ConnectionError:
                with contextlib.suppress(OSError):
                    self._wire.receive()  # This raises the refusal, if the server left one.
                raise
        except (OSError, Error) as error:
            self._fail(error, timeout)
        finally:
            self._alarm.clear()

    def receive(self, timeout: float, into: Bytes | None = None) -> tuple[bytes, Bytes]:
        self._alarm.set(timeout)
        try:
            if self._poller:
                self._poller.wait()
            return self._wire.receive(into)
        except (OSError, Error) as error:
            self._fail(error, timeout)
        finally:
            self._alarm.clear()

    def transfer_seconds(self) -> float:
        return self._wire.activity.transfer_seconds(self._asked_at)

    def hang_up(self) -> None:
        self._alarm.ring_now()

    def close(self) -> None:
        self._wire.close()

    def _fail(self, error: BaseException, timeout: float) -> NoReturn:
        if isinstance(error, Error):
            raise type(error)(f"{self._address}: {error}") from None
        if not isinstance(error, OSError):
            raise error
        if self._alarm.rang:
            raise TimedOutError(f"{self._address} did not answer in {timeout:.3g} s") from None
        raise UnavailableError(f"lost the connection to {self._address}: {error}") from None


class TimedOutError(UnavailableError):
    """The server said nothing, as opposed to hanging up."""
