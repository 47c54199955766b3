"""Sends one request to each of several shards, and repeats it until all have answered."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from ps.arrays import Bytes, aligned_bytes
from ps.errors import AuthError, Error, UnavailableError, WrongTokenError
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, error_from
from ps.protocol.retry import RetryLoop, asks_to_repeat
from ps.protocol.shard_attempt import ShardAttempt
from ps.protocol.transport import Link, Transport
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import ShardInfo, View
from ps.protocol.watchdog import Watchdog

_GRACE = 1.0  # The other shards get this long once a silent one has used up the patience.
_REFRESH_SHARE = 0.25  # A silent coordinator may take this much of a call that it need not answer.
_BRIEF = 0.05  # An attempt that takes less is not worth asking the links about.
_DESCRIBED = 3  # An error gives the reasons of so many shards, and only names the others.

_OK = Reply.OK


class ViewSource(Protocol):
    """Whoever keeps the current view of the cluster: a client's directory, or the coordinator."""

    @property
    def view(self) -> View: ...

    def refresh(self, deadline: Deadline) -> object:
        """Tries once to bring `view` up to date."""


class MapChanged(Exception):
    """The map changed, so the requests have to be made anew."""


class Outcome:
    """How far an exchange has got. Its caller can read it after an error, and resume from it."""

    __slots__ = ("answers", "transfer_seconds", "troubles", "unsure")

    def __init__(self) -> None:
        self.answers: dict[int, Answer] = {}  # Those of the shards that have said OK.
        self.unsure: set[int] = set()  # These may have carried out a request without saying OK.
        self.troubles: dict[int, str] = {}  # Why each of the others has not said OK.
        self.transfer_seconds = 0.0  # How long the last attempt's messages were on their way.


