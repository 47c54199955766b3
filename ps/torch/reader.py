"""Pulls rows for all the table modules of one bound model, and keeps the prefetched ones."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ps.arrays import Floats
from ps.bags import Features
from ps.errors import ConflictError, InvalidError, NotFoundError
from ps.protocol.catalog import Entry
from ps.torch.fetch import Fetch, RowRequest
from ps.torch.names import BoundNames

PullArguments = dict[str, Features | None]

_MAX_PREFETCHES = 16  # This bounds the memory of prefetches that no forward pass claims.


class ParameterProvider(Protocol):
    """What a model can be bound to: a client, or a saved model opened with `ps.load`.

    Given `Features`, its `pull_many` fills their `out` arrays in place and returns the first.
    """

    def parameters(self) -> Mapping[str, Any]: ...

    def pull_many(self, wanted: Any, /, *, source: Any = ...) -> Mapping[str, Any]: ...


@dataclass(eq=False)
class _Prefetch:
    """The rows of one `prefetch` call, which wait for the forward pass that uses them."""

    fetches: list[Fetch]
    pull: Future[Any] | None  # This is None if the rows come with a step's reply.
    stale_steps_left: int  # It is dropped after more than this many further pushes to its tables.
    sent: bool  # This is False while it waits for a step to bring its rows.
    entries: Mapping[str, Entry]  # The catalog as it was known when the rows were asked for.

    def serves(self, requests: Sequence[RowRequest]) -> bool:
        same = self.sent and len(requests) == len(self.fetches)
        return same and all(map(Fetch.serves, self.fetches, requests))


class RowReader:
    """The connection between one model's table modules and their client or saved model."""

    def __init__(self, client: ParameterProvider, source: str = "weights") -> None:
        self.client = client
        self.source = source
        self.names = BoundNames(client)
        # These functions create the tables that do not exist yet, when they are first read.
        self.missing: dict[str, Callable[[], object]] = {}
        # This has PyTorch's version counter of each dense parameter, as it was after the last pull.
        self.versions: dict[str, int] = {}
        # `_lock` guards this queue, and the fields of its entries.
        self._prefetches: deque[_Prefetch] = deque(maxlen=_MAX_PREFETCHES)
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> Self:
        """Lets a copy of a model read the same rows, with prefetches of its own."""
        copy = type(self)(self.client, self.source)
        copy.names.bound.update(self.names.bound)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        # It is pickled as None, because neither a connection nor its token belongs in a file.
        return type(None), ()

    def fetch(self, requests: Sequence[RowRequest]) -> list[Fetch]:
        """Returns a finished fetch for each request, from a matching prefetch or a new pull."""
        self._create_missing(requests)
        names = [request.name for request in requests]
        with self._checking(names):
            return self._fetch(requests, names)

    def _fetch(self, requests: Sequence[RowRequest], names: list[str]) -> list[Fetch]:
        with self._lock:
            prefetched = next((entry for entry in self._prefetches if entry.serves(requests)), None)
            if prefetched is not None:
                self._prefetches.remove(prefetched)
        if prefetched is None or self.names.changed_since(prefetched.entries, names):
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
        """Starts to pull the rows now or, `with_step`, leaves them for the next step to bring."""
        pull_async = getattr(self.client, "pull_async", None)
        if pull_async is None or self.source != "weights":
            return  # The forward pass will read the rows itself.
        self._create_missing(requests)
        fetches, entries = [Fetch(request) for request in requests], self.names.entries
        with self._checking([request.name for request in requests]):
            if with_step:
                entry = _Prefetch(fetches, None, stale_steps_left=0, sent=False, entries=entries)
            else:
                pull = pull_async(_pull_arguments(fetches))
                entry = _Prefetch(fetches, pull, stale_steps_left=1, sent=True, entries=entries)
        with self._lock:
            self._prefetches.append(entry)

    def step(
        self,
        pushed: Collection[str],
        pulled: Collection[str],
        exchange: Callable[[PullArguments], Mapping[str, Floats]],
    ) -> Mapping[str, Floats]:
        """Runs a step's round trip, which also brings the prefetches that were waiting for it.

        `exchange` pushes the gradients of the names in `pushed`, and pulls those in `pulled` and
        what it is given. Earlier prefetches that have now become too stale are dropped.
        """
        with self._lock:
            waiting = [entry for entry in self._prefetches if not entry.sent]
        wanted = _pull_arguments([fetch for entry in waiting for fetch in entry.fetches])
        entries = self.names.entries
        with self._checking([*pushed, *pulled, *wanted]):
            reply = exchange(wanted)
        with self._lock:
            for entry in list(self._prefetches):
                if entry in waiting:
                    entry.sent, entry.entries = True, entries
                elif any(fetch.request.name in pushed for fetch in entry.fetches):
                    entry.stale_steps_left -= 1
                    if entry.stale_steps_left < 0:
                        self._prefetches.remove(entry)
        return reply

    @contextlib.contextmanager
    def _checking(self, names: list[str]) -> Iterator[None]:
        """Refuses a name that is gone, also if the client finds that out only inside the block."""
        self.names.check(names)
        try:
            yield
        except (ConflictError, NotFoundError):
            self.names.check(names, refused=True)
            raise

    def _create_missing(self, requests: Sequence[RowRequest]) -> None:
        for request in requests if self.missing else ():
            if (create := self.missing.get(request.name)) is not None:
                create()
                self.names.note([request.name])
                self.missing.pop(request.name, None)


def _pull_arguments(fetches: Sequence[Fetch]) -> PullArguments:
    """Groups the fetches by table, as `pull_many` takes them.

    A table's features are listed from last to first, which is the order that autograd gives their
    gradients. The push can then reuse the routing of the pull.
    """
    tables: dict[str, Features] = {}
    for fetch in fetches:
        tables.setdefault(fetch.request.name, Features()).insert(0, fetch.feature)
    return {**tables}
