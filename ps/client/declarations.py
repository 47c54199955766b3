"""A client's changes to the catalog: creating, altering, dropping and restoring."""

import contextlib
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ps.arrays import NO_BYTES, Bytes, Floats, Ints
from ps.client import arguments, creating
from ps.client.call_queue import CallQueue
from ps.client.session import Session
from ps.errors import (
    ConflictError,
    Error,
    InvalidError,
    UnavailableError,
    WarmStartWarning,
)
from ps.kernels import wire
from ps.optim.data import to_json
from ps.protocol.altering import ALTERABLE, altered, check_same, differences, differs_in_rate_alone
from ps.protocol.catalog import Entry
from ps.protocol.messages import to_payload
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Alter, Drop, Inspect, Reply, Request, Restore
from ps.slices import as_choice, as_values

_STEPS_SECONDS = 3.0
ON_CONFLICT = ("error", "update", "reset")


class Declaration(NamedTuple):
    """A table or parameter to create, with its flat first value, if it has one."""

    spec: Spec
    # A function is called only if the name has to be created, and its result is not kept.
    values: Floats | Callable[[], Floats] | None = None
    ids: Ints | None = None  # A table's first value has a row for each of these.
    read_only: bool = False  # If the name exists, any settings will do, and none is altered.

    @classmethod
    def of_table(cls, name: str, dim: int, rows: Any = None, **settings: Any) -> "Declaration":
        """Takes the arguments of `Client.create_table`."""
        spec = Spec(name=name, is_table=True, shape=(dim,), **settings)
        if rows is None:
            return cls(spec)
        if not (isinstance(rows, tuple | list) and len(rows) == 2):
            raise InvalidError(f"rows of {name!r} must be a pair (ids, values)")
        part = arguments.rows(spec, *rows)
        return cls(spec, part.values, part.ids)._checked()

    @classmethod
    def of_parameter(cls, name: str, value: Any, optimizer: Any) -> "Declaration":
        first = as_values(value, name)
        spec = Spec(name=name, is_table=False, shape=first.shape, optimizer=optimizer)
        return cls(spec, first.reshape(-1))._checked()

    def first_values(self) -> Floats | None:
        return self.values() if callable(self.values) else self.values

    def differences(self, existing: Spec) -> list[str]:
        """Returns the keys of `Spec.declaration` in which `existing` is not what this asks for."""
        keys = differences(existing, self.spec)
        return [key for key in keys if key in ("kind", "shape") or not self.read_only]

    def _checked(self) -> "Declaration":
        values = self.first_values()
        if values is not None and wire.exceeds(values, wire.LARGEST[wire.FLOAT32]):
            raise InvalidError(
                f"the first value of {self.spec.name!r} has NaN or infinity "
                "(or too much for float32)"
            )
        return self


