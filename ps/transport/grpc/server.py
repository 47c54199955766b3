"""The server's end of gRPC, with a thread for each stream."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from ps import limits
from ps.errors import InvalidError, LaunchError, LimitError
from ps.protocol.transport import Handler, Handlers
from ps.tls import Tls
from ps.transport import server_limits
from ps.transport.alarms import Alarm
from ps.transport.buffers import Buffer
from ps.transport.framing import MalformedError, check_sizes
from ps.transport.grpc import frames
from ps.transport.grpc.health import Health
from ps.transport.security.handshake import WRONG_TOKEN
from ps.transport.security.tokens import bearer
from ps.transport.server_limits import IN_FLIGHT, ConnectionLimiter, too_many_connections

PING_SECONDS = 20.0  # A ping follows this much silence, and has twice as long to be answered.
_SPARE_CALLS = 256  # These are for health checks, and for calls that are about to be refused.
_STOP_SECONDS = 2.0

_log = logging.getLogger(__name__)


class _ThreadPerCall(ThreadPoolExecutor):
    """Runs each call on a daemon thread. A pool's threads would keep the process from exiting."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                work(*args, **kwargs)
            finally:
                future.set_result(None)

        try:
            threading.Thread(target=run, name="ps-grpc", daemon=True).start()
        except RuntimeError as error:  # Raising would end the thread that serves all streams.
            _log.warning("cannot serve a call: %s", error)
            future.set_result(None)
        return future


class GrpcServer:
    """Serves `Exchange` to clients that hold a token, and the health service to anyone."""

    def __init__(self, handlers: Handlers, address: str, tls: Tls | None) -> None:
        # No child of a server uses gRPC's runtime, whose fork handlers would log, and may abort it.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        credentials = _credentials(tls) if tls else None
        self.health = Health()
        self._handlers = handlers
        self._connections = ConnectionLimiter(limits.CONNECTIONS)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            frames.METHOD: grpc.stream_stream_rpc_method_handler(self._exchange)
        }
        service = grpc.method_handlers_generic_handler(frames.SERVICE, methods)
        self._server = grpc.server(
            _ThreadPerCall(),
            handlers=[service, self.health.handlers()],
            options=_options(),
            maximum_concurrent_rpcs=limits.CONNECTIONS + _SPARE_CALLS,
        )
        try:
            if credentials:
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise LaunchError(f"cannot listen on {address}; is the port taken?") from None
        self._server.start()

    def close(self) -> None:
        self._server.stop(None).wait(_STOP_SECONDS)

    def _exchange(self, stream: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        authorization = str(dict(context.invocation_metadata()).get("authorization", ""))
        if (token := bearer(authorization, self._handlers)) is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
        if not self._connections.admit(context.cancel, trusted=True):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, too_many_connections())
        try:
            context.send_initial_metadata((frames.ACCEPTED,))
            with contextlib.closing(_ExchangeCall(self._handlers[token], context)) as call:
                for raw in stream:
                    yield from call.answer(raw, stream)
        except LimitError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except grpc.RpcError:
            return  # The client has gone.
        except Exception:
            _log.exception("a request failed")
            context.abort(grpc.StatusCode.INTERNAL, "the server failed; see its log")
        finally:
            self._connections.leave(context.cancel)


class _ExchangeCall:
    """The buffers and the deadline of one call of `Exchange`, which carries many requests."""

    def __init__(self, handler: Handler, context: grpc.ServicerContext) -> None:
        self._handler = handler
        self._alarm = Alarm(context.cancel)
        self._requests, self._replies = Buffer(), Buffer()

    def answer(self, raw: bytes, stream: Iterator[bytes]) -> Iterator[bytes]:
        """Read the request whose first frame is `raw`, and yield the frames of its reply."""
        first = frames.parse_first(raw, frames.REQUEST)
        IN_FLIGHT.enter(first.size)
        try:
            payload = self._requests.take(first.size)
            self._alarm.set(server_limits.STALL_SECONDS)
            frames.join(first, self._with_deadline(stream), payload)
            self._alarm.clear()
            header, payload = self._handler(first.header, payload, self._replies.take)
        finally:
            IN_FLIGHT.leave(first.size)
        check_sizes(len(header), len(payload))
        replies = frames.split(frames.REPLY, header, payload)
        yield from self._with_deadline(b"".join((opening, data.data)) for opening, data in replies)
        self._alarm.clear()

    def close(self) -> None:
        self._alarm.close()
        self._requests.release()
        self._replies.release()

    def _with_deadline(self, stream: Iterator[bytes]) -> Iterator[bytes]:
        for raw in stream:
            self._alarm.set(server_limits.STALL_SECONDS)
            yield raw


def _options() -> list[tuple[str, int]]:
    handshake_ms = int(server_limits.HANDSHAKE_SECONDS * 1000)
    return [
        ("grpc.so_reuseport", 0),  # Otherwise two servers could share a port silently.
        ("grpc.max_receive_message_length", frames.FRAME_BYTES),
        # With a fixed, wide window a client can hand over one shard's request and turn to the next.
        ("grpc.http2.lookahead_bytes", 16 << 20),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.max_frame_size", 4 << 20),
        ("grpc.keepalive_time_ms", int(PING_SECONDS * 1000)),
        ("grpc.keepalive_timeout_ms", int(2 * PING_SECONDS * 1000)),
        ("grpc.http2.ping_timeout_ms", int(2 * PING_SECONDS * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ("grpc.server_handshake_timeout_ms", handshake_ms),
        ("grpc.max_connection_idle_ms", handshake_ms),  # Idle here means without a stream.
        # gRPC drops connections beyond this with no word, so the limit on streams comes first.
        ("grpc.max_allowed_incoming_connections", 2 * limits.CONNECTIONS + _SPARE_CALLS),
    ]


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    if tls.key is None or tls.cert is None:
        raise InvalidError("a cluster with TLS needs Tls(cert=..., key=...)")
    try:
        pair = Path(tls.key).read_bytes(), Path(tls.cert).read_bytes()
        authorities = Path(tls.ca).read_bytes() if tls.ca and tls.mutual else None
    except OSError as error:
        raise InvalidError(f"cannot read a TLS file, which every host needs: {error}") from None
    return grpc.ssl_server_credentials([pair], authorities, tls.mutual)
