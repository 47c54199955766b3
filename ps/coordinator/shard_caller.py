"""The coordinator's calls to the shards."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, Protocol

from ps.coordinator.state import Records
from ps.protocol.caller import Caller, Outcome
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message, control
from ps.protocol.push_history import COORDINATOR
from ps.protocol.rounds import finish_round
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Apply, Decision, Request

TIMEOUT = 120.0  # without progress; long enough for a shard to come back on another host


class Provisioner(Protocol):
    """Runs the shards' processes, and restarts them when they die."""

    def start(self, index: int, coordinator_address: str) -> None:
        """Does nothing if the shard is running. Raises `LaunchError` if there is no room."""

    def stop(self, index: int) -> None: ...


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
    """For the coordinator's working thread."""

    def __init__(self, key: str, records: Records, transport: Transport, clock: Clock) -> None:
        self._key, self._records = key, records
        self.clock = clock
        self._caller = _WatchedCaller(transport, records)
        self.progress = 0

    def deadline(self, seconds: float | None = None) -> Deadline:
        return Deadline(self.clock, seconds or TIMEOUT, self.advance)

    def advance(self) -> None:
        """Tells waiting clients that slow work is getting on."""
        self.progress += 1

    def waiting_for(self) -> str:
        """What holds up the work, for any thread to tell a client."""
        shards, outcome = self._caller.under_way or ((), Outcome())
        members, reasons = self._records.view.shards, []
        for shard in shards:
            if shard not in outcome.answers and shard < len(members):
                address = members[shard].endpoint.address or "no address yet"
                trouble = outcome.troubles.get(shard, "no answer yet")
                reasons.append(f"shard {shard} ({address}: {trouble})")
        if not reasons:
            return "the work is still under way"
        more = f" and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return f"the work is waiting for {', '.join(reasons[:3])}{more}"

    def message(self, action: str, data: Any = None, /, **arguments: Any) -> Message:
        return control(self._key, action, data, **arguments)

    def send(self, messages: Mapping[int, Message], seconds: float | None = None) -> dict[int, Any]:
        version = self._records.state.layout.version
        answers = self._caller.exchange(version, messages, self.deadline(seconds))
        return {shard: answers[shard].json() for shard in sorted(answers)}

    def tell(
        self, shards: Iterable[int], action: str, data: Any = None, /, **arguments: Any
    ) -> dict[int, Any]:
        return self.send(dict.fromkeys(shards, self.message(action, data, **arguments)))

    def finish_round(self, decision: dict[str, Any]) -> None:
        """Its workers may be slow or dead."""
        if decision["round"]:
            layout = self._records.state.layout
            finish_round(self._caller, layout, Decision(**decision), self.deadline(), _signed)

    def close(self) -> None:
        self._caller.close()


def _signed(_: int, apply: Apply) -> Message:
    """A shard takes an `Apply` with no client for that of a worker, whose losses it counts."""
    apply.client = COORDINATOR
    return Message(Request(apply=apply).SerializeToString())
