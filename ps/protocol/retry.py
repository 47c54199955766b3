"""The loop that repeats a request until it is answered, refused or out of time.

Every request is idempotent, so repeating is always safe.
"""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ps.errors import Error, UnavailableError
from ps.protocol.deadline import Deadline, Transfers
from ps.protocol.v1.ps_pb2 import Reply

Result = TypeVar("Result")

# An attempt's *patience* is how long it waits for a silent server. A host that is cut off says
# nothing, so an attempt must end in time to find its replacement. The patience doubles with each
# timeout, so that work that is merely slow does get done.
PATIENCE = 5.0
# A server says nothing while it works through a request, which it does at least this fast.
BYTES_PER_SECOND = 20e6

_LEAST_PATIENCE = 0.001


class RetryLoop(ABC, Generic[Result]):
    """One call, which makes attempts until one succeeds or its deadline passes.

    A subclass sets `deadline`, and says what an attempt is and how to explain a timeout. There is
    no constructor here, because every pull and push would pay for calling it.
    """

    deadline: Deadline
    first_patience: float | None = None  # If this is set, it takes the place of `PATIENCE`.
    fixed_patience: float | None = None  # If this is set, every attempt gets this long.
    # An attempt sets this to how long its messages were on their way, which is not a wait.
    transfer_seconds = 0.0

    def run(self) -> Result:
        """Returns the result of the first attempt that has one. There is always at least one."""
        deadline, transfers = self.deadline, None
        patience = first = self.first_patience or PATIENCE
        while True:
            left, patience = deadline.left(), self.fixed_patience or patience
            timeout = patience if patience < left else left
            result = self.attempt(timeout if timeout > _LEAST_PATIENCE else _LEAST_PATIENCE)
            timed_out = result is None and left - deadline.left() >= patience
            if self.transfer_seconds:
                transfers = transfers or Transfers(deadline)
                transfers.add(self.transfer_seconds)
            if result is not None:
                return result
            if deadline.left() <= 0:
                raise self.give_up()
            # Only timeouts in a row count, or the lost messages of a long wait would add up.
            patience = 2 * patience if timed_out else first
            self.back_off()

    @abstractmethod
    def attempt(self, patience: float) -> Result | None:
        """Tries once. Returns None if another attempt may succeed, and raises if none can."""

    @abstractmethod
    def back_off(self) -> None:
        """Prepares for the next attempt. No pause is needed after a server has held the request."""

    @abstractmethod
    def give_up(self) -> Error:
        """Returns the error to raise now that the deadline has passed."""

    def timeout_error(self, reason: str, silent_server: str = "") -> UnavailableError:
        """Returns the usual error for `give_up`."""
        blamed = f" on {silent_server}" if silent_server else ""
        return UnavailableError(f"gave up{blamed} after {self.deadline.seconds:g} s: {reason}")


def asks_to_repeat(reply: Reply, server: object, deadline: Deadline) -> bool:
    """Whether a reply is WAIT or RETRY. Any progress that it shows starts the deadline afresh."""
    if reply.status not in (Reply.WAIT, Reply.RETRY):
        return False
    deadline.note(server, reply.progress)
    return True
