"""Requests and replies, and their statuses."""

import json
import logging
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ps import errors
from ps.arrays import NO_BYTES, Bytes
from ps.protocol.v1.ps_pb2 import Reply, Request

_ERRORS: dict[Reply.Status, type[errors.Error]] = {  # Each comes before its base class.
    Reply.NOT_FOUND: errors.NotFoundError,
    Reply.CONFLICT: errors.ConflictError,
    Reply.INVALID: errors.InvalidError,
    Reply.LIMIT: errors.LimitError,
    Reply.STORAGE: errors.StorageError,
    Reply.DEVICE: errors.DeviceError,
    Reply.LAUNCH: errors.LaunchError,
    Reply.UNAVAILABLE: errors.UnavailableError,
    Reply.FORBIDDEN: errors.AuthError,
}


class Message(NamedTuple):
    """A request to send. The fields that address it are added to its header by each attempt."""

    body: bytes  # A serialised `Request` without those fields.
    payload: Bytes = NO_BYTES
    into: Bytes | None = None  # Where to receive the reply's payload; see `Link.receive`.


class Answer(NamedTuple):
    """A reply's header and its payload."""

    reply: Reply
    payload: Bytes = NO_BYTES

    @classmethod
    def of_json(cls, data: Any) -> "Answer":
        return cls(Reply(), to_payload(data))

    def json(self) -> Any:
        return from_payload(self.payload)


class Wait(Exception):
    """Raised by a server to answer WAIT: it is not ready, and the request should be repeated."""

    def __init__(self, message: str, progress: int = 0) -> None:
        super().__init__(message)
        self.progress = progress


class Retry(Exception):
    """Raised by a server to answer RETRY: the sender should refresh its view, and then repeat."""


class Paused(Retry):
    """A `Retry` whose cause will soon pass, so that the server first holds the request for a while.

    The sender then hears of the end at once, and not after a pause of its own.
    """


class Unconfirmed(Exception):
    """Raised to answer RETRY to a write that may have been applied, and is not safe yet."""


def status_of(error: Exception) -> Reply.Status:
    """Returns the status that carries an error of this type. Any other is INTERNAL."""
    known = (status for status, kind in _ERRORS.items() if isinstance(error, kind))
    return next(known, Reply.INTERNAL)


def reply_to(error: Exception) -> Reply:
    """Returns the reply to a request whose handler raised this."""
    if isinstance(error, Wait):
        return Reply(status=Reply.WAIT, message=str(error), progress=error.progress)
    if isinstance(error, Retry | Unconfirmed | errors.FencedError):
        # A replaced shard may have logged the request before it found out.
        return Reply(status=Reply.RETRY, message=str(error), unsure=not isinstance(error, Retry))
    text = str(error) if isinstance(error, errors.Error) else f"{type(error).__name__}: {error}"
    return Reply(
        status=status_of(error),
        message=text.encode(errors="replace")[:4096].decode(errors="ignore"),
    )


def reply_to_failure(error: Exception, log: logging.Logger) -> Reply:
    """Does as `reply_to` for a server's handler, and logs an error that nobody has foreseen."""
    if isinstance(error, DecodeError):
        error = errors.InvalidError("the request is not a valid ps.v1.Request")
    elif not isinstance(error, errors.Error | Wait | Retry | Unconfirmed):
        log.error("a request failed", exc_info=error)
    return reply_to(error)


def error_from(status: Reply.Status, message: str) -> errors.Error:
    """Returns the error that a client raises for a refusal."""
    return _ERRORS.get(status, errors.Error)(message)


def hold_seconds(request: Request) -> float:
    """Returns how long a server may keep a request waiting."""
    return min(request.wait_seconds, 30.0) if request.wait_seconds > 0 else 1.0


def to_payload(data: Any) -> Bytes:
    return np.frombuffer(json.dumps(data).encode(), np.uint8)


def from_payload(payload: Bytes) -> Any:
    return json.loads(payload.tobytes())
