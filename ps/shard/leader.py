"""Leads each namespace's group of synchronous or bounded-staleness workers.

The leader alone decides whose gradients make up a round, and logs that before anyone hears of it.
A worker says READY only once every shard has its gradient. So all shards agree, whoever dies when.
"""

import logging
from dataclasses import replace
from typing import Any

from ps import limits
from ps.errors import ConflictError, InvalidError
from ps.protocol.clock import Clock
from ps.protocol.messages import Wait
from ps.protocol.namespaces import check_namespace
from ps.protocol.rounds import heartbeat_seconds
from ps.protocol.v1.ps_pb2 import Attend, Decision, Reply
from ps.shard.commands import DecideRound, SetMembership
from ps.shard.sync.group import Membership, remember
from ps.shard.writer import Writer

# The next three are numbers of heartbeats.
_VACANT = 2.5  # After this much silence, a rank may go to another client.
_DEAF = 2.0  # After this much silence from all workers, the leader suspects itself.
_GRACE = 4.0  # It then drops nobody for this long.
_LEAST_DEAF = 0.75  # These seconds are well above the time after which a waiting request retries.
_OUTAGE = 2.5  # With no report answered for so many seconds, the coordinator counts as down.

_log = logging.getLogger(__name__)


class GroupLeader:
    """Answers `Attend`: it admits and drops workers, decides rounds, and bounds staleness.

    It changes the `Group` through commands. Its own fields need not survive a restart, because the
    workers repeat what they hold. The writer's lock guards them, and all methods run under it.
    """

    def __init__(
        self, namespace: str, writer: Writer, clock: Clock, run: str, timeout: float
    ) -> None:
        self._namespace, self._writer = namespace, writer
        self._group = writer.state.groups[namespace]
        self._context = writer.state.parameters.context
        self._clock, self._run, self._timeout = clock, run, timeout
        self._beat = heartbeat_seconds(timeout)
        # When the group or this leader began, when it last looked for silent workers, and when it
        # last heard from any.
        self._since = self._checked = self._listened = clock.monotonic()
        self._grace_until = self._held_until = 0.0
        # When the coordinator last answered this shard, and since when it has done so regularly.
        self._reported = self._findable_since = self._since
        # When each client that wants another's rank first and last asked for it.
        self._claims: dict[str, tuple[float, float]] = {}
        self._heard: dict[str, float] = {}  # When each client's last request arrived.
        self._pushes: dict[str, int] = {}  # How many pushes each client has made.
        self._left: dict[str, None] = {}  # These clients have closed.
        # The client and push of each rank that is ready for the next round, under that map.
        self._ready: dict[int, tuple[str, int]] = {}
        self._ready_version = 0

    @property
    def _members(self) -> Membership:
        return self._group.membership

    def hear(self, client: str) -> None:
        """Notes that a request of that client has arrived."""
        if client in self._members.ranks:
            self._heard[client] = self._clock.monotonic()

    def note_report(self) -> None:
        """Notes that the coordinator has answered a report. This alone needs no lock."""
        now = self._clock.monotonic()
        if now - self._reported > _OUTAGE:
            self._findable_since = now
        self._reported = now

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
            remember(self._left, client, None)
        if client in self._left:
            if claiming:
                raise InvalidError("this client has left the group")
            return reply
        self._listen()
        self._drop_silent()
        if client not in self._members.ranks:
            self._join(request)
        # A push that has counted must be finished, whoever has the rank by now.
        counted = request.action == Attend.READY and self._has_counted(request)
        if claiming and not counted and client not in self._members.pushers:
            self._claim(request)
        if request.pushes > self._pushes.get(client, -1):
            self._pushes[client] = request.pushes
            if self._members.max_staleness is not None:
                self._wake_waiters()
        if request.action == Attend.READY:
            reply.counted = self._take_part(request)
            reply.decision.CopyFrom(self._group.decision)
        elif request.action == Attend.ADVANCE:
            self._check_lead(client)
        return reply

    def hold(self, seconds: float) -> Decision:
        """Decides nothing for so long, so that all shards can be caught at the latest round."""
        self._held_until = self._clock.monotonic() + seconds
        self._wake_waiters()
        return self._group.decision

    def status(self) -> dict[str, Any] | None:
        members, clocks = self._members, self._clocks()
        if not members.ranks:
            return None
        bounded = members.max_staleness is not None
        return {
            "mode": "async" if bounded else "sync",
            "workers": members.workers,
            "ranks": sorted(set(members.ranks.values())),
            "round": self._group.decision.round,
            "staleness": max(clocks.values()) - min(clocks.values()) if bounded else 0,
        }

    def _wake_waiters(self) -> None:
        self._writer.lock.notify_all()

    def _listen(self) -> None:
        """Hearing from nobody may be the leader's own fault: it was paused, busy or cut off."""
        now = self._clock.monotonic()
        if now - self._listened > max(_DEAF * self._beat, _LEAST_DEAF):
            self._grace_until = now + _GRACE * self._beat
        self._listened = now

    def _silence(self, client: str) -> float:
        return self._clock.monotonic() - self._heard.get(client, self._since)

    def _has_timed_out(self, client: str) -> bool:
        """A worker that has yet to find this incarnation needs the coordinator to do so."""
        if client not in self._heard:
            now = self._clock.monotonic()
            if now - self._reported > _OUTAGE or now - self._findable_since <= self._timeout:
                return False
        return self._silence(client) > self._timeout

    def _in_grace(self) -> bool:
        return self._clock.monotonic() < self._grace_until

    def _wait_briefly(self, message: str) -> Wait:
        """Such a wait ends by itself, so it shows progress, which extends the worker's deadline."""
        return Wait(message, int(100 * self._clock.monotonic()))

    def _join(self, request: Attend) -> None:
        members = self._members
        # If they are all dead, the newcomer starts a new group.
        if members.ranks and min(map(self._silence, members.ranks)) > self._timeout:
            raise self._wait_briefly("it is waiting to hear whether the last group is still alive")
        staleness = request.max_staleness if request.HasField("max_staleness") else None
        same_options = (members.workers, members.max_staleness) == (request.workers, staleness)
        if members.ranks and not same_options:
            theirs = _describe_group(members.workers, members.max_staleness)
            raise ConflictError(
                f"the cluster has a group of {theirs}, and this worker asks for "
                f"{_describe_group(request.workers, staleness)}; give all the same options, "
                f"wait until the others have closed or been silent for {self._timeout:g} s, or "
                "run a second job with ps.connect(namespace=...)"
            )
        if not members.ranks and not (members.expected and same_options):
            members = Membership(
                self._run, request.workers, staleness, {}, {}, [*range(request.workers)]
            )
            self._since = self._clock.monotonic()
            self._ready.clear()
        self._heard[request.client] = self._clock.monotonic()
        clocks = self._clocks(members)
        start = max(clocks.get(request.rank, 0), min(clocks.values(), default=0))
        self._set_members(
            replace(
                members,
                ranks={**members.ranks, request.client: request.rank},
                offsets={**members.offsets, request.client: max(start - request.pushes, 0)},
                expected=[rank for rank in members.expected if rank != request.rank],
            )
        )

    def _claim(self, request: Attend) -> None:
        """A restarted worker overlaps its old self, which only time tells from a second job."""
        members, client, now = self._members, request.client, self._clock.monotonic()
        if rival := next((c for c in members.pushers if members.ranks[c] == request.rank), None):
            first, last = self._claims.get(client, (now, now))
            first = first if now - last < _GRACE * self._beat else now
            self._claims[client] = first, now
            silence = self._silence(rival)
            # A request can outlive its sender, though not for as long as this.
            if now - silence > first + self._beat / 2:
                del self._claims[client]
                raise ConflictError(
                    f"another live client is pushing as rank {request.rank} of this cluster's "
                    "group; give each worker its own rank, close that client, or run a second job "
                    "with ps.connect(namespace=...)"
                )
            if silence < _VACANT * self._beat or self._in_grace():
                raise self._wait_briefly(
                    f"it is waiting to hear whether the last worker of rank {request.rank} is alive"
                )
            _log.warning(
                "rank %d goes to a new worker after %.1f s of silence", request.rank, silence
            )
            self._remove([rival])
        self._set_members(replace(self._members, pushers=[*self._members.pushers, client]))

    def _drop_silent(self) -> None:
        now, members = self._clock.monotonic(), self._members
        if now - self._checked < self._timeout / 100 or self._in_grace():
            return
        self._checked = now
        if silent := [client for client in members.ranks if self._has_timed_out(client)]:
            ranks, least = [members.ranks[c] for c in silent], min(map(self._silence, silent))
            _log.warning("dropping ranks %s after %.1f s of silence", ranks, least)
            self._remove(silent)
        if members.expected and (waited := now - self._since) > self._timeout:
            _log.warning(
                "going on without ranks %s, which did not join in %.1f s", members.expected, waited
            )
            self._set_members(replace(self._members, expected=[]))

    def _remove(self, clients: list[str]) -> None:
        members = self._members
        ranks = {client: rank for client, rank in members.ranks.items() if client not in clients}
        if len(ranks) < len(members.ranks):
            offsets = {client: members.offsets[client] for client in ranks}
            pushers = [client for client in members.pushers if client in ranks]
            self._set_members(replace(members, ranks=ranks, offsets=offsets, pushers=pushers))
        for client in clients:
            self._claims.pop(client, None)
            self._heard.pop(client, None)
            self._pushes.pop(client, None)

    def _set_members(self, members: Membership) -> None:
        self._writer.commit(SetMembership(self._namespace, members))
        self._wake_waiters()

    def _take_part(self, request: Attend) -> bool:
        """Returns whether the push has counted. If not, its worker must stage it again."""
        if self._has_counted(request):
            return True
        if request.round <= self._group.decision.round:
            return False
        if (
            request.round > self._group.decision.round + 1
        ):  # The log's tail went down with its host.
            self._decide(request.round - 1, [])
        if self._ready_version != self._context.layout.version:  # A move drops staged pushes.
            self._ready, self._ready_version = {}, self._context.layout.version
        mine = self._ready.setdefault(request.rank, (request.client, request.number))
        if absent := {*self._members.ranks.values(), *self._members.expected} - self._ready.keys():
            raise Wait(f"round {request.round} is waiting for {_name_ranks(absent)}")
        if self._clock.monotonic() < self._held_until:
            raise Wait("a checkpoint is being started")
        self._decide(request.round, [self._ready[rank] for rank in sorted(self._ready)])
        return mine == (request.client, request.number)

    def _has_counted(self, request: Attend) -> bool:
        return self._group.has_counted(request.client, request.number)

    def _decide(self, round_: int, pushes: list[tuple[str, int]]) -> None:
        clients, numbers = [client for client, _ in pushes], [number for _, number in pushes]
        decision = Decision(round=round_, clients=clients, numbers=numbers)
        self._writer.commit(DecideRound(self._namespace, decision))
        self._ready.clear()
        self._wake_waiters()

    def _check_lead(self, client: str) -> None:
        members = self._members
        least = members.offsets[client] + self._pushes[client] - (members.max_staleness or 0)
        clocks = self._clocks()
        if behind := {rank for rank, clock in clocks.items() if clock < least}:
            # The others may be taking turns, so each of their pushes counts as progress.
            message = f"this worker is too far ahead of {_name_ranks(behind)}"
            raise Wait(message, max(sum(clocks.values()), 0))

    def _clocks(self, members: Membership | None = None) -> dict[int, int]:
        """Returns how many pushes each rank counts as having made."""
        members = members or self._members
        clocks = dict.fromkeys(members.expected, 0)
        for client, rank in members.ranks.items():
            clock = members.offsets[client] + self._pushes.get(client, 0)
            clocks[rank] = max(clocks.get(rank, 0), clock)
        return clocks


class Leaders(dict[str, GroupLeader]):
    """The leader of each namespace, which is made when it is first looked up under the lock."""

    def __init__(self, writer: Writer, clock: Clock, run: str, timeout: float) -> None:
        super().__init__()
        self._arguments, self._groups = (writer, clock, run, timeout), writer.state.groups

    def restart(self) -> None:
        """Starts all timers afresh, since the time before a term is not the workers' silence."""
        self.clear()
        self.update({name: GroupLeader(name, *self._arguments) for name in self._groups})

    def __missing__(self, namespace: str) -> GroupLeader:
        leader = self[namespace] = GroupLeader(check_namespace(namespace), *self._arguments)
        return leader


def _describe_group(workers: int, max_staleness: int | None) -> str:
    if max_staleness is None:
        return f"{workers} synchronous workers"
    return f"{workers} workers with max_staleness={max_staleness}"


def _name_ranks(ranks: set[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"the worker of rank {listed}" if len(ranks) == 1 else f"the workers of ranks {listed}"
