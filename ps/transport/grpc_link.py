"""The client's end of gRPC: a channel with one long-lived stream."""

import itertools
import os
import queue
from collections.abc import Iterator
from typing import Any

import grpc

from ps.arrays import Bytes
from ps.errors import AuthError, Error, InvalidError, LimitError, UnavailableError
from ps.tls import Tls
from ps.transport import frames, grpc_setup
from ps.transport.addresses import join_address, split_address
from ps.transport.admission import MalformedError, check_sizes
from ps.transport.alarms import Alarm
from ps.transport.buffers import Buffer
from ps.transport.diagnosis import tls_mismatch
from ps.transport.lane_link import FORKED

_REFUSALS: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.UNAUTHENTICATED: AuthError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: LimitError,
}


class GrpcLink:
    """A `Link`. The constructor returns once the server has accepted the token."""

    kind = "grpc"

    def __init__(self, address: str, token: str, tls: Tls | None, timeout: float) -> None:
        self._address = address
        self._owner = os.getpid()
        self._requests, self._replies = Buffer(), Buffer()
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        self._channel = _channel(address, tls)
        exchange: Any = self._channel.stream_stream(f"/{grpc_setup.SERVICE}/{grpc_setup.METHOD}")
        self._call = exchange(
            itertools.chain.from_iterable(iter(self._outbox.get, None)),
            metadata=[("authorization", f"Bearer {token}")],
        )
        self._alarm = Alarm(self._call.cancel)
        try:
            self._await_welcome(tls, timeout)
        except BaseException:
            self.close()
            raise

    def scratch(self, size: int) -> Bytes:
        return self._requests.take(size)

    def send(self, head: bytes, payload: Bytes, timeout: float) -> None:
        """Never waits: gRPC's own thread cuts the frames, while the caller turns to other shards."""
        if self._owner != os.getpid():
            raise InvalidError(FORKED)
        check_sizes(len(head), len(payload))
        self._outbox.put(frames.split(frames.REQUEST, head, payload))

    def receive(self, timeout: float, into: Bytes | None = None) -> tuple[bytes, Bytes]:
        self._alarm.set(timeout)
        try:
            first = frames.parse_first(next(self._call), frames.REPLY)
            if into is None or len(into) != first.size:
                into = self._replies.take(first.size)
            frames.join(first, self._call, into)
            return first.head, into
        except (grpc.RpcError, StopIteration):
            raise self._failure("lost the connection to", timeout) from None
        except MalformedError as error:
            raise MalformedError(f"{self._address}: {error}") from None
        finally:
            self._alarm.clear()

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        self._alarm.close()
        self._call.cancel()
        self._outbox.put(None)
        self._channel.close()
        self._requests.release()
        self._replies.release()

    def _await_welcome(self, tls: Tls | None, timeout: float) -> None:
        self._alarm.set(timeout)
        if grpc_setup.ACCEPTED in tuple(self._call.initial_metadata() or ()):
            self._alarm.clear()
            return
        if self._call.code() == grpc.StatusCode.UNAVAILABLE and (
            reason := tls_mismatch(self._address, tls, timeout)
        ):
            raise AuthError(f"{self._address}: {reason}")
        raise self._failure("cannot connect to", timeout)

    def _failure(self, what: str, timeout: float) -> Error:
        code, details = self._call.code(), self._call.details()
        if code in _REFUSALS:
            return _REFUSALS[code](f"{self._address}: {details}")
        if code == grpc.StatusCode.CANCELLED and self._alarm.rang:
            return UnavailableError(f"{self._address} did not answer in {timeout:.3g} s")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            details = "it is a gRPC server, but not Shardwell's"
        return UnavailableError(f"{what} {self._address}: {details or 'the stream ended'}")


def _channel(address: str, tls: Tls | None) -> grpc.Channel:
    # With no scheme, a host called "unix" would be taken for one.
    target = "dns:///" + join_address(*split_address(address))
    options = grpc_setup.channel_options(tls)
    if tls is None:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, grpc_setup.channel_credentials(tls), options)