class Caller:
    """Calls the shards over a link to each, which it owns. It is for one thread at a time.

    A link is taken out of `_links` for a request and put back after the reply. So wherever a call
    is interrupted, no later one gets a link, or its memory, that is still in use.
    """

    def __init__(
        self, transport: Transport, directory: ViewSource, patience: float | None = None
    ) -> None:
        """`patience` is that of a call's first attempt, if it is not to be the usual one."""
        self.patience = patience
        self._transport = transport
        self._directory = directory
        self._links: dict[int, tuple[ShardInfo, Link]] = {}
        self._answered: dict[int, ShardInfo] = {}  # Each shard as it was when it last answered.
        # If set, every attempt gets this long. That suits only requests that are never slow.
        self.fixed_patience: float | None = None
        self.on_unreachable: Callable[[str], None] = lambda address: None  # It could not connect.
        self._view_in_doubt = False  # An exchange ran out of time before it could check the view.
        self._watchdog = Watchdog(partial(_refreshed, directory))

    def scratch(self, shard: int, size: int) -> Bytes:
        """Returns memory in which to build the next payload for this shard."""
        held = self._links.get(shard)
        return held[1].scratch(size) if held else aligned_bytes(size)

    def exchange(
        self,
        version: int,
        messages: Mapping[int, Message],
        deadline: Deadline,
        outcome: Outcome | None = None,
    ) -> dict[int, Answer]:
        """Returns each shard's OK to messages that were made under that version of the map.

        It raises `MapChanged` if that version has been replaced, a shard's refusal as an error,
        and `UnavailableError` once the deadline has passed.
        """
        if self._view_in_doubt:
            # Otherwise calls with short timeouts would ask a lost host for ever.
            self._view_in_doubt = False
            self._directory.refresh(deadline.fraction(_REFRESH_SHARE))
        return _Exchange(self, version, messages, deadline, outcome or Outcome()).run()

    def attempt(
        self,
        view: View,
        messages: Mapping[int, Message],
        patience: float,
        deadline: Deadline,
        outcome: Outcome,
    ) -> bool:
        """Asks each shard that has not answered, once. Returns whether `view` may be out of date.

        However many shards are silent, this takes about `patience` seconds.
        """
        attempts: list[ShardAttempt] = []
        was_unsure, linked = outcome.unsure.copy(), True
        try:
            for shard, message in messages.items():
                if shard not in outcome.answers:
                    info, address = view.shards[shard], view.headers[shard]
                    held = self._links.pop(shard, None)
                    attempt = ShardAttempt(shard, info, address, message, held and held[1])
                    attempts.append(attempt)
                    outcome.unsure.add(shard)  # It stays there until `_record` knows better.
                    if not (held and held[0] == info):
                        linked = False
                        self._drop_old_link(attempt, deadline)
            if watched := view.replicated:
                self._watchdog.watch(attempts, deadline)
            outcome.transfer_seconds = self._complete(attempts, linked, watched, patience, deadline)
            if watched:
                self._watchdog.rest()
            return self._record(attempts, was_unsure, deadline, outcome)
        except BaseException:
            self._watchdog.rest()
            for attempt in attempts:
                if attempt.shard not in self._links:
                    attempt.abandon()
            raise

    def close(self) -> None:
        self._watchdog.close()
        while self._links:
            self._links.popitem()[1][1].close()

    def _drop_old_link(self, attempt: ShardAttempt, deadline: Deadline) -> None:
        """Closes any link to a shard's earlier process, and fails the attempt if none serves."""
        info, link, attempt.link = attempt.info, attempt.link, None
        if link:
            link.close()
        try:
            if info.failure != _OK:
                # The view may be older than the shard's restart, so only a fresh one is believed.
                self._directory.refresh(deadline)
                if info in self._directory.view.shards:
                    reason = f"shard {attempt.shard} cannot serve: {info.message}"
                    raise error_from(info.failure, reason)
            if not info.endpoint.address:
                raise UnavailableError("it is starting")
        except Error as error:
            attempt.error = error

    def _complete(
        self,
        attempts: list[ShardAttempt],
        linked: bool,
        watched: bool,
        patience: float,
        deadline: Deadline,
    ) -> float:
        """Gets each attempt an answer or an error. Returns how long messages were on their way.

        While all goes well this thread does everything, which is quickest. Connecting, and whatever
        is left after a failure, takes a thread for each shard, so that none waits behind another.
        """
        began = deadline.elapsed()
        rest: Sequence[ShardAttempt] = ()
        if not (linked and _complete_in_turn(attempts, patience)):
            rest = [attempt for attempt in attempts if not (attempt.answer or attempt.error)]
        if rest:
            spent = deadline.elapsed() - began
            arguments = self._transport, max(patience - spent, min(patience / 2, _GRACE)), spent
            own = 0 if watched else 1  # The watchdog could not end this thread's connecting.
            others = [attempt.finish_on_thread(*arguments) for attempt in rest[own:]]
            if own:
                rest[0].finish(*arguments)
            for done in others:
                done.wait()
        if (spent := deadline.elapsed() - began) < _BRIEF:
            return 0.0
        seconds = {attempt: attempt.link.transfer_seconds() for attempt in attempts if attempt.link}
        together = max((seconds.pop(attempt, 0.0) for attempt in rest), default=0.0)
        return min(together + sum(seconds.values()), spent)

    def _record(
        self,
        attempts: Sequence[ShardAttempt],
        was_unsure: set[int],
        deadline: Deadline,
        outcome: Outcome,
    ) -> bool:
        """Notes the attempts' results in `outcome`, and takes back the links that are still good.

        Returns whether the view may be out of date, or raises what no further attempt can mend.
        """
        refusal: Exception | None = None
        stale = False
        for attempt in attempts:
            shard, unsure = attempt.shard, False
            if answer := attempt.answer:
                assert attempt.link
                self._links[shard] = attempt.info, attempt.link
                self._answered[shard] = attempt.info
                reply = answer.reply
                if (status := reply.status) == _OK:
                    outcome.answers[shard] = answer
                elif asks_to_repeat(reply, shard, deadline):
                    outcome.troubles[shard], unsure = reply.message, reply.unsure
                    stale = stale or status == Reply.RETRY
                else:
                    refusal = refusal or error_from(status, f"shard {shard}: {reply.message}")
            else:
                attempt.abandon()
                # The error's traceback leads back to the attempt, and would keep its payload alive.
                stale, error, attempt.error = True, attempt.error, None
                if self._is_port_reused(attempt, error):
                    outcome.troubles[shard] = f"another server seems to have its port ({error})"
                elif not isinstance(error, UnavailableError):
                    refusal, unsure = (
                        refusal or error,
                        attempt.asked and not isinstance(error, Error),
                    )
                else:
                    if not (unsure := attempt.asked):
                        self.on_unreachable(attempt.info.endpoint.address)
                    # An attempt that the deadline cut short says less than an earlier one.
                    if deadline.left() > 0 or shard not in outcome.troubles:
                        outcome.troubles[shard] = str(error)
            if not (unsure or shard in was_unsure):
                outcome.unsure.discard(shard)
        if refusal:
            raise refusal
        return stale

    def _is_port_reused(self, attempt: ShardAttempt, error: Exception | None) -> bool:
        """Whether a refusal to let us in means that the shard is gone and its port is reused.

        The coordinator that named the shard took our token, and its shards have the same one. A
        fault of certificates or of a proxy may be real, unless this very process let us in before.
        """
        known = self._answered.get(attempt.shard) == attempt.info
        return isinstance(error, AuthError if known else WrongTokenError)


