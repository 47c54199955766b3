"""The public client, which checks each call's arguments and runs the calls in order."""

import contextlib
import os
import secrets
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ps import limits
from ps.arrays import NO_INTS, Floats
from ps.bags import BagGradient, Bags, Features
from ps.client import arguments, creating
from ps.client.call_queue import CallQueue
from ps.client.session import Session
from ps.errors import InvalidError, UnavailableError
from ps.kernels import wire
from ps.kernels.backend import WEIGHTS
from ps.optim import Optimizer
from ps.optim.initializers import Initializer
from ps.protocol.messages import Answer, Message
from ps.protocol.spec import DEFAULT_COUNTERS, DEFAULT_INIT, SOURCES, Spec
from ps.protocol.v1.ps_pb2 import Inspect, Request, Save, Scale
from ps.slices import GradientSlice, as_choice, as_ids, as_integer, as_values
from ps.storage.fs.paths import absolute, as_path

Gradients: TypeAlias = Mapping[str, ArrayLike | GradientSlice | BagGradient]
Wanted: TypeAlias = Mapping[str, ArrayLike | Bags | Features | None]
Rates: TypeAlias = Mapping[str, float] | None
Path: TypeAlias = str | os.PathLike[str]


class Client:
    """A worker's connection to a cluster, made by `ps.connect`.

    Calls take effect in the order in which they are made, from however many threads; `status`,
    `parameters` and `scale` wait for no others. An array that a pull returns is the caller's own,
    and nothing that is passed in is kept.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._directory = session, session.directory
        self._calls = CallQueue()
        # A script that ends without closing must not keep its group waiting.
        self._close = weakref.finalize(self, self._calls.close, session.close)

    @property
    def mode(self) -> str:
        return self._session.options.mode

    @property
    def rank(self) -> int:
        return self._session.options.rank

    @property
    def workers(self) -> int:
        return self._session.options.workers

    def create_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer | None,
        init: Initializer = DEFAULT_INIT,
        seed: int = 0,
        dtype: str = "float32",
        rows: tuple[ArrayLike, ArrayLike] | None = None,
        min_count: int = 1,
        max_age: int | None = None,
        max_rows: int | None = None,
        evict: str = "lru",
        counters: int = DEFAULT_COUNTERS,
    ) -> None:
        """Make a table with a row of `dim` values for every int64 id, unless it exists.

        optimizer: None freezes it.
        init, seed: an id that was never pushed reads as a function of these, `name` and the id.
        dtype: "bfloat16" halves the weights' memory, and rounds updates stochastically.
        rows: (ids, values) to start with. Only the first creator's count.
        min_count: an id gets a row with the `min_count`-th push that has it.
        counters: the bytes, over all shards, in which ids that have no row yet are counted.
        max_age: evict a row that this many steps in a row have not updated.
        max_rows, evict: beyond so many rows, evict the least recently ("lru") or least often
            ("lfu") updated.
        """
        spec = Spec(
            name=name,
            is_table=True,
            shape=(dim,),
            optimizer=optimizer,
            init=init,
            seed=seed,
            dtype=dtype,
            min_count=min_count,
            max_age=max_age,
            max_rows=max_rows,
            evict=evict,
            counters=counters,
        )
        if rows is None:
            self._create(spec, None, None)
        elif isinstance(rows, tuple | list) and len(rows) == 2:
            part = arguments.rows(spec, *rows)
            self._create(spec, part.values, part.ids)
        else:
            raise InvalidError(f"rows of {name!r} must be a pair (ids, values)")

    def create_parameter(self, name: str, value: ArrayLike, *, optimizer: Optimizer | None) -> None:
        """Make a parameter with the shape of `value`, unless it exists: the first value wins."""
        first = as_values(value, name)
        spec = Spec(name=name, is_table=False, shape=first.shape, optimizer=optimizer)
        self._create(spec, first.reshape(-1), None)

    def pull(
        self, name: str, ids: ArrayLike | Bags | None = None, *, source: str = "weights"
    ) -> Floats:
        """A row for each id, in the shape of `ids`, or with no ids a whole parameter.

        `Bags` give a pooled row for each bag.
        `source` may be "ema" or "teacher", if the optimizer keeps that average.
        """
        if not isinstance(name, str):
            raise InvalidError(f"pull takes one name, not {type(name).__name__}; see pull_many")
        return self.pull_many({name: ids}, source=source)[name]

    def pull_many(self, wanted: Wanted, *, source: str = "weights") -> dict[str, Floats]:
        """`pull` for several names, in one request per shard."""
        with self._calls:
            deadline = self._session.deadline()
            checked = arguments.wanted(self._directory, wanted, deadline)
            if source == "weights":
                return self._session.pull(checked, deadline)
            as_choice(source, "source", SOURCES)  # It is checked even if no name is wanted.
            for name in checked:
                self._directory.entry(name, deadline).spec.column_of(source)
            return {n: self._session.pull_column(n, ids, source)[0] for n, ids in checked.items()}

    def push(self, gradients: Gradients, *, lr: Rates = None) -> None:
        """Apply one step to each name, and return once every shard has acknowledged it.

        A gradient is an array of the parameter's shape, a `GradientSlice` or a `BagGradient`. `lr`
        replaces the optimizers' base rates for this push. In sync mode this waits for the round.
        """
        with self._calls:
            deadline = self._session.deadline()
            push = arguments.gradients(self._directory, gradients, lr, deadline)
            self._session.push(push, None, deadline)

    def push_pull(
        self, gradients: Gradients, wanted: Wanted, *, lr: Rates = None
    ) -> dict[str, Floats]:
        """`push` and then `pull_many`, in one round trip."""
        with self._calls:
            deadline = self._session.deadline()
            push = arguments.gradients(self._directory, gradients, lr, deadline)
            checked = arguments.wanted(self._directory, wanted, deadline)
            return self._session.push(push, checked, deadline)

    def pull_async(self, wanted: Wanted) -> Future[dict[str, Floats]]:
        """`pull_many` in the background. It sees every push made before it, and none after."""
        return self._submit(None, wanted, None)

    def push_async(self, gradients: Gradients, *, lr: Rates = None) -> Future[None]:
        """`push` in the background, of a copy. It is acknowledged once `result()` returns."""
        return self._submit(gradients, None, lr)

    def push_pull_async(
        self, gradients: Gradients, wanted: Wanted, *, lr: Rates = None
    ) -> Future[dict[str, Floats]]:
        """`push_pull` in the background, of a copy."""
        return self._submit(gradients, wanted, lr)

    def assign(self, name: str, ids: ArrayLike | None, values: ArrayLike) -> None:
        """Overwrite rows, or with `ids=None` a whole parameter. Optimizer state stays as it is."""
        with self._calls:
            deadline = self._session.deadline()
            spec = arguments.spec_of(self._directory, name, deadline)
            self._session.push(arguments.assignment(spec, ids, values), None, deadline)

    def state(self, name: str, ids: ArrayLike | None = None) -> dict[str, Any]:
        """The step count as "step", and the optimizer's state under the symbols of its formula.

        For a table, state that is kept per row is included only if `ids` are given.
        """
        with self._calls:
            deadline, pull = self._session.deadline(), self._session.pull_column
            spec = arguments.spec_of(self._directory, name, deadline)
            rows = None if ids is None else as_ids(ids, name)
            _, progress = pull(name, NO_INTS, WEIGHTS)
            state: dict[str, Any] = {"step": progress.step}
            if spec.optimizer and (rows is not None or not spec.is_table):
                sparse = spec.is_table or progress.sparse or bool(spec.optimizer.refusal(False))
                for symbol, column in spec.optimizer.symbols(sparse).items():
                    state[symbol] = pull(name, rows, column)[0]
            if progress.HasField("sum"):
                state["S"] = progress.sum
            return state

    def parameters(self) -> dict[str, dict[str, Any]]:
        """How each table and parameter was declared, as JSON data."""
        self._calls.check()
        self._directory.load(self._session.deadline())
        return {name: entry.spec.to_json() for name, entry in self._directory.view.entries.items()}

    def save(self, path: Path, *, base: Path | None = None) -> dict[str, Any]:
        """Write a checkpoint to a folder or an fsspec URL. Other workers can go on training.

        With `base`, an earlier checkpoint, only what has changed since is written. Returns the
        checkpoint's "path", and the "bytes" and table "rows" that were written.
        """
        with self._calls:
            self._session.settle(self._session.deadline())
        save = Save(id=secrets.token_hex(8), path=self._path(path))
        if base is not None:
            save.base = self._path(base)
        with _may_still(f"The checkpoint may still be written to {save.path}, with later pushes"):
            saved = dict(self._ask(Request(save=save)).json())
        with self._calls:
            self._session.audit(self._session.deadline())
        return saved

    def scale(self, shards: int) -> None:
        """Change the number of shards. Workers pause meanwhile, and notice nothing else."""
        count = as_integer(shards, "shards", 1, limits.SHARDS)
        with _may_still(f"The cluster may still be scaled to {count} shards; status() will tell"):
            self._ask(Request(scale=Scale(id=secrets.token_hex(8), shards=count)))
        self._directory.refresh(self._session.deadline())

    def status(self) -> dict[str, Any]:
        """The cluster's condition and counters, as JSON data."""
        return dict(self._ask(Request(inspect=Inspect())).json())

    def close(self) -> None:
        """Finish what is under way, leave the group and disconnect."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InvalidError("a client cannot be copied or pickled; call ps.connect() where needed")

    def _create(self, spec: Spec, values: Floats | None, ids: Any) -> None:
        self._calls.check()
        if values is not None and wire.exceeds(values, wire.LARGEST[wire.FLOAT32]):
            raise InvalidError(
                f"the first value of {spec.name!r} has NaN or infinity (or too much for float32)"
            )
        if spec.name not in self._directory.view.entries and values is not None:
            self._directory.load(self._session.deadline())  # This may save sending the value.
        if spec.name not in self._directory.view.entries:
            with _may_still(f"{spec.name!r} may still be created; repeating the call is safe"):
                deadline = self._session.deadline()
                creating.create(self._directory.coordinator, spec, values, ids, deadline)
        self._directory.entry(spec.name, self._session.deadline()).spec.check_same(spec)

    def _submit(self, gradients: Gradients | None, wanted: Wanted | None, lr: Rates) -> Future[Any]:
        """Checks and copies the arguments now, and queues the push, the pull or both."""
        self._calls.check()
        deadline, push = self._session.deadline(), None
        if gradients is not None or wanted is None:
            push = arguments.gradients(self._directory, gradients, lr, deadline)
            push.parts = [part.copy() for part in push.parts]
        checked = arguments.wanted(self._directory, {} if wanted is None else wanted, deadline)
        checked = {
            n: ids.copy() if isinstance(ids, np.ndarray) else ids for n, ids in checked.items()
        }

        def call() -> dict[str, Floats] | None:
            session = self._session  # Using `self` keeps the client alive until the call is done.
            if push is None:
                return session.pull(checked, session.deadline())
            pulled = session.push(push, checked, session.deadline())
            return None if wanted is None else pulled

        return self._calls.submit(call)

    def _ask(self, request: Request) -> Answer:
        """Sends a request to the coordinator, without waiting for the client's other calls."""
        self._calls.check()
        message = Message(request.SerializeToString())
        return self._directory.coordinator.call(message, self._session.deadline())

    def _path(self, path: Path) -> str:
        """Makes a path absolute, unless the cluster has a checkpoint root to resolve it against."""
        text = as_path(path)
        return as_path(absolute(text)) if self._directory.any_path else text


@contextlib.contextmanager
def _may_still(outcome: str) -> Iterator[None]:
    """Adds `outcome` to a timeout's message.

    The coordinator goes on with its work when the client that asked for it has given up.
    """
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"{error}. {outcome}") from None
