"""The group of synchronous or bounded-staleness workers, as its leading shard keeps it.

The leader alone decides whose gradients make up a round, and logs that before anyone hears of it.
A worker says READY only once every shard has its gradient. So all shards agree, whoever dies when.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ps import limits
from ps.errors import ConflictError, InvalidError
from ps.protocol.clock import Clock
from ps.protocol.messages import Wait
from ps.protocol.rounds import heartbeat_seconds
from ps.protocol.v1.ps_pb2 import Attend, Decision, Reply

_REMEMBERED = 10_000  # clients that have gone, in case one of their requests comes late

# In heartbeats: the silence after which a rank may go to another client,
_VACANT = 2.5
# the silence of all workers after which the leader suspects itself, and the time it then allows.
_DEAF, _GRACE = 2.0, 4.0
_LEAST_DEAF = 0.75  # In seconds; well above the time after which a waiting request tries again.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Roll:
    """Who belongs. A rank can have several clients, of which one pushes."""

    run: str = ""
    workers: int = 0
    max_staleness: int | None = None
    ranks: dict[str, int] = field(default_factory=dict)  # by client
    offsets: dict[str, int] = field(default_factory=dict)  # a late client's start on the clock
    expected: list[int] = field(default_factory=list)  # ranks that have yet to join
    pushers: list[str] = field(default_factory=list)  # the clients that have claimed their ranks


class Group:
    def __init__(
        self,
        clock: Clock,
        run: str,
        timeout: float,
        record: Callable[[str, dict[str, Any]], None],
        changed: Callable[[], None],
    ) -> None:
        """`record` logs an event for `replay`; `changed` wakes the requests that wait."""
        self._clock, self._run, self._timeout = clock, run, timeout
        self._beat = heartbeat_seconds(timeout)
        self._record, self._changed = record, changed
        self._roll = Roll()
        self.decision = Decision()
        self._counted: dict[str, int] = {}  # each client's last push that was in a decision
        # The rest need not survive a restart: workers repeat it.
        self._since = self._checked = self._listened = clock.monotonic()
        self._grace_until = 0.0
        self._claims: dict[str, tuple[float, float]] = {}  # when each client first and last asked
        self._heard: dict[str, float] = {}
        self._pushes: dict[str, int] = {}
        self._ready: dict[int, tuple[str, int]] = {}
        self._left: dict[str, None] = {}
        self._held_until = 0.0

    def hear(self, client: str) -> None:
        """A request of that client has arrived."""
        if client in self._roll.ranks:
            self._heard[client] = self._clock.monotonic()

    def attend(self, request: Attend) -> Reply:
        if not 0 <= request.rank < request.workers <= limits.WORKERS:
            raise InvalidError(
                f"rank {request.rank} of {request.workers} workers: the rank must be below the "
                f"number of workers, which is at most {limits.WORKERS}"
            )
        reply = Reply(worker_timeout=self._timeout)
        client, claiming = request.client, request.action not in (Attend.BEAT, Attend.LEAVE)
        if request.action == Attend.LEAVE:
            self._remove([client])
            _remember(self._left, client, None)
        if client in self._left:
            if claiming:
                raise InvalidError("this client has left the group")
            return reply
        self._listen()
        self._drop_silent()
        if client not in self._roll.ranks:
            self._join(request)
        # A push that has counted must be finished, whoever has the rank by now.
        counted = request.action == Attend.READY and self._has_counted(request)
        if claiming and not counted and client not in self._roll.pushers:
            self._claim(request)
        if request.pushes > self._pushes.get(client, -1):
            self._pushes[client] = request.pushes
            if self._roll.max_staleness is not None:
                self._changed()
        if request.action == Attend.READY:
            reply.counted = self._take_part(request)
            reply.decision.CopyFrom(self.decision)
        elif request.action == Attend.ADVANCE:
            self._check_lead(client)
        return reply

    def hold(self, seconds: float) -> None:
        """Decide nothing for so long, so that all shards can be caught at one round."""
        self._held_until = self._clock.monotonic() + seconds
        self._changed()

    def forget_ready(self) -> None:
        self._ready.clear()

    def status(self) -> dict[str, Any] | None:
        roll, clocks = self._roll, self._clocks()
        if not roll.ranks:
            return None
        bounded = roll.max_staleness is not None
        return {
            "mode": "async" if bounded else "sync",
            "workers": roll.workers,
            "ranks": sorted(set(roll.ranks.values())),
            "round": self.decision.round,
            "staleness": max(clocks.values()) - min(clocks.values()) if bounded else 0,
        }

    def replay(self, event: str, data: dict[str, Any]) -> None:
        if event == "roll":
            # The workers of an earlier launch are not coming back.
            self._roll = Roll(**data) if data["run"] == self._run else Roll()
            self._since = self._clock.monotonic()
        else:
            self.decision = Decision(**data)
            for client, number in zip(data["clients"], data["numbers"], strict=True):
                _remember(self._counted, client, number)

    def to_json(self) -> dict[str, Any]:
        return {
            "roll": asdict(self._roll),
            "decision": decision_to_json(self.decision),
            "counted": dict(self._counted),
        }

    def load(self, data: dict[str, Any]) -> None:
        self._counted = dict(data["counted"])
        self.replay("roll", data["roll"])
        self.replay("decision", data["decision"])

    def restart_timers(self) -> None:
        """Time that the leader spent recovering is not the workers' silence."""
        self._since = self._listened = self._clock.monotonic()

    def _listen(self) -> None:
        """Hearing from nobody may be the leader's own fault: it was paused, busy or cut off."""
        now = self._clock.monotonic()
        if now - self._listened > max(_DEAF * self._beat, _LEAST_DEAF):
            self._grace_until = now + _GRACE * self._beat
        self._listened = now

    def _silence(self, client: str) -> float:
        return self._clock.monotonic() - self._heard.get(client, self._since)

    def _in_grace(self) -> bool:
        return self._clock.monotonic() < self._grace_until

    def _wait_briefly(self, message: str) -> Wait:
        """Such a wait ends by itself, so it shows progress, which extends the worker's deadline."""
        return Wait(message, int(100 * self._clock.monotonic()))

    def _join(self, request: Attend) -> None:
        roll = self._roll
        # If they are all dead, the newcomer starts a new group.
        if roll.ranks and min(map(self._silence, roll.ranks)) > self._timeout:
            raise self._wait_briefly("it is waiting to hear whether the last group is still alive")
        staleness = request.max_staleness if request.HasField("max_staleness") else None
        same_terms = (roll.workers, roll.max_staleness) == (request.workers, staleness)
        if roll.ranks and not same_terms:
            raise ConflictError(
                f"the cluster has a group of {_terms(roll.workers, roll.max_staleness)}, and this "
                f"worker asks for {_terms(request.workers, staleness)}; give all the same options, "
                f"or wait until the others have closed or been silent for {self._timeout:g} s"
            )
        if not roll.ranks and not (roll.expected and same_terms):
            roll = Roll(self._run, request.workers, staleness, {}, {}, [*range(request.workers)])
            self._since = self._clock.monotonic()
            self._ready.clear()
        self._heard[request.client] = self._clock.monotonic()
        clocks = self._clocks(roll)
        start = max(clocks.get(request.rank, 0), min(clocks.values(), default=0))
        self._set_roll(
            replace(
                roll,
                ranks={**roll.ranks, request.client: request.rank},
                offsets={**roll.offsets, request.client: max(start - request.pushes, 0)},
                expected=[rank for rank in roll.expected if rank != request.rank],
            )
        )

    def _claim(self, request: Attend) -> None:
        """A restarted worker overlaps its old self, which only time tells from a second job."""
        roll, client, now = self._roll, request.client, self._clock.monotonic()
        if rival := next((c for c in roll.pushers if roll.ranks[c] == request.rank), None):
            first, last = self._claims.get(client, (now, now))
            first = first if now - last < _GRACE * self._beat else now
            self._claims[client] = first, now
            silence = self._silence(rival)
            # A request can outlive its sender, though not for as long as this.
            if now - silence > first + self._beat / 2:
                del self._claims[client]
                raise ConflictError(
                    f"another live client is pushing as rank {request.rank} of this cluster's "
                    "group; give each worker its own rank, close that client, or use another "
                    "cluster for a second job"
                )
            if silence < _VACANT * self._beat or self._in_grace():
                raise self._wait_briefly(
                    f"it is waiting to hear whether the last worker of rank {request.rank} is alive"
                )
            _log.warning(
                "rank %d goes to a new worker after %.1f s of silence", request.rank, silence
            )
            self._remove([rival])
        self._set_roll(replace(self._roll, pushers=[*self._roll.pushers, client]))

    def _drop_silent(self) -> None:
        now, roll = self._clock.monotonic(), self._roll
        if now - self._checked < self._timeout / 100 or self._in_grace():
            return
        self._checked = now
        if silent := [client for client in roll.ranks if self._silence(client) > self._timeout]:
            ranks, least = [roll.ranks[c] for c in silent], min(map(self._silence, silent))
            _log.warning("dropping ranks %s after %.1f s of silence", ranks, least)
            self._remove(silent)
        if roll.expected and (waited := now - self._since) > self._timeout:
            _log.warning(
                "going on without ranks %s, which did not join in %.1f s", roll.expected, waited
            )
            self._set_roll(replace(self._roll, expected=[]))

    def _remove(self, clients: list[str]) -> None:
        roll = self._roll
        ranks = {client: rank for client, rank in roll.ranks.items() if client not in clients}
        if len(ranks) < len(roll.ranks):
            offsets = {client: roll.offsets[client] for client in ranks}
            pushers = [client for client in roll.pushers if client in ranks]
            self._set_roll(replace(roll, ranks=ranks, offsets=offsets, pushers=pushers))
        for client in clients:
            self._claims.pop(client, None)
            self._heard.pop(client, None)
            self._pushes.pop(client, None)

    def _set_roll(self, roll: Roll) -> None:
        self._record("roll", asdict(roll))
        self._roll = roll
        self._changed()

    def _take_part(self, request: Attend) -> bool:
        """Whether the push has counted. If not, the worker is behind and must stage it again."""
        if self._has_counted(request):
            return True
        if request.round <= self.decision.round:
            return False
        if request.round > self.decision.round + 1:  # the log's tail went down with its host
            self._decide(request.round - 1, [])
        mine = self._ready.setdefault(request.rank, (request.client, request.number))
        if absent := {*self._roll.ranks.values(), *self._roll.expected} - self._ready.keys():
            raise Wait(f"round {request.round} is waiting for {_name_ranks(absent)}")
        if self._clock.monotonic() < self._held_until:
            raise Wait("a checkpoint is being started")
        self._decide(request.round, [self._ready[rank] for rank in sorted(self._ready)])
        return mine == (request.client, request.number)

    def _has_counted(self, request: Attend) -> bool:
        return self._counted.get(request.client, 0) >= request.number

    def _decide(self, round_: int, pushes: list[tuple[str, int]]) -> None:
        data = {
            "round": round_,
            "clients": [client for client, _ in pushes],
            "numbers": [number for _, number in pushes],
        }
        self._record("decision", data)
        self.replay("decision", data)
        self._ready.clear()
        self._changed()

    def _check_lead(self, client: str) -> None:
        roll = self._roll
        least = roll.offsets[client] + self._pushes[client] - (roll.max_staleness or 0)
        if behind := {rank for rank, clock in self._clocks().items() if clock < least}:
            raise Wait(f"this worker is too far ahead of {_name_ranks(behind)}")

    def _clocks(self, roll: Roll | None = None) -> dict[int, int]:
        roll = roll or self._roll
        clocks = dict.fromkeys(roll.expected, 0)
        for client, rank in roll.ranks.items():
            clock = roll.offsets[client] + self._pushes.get(client, 0)
            clocks[rank] = max(clocks.get(rank, 0), clock)
        return clocks


def decision_to_json(decision: Decision) -> dict[str, Any]:
    return {"round": decision.round, "clients": decision.clients[:], "numbers": decision.numbers[:]}


def _remember(memory: dict[str, Any], client: str, value: Any) -> None:
    memory.pop(client, None)
    memory[client] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]


def _terms(workers: int, max_staleness: int | None) -> str:
    if max_staleness is None:
        return f"{workers} synchronous workers"
    return f"{workers} workers with max_staleness={max_staleness}"


def _name_ranks(ranks: set[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"the worker of rank {listed}" if len(ranks) == 1 else f"the workers of ranks {listed}"
