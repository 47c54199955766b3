"""The public client, which checks each call's arguments and runs the calls in order."""

import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from types import EllipsisType
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ps import limits
from ps.arrays import NO_INTS, Floats
from ps.bags import BagGradient, Bags, Features
from ps.client import arguments
from ps.client.call_queue import CallQueue
from ps.client.checkpoints import CheckpointClient, Path
from ps.client.declarations import CatalogClient, Declaration, may_still, warn_if_wiped
from ps.client.session import Session
from ps.errors import InvalidError
from ps.kernels.backend import WEIGHTS
from ps.optim import Optimizer
from ps.optim.initializers import Initializer
from ps.protocol.catalog import Entry
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer
from ps.protocol.namespaces import DEFAULT
from ps.protocol.scans import ScanBatch, ScanPlan
from ps.protocol.spec import DEFAULT_COUNTERS, DEFAULT_INIT, SOURCES
from ps.protocol.v1.ps_pb2 import DrainHost, Erase, Inspect, Request, Scale
from ps.slices import GradientSlice, as_choice, as_flag, as_ids, as_integer

Gradients: TypeAlias = Mapping[str, ArrayLike | GradientSlice | BagGradient]
Wanted: TypeAlias = Mapping[str, ArrayLike | Bags | Features | None]
Rates: TypeAlias = Mapping[str, float] | None


