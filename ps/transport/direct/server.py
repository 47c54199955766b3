"""The server's end of the direct lane: a thread for each connection."""

import contextlib
import logging
import socket
import threading

from ps import limits
from ps.arrays import NO_BYTES
from ps.errors import Error, LimitError
from ps.protocol.transport import Handler
from ps.transport import admission
from ps.transport.admission import BACKLOG, MalformedError, Roster
from ps.transport.direct.busy_poller import BusyPoller
from ps.transport.direct.wire import MALFORMED, OVER_LIMIT, Wire
from ps.transport.security import handshake

_LINGER_SECONDS = 1.0
_ACCEPT_PAUSE_SECONDS = 0.1

_log = logging.getLogger(__name__)


class LaneServer:
    """Serves a bound socket, and closes it."""

    def __init__(
        self, listener: socket.socket, wire: type[Wire], door: str, handler: Handler, token: str
    ) -> None:
        self._listener = listener
        self._wire = wire
        self._door = door
        self._handler = handler
        self._token = token
        self._roster = Roster(limits.CONNECTIONS)
        self._closed = threading.Event()
        listener.setblocking(True)
        listener.listen(limits.CONNECTIONS)
        self._thread = threading.Thread(target=self._accept, name="ps-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._thread.join(_LINGER_SECONDS)
        self._listener.close()
        self._roster.dismiss()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._welcome(self._listener.accept()[0])
            except (ConnectionError, TimeoutError):
                continue
            except (OSError, RuntimeError, MemoryError) as error:  # out of files or threads
                if not self._closed.wait(_ACCEPT_PAUSE_SECONDS):
                    _log.warning("cannot accept a connection: %s", error)

    def _welcome(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as cleanup:
            wire = self._wire(cleanup.enter_context(connection))
            cleanup.callback(self._part, wire)
            if self._roster.admit(wire.hang_up):
                threading.Thread(
                    target=self._serve, args=[wire], name="ps-lane", daemon=True
                ).start()
                cleanup.pop_all()
            else:
                wire.write(handshake.FULL_GREETING)

    def _part(self, wire: Wire) -> None:
        self._roster.leave(wire.hang_up)
        wire.close()

    def _serve(self, wire: Wire) -> None:
        try:
            wire.alarm.set(admission.HANDSHAKE_SECONDS)
            proof = handshake.challenge(wire, self._token, self._door)
            self._roster.trust(wire.hang_up)
            wire.serving = True
            wire.watch_progress()
            wire.write(proof)
            self._converse(wire)
        except (OSError, Error) as error:
            _log.debug("a %s connection ended: %s", wire.kind, error)
        except Exception:
            _log.exception("a request failed")
        finally:
            self._part(wire)

    def _converse(self, wire: Wire) -> None:
        admitted: list[int] = []
        vigil = BusyPoller(wire.socket)

        def admit(size: int) -> None:
            BACKLOG.enter(size)
            admitted.append(size)
            vigil.asked(size)

        handler, allocate, alarm = self._handler, wire.outgoing.take, wire.alarm
        try:
            while True:
                alarm.clear()
                try:
                    head, payload = wire.receive(None, admit)
                    alarm.clear()
                    head, payload = handler(head, payload, allocate)
                finally:
                    if admitted:
                        BACKLOG.leave(admitted.pop())
                wire.send(head, payload)
                vigil.answered(len(payload))
                del head, payload  # or an idle connection would pin its largest buffer
        except LimitError as error:
            _refuse(wire, OVER_LIMIT, error)
        except MalformedError as error:
            _refuse(wire, MALFORMED, error)


def _refuse(wire: Wire, status: int, error: Error) -> None:
    wire.send(str(error).encode(), NO_BYTES, status)
    # Closing with unread data resets the connection, which could overtake the refusal.
    wire.alarm.progress = None
    wire.alarm.set(_LINGER_SECONDS)
    while wire.socket.recv(1 << 16) and not wire.alarm.rang:
        pass
