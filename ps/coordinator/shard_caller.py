"""The coordinator's calls to the shards."""

import contextlib
from collections.abc import Iterable, Mapping, Set
from functools import partial
from typing import TypeVar

from ps.errors import Error
from ps.protocol.caller import Caller, Outcome, ViewSource
from ps.protocol.clock import Clock
from ps.protocol.control import ControlMessage, GetStatus, ShardStatus
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.push_history import COORDINATOR
from ps.protocol.rounds import finish_round
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Apply, Decision, Request
from ps.protocol.view import View

R = TypeVar("R")

# A call gives up after this long without progress. A shard can come back on another host in less.
TIMEOUT = 120.0


class _WatchedCaller(Caller):
    """Lets other threads see which shards the exchange under way is waiting for."""

    under_way: tuple[Set[int], Outcome] | None = None

    def exchange(
        self,
        version: int,
        messages: Mapping[int, Message],
        deadline: Deadline,
        outcome: Outcome | None = None,
    ) -> dict[int, Answer]:
        outcome = outcome or Outcome()
        self.under_way = messages.keys(), outcome
        try:
            return super().exchange(version, messages, deadline, outcome)
        finally:
            self.under_way = None


class ShardCaller:
    """Sends control messages to shards, and repeats them until every shard has answered.

    Only the working thread may use it, except for `progress`, `waiting_for` and `probe`.
    """

    def __init__(self, key: str, views: ViewSource, transport: Transport, clock: Clock) -> None:
        self._key, self._views = key, views
        self._transport, self._clock = transport, clock
        self._caller = _WatchedCaller(transport, views)
        self.progress = 0  # It rises as slow work gets on, so that clients go on waiting for it.

    def tell(
        self, shards: Iterable[int], message: ControlMessage[R], *, seconds: float | None = None
    ) -> dict[int, R]:
        """Returns each shard's reply, in the order of the shards. `seconds` replaces `TIMEOUT`."""
        answers = self._exchange(dict.fromkeys(shards, message.encode(self._key)), seconds)
        return {shard: message.read(answers[shard]) for shard in sorted(answers)}

    def tell_each(self, messages: Mapping[int, ControlMessage[R]]) -> dict[int, R]:
        """Like `tell`, with a message of its own for each shard."""
        answers = self._exchange({shard: one.encode(self._key) for shard, one in messages.items()})
        return {shard: messages[shard].read(answers[shard]) for shard in sorted(answers)}

    def probe(self, view: View, seconds: float) -> dict[int, ShardStatus]:
        """Returns the status of the shards that answer at the first try, over links of its own."""
        message, outcome, deadline = GetStatus(), Outcome(), Deadline(self._clock, seconds)
        serving = [index for index, shard in enumerate(view.shards) if shard.endpoint.address]
        messages = dict.fromkeys(serving, message.encode(self._key))
        caller = Caller(self._transport, self._views)
        with contextlib.closing(caller), contextlib.suppress(Error):
            caller.attempt(view, messages, seconds, deadline, outcome)
        return {index: message.read(answer) for index, answer in outcome.answers.items()}

    def finish_round(self, namespace: str, decision: Decision) -> None:
        """Has every shard apply a decided round, whose workers may be too slow for it, or dead."""
        if decision.round:
            layout = self._views.view.layout
            extend = partial(_as_coordinator, namespace)
            finish_round(self._caller, layout, decision, self.deadline(), extend)

    def deadline(self, seconds: float | None = None) -> Deadline:
        return Deadline(self._clock, TIMEOUT if seconds is None else seconds, self.advance)

    def advance(self) -> None:
        """Tells waiting clients that slow work is getting on."""
        self.progress += 1

    def waiting_for(self) -> str:
        """Says what holds up the work, for a client that is kept waiting."""
        asked, outcome = self._caller.under_way or ((), Outcome())
        shards, reasons = self._views.view.shards, []
        for shard in asked:
            if shard not in outcome.answers and shard < len(shards):
                address = shards[shard].endpoint.address or "no address yet"
                trouble = outcome.troubles.get(shard, "no answer yet")
                reasons.append(f"shard {shard} ({address}: {trouble})")
        if not reasons:
            return "the work is still under way"
        more = f" and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return f"the work is waiting for {', '.join(reasons[:3])}{more}"

    def close(self) -> None:
        self._caller.close()

    def _exchange(
        self, messages: Mapping[int, Message], seconds: float | None = None
    ) -> dict[int, Answer]:
        version = self._views.view.layout.version
        return self._caller.exchange(version, messages, self.deadline(seconds))


def _as_coordinator(namespace: str, _: int, apply: Apply) -> Message:
    """Names the sender, since a shard counts the losses of an unnamed `Apply` as a worker's."""
    apply.client = COORDINATOR
    return Message(Request(namespace=namespace, apply=apply).SerializeToString())