class _Exchange(RetryLoop[dict[int, Answer]]):
    """The attempts of one `Caller.exchange`."""

    _view: View  # The view that the latest attempt used.
    _stale: bool  # Whether that attempt suggests that the view is out of date.

    def __init__(
        self,
        caller: Caller,
        version: int,
        messages: Mapping[int, Message],
        deadline: Deadline,
        outcome: Outcome,
    ) -> None:
        self._caller, self._version, self._messages = caller, version, messages
        self.deadline, self._outcome, self.fixed_patience = deadline, outcome, caller.fixed_patience
        self.first_patience = caller.patience

    def attempt(self, patience: float) -> dict[int, Answer] | None:
        caller, messages, outcome = self._caller, self._messages, self._outcome
        self._view = view = caller._directory.view
        if view.layout.version != self._version:
            raise MapChanged
        self._stale = caller.attempt(view, messages, patience, self.deadline, outcome)
        self.transfer_seconds = outcome.transfer_seconds
        return outcome.answers if messages.keys() <= outcome.answers.keys() else None

    def back_off(self) -> None:
        if self._stale:
            self.deadline.pause()
            self._caller._directory.refresh(self.deadline)

    def give_up(self) -> Error:
        self._caller._view_in_doubt = self._stale
        late = sorted(self._messages.keys() - self._outcome.answers.keys())
        return self.timeout_error(_describe(self._view, late, self._outcome))


def _refreshed(directory: ViewSource, deadline: Deadline) -> View:
    directory.refresh(deadline)
    return directory.view


def _complete_in_turn(attempts: Sequence[ShardAttempt], patience: float) -> bool:
    """Sends every request and then reads every reply. It stops, with False, at the first error."""
    try:
        for attempt in attempts:
            attempt.send(patience)
        for attempt in attempts:
            attempt.receive(patience)
    except Error as error:
        attempt.error = error
        return False
    return True


def _describe(view: View, late: list[int], outcome: Outcome) -> str:
    """Says why the `late` shards have not answered."""
    reasons = []
    for shard in late[:_DESCRIBED]:
        address = view.shards[shard].endpoint.address
        place = f" at {address}" if address else ""
        reasons.append(f"shard {shard}{place}: {outcome.troubles[shard]}")
    if others := late[_DESCRIBED:]:
        reasons.append(f"also waiting for {', '.join(f'shard {shard}' for shard in others)}")
    return "; ".join(reasons)
