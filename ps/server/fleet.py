"""The coordinator's calls to the shards."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from ps.protocol.caller import Caller
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message, control
from ps.protocol.rounds import finish_round
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Decision
from ps.server.records import Records

TIMEOUT = 120.0  # without progress; long enough for a shard to come back on another host


class Provisioner(Protocol):
    """Runs the shards' processes, and restarts them when they die."""

    def start(self, index: int, coordinator_address: str) -> None:
        """Does nothing if the shard is running. Raises `LaunchError` if there is no room."""

    def stop(self, index: int) -> None: ...


class Fleet:
    """For the coordinator's working thread."""

    def __init__(self, key: str, records: Records, transport: Transport, clock: Clock) -> None:
        self._key, self._records = key, records
        self.clock = clock
        self._caller = Caller(transport, records)
        self.progress = 0

    def deadline(self, seconds: float = TIMEOUT) -> Deadline:
        return Deadline(self.clock, seconds, self.advance)

    def advance(self) -> None:
        """Tells waiting clients that slow work is getting on."""
        self.progress += 1

    def message(self, action: str, data: Any = None, /, **arguments: Any) -> Message:
        return control(self._key, action, data, **arguments)

    def send(self, messages: Mapping[int, Message], seconds: float = TIMEOUT) -> dict[int, Any]:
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
            finish_round(self._caller, layout, Decision(**decision), self.deadline())

    def close(self) -> None:
        self._caller.close()
