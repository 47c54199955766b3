"""The server's end of the direct protocol, with a thread for each connection."""

import contextlib
import logging
import socket
import threading

from ps import limits
from ps.arrays import NO_BYTES
from ps.errors import Error, LimitError
from ps.protocol.transport import Handler, Handlers
from ps.transport import server_limits
from ps.transport.direct.wire import MALFORMED, OVER_LIMIT, Wire
from ps.transport.framing import MalformedError
from ps.transport.security import handshake
from ps.transport.server_limits import IN_FLIGHT, ConnectionLimiter

_LINGER_SECONDS = 1.0
_ACCEPT_PAUSE_SECONDS = 0.1

_log = logging.getLogger(__name__)


class DirectServer:
    """Accepts and serves connections on a bound socket, which it closes in the end.

    `listener_name` is the socket's port or name, to which the handshake's proofs are tied.
    """

    def __init__(
        self,
        listener: socket.socket,
        wire_class: type[Wire],
        listener_name: str,
        handlers: Handlers,
    ) -> None:
        self._listener = listener
        self._wire_class = wire_class
        self._listener_name = listener_name
        self._handlers = handlers
        self._connections = ConnectionLimiter(limits.CONNECTIONS)
        self._closed = threading.Event()
        listener.setblocking(True)
        listener.listen(limits.CONNECTIONS)
        self._thread = threading.Thread(target=self._accept, name="ps-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes `accept`.
        self._thread.join(_LINGER_SECONDS)
        self._listener.close()
        self._connections.hang_up_all()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._start_thread(self._listener.accept()[0])
            except (ConnectionError, TimeoutError):
                continue
            except (OSError, RuntimeError, MemoryError) as error:
                # The process is out of descriptors or threads, which may pass.
                if not self._closed.wait(_ACCEPT_PAUSE_SECONDS):
                    _log.warning("cannot accept a connection: %s", error)

    def _start_thread(self, connection: socket.socket) -> None:
        """Serve the connection on a new thread, or tell the client that the server is full."""
        with contextlib.ExitStack() as cleanup:
            wire = self._wire_class(cleanup.enter_context(connection))
            cleanup.callback(self._disconnect, wire)
            if self._connections.admit(wire.hang_up):
                threading.Thread(
                    target=self._serve, args=[wire], name="ps-direct", daemon=True
                ).start()
                cleanup.pop_all()
            else:
                wire.write(handshake.FULL_GREETING)

    def _disconnect(self, wire: Wire) -> None:
        self._connections.leave(wire.hang_up)
        wire.close()

    def _serve(self, wire: Wire) -> None:
        try:
            wire.alarm.set(server_limits.HANDSHAKE_SECONDS)
            token, proof = handshake.challenge(wire, self._handlers, self._listener_name)
            self._connections.trust(wire.hang_up)
            wire.serving = True
            wire.watch_progress()
            wire.write(proof)
            self._answer_requests(wire, self._handlers[token])
        except (OSError, Error) as error:
            _log.debug("a %s connection ended: %s", wire.kind, error)
        except Exception:
            _log.exception("a request failed")
        finally:
            self._disconnect(wire)

    def _answer_requests(self, wire: Wire, handler: Handler) -> None:
        admitted: list[int] = []  # It holds the size of the request that `IN_FLIGHT` counts.

        def admit(size: int) -> None:
            IN_FLIGHT.enter(size)
            admitted.append(size)

        allocate, alarm = wire.outgoing.take, wire.alarm
        try:
            while True:
                alarm.clear()
                try:
                    header, payload = wire.receive(None, admit)
                    alarm.clear()
                    header, payload = handler(header, payload, allocate)
                finally:
                    if admitted:
                        IN_FLIGHT.leave(admitted.pop())
                wire.send(header, payload)
                del header, payload  # Otherwise an idle connection would keep its largest buffer.
        except LimitError as error:
            _refuse(wire, OVER_LIMIT, error)
        except MalformedError as error:
            _refuse(wire, MALFORMED, error)


def _refuse(wire: Wire, status: int, error: Error) -> None:
    """Send the error, and wait a moment for the client to hang up."""
    wire.send(str(error).encode(), NO_BYTES, status)
    # Closing with unread data resets the connection, which could overtake the refusal.
    wire.alarm.progress = None
    wire.alarm.set(_LINGER_SECONDS)
    while wire.socket.recv(1 << 16) and not wire.alarm.rang:
        pass
