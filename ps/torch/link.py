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
from ps.torch.fetch import Fetch, Need

Wanted = dict[str, Features | None]

_MOST_AHEAD = 16  # bounds the memory of prefetches that no forward pass claims


class Source(Protocol):
    """A client, or a saved model opened with `ps.load`.

    Given `Features`, its `pull_many` fills their `out` arrays in place and returns the first.
    """

    def parameters(self) -> Mapping[str, Any]: ...

    def pull_many(self, wanted: Any, /, *, source: Any = ...) -> Mapping[str, Any]: ...


@dataclass(eq=False)
class _Ahead:
    fetches: list[Fetch]
    pull: Future[Any] | None  # None if a step brings the rows.
    may_miss: int  # further pushes to its tables that it outlives
    sent: bool

    def serves(self, needs: Sequence[Need]) -> bool:
        same = self.sent and len(needs) == len(self.fetches)
        return same and all(map(Fetch.serves, self.fetches, needs))


class Link:
    def __init__(self, client: Source, source: str = "weights") -> None:
        self.client = client
        self.source = source
        self.missing: dict[str, Callable[[], None]] = {}  # tables to create when first read
        self.versions: dict[str, int] = {}  # of the dense parameters, as last pulled
        self._ahead: deque[_Ahead] = deque(maxlen=_MOST_AHEAD)
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model reads the same rows."""
        return type(self)(self.client, self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # neither a connection nor its token belongs in a file

    def fetch(self, needs: Sequence[Need]) -> list[Fetch]:
        """A finished fetch that serves each of the needs."""
        self._create_missing(needs)
        with self._lock:
            ahead = next((entry for entry in self._ahead if entry.serves(needs)), None)
            if ahead is not None:
                self._ahead.remove(ahead)
        if ahead is None:
            fetches = [Fetch(need) for need in needs]
            wanted = _wanted(fetches)
            reply = self.client.pull_many(wanted, source=self.source)
            if any(features and reply[n] is not features[0].out for n, features in wanted.items()):
                raise InvalidError(
                    f"{type(self.client).__name__}.pull_many changed the rows on their way: bind"
                    " the model to a client or to ps.load(path), and change the modules' outputs"
                )
            return fetches
        if ahead.pull is not None:
            ahead.pull.result()
        return ahead.fetches

    def prefetch(self, needs: Sequence[Need], *, with_step: bool) -> None:
        pull_async = getattr(self.client, "pull_async", None)
        if pull_async is None or self.source != "weights":
            return  # the forward pass reads the rows itself
        self._create_missing(needs)
        fetches = [Fetch(need) for need in needs]
        if with_step:
            entry = _Ahead(fetches, None, may_miss=0, sent=False)
        else:
            entry = _Ahead(fetches, pull_async(_wanted(fetches)), may_miss=1, sent=True)
        with self._lock:
            self._ahead.append(entry)

    def step(
        self, pushed: Collection[str], exchange: Callable[[Wanted], Mapping[str, Floats]]
    ) -> Mapping[str, Floats]:
        """Runs a step's one trip, which also brings the rows that were waiting for it."""
        with self._lock:
            waiting = [entry for entry in self._ahead if not entry.sent]
        reply = exchange(_wanted([fetch for entry in waiting for fetch in entry.fetches]))
        with self._lock:
            for entry in list(self._ahead):
                if entry in waiting:
                    entry.sent = True
                elif any(fetch.need.name in pushed for fetch in entry.fetches):
                    entry.may_miss -= 1
                    if entry.may_miss < 0:
                        self._ahead.remove(entry)
        return reply

    def _create_missing(self, needs: Sequence[Need]) -> None:
        for need in needs if self.missing else ():
            if (create := self.missing.get(need.name)) is not None:
                create()
                self.missing.pop(need.name, None)


def _wanted(fetches: Sequence[Fetch]) -> Wanted:
    """A table's features go last to first, as their gradients will, so a push finds its route."""
    tables: dict[str, Features] = {}
    for fetch in fetches:
        tables.setdefault(fetch.need.name, Features()).insert(0, fetch.feature)
    return {**tables}
