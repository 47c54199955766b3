"""Sends one request to each of several shards, and repeats it until all have answered.

Every request is idempotent, so repeating is always safe.
"""

from collections.abc import Mapping
from typing import Protocol

from ps.arrays import Bytes, aligned_bytes
from ps.errors import Error, UnavailableError
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.transport import Link, Transport
from ps.protocol.v1.ps_pb2 import Reply, Request
from ps.protocol.view import Member, View

# A host that is cut off says nothing, so an attempt must end in time to find its replacement. The
# time doubles with each failure, so that work that is merely slow does get done.
_PATIENCE = 5.0
_SLOW_LINK = 20e6  # bytes a second

_OK, _WAIT, _RETRY = Reply.OK, Reply.WAIT, Reply.RETRY


class Directory(Protocol):
    @property
    def view(self) -> View: ...

    def refresh(self, deadline: Deadline) -> None:
        """One attempt to bring `view` up to date."""


class Moved(Exception):
    """The map changed, so the requests have to be made anew."""


class Outcome:
    """How far an exchange got; it outlives an error."""

    __slots__ = ("answers", "troubles", "unsure")

    def __init__(self) -> None:
        self.answers: dict[int, Answer] = {}
        self.unsure: set[int] = set()  # may have carried out a request, without saying OK
        self.troubles: dict[int, str] = {}  # why each of the others has not said OK


class Caller:
    """Owns a link to each shard. For one thread at a time."""

    def __init__(self, transport: Transport, directory: Directory) -> None:
        self._transport = transport
        self._directory = directory
        self._links: dict[int, tuple[Member, Link]] = {}

    def scratch(self, shard: int, size: int) -> Bytes:
        """Where to build the next payload for this shard."""
        held = self._links.get(shard)
        return held[1].scratch(size) if held else aligned_bytes(size)

    def exchange(
        self,
        version: int,
        messages: Mapping[int, Message],
        deadline: Deadline,
        outcome: Outcome | None = None,
    ) -> dict[int, Answer]:
        """Each shard's OK, for messages made under that version of the map."""
        outcome = outcome or Outcome()
        patience = _PATIENCE
        while True:
            view = self._directory.view
            if view.layout.version != version:
                raise Moved
            started = deadline.left()
            stale = self.attempt(view, messages, min(started, patience), deadline, outcome)
            if messages.keys() <= outcome.answers.keys():
                return outcome.answers
            if deadline.left() <= 0:
                late = sorted(messages.keys() - outcome.answers.keys())
                reasons = (_describe(view, shard, outcome.troubles[shard]) for shard in late[:3])
                raise UnavailableError(
                    f"gave up after {deadline.seconds:g} s: {'; '.join(reasons)}"
                )
            # Only timeouts in a row count, or the lost messages of a long wait would add up.
            patience = 2 * patience if started - deadline.left() >= patience else _PATIENCE
            if stale:
                deadline.pause()
                self._directory.refresh(deadline)

    def attempt(
        self,
        view: View,
        messages: Mapping[int, Message],
        patience: float,
        deadline: Deadline,
        outcome: Outcome,
    ) -> bool:
        """Ask each shard that has not answered, once. Returns whether `view` may be out of date."""
        asked: dict[int, tuple[Link, float]] = {}
        refusal: Error | None = None
        stale = False
        patience, hold = max(patience, 0.001), b""
        if patience < 2:  # let a shard say what it is waiting for before the time is up
            hold = Request(wait_seconds=patience / 2).SerializeToString()
        try:
            for shard, message in messages.items():
                if shard in outcome.answers:
                    continue
                timeout = patience + len(message.payload) / _SLOW_LINK
                try:
                    link = self._link(view, shard, patience, deadline)
                    asked[shard] = link, timeout
                    link.send(view.headers[shard] + hold + message.body, message.payload, timeout)
                except Error as error:
                    stale, refusal = (
                        True,
                        self._fail(shard, error, asked, deadline, outcome) or refusal,
                    )
            for shard, (link, timeout) in list(asked.items()):
                try:
                    head, payload = link.receive(timeout, messages[shard].into)
                except Error as error:
                    stale, refusal = (
                        True,
                        self._fail(shard, error, asked, deadline, outcome) or refusal,
                    )
                    continue
                reply = Reply.FromString(head)
                status = reply.status
                if status == _OK:
                    outcome.answers[shard] = Answer(reply, payload)
                elif status in (_WAIT, _RETRY):
                    outcome.troubles[shard] = reply.message
                    deadline.note(shard, reply.progress)
                    stale = stale or status == _RETRY
                    if reply.unsure:
                        outcome.unsure.add(shard)
                else:
                    refusal = refusal or error_from(status, f"shard {shard}: {reply.message}")
                del asked[shard]
        finally:
            for shard in asked:  # interrupted, with replies still to come
                outcome.unsure.add(shard)
                self._drop(shard)
        if refusal:
            raise refusal
        return stale

    def close(self) -> None:
        for shard in list(self._links):
            self._drop(shard)

    def _link(self, view: View, shard: int, timeout: float, deadline: Deadline) -> Link:
        member = view.members[shard]
        held = self._links.get(shard)
        if held and held[0] == member:
            return held[1]
        self._drop(shard)
        if member.failure != _OK:
            # The view may be older than the shard's restart, so only a fresh one is believed.
            self._directory.refresh(deadline)
            if member in self._directory.view.members:
                raise error_from(member.failure, f"shard {shard} cannot serve: {member.message}")
        if not member.endpoint.address:
            raise UnavailableError("it is starting")
        link = self._transport.connect(member.endpoint, timeout)
        self._links[shard] = member, link
        return link

    def _fail(
        self,
        shard: int,
        error: Error,
        asked: dict[int, tuple[Link, float]],
        deadline: Deadline,
        outcome: Outcome,
    ) -> Error | None:
        """Returns the error if another attempt cannot mend it."""
        self._drop(shard)
        was_asked = asked.pop(shard, None)
        if not isinstance(error, UnavailableError):
            return error
        if was_asked:
            outcome.unsure.add(shard)
        if deadline.left() > 0 or shard not in outcome.troubles:  # else it was only cut short
            outcome.troubles[shard] = str(error)
        return None

    def _drop(self, shard: int) -> None:
        if held := self._links.pop(shard, None):
            held[1].close()


def _describe(view: View, shard: int, trouble: str) -> str:
    address = view.members[shard].endpoint.address
    return f"shard {shard}{f' at {address}' if address else ''}: {trouble}"
