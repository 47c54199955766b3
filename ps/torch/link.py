"""What a bound model's modules share: where rows come from, and the rows fetched ahead."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ps.arrays import Floats, Ints

Lookups = Sequence[tuple[str, Ints]]  # a table's name and flat ids; a name may come again
Wanted = dict[str, Ints | None]

_MOST_AHEAD = 16  # bounds the memory of prefetches that no forward pass claims


class Source(Protocol):
    """A client, or a saved model opened with `ps.load`."""

    def parameters(self) -> Mapping[str, Any]: ...

    def pull_many(self, wanted: Any, /, *, source: Any = ...) -> Mapping[str, Any]: ...


@dataclass(eq=False)
class _Ahead:
    lookups: Lookups
    rows: Callable[[], list[Floats]] | None  # None while it waits for the next step
    may_miss: int  # further pushes to its tables that it outlives

    def serves(self, lookups: Lookups) -> bool:
        return len(lookups) == len(self.lookups) and all(
            name == own_name and np.array_equal(ids, own_ids)
            for (name, ids), (own_name, own_ids) in zip(lookups, self.lookups, strict=True)
        )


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

    def fetch(self, lookups: Lookups) -> list[Floats]:
        self._create_missing(lookups)
        with self._lock:
            ahead = next((e for e in self._ahead if e.rows and e.serves(lookups)), None)
            if ahead is not None:
                self._ahead.remove(ahead)
        if ahead is not None and ahead.rows is not None:
            return ahead.rows()
        return _split(lookups, self.client.pull_many(_merged(lookups), source=self.source))

    def prefetch(self, lookups: Lookups, *, with_step: bool) -> None:
        pull_async = getattr(self.client, "pull_async", None)
        if pull_async is None or self.source != "weights":
            return  # the forward pass reads the rows itself
        self._create_missing(lookups)
        if with_step:
            entry = _Ahead(lookups, None, may_miss=0)
        else:
            future: Future[Mapping[str, Floats]] = pull_async(_merged(lookups))
            entry = _Ahead(lookups, lambda: _split(lookups, future.result()), may_miss=1)
        with self._lock:
            self._ahead.append(entry)

    def step(
        self, pushed: Collection[str], exchange: Callable[[Wanted], Mapping[str, Floats]]
    ) -> Mapping[str, Floats]:
        """Runs a step's one trip, which also brings the rows that were waiting for it."""
        with self._lock:
            waiting = [entry for entry in self._ahead if entry.rows is None]
        lookups = [lookup for entry in waiting for lookup in entry.lookups]
        reply = exchange(_merged(lookups))
        rows = iter(_split(lookups, reply))
        with self._lock:
            for entry in list(self._ahead):
                if entry in waiting:
                    entry.rows = [next(rows) for _ in entry.lookups].copy
                elif any(name in pushed for name, _ in entry.lookups):
                    entry.may_miss -= 1
                    if entry.may_miss < 0:
                        self._ahead.remove(entry)
        return reply

    def _create_missing(self, lookups: Lookups) -> None:
        for name, _ in lookups:
            if (create := self.missing.get(name)) is not None:
                create()
                self.missing.pop(name, None)


def _merged(lookups: Lookups) -> Wanted:
    parts: dict[str, list[Ints]] = {}
    for name, ids in lookups:
        parts.setdefault(name, []).append(ids)
    return {name: ids[0] if len(ids) == 1 else np.concatenate(ids) for name, ids in parts.items()}


def _split(lookups: Lookups, reply: Mapping[str, Floats]) -> list[Floats]:
    taken: dict[str, int] = {}
    rows = []
    for name, ids in lookups:
        start = taken.get(name, 0)
        taken[name] = start + len(ids)
        rows.append(reply[name][start : taken[name]])
    return rows
