"""Answers a request to empty a host. `ps.coordinator.repair` does the work."""

from typing import TypedDict

from ps.coordinator.provisioner import Host, Provisioner
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.state_file import StateFile
from ps.errors import ConflictError, NotFoundError, UnavailableError
from ps.protocol.clock import Clock
from ps.protocol.copies import CopyId
from ps.protocol.messages import Wait
from ps.protocol.v1.ps_pb2 import DrainHost
from ps.settings import Settings

_POLL_SECONDS = 0.05


class DrainResult(TypedDict):
    """What `Client.drain` returns."""

    node: str
    short: list[int]  # These shards have fewer copies than they should.


class Drainer:
    """Marks hosts as drained, and watches them empty. Any thread may use it."""

    def __init__(
        self,
        settings: Settings,
        state_file: StateFile,
        registry: ShardRegistry,
        provisioner: Provisioner,
        clock: Clock,
    ) -> None:
        self._settings, self._state_file, self._registry = settings, state_file, registry
        self._provisioner, self._clock = provisioner, clock

    def drain(self, request: DrainHost, seconds: float, progress: int) -> DrainResult:
        """Raises `Wait` if the host still has copies after so many seconds."""
        until, named = self._clock.monotonic() + seconds, self._find(request.node)
        ids = {host.id for host in named}
        self._state_file.change(
            lambda state: {"drained": self._drained(state.drained, ids, request)}
        )
        while not request.undo and (left := self._copies_on(ids)):
            if not ids <= {*self._state_file.state.drained}:
                raise ConflictError(f"the drain of {request.node} has been undone")
            if self._clock.monotonic() >= until:
                raise Wait(self._describe(left), progress + self._progress())
            self._clock.sleep(_POLL_SECONDS)
        state, wanted = self._state_file.state, self._settings.replicas
        shards = range(state.layout.shards)
        short = [index for index in shards if len(state.shard_record(index).members) < wanted]
        return DrainResult(node=named[0].address, short=short)

    def _find(self, node: str) -> list[Host]:
        """Ray may list a host twice for a while after it has rejoined."""
        hosts = self._provisioner.hosts()
        if not hosts:
            raise UnavailableError("the coordinator has yet to hear of its hosts")
        named = [host for host in hosts if node in (host.id, host.address)]
        named = named or [host for host in hosts if node == host.name]
        if not named:
            known = ", ".join(sorted({host.address for host in hosts})[:8])
            raise NotFoundError(f"the cluster has no node {node!r}; its nodes are {known}")
        if len(addresses := sorted({host.address for host in named})) > 1:
            raise ConflictError(f"{' and '.join(addresses)} are called {node!r}; give an address")
        return named

    def _drained(
        self, before: tuple[str, ...], ids: set[str], request: DrainHost
    ) -> tuple[str, ...]:
        hosts = self._provisioner.hosts()
        drained = {*before} & {host.id for host in hosts}
        if request.undo:
            return tuple(sorted(drained - ids))
        others = {host.address for host in hosts if host.usable and host.id not in drained | ids}
        if len(others) < self._settings.min_replicas and not ids <= drained:
            raise ConflictError(
                f"draining {request.node} would leave {len(others)} nodes for the shards, which "
                f"need {self._settings.min_replicas}; add a node first"
            )
        return tuple(sorted(drained | ids))

    def _copies(self) -> list[CopyId]:
        state = self._state_file.state
        shards = range(state.running_shards)
        return [CopyId(i, copy.number) for i in shards for copy in state.shard_record(i).copies]

    def _copies_on(self, ids: set[str]) -> list[CopyId]:
        """A coordinator that has just restarted does not know yet where a member runs."""
        hosts, state = self._registry.hosts, self._state_file.state
        return [
            id_
            for id_ in self._copies()
            if hosts.get(id_) in ids
            or (
                id_ not in hosts
                and any(c.number == id_.number for c in state.shard_record(id_.shard).members)
            )
        ]

    def _describe(self, left: list[CopyId]) -> str:
        failures = (
            f"{id_}: {why}" for id_ in self._copies() if (why := self._registry.failure(id_))
        )
        reason = next(failures, "their successors are catching up")
        return f"{len(left)} copies have yet to leave the node ({reason})"

    def _progress(self) -> int:
        reports = (self._registry.last_report(id_) for id_ in self._copies())
        return sum(last[0].progress for last in reports if last)
