"""Pulls rows for all the table modules of one bound model, and keeps the prefetched ones."""

import contextlib
import enum
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

from ps.arrays import Floats
from ps.bags import Features
from ps.errors import ConflictError, InvalidError, NotFoundError
from ps.protocol.catalog import Entry
from ps.storage.checkpoint.saved import SavedModel
from ps.torch.fetch import Fetch, RowRequest
from ps.torch.names import BoundNames, catalog_of
from ps.torch.recompute import KeptRows

PullArguments = dict[str, Features | None]

UNKNOWN_STEP = -1
_MAX_PREFETCHES = 16  # This bounds the memory of prefetches that no forward pass claims.


class Change(enum.Enum):
    """What a call of `load_state_dict` does to a model's dense layers."""

    NONE = enum.auto()
    IN_PLACE = enum.auto()  # The dict is the model's own, and has been filled with other values.
    OTHER = enum.auto()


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
        return self.sent and Fetch.all_serve(self.fetches, requests)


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
        # These checks run before the next lookup, and again until they no longer raise.
        self.doubts: dict[str, Callable[[], None]] = {}
        self.on_lookup: Callable[[], None] | None = None  # This runs before every lookup.
        self.before_lookup: Callable[[], None] | None = None  # So does this, for an optimizer.
        self.warned_of_load: object = None  # The last call of `load_state_dict` that has warned.
        self.load_change: tuple[object, Change] = None, Change.OTHER  # The last call, and its kind.
        self.just_restored = False  # Nothing has been pushed since a restore.
        self._kept = KeptRows()
        self._has_row: dict[tuple[str, int], bool] = {}
        self._pushes = [0]  # The steps that have trained its tables. Copies see the same list.
        self._copied_at: int | None = None  # In a copy, this is how many there had been.
        self._steps: tuple[object, dict[str, int]] = None, {}

    def __deepcopy__(self, memo: object) -> Self:
        """Lets a copy of a model read the same rows, with prefetches of its own."""
        copy = type(self)(self.client, self.source)
        copy.names.bound.update(self.names.bound)
        copy.doubts.update(self.doubts)
        copy._pushes = self._pushes
        copy._copied_at = self._pushes[0] if self._copied_at is None else self._copied_at
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        # It is pickled as None, because neither a connection nor its token belongs in a file.
        return type(None), ()

    def start_afresh(self) -> None:
        """Forgets what it knew of the model and the rows, because the two have just been bound."""
        self.doubts.clear()
        self._has_row.clear()
        self._kept.clear()
        if self._copied_at is not None:
            self._pushes, self._copied_at = [0], None

    def note_current(self) -> None:
        """Records that the model's layers belong to the rows as they are now."""
        if self._copied_at is not None:
            self._copied_at = self._pushes[0]

    def step_of(self, name: str, call: object) -> int:
        """Returns a table's step count, or `UNKNOWN_STEP`. It asks once for each `call` object."""
        if self._steps[0] is not call:
            catalog, client = catalog_of(self.client), self.client
            saved = client._steps() if isinstance(client, SavedModel) else {}
            self._steps = call, catalog.steps() if catalog else saved
        return self._steps[1].get(name, UNKNOWN_STEP)

    def warn_if_other_step(self, name: str, step: int, call: object) -> bool:
        """Warns if a table is known not to be at the layers' step, and returns whether it did."""
        if step == UNKNOWN_STEP or (now := self.step_of(name, call)) in (step, UNKNOWN_STEP):
            return False
        _warn_of_half(f"belong to step {step} of table {name!r}, but its rows are at step {now}")
        return True

    def warn_if_trained(self, name: str, call: object) -> bool:
        """Does the same for layers of an unknown step. After a restore they are taken to fit."""
        if self.just_restored or (now := self.step_of(name, call)) <= 0:
            return False
        _warn_of_half(f"are being replaced, but the rows of table {name!r} stay at step {now}")
        return True

    def has_row(self, name: str, id_: int) -> bool:
        """Says whether the id had a stored row when this was first asked after binding."""
        if (name, id_) not in self._has_row:
            self.create_missing([name])
            self._has_row[name, id_] = bool(self.client.contains(name, [id_])[0])  # type: ignore[attr-defined]
        return self._has_row[name, id_]

    def fetch(self, requests: Sequence[RowRequest]) -> list[Fetch]:
        """Returns a finished fetch for each request, from a matching prefetch or a new pull."""
        names = [request.name for request in requests]
        self.create_missing(names)
        if self.on_lookup:
            self.on_lookup()
        if self.before_lookup:
            self.before_lookup()
        if self.doubts or self._copied_at is not None:
            self._settle_doubts(names[0])
        with self._checking(names):
            pull = partial(self._fetch, requests, names)
            return self._kept.fetch(requests, pull)

    def _settle_doubts(self, name: str) -> None:
        for key, check in list(self.doubts.items()):
            check()
            self.doubts.pop(key, None)
        if self._copied_at not in (None, self._pushes[0]):
            self.start_afresh()
            warnings.warn(
                f"this copy of a model reads the live rows of {name!r}, which have been trained"
                " since it was made. To keep a model as it is, use ps.torch.save or materialize; to"
                " average one, give the optimizer ema= and bind the copy with source='ema'",
                RuntimeWarning,
                stacklevel=2,
            )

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
        self.create_missing(request.name for request in requests)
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
        self._kept.clear()
        self._pushes[0] += bool(pushed)
        self.just_restored = False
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

    def create_missing(self, names: Iterable[str]) -> None:
        for name in names if self.missing else ():
            if (create := self.missing.get(name)) is not None:
                create()
                self.names.note([name])
                self.missing.pop(name, None)


def _warn_of_half(what: str) -> None:
    warnings.warn(
        f"the model's dense layers {what}, because a state_dict holds no rows. Use ps.torch.save"
        " and ps.torch.load, or the integration in ps.torch.lightning or ps.torch.accelerate",
        RuntimeWarning,
        stacklevel=3,
    )


def _pull_arguments(fetches: Sequence[Fetch]) -> PullArguments:
    """Groups the fetches by table, as `pull_many` takes them.

    A table's features are listed from last to first, which is the order that autograd gives their
    gradients. The push can then reuse the routing of the pull.
    """
    tables: dict[str, Features] = {}
    for fetch in fetches:
        tables.setdefault(fetch.request.name, Features()).insert(0, fetch.feature)
    return {**tables}