class Client:
    """A worker's connection to a cluster, made by `ps.connect`.

    Calls take effect in the order in which they are made, from however many threads; `status`,
    `parameters` and `scale` wait for no others. An array that a pull returns is the caller's own,
    and nothing that is passed in is kept.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._directory = session, session.directory
        self._calls = CallQueue()
        self._catalog = CatalogClient(session, self._calls)
        self._checkpoints = CheckpointClient(session, self._calls, self._catalog)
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

    @property
    def namespace(self) -> str:
        return self._directory.namespace or DEFAULT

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
        declaration = Declaration.of_table(
            name,
            dim,
            rows,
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
        self._catalog.create(declaration)

    def create_parameter(self, name: str, value: ArrayLike, *, optimizer: Optimizer | None) -> None:
        """Make a parameter with the shape of `value`, unless it exists: the first value wins."""
        self._catalog.create(Declaration.of_parameter(name, value, optimizer))

    def alter(
        self,
        name: str,
        *,
        optimizer: Optimizer | EllipsisType | None = ...,
        min_count: int | EllipsisType = ...,
        max_age: int | EllipsisType | None = ...,
        max_rows: int | EllipsisType | None = ...,
        evict: str | EllipsisType = ...,
        counters: int | EllipsisType = ...,
        reset_state: bool = False,
    ) -> None:
        """Change the given settings of a table or parameter, at one step on all shards.

        The weights stay, and so does state that means the same to the new optimizer. One that needs
        other state takes `reset_state=True`, which starts it as if it were new. `optimizer=None`
        freezes the name, and keeps its state for a later optimizer.
        """
        given = {
            "optimizer": optimizer,
            "min_count": min_count,
            "max_age": max_age,
            "max_rows": max_rows,
            "evict": evict,
            "counters": counters,
        }
        settings = {key: value for key, value in given.items() if value is not ...}
        self._catalog.alter(name, settings, as_flag(reset_state, "reset_state"))

    def drop(self, name: str, *names: str) -> None:
        """Remove tables or parameters, all or none, and free their memory and their names.

        Other clients that have used such a name get an error until they declare it again.
        """
        self._catalog.drop(arguments.as_names([name, *names]))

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
                if source not in self._directory.entry(name, deadline).spec.averages:
                    self._latest(name, deadline).spec.column_of(source)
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

    def assign(
        self, name: str, ids: ArrayLike | None, values: ArrayLike, *, reset_state: bool = False
    ) -> None:
        """Overwrite rows, or with `ids=None` a whole parameter.

        Their optimizer state and averages stay as they are, or with `reset_state` start afresh.
        """
        with self._calls:
            deadline = self._session.deadline()
            push = arguments.assignment(self._directory, name, ids, values, reset_state, deadline)
            spec, assigned = push.entries[name].spec, push.parts[0].values
            self._session.push(push, None, deadline)
        warn_if_wiped(spec, assigned, "the assigned values", stacklevel=3)

    def delete(self, name: str, ids: ArrayLike) -> None:
        """Remove a table's rows with their state and averages, so that they read as initial rows.

        Ids that have no row are passed over. The files hold the rows until `erase`.
        """
        with self._calls:
            deadline = self._session.deadline()
            self._session.push(
                arguments.deletion(self._directory, name, ids, deadline), None, deadline
            )

    def contains(self, name: str, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a stored row in a table, in the shape of `ids`."""
        with self._calls:
            entry = arguments.entry_of(self._directory, name, self._session.deadline())
            entry.spec.check_table("contains")
            return self._session.rows.contains(entry, as_ids(ids, name))

    def scan(
        self,
        name: str,
        *,
        state: bool = False,
        source: str = "weights",
        batch_rows: int | None = None,
    ) -> Iterator[ScanBatch]:
        """Stream a table's stored rows in batches of `(ids, rows)`, in no particular order.

        With `state`, a batch is `(ids, rows, state)`, with the symbols of `Client.state` as keys.
        A batch has about 4 MB, or at most `batch_rows` rows. Training and scaling may go on: a row
        that exists throughout comes exactly once, as it is when its batch is read.
        """
        with self._calls:
            entry = self._latest(name, self._session.deadline())
        batches = self._session.rows.scan(entry, ScanPlan(entry.spec, state, source, batch_rows))

        def in_turn() -> Iterator[ScanBatch]:
            while True:
                with self._calls:
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

        return in_turn()

    def state(self, name: str, ids: ArrayLike | None = None) -> dict[str, Any]:
        """The step count as "step", and the optimizer's state under the symbols of its formula.

        For a table, state that is kept per row is included only if `ids` are given.
        """
        with self._calls:
            deadline, pull = self._session.deadline(), self._session.pull_column
            arguments.entry_of(self._directory, name, deadline)
            rows = None if ids is None else as_ids(ids, name)
            _, progress = pull(name, NO_INTS, WEIGHTS)
            spec = self._directory.entry(name, deadline).spec  # The pull has noticed any `alter`.
            state: dict[str, Any] = {"step": progress.step}
            if (optimizer := spec.state_optimizer) and (rows is not None or not spec.is_table):
                sparse = spec.is_table or progress.sparse or bool(optimizer.refusal(False))
                for symbol, column in optimizer.symbols(sparse).items():
                    state[symbol] = pull(name, rows, column)[0]
            if progress.HasField("sum"):
                state["S"] = progress.sum
            return state

    def parameters(self) -> dict[str, dict[str, Any]]:
        """How each table and parameter of the namespace is declared, as JSON data."""
        self._calls.check()
        self._directory.load(self._session.deadline())
        return {
            name: entry.spec.declaration() for name, entry in self._directory.view.entries.items()
        }

    def save(
        self, path: Path, *, base: Path | None = None, names: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Write a checkpoint to a folder or an fsspec URL. Other workers can go on training.

        It has all of the namespace, or only these `names`. With `base`, an earlier checkpoint, only
        what has changed since is written. Returns the checkpoint's "path", and the "bytes" and
        table "rows" that were written.
        """
        return self._checkpoints.save(path, base, names)

    def restore(
        self,
        path: Path,
        *,
        names: Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Bring back a checkpoint's tables and parameters, with their settings, state and steps.

        It takes all of them, or only these `names`, and leaves the cluster's others as they are.
        `rename` gives some another name. Training goes on while they load, and then all are put in
        place at one step; after an error, none is. Returns their names in the cluster.
        """
        return self._checkpoints.restore(path, names, rename)

    def erase(self) -> dict[str, Any]:
        """Rewrite the state folder, so that no file holds what has been deleted or dropped.

        It covers all namespaces, and replaces the periodic checkpoints in that folder by new ones.
        Other checkpoints keep what they have; "checkpoints" lists those that are in the folder.
        """
        with self._calls:
            self._session.settle(self._session.deadline())
        with may_still("Deleted rows may still be in the files; repeating the call is safe"):
            erased = dict(self._ask(Request(erase=Erase(id=secrets.token_hex(8)))).json())
        with self._calls:  # Until now, a host that lost power could have lost a deletion.
            self._session.audit(self._session.deadline())
        return erased

    def scale(self, shards: int) -> None:
        """Change the number of shards. Training goes on meanwhile, but for a short pause."""
        count = as_integer(shards, "shards", 1, limits.SHARDS)
        with may_still(f"The cluster may still be scaled to {count} shards; status() will tell"):
            self._ask(Request(scale=Scale(id=secrets.token_hex(8), shards=count)))
        self._directory.refresh(self._session.deadline())

    def drain(self, node: str, *, undo: bool = False) -> dict[str, Any]:
        """Move every copy of a shard off a node, while training goes on, and keep new ones away.

        `node` is its address, host name or id. With `undo` it may take copies again. Returns its
        address as "node", and as "short" the shards that no other node could give another copy.
        """
        if not isinstance(node, str) or not node.isprintable() or not 0 < len(node) < 256:
            raise InvalidError(f"node must be a node's address, host name or id, not {node!r}")
        with may_still(f"The cluster goes on draining {node}; status() will tell"):
            return dict(self._ask(Request(drain=DrainHost(node=node, undo=bool(undo)))).json())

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

    def _latest(self, name: str, deadline: Deadline) -> Entry:
        """Returns a name's entry for a call that depends on its optimizer, which others may alter.

        It asks a shard, which sends the client to the coordinator only if there has been an edit.
        """
        arguments.entry_of(self._directory, name, deadline)
        self._session.pull_column(name, NO_INTS, WEIGHTS)
        return self._directory.entry(name, deadline)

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
        message = self._directory.message(request)
        return self._directory.coordinator.call(message, self._session.deadline())
