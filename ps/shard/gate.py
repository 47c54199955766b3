"""Lets a request at a shard's state only if it is meant for that shard as it is now."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

from ps.protocol.clock import Clock
from ps.protocol.dropped import check_names, plain_version
from ps.protocol.messages import Paused, Retry, Wait, hold_seconds
from ps.protocol.v1.ps_pb2 import Request
from ps.shard.compaction import Compactor
from ps.shard.phase import Phase
from ps.shard.requests import names_in
from ps.shard.writer import Writer

_RECHECK_SECONDS = 0.25  # A waiting request also has to notice timeouts, which wake nobody.
_STOPPED, _REMOVED = Phase.STOPPED, Phase.REMOVED

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")


class RequestGate:
    """Checks a request's addressee and map, and takes the locks for it. Any thread may use it.

    Other copies address this one by its epoch, and workers by the term in which it leads.
    """

    def __init__(
        self,
        cluster: str,
        writer: Writer,
        compactor: Compactor,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        """`wake` rouses the thread that does the shard's background work."""
        self._writer, self._compactor, self._clock, self._wake = writer, compactor, clock, wake
        self._state, self._parameters = writer.state, writer.state.parameters
        self._as_copy = cluster, self._parameters.context.shard, self._state.epoch
        self._as_primary: tuple[str, int, int] | None = None

    def lead(self, term: int | None) -> None:
        """Lets in the workers that know this term or, with None, no workers."""
        self._as_primary = None if term is None else (*self._as_copy[:2], term)

    def check_addressee(self, request: Request) -> None:
        if self._state.phase is _STOPPED:
            raise Retry("this shard has stopped")
        expected = self._as_copy if request.term else self._as_primary
        if (request.cluster, request.shard, request.epoch) != expected:
            raise Retry("another shard, a backup or a later incarnation has this address")

    def check_map(self, request: Request) -> None:
        version, known = self._parameters.context.layout.version, request.map_version
        if known != version or self._state.phase is _REMOVED:
            if not (request.revision or request.namespace):
                check_names(names_in(request), self._state.dropped, known)
            if plain_version(known) != version or self._state.phase is _REMOVED:
                raise Retry("the cluster has been scaled or changed")

    def locked(
        self,
        request: Request,
        started: float,
        serve: Callable[[*_Arguments], _T],
        *arguments: *_Arguments,
    ) -> _T:
        """Calls `serve` under the writer's lock, and again for a while if it has to wait."""
        writer = self._writer
        with writer.lock:
            while True:
                writer.stand_back()
                self.check_addressee(request)
                records = writer.records
                try:
                    result = serve(*arguments)
                    break
                except (Wait, Paused):
                    left = started + hold_seconds(request) - self._clock.monotonic()
                    if left <= 0:
                        raise
                    writer.lock.wait(min(left, _RECHECK_SECONDS))
            # Every answer needs a living owner, even that to a duplicate. Logging checks it too.
            if writer.records == records:
                writer.log.check_owner()
            self.wake_if_due()
        return result

    def wake_if_due(self) -> None:
        """Starts the background work that a write has caused. It runs under the writer's lock."""
        if self._compactor.due() or self._parameters.has_leftovers:
            self._wake()

    @contextmanager
    def reading(self, request: Request) -> Iterator[None]:
        """Keeps writers out."""
        with self._writer.state_lock.reading():
            self.check_addressee(request)
            self.check_map(request)
            yield
