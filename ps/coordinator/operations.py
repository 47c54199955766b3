"""The coordinator's queue of slow operations, such as saves, which run one at a time."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.upload import Upload
from ps.errors import Error
from ps.protocol.clock import Clock
from ps.protocol.messages import Answer, Retry, Wait
from ps.protocol.v1.ps_pb2 import Reply

_KEPT_OUTCOMES = 256  # So many finished operations are remembered, for requests that are repeated.

_log = logging.getLogger(__name__)


@dataclass
class Operation:
    """One piece of slow work that a client has asked for, and then its outcome."""

    # It returns an `Answer`, a `Reply` or JSON data, and is None once it has finished.
    run: Callable[[], object] | None
    upload: Upload | None = None  # A create has one if its first value comes in pieces.
    result: object = None
    error: Exception | None = None

    @property
    def wanted_row(self) -> int | None:
        """The first row of the piece that it is waiting for a client to send, if any."""
        return self.upload.wanted if self.upload else None


class OperationQueue:
    """Request threads add operations and wait for them, and the working thread runs them."""

    def __init__(self, caller: ShardCaller, clock: Clock) -> None:
        self._caller, self._clock = caller, clock
        # The condition guards `_operations`, each one's `run`, and their uploads.
        self._changed = threading.Condition()
        self._operations: dict[str, Operation] = {}  # They are in the order of their arrival.

    def new_upload(self) -> Upload:
        """Returns an upload that wakes the callers of `outcome` when it wants a piece."""
        return Upload(self._changed, self._clock)

    def add(self, key: str, make: Callable[[], Operation], *, again: bool = False) -> Operation:
        """Queues an operation, unless an earlier copy of the request has, under the same key.

        With `again`, an earlier one that has succeeded does not count.
        """
        with self._changed:
            if again and (old := self._operations.get(key)) and not (old.run or old.error):
                del self._operations[key]
            if key not in self._operations:
                self._operations[key] = make()
                self._changed.notify_all()
            return self._operations[key]

    def outcome(
        self, key: str, operation: Operation, seconds: float, *, keep: bool = False
    ) -> Answer:
        """Waits at most `seconds` for the operation to end, or to want a piece of its upload.

        With `keep`, a repeat of the request gets the same outcome and does not run it again.
        """
        until = self._clock.monotonic() + seconds
        with self._changed:
            while operation.run:
                if operation.wanted_row is not None:
                    return Answer(Reply(next_row=operation.wanted_row))
                left = until - self._clock.monotonic()
                if left <= 0:
                    raise Wait(self._waiting_for(), self._caller.progress)
                self._changed.wait(left)
            if not keep and self._operations.get(key) is operation:
                del self._operations[key]
        if operation.error:
            raise operation.error
        result = operation.result
        if isinstance(result, Answer):
            return result
        return Answer(result) if isinstance(result, Reply) else Answer.of_json(result)

    def run_next(self) -> bool:
        """Runs the oldest unfinished operation, and returns whether there was one."""
        with self._changed:
            operation = next((one for one in self._operations.values() if one.run), None)
        if operation is None or operation.run is None:
            return False
        try:
            operation.result = operation.run()
        except Exception as error:
            if not isinstance(error, Error | Retry):
                _log.exception("a job failed")
            operation.error = error.with_traceback(None)
        self._caller.advance()
        with self._changed:
            operation.run = None
            finished = [key for key, one in self._operations.items() if not one.run]
            for key in finished[:-_KEPT_OUTCOMES]:
                del self._operations[key]
            self._changed.notify_all()
        return True

    def idle(self, seconds: float) -> None:
        """Sleeps for at most `seconds`, until there is an operation to run or someone wakes it."""
        with self._changed:
            if not any(operation.run for operation in self._operations.values()):
                self._changed.wait(seconds)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _waiting_for(self) -> str:
        if any(operation.wanted_row is not None for operation in self._operations.values()):
            return "the work is waiting for another client to send a large first value"
        return self._caller.waiting_for()
