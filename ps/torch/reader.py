"""What a bound model's modules share: where rows come from, and the rows fetched ahead."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ps.arrays import Floats
from ps.bags import Features
from ps.errors import InvalidError
from ps.torch.fetch import Fetch, RowRequest

PullArguments = dict[str, Features | None]

_MAX_PREFETCHES = 16  # bounds the memory of prefetches that no forward pass claims


class ParameterProvider(Protocol):
    """A client, or a saved model opened with `ps.load`.

    Given `Features`, its `pull_many` fills their `out` arrays in place and returns the first.
    """

    def parameters(self) -> Mapping[str, Any]: ...

    def pull_many(self, wanted: Any, /, *, source: Any = ...) -> Mapping[str, Any]: ...


@dataclass(eq=False)
class _Prefetch:
    fetches: list[Fetch]
    pull: Future[Any] | None  # None if a step brings the rows.
    stale_steps_left: int  # further pushes to its tables that it outlives
    sent: bool

    def serves(self, requests: Sequence[RowRequest]) -> bool:
        same = self.sent and len(requests) == len(self.fetches)
        return same and all(map(Fetch.serves, self.fetches, requests))


class RowReader:
    def __init__(self, client: ParameterProvider, source: str = "weights") -> None:
        self.client = client
        self.source = source
        self.missing: dict[str, Callable[[], None]] = {}  # tables to create when first read
        self.versions: dict[str, int] = {}  # of the dense parameters, as last pulled
        self._prefetches: deque[_Prefetch] = deque(maxlen=_MAX_PREFETCHES)
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model reads the same rows."""
        return type(self)(self.client, self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # neither a connection nor its token belongs in a file

    def fetch(self, requests: Sequence[RowRequest]) -> list[Fetch]:
        """A finished fetch that serves each of the needs."""
        self._create_missing(requests)
        with self._lock:
            prefetched = next((entry for entry in self._prefetches if entry.serves(requests)), None)
            if prefetched is not None:
                self._prefetches.remove(prefetched)
        if prefetched is None:
            fetches = [Fetch(request) for request in requests]
            wanted = _pull_arguments(fetches)
            reply = self.client.pull_many(wanted, source=self.source)
            if any(features and reply[n] is not features[0].out for n, features in wanted.items()):
                raise InvalidError(
                    f"{type(self.client).__name__}.pull_many changed the rows on their way: bind"
                    " the model to a client or to ps.load(path), and change the modules' outputs"
                )
            return fetches
        if prefetched.pull is not None:
            prefetched.pull.result()
        return prefetched.fetches

    def prefetch(self, requests: Sequence[RowRequest], *, with_step: bool) -> None:
        pull_async = getattr(self.client, "pull_async", None)
        if pull_async is None or self.source != "weights":
            return  # the forward pass reads the rows itself
        self._create_missing(requests)
        fetches = [Fetch(request) for request in requests]
        if with_step:
            entry = _Prefetch(fetches, None, stale_steps_left=0, sent=False)
        else:
            entry = _Prefetch(
                fetches, pull_async(_pull_arguments(fetches)), stale_steps_left=1, sent=True
            )
        with self._lock:
            self._prefetches.append(entry)

    def step(
        self, pushed: Collection[str], exchange: Callable[[PullArguments], Mapping[str, Floats]]
    ) -> Mapping[str, Floats]:
        """Runs a step's one trip, which also brings the rows that were waiting for it."""
        with self._lock:
            waiting = [entry for entry in self._prefetches if not entry.sent]
        reply = exchange(_pull_arguments([fetch for entry in waiting for fetch in entry.fetches]))
        with self._lock:
            for entry in list(self._prefetches):
                if entry in waiting:
                    entry.sent = True
                elif any(fetch.request.name in pushed for fetch in entry.fetches):
                    entry.stale_steps_left -= 1
                    if entry.stale_steps_left < 0:
                        self._prefetches.remove(entry)
        return reply

    def _create_missing(self, requests: Sequence[RowRequest]) -> None:
        for request in requests if self.missing else ():
            if (create := self.missing.get(request.name)) is not None:
                create()
                self.missing.pop(request.name, None)


def _pull_arguments(fetches: Sequence[Fetch]) -> PullArguments:
    """A table's features go last to first, as their gradients will, so a push finds its route."""
    tables: dict[str, Features] = {}
    for fetch in fetches:
        tables.setdefault(fetch.request.name, Features()).insert(0, fetch.feature)
    return {**tables}
