"""Sends one request to each of several shards, and repeats it until all have answered.

Every request is idempotent, so repeating is always safe.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ps.arrays import Bytes, aligned_bytes
from ps.errors import AuthError, Error, UnavailableError, WrongTokenError
from ps.protocol.deadline import Deadline, Transfers
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.transport import Link, Transport
from ps.protocol.trip import Trip
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import ShardInfo, View

# A host that is cut off says nothing, so an attempt must end in time to find its replacement. The
# time doubles with each failure, so that work that is merely slow does get done.
_PATIENCE = 5.0
_GRACE = 1.0  # for the other shards, once a silent one has used up the patience
_REFRESH_SHARE = 0.25  # A silent coordinator may take this much of a call that it need not answer.
_BRIEF = 0.05  # An attempt that takes less is not worth asking the links about.
_DESCRIBED = 3  # An error gives the reasons of so many shards, and only names the others.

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

    __slots__ = ("answers", "transfer_seconds", "troubles", "unsure")

    def __init__(self) -> None:
        self.answers: dict[int, Answer] = {}
        self.unsure: set[int] = set()  # may have carried out a request, without saying OK
        self.troubles: dict[int, str] = {}  # why each of the others has not said OK
        self.transfer_seconds = 0.0  # for which messages were on their way in the last attempt


class Caller:
    """Owns a link to each shard. For one thread at a time.

    A link is taken out of `_links` for a request and put back after the reply. So wherever a call
    is interrupted, no later one gets a link, or its memory, that is still in use.
    """

    def __init__(self, transport: Transport, directory: Directory) -> None:
        self._transport = transport
        self._directory = directory
        self._links: dict[int, tuple[ShardInfo, Link]] = {}
        self._answered: dict[int, ShardInfo] = {}  # Each shard as it was when it last answered.
        # If set, every attempt gets this long. That suits only requests that are never slow.
        self.fixed_patience: float | None = None
        self._view_in_doubt = False  # An exchange ran out of time before it could check the view.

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
        patience, transfers = _PATIENCE, None
        if self._view_in_doubt:
            # Otherwise calls with short timeouts would ask a lost host for ever.
            self._view_in_doubt = False
            self._directory.refresh(deadline.fraction(_REFRESH_SHARE))
        while True:
            view = self._directory.view
            if view.layout.version != version:
                raise Moved
            started, patience = deadline.left(), self.fixed_patience or patience
            stale = self.attempt(view, messages, min(started, patience), deadline, outcome)
            spent = started - deadline.left()
            if outcome.transfer_seconds:
                transfers = transfers or Transfers(deadline)
                transfers.add(outcome.transfer_seconds)
            if messages.keys() <= outcome.answers.keys():
                return outcome.answers
            if deadline.left() <= 0:
                self._view_in_doubt = stale
                late = sorted(messages.keys() - outcome.answers.keys())
                raise UnavailableError(
                    f"gave up after {deadline.seconds:g} s: {_describe(view, late, outcome)}"
                )
            # Only timeouts in a row count, or the lost messages of a long wait would add up.
            patience = 2 * patience if spent >= patience else _PATIENCE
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
        """Ask each shard that has not answered, once. Returns whether `view` may be out of date.

        However many shards are silent, this takes about `patience` seconds.
        """
        trips: list[Trip] = []
        was_unsure, linked = outcome.unsure.copy(), True
        try:
            for shard, message in messages.items():
                if shard not in outcome.answers:
                    member, held = view.shards[shard], self._links.pop(shard, None)
                    trip = Trip(shard, member, view.headers[shard], message, held and held[1])
                    trips.append(trip)
                    outcome.unsure.add(shard)  # until `_record` knows better
                    if not (held and held[0] == member):
                        linked = False
                        self._start_afresh(trip, deadline)
            outcome.transfer_seconds = self._travel(trips, linked, max(patience, 0.001), deadline)
            return self._record(trips, was_unsure, deadline, outcome)
        except BaseException:
            for trip in trips:
                if trip.shard not in self._links:
                    trip.abandon()
            raise

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1][1].close()

    def _start_afresh(self, trip: Trip, deadline: Deadline) -> None:
        """Drops the link to an earlier incarnation, and fails the trip if there is no new one."""
        member, link, trip.link = trip.member, trip.link, None
        if link:
            link.close()
        try:
            if member.failure != _OK:
                # The view may be older than the shard's restart, so only a fresh one is believed.
                self._directory.refresh(deadline)
                if member in self._directory.view.shards:
                    reason = f"shard {trip.shard} cannot serve: {member.message}"
                    raise error_from(member.failure, reason)
            if not member.endpoint.address:
                raise UnavailableError("it is starting")
        except Error as error:
            trip.error = error

    def _travel(
        self, trips: list[Trip], linked: bool, patience: float, deadline: Deadline
    ) -> float:
        """Gets each trip an answer or an error. Returns how long messages were on their way.

        While all goes well this thread does everything, which is quickest. Connecting, and whatever
        is left after a failure, takes a thread for each shard, so that none waits behind another.
        """
        began = deadline.elapsed()
        rest: Sequence[Trip] = ()
        if not (linked and _in_turn(trips, patience)):
            rest = [trip for trip in trips if not (trip.answer or trip.error)]
        if rest:
            spent = deadline.elapsed() - began
            terms = self._transport, max(patience - spent, min(patience / 2, _GRACE)), spent
            others = [trip.finish_on_thread(*terms) for trip in rest[1:]]
            rest[0].finish(*terms)
            for done in others:
                done.wait()
        if (spent := deadline.elapsed() - began) < _BRIEF:
            return 0.0
        seconds = {trip: trip.link.transfer_seconds() for trip in trips if trip.link}
        together = max((seconds.pop(trip, 0.0) for trip in rest), default=0.0)
        return min(together + sum(seconds.values()), spent)

    def _record(
        self, trips: Sequence[Trip], was_unsure: set[int], deadline: Deadline, outcome: Outcome
    ) -> bool:
        """Returns whether the view may be out of date, or raises what no attempt can mend."""
        refusal: Exception | None = None
        stale = False
        for trip in trips:
            shard, unsure = trip.shard, False
            if answer := trip.answer:
                assert trip.link
                self._links[shard] = trip.member, trip.link
                self._answered[shard] = trip.member
                reply = answer.reply
                if (status := reply.status) == _OK:
                    outcome.answers[shard] = answer
                elif status in (_WAIT, _RETRY):
                    outcome.troubles[shard], unsure = reply.message, reply.unsure
                    deadline.note(shard, reply.progress)
                    stale = stale or status == _RETRY
                else:
                    refusal = refusal or error_from(status, f"shard {shard}: {reply.message}")
            else:
                trip.abandon()
                # The error's traceback leads back to the trip, which would keep its payload alive.
                stale, error, trip.error = True, trip.error, None
                if self._met_stranger(trip, error):
                    outcome.troubles[shard] = f"another server seems to have its port ({error})"
                elif not isinstance(error, UnavailableError):
                    refusal, unsure = refusal or error, trip.asked and not isinstance(error, Error)
                else:
                    unsure = trip.asked
                    if deadline.left() > 0 or shard not in outcome.troubles:  # else only cut short
                        outcome.troubles[shard] = str(error)
            if not (unsure or shard in was_unsure):
                outcome.unsure.discard(shard)
        if refusal:
            raise refusal
        return stale

    def _met_stranger(self, trip: Trip, error: Exception | None) -> bool:
        """Whether a refusal to let us in means that the shard is gone and its port is reused.

        The coordinator that named the shard took our token, and its shards have the same one. A
        fault of certificates or of a proxy may be real, unless this incarnation let us in before.
        """
        known = self._answered.get(trip.shard) == trip.member
        return isinstance(error, AuthError if known else WrongTokenError)


def _in_turn(trips: Sequence[Trip], patience: float) -> bool:
    """Sends every request and then reads every reply. It stops, with False, at the first error."""
    try:
        for trip in trips:
            trip.send(patience)
        for trip in trips:
            trip.receive(patience)
    except Error as error:
        trip.error = error
        return False
    return True


def _describe(view: View, late: list[int], outcome: Outcome) -> str:
    reasons = []
    for shard in late[:_DESCRIBED]:
        address = view.shards[shard].endpoint.address
        place = f" at {address}" if address else ""
        reasons.append(f"shard {shard}{place}: {outcome.troubles[shard]}")
    if others := late[_DESCRIBED:]:
        reasons.append(f"also waiting for {', '.join(f'shard {shard}' for shard in others)}")
    return "; ".join(reasons)