class CatalogClient:
    """Asks the coordinator to change the catalog, and keeps the client's declarations in step."""

    def __init__(self, session: Session, calls: CallQueue) -> None:
        self._session, self._directory, self._calls = session, session.directory, calls
        # If this is set, a name that is declared again at another rate takes that rate.
        self.follows_rates = False
        self._restore_hooks: list[weakref.WeakMethod[Callable[[], None]]] = []

    @property
    def entries(self) -> Mapping[str, Entry]:
        """The catalog as this client last saw it."""
        return self._directory.view.entries

    def create(self, declaration: Declaration) -> bool:
        """Makes sure that the name exists as declared. Returns whether it had to be created."""
        created = self._create_if_missing(declaration)
        if created and (values := declaration.first_values()) is not None:
            warn_if_wiped(declaration.spec, values, "its first value", stacklevel=4)
        self._adopt(declaration.spec, check=True)
        return created

    def declare(
        self, declarations: Sequence[Declaration], on_conflict: str, pull: Iterable[str] = ()
    ) -> dict[str, Floats]:
        """Creates several names, and leaves none of them behind if one is refused.

        With "update" or "reset", those that exist with other settings are altered, all at one step.
        Any number of workers may do this at once, and only the first has an effect. It returns the
        values of the parameters in `pull`. Altering comes last, because it cannot be undone.
        """
        reset = as_choice(on_conflict, "on_conflict", ON_CONFLICT) == "reset"
        self._calls.check()
        directory, session = self._directory, self._session
        directory.load(session.deadline())
        self._differences(declarations, on_conflict)
        created: dict[str, int] = {}
        try:
            for one in declarations:
                name = one.spec.name
                if name not in self.entries and self._create_if_missing(one):
                    created[name] = directory.look_up(name, session.deadline()).created
            directory.load(session.deadline())
            settings = self._differences(declarations, on_conflict)
            self.adopt(one.spec for one in declarations)
            values = {}
            if wanted := dict.fromkeys(pull):
                with self._calls:
                    values = session.read(wanted, session.deadline())
            self._warn_once(declarations, created, settings, reset)
            if settings:
                self._alter(settings, reset, only_different=True)
        except Exception as error:
            # After a timeout, other workers may be about to use what this one has created.
            if created and not isinstance(error, UnavailableError):
                with contextlib.suppress(Error):
                    drop = Drop(names=created, created=created, only_unused=True)
                    self._edit(Request(drop=drop), "They may still be dropped")
                    for name in created.keys() - self.entries.keys():
                        directory.declared.pop(name, None)
            raise
        return values

    def adopt(self, specs: Iterable[Spec]) -> None:
        """From now on the client means by these names whatever has them now."""
        for spec in specs:
            self._adopt(spec, check=False)

    def steps(self) -> dict[str, int]:
        """Returns each name's step count, or nothing unless the whole cluster answers soon."""
        message = self._directory.message(Request(inspect=Inspect()))
        try:
            self._calls.check()
            answer = self._directory.coordinator.attempt(message, _STEPS_SECONDS)
        except Error:
            return {}
        status = answer.json() if answer.reply.status == Reply.OK else None
        if not status or any(shard["state"] != "serving" for shard in status["shards"]):
            return {}
        return {name: about["step"] for name, about in status["parameters"].items()}

    def after_restore(self, method: Callable[[], None]) -> None:
        """Has a bound method called after each restore by this client, while its object lives."""
        self._restore_hooks = [*(h for h in self._restore_hooks if h()), weakref.WeakMethod(method)]

    def alter(self, name: Any, settings: Mapping[str, Any], reset_state: bool) -> None:
        self._calls.check()
        deadline = self._session.deadline()
        self._directory.load(deadline)
        old = arguments.entry_of(self._directory, name, deadline).spec
        spec = altered(old, settings, reset_state)
        self._alter({name: {key: getattr(spec, key) for key in settings}}, reset_state)
        if _starts_state(old, spec, reset_state):
            warn_if_wiped(spec, None, "the weights that it has now", stacklevel=4)

    def drop(self, names: list[str]) -> None:
        declared = self._directory.declared
        drop = Drop(names=names, created={n: declared[n] for n in names if n in declared})
        self._edit(Request(drop=drop), "They may still be dropped; parameters() will tell")
        for name in names:
            declared.pop(name, None)

    def restore(self, restore: Restore) -> list[str]:
        """Returns the names that it has brought back."""
        outcome = "The checkpoint may still be restored, as a whole; status() will tell"
        serial = self._edit(Request(restore=restore), outcome).restored
        entries = self._directory.view.entries
        names = [name for name, entry in entries.items() if serial and entry.restored == serial]
        self._directory.declared.update({name: entries[name].created for name in names})
        with may_still("The restore itself has taken effect"):
            self._call_restore_hooks()
        return names

    def follow_restore(self) -> None:
        """Does for a restore that another client has made what follows one of this client's."""
        self._calls.check()
        self._directory.load(self._session.deadline())
        self._call_restore_hooks()

    def _call_restore_hooks(self) -> None:
        for hook in self._restore_hooks:
            if method := hook():
                method()

    def _create_if_missing(self, declaration: Declaration) -> bool:
        self._calls.check()
        directory, spec, ids = self._directory, declaration.spec, declaration.ids
        # What is known may have been dropped, and what is not may exist and need no value sent.
        if spec.name in directory.view.entries or declaration.values is not None:
            directory.load(self._session.deadline())
        if spec.name in directory.view.entries:
            return False
        values, version = declaration.first_values(), directory.view.layout.version
        try:
            with may_still(f"{spec.name!r} may still be created; repeating the call is safe"):
                return creating.create(directory, spec, values, ids, self._session.deadline())
        except ConflictError:  # Another worker was quicker. The caller compares the two.
            directory.load(self._session.deadline())
            if spec.name in directory.view.entries:
                return False
            if directory.view.layout.version == version:
                raise
        return self._create_if_missing(declaration)  # The client had not heard of a drop.

    def _adopt(self, spec: Spec, *, check: bool) -> None:
        entry = self._directory.look_up(spec.name, self._session.deadline())
        if check:
            check_same(entry.spec, spec)
        if self._directory.declared.setdefault(spec.name, entry.created) != entry.created:
            with self._calls:  # The calls that are queued mean the earlier one.
                self._directory.declared[spec.name] = entry.created

    def _differences(
        self, declarations: Sequence[Declaration], on_conflict: str
    ) -> dict[str, dict[str, Any]]:
        """Returns the settings to alter for each name, or raises if that would not do."""
        pairs, entries = [], self.entries
        for one in declarations:
            if (entry := entries.get(one.spec.name)) and (keys := one.differences(entry.spec)):
                if not set(keys) <= set(ALTERABLE):
                    check_same(entry.spec, one.spec)
                pairs.append((entry.spec, one.spec))
        settings = {
            old.name: {key: getattr(new, key) for key in differences(old, new)}
            for old, new in pairs
        }
        if on_conflict == "reset":
            return settings
        remedy = 'on_conflict="reset", which starts the state of all that differ afresh'
        try:
            for old, _ in pairs:
                altered(old, settings[old.name], reset_state=False)
            if self.follows_rates:
                pairs = [(old, new) for old, new in pairs if not differs_in_rate_alone(old, new)]
            if on_conflict == "error" and pairs:
                remedy = 'on_conflict="update", which keeps the state'
                check_same(*pairs[0])
        except ConflictError as error:
            advice = f"In a PyTorch script, give ps.torch.Optimizer {remedy}"
            raise ConflictError(f"{error}. {advice}") from None
        return settings

    def _warn_once(
        self,
        declarations: Sequence[Declaration],
        created: Mapping[str, int],
        settings: Mapping[str, Any],
        reset_state: bool,
    ) -> None:
        """Gives one warning for all the names whose optimizer will discard their weights."""
        wiped = []
        for one in declarations:
            spec, name = one.spec, one.spec.name
            if not (spec.optimizer and spec.optimizer.rebuilds_weights):
                continue
            if name in settings:
                if _starts_state(self.entries[name].spec, spec, reset_state):
                    wiped.append(spec)
            elif name in created and (values := one.first_values()) is not None and values.any():
                wiped.append(spec)
        if wiped:
            others = f" (the same goes for {len(wiped) - 1} more)" if len(wiped) > 1 else ""
            warn_if_wiped(wiped[0], None, f"the weights that it starts from{others}", stacklevel=5)

    def _alter(
        self, settings: dict[str, dict[str, Any]], reset_state: bool, only_different: bool = False
    ) -> None:
        declared = self._directory.declared
        data = {
            name: own | ({"optimizer": to_json(own["optimizer"])} if own.get("optimizer") else {})
            for name, own in settings.items()
        }
        created = {name: declared[name] for name in settings}
        alter = Alter(reset_state=reset_state, created=created, only_different=only_different)
        outcome = "The change may still take effect; parameters() will tell"
        self._edit(Request(alter=alter), outcome, to_payload(data))

    def _edit(self, request: Request, outcome: str, payload: Bytes = NO_BYTES) -> Reply:
        """Runs a request in its turn among the client's calls, and then reads the new catalog."""
        getattr(request, str(request.WhichOneof("body"))).id = secrets.token_hex(8)
        directory, session = self._directory, self._session
        with self._calls:
            session.settle(session.deadline())
            with may_still(outcome):
                message = directory.message(request, payload)
                reply = directory.coordinator.call(message, session.deadline()).reply
            with may_still("The change itself has taken effect"):
                directory.load(session.deadline())
        return reply


def _starts_state(old: Spec, new: Spec, reset_state: bool) -> bool:
    """Says whether the new optimizer meets weights that do not follow from its own state."""
    return reset_state or old.state_optimizer != new.optimizer


def warn_if_wiped(spec: Spec, values: Floats | None, what: str, stacklevel: int) -> None:
    """Warns if the optimizer will not go on from weights that it has not made itself."""
    if spec.optimizer and spec.optimizer.rebuilds_weights and (values is None or values.any()):
        warnings.warn(
            f"the Ftrl of {spec.name!r} rebuilds each weight from its own state at the next push, "
            f"which does not keep {what}; ps.Ftrl(..., warm_start=True) does",
            WarmStartWarning,
            stacklevel=stacklevel,
        )


@contextlib.contextmanager
def may_still(outcome: str) -> Iterator[None]:
    """Adds `outcome` to a timeout's message.

    The coordinator goes on with its work when the client that asked for it has given up.
    """
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"{error}. {outcome}") from None
