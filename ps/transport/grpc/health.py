"""The standard gRPC health service, which anyone may call.

The stock servicer lets a caller that never sends its request hold a thread for ever. Here both
methods are served as streams, which is the same on the wire and puts the wait under an alarm.
"""

import contextlib
import threading
from collections.abc import Iterator

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ps.transport import server_limits
from ps.transport.alarms import Alarm
from ps.transport.grpc.frames import SERVICE
from ps.transport.server_limits import ConnectionLimiter

CALLERS = 64  # One more call at the same time ends the oldest.


class Health:
    """Serves `Check` and `Watch`, with one status for the whole process."""

    def __init__(self) -> None:
        self._healthy = True
        self._changed = threading.Condition()
        self._connections = ConnectionLimiter(CALLERS)

    def set(self, healthy: bool) -> None:
        self._healthy = healthy
        self._notify()

    def handlers(self) -> grpc.GenericRpcHandler:
        stream = grpc.stream_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Check": stream(self._check),
            "Watch": stream(self._watch),
        }
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)

    def _check(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._admit_call(requests, context) as known:
            if not known:
                context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
            yield self._status(known)

    def _watch(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        context.add_callback(self._notify)
        with self._admit_call(requests, context) as known:
            told = None
            while context.is_active():
                with self._changed:
                    if (status := self._status(known)) == told:
                        self._changed.wait(1.0)
                        continue
                yield (told := status)

    @contextlib.contextmanager
    def _admit_call(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bool]:
        """Count the call and read its request. Yields whether that names a service of ours."""
        self._connections.admit(context.cancel)
        try:
            with contextlib.closing(Alarm(context.cancel)) as alarm:
                alarm.set(server_limits.HANDSHAKE_SECONDS)
                try:
                    known = HealthCheckRequest.FromString(next(requests)).service in ("", SERVICE)
                except (DecodeError, StopIteration):
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a HealthCheckRequest")
            yield known
        finally:
            self._connections.leave(context.cancel)

    def _status(self, known: bool) -> bytes:
        status = "SERVICE_UNKNOWN" if not known else "SERVING" if self._healthy else "NOT_SERVING"
        return bytes(HealthCheckResponse(status=status).SerializeToString())

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
