"""The PyTorch optimizer that sends a model's gradients to the servers, which apply them."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ps.arrays import Floats
from ps.bags import BagGradient
from ps.errors import InvalidError
from ps.optim import Optimizer as ServerOptimizer
from ps.slices import GradientSlice
from ps.torch.binding import attach, check_table, dense_of, load_dense, specs_of, tables_of
from ps.torch.declaring import declarations_of
from ps.torch.gradient import NO_SCALER, TableGradient, by_table, gradient_of
from ps.torch.memory import host_floats
from ps.torch.names import catalog_of
from ps.torch.selection import Key, assign_optimizers

if TYPE_CHECKING:
    from ps.client.client import Client

# `_live_lock` guards this set of all the optimizers in the process.
_live: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_live_lock = threading.Lock()


class Optimizer(torch.optim.Optimizer):
    """Creates a model's tables and dense parameters on the servers, and trains them there.

    Args:
        client: A client from `ps.connect`.
        model: Any module. Its dense parameters take the servers' values now and after each step.
        optimizer: The update rule, such as `ps.Adagrad(lr=0.05)`.
        overrides: Other rules for some parameters. A key is a table's name, a parameter's or
            module's dotted name, a glob over those, or the module or parameter itself. Where keys
            overlap, the one that selects less wins.
        dense: False leaves the dense parameters to a stock optimizer or DDP.
        parameters: If given, only these are trained. They are named like the keys of `overrides`.
        on_conflict: What to do with a name that exists with another rule or other options. "error"
            raises. "update" alters it and keeps its state, and "reset" alters it and starts its
            state afresh. Names that match are left alone, so every worker may pass the same.

    If it raises, it has changed neither the model nor the servers, except after a timeout.

    There is one entry in `param_groups` for each rule. The servers' rate applies, which
    `client.alter` can change, until a scheduler or the script sets the entry's "lr".
    """

    _pushes_tables = True  # The hook in `ps.torch.gradient` tells ours from stock ones by this.
    # This makes a GradScaler set `found_inf` on the optimizer, by which `step` detects and refuses
    # it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        client: "Client",
        model: nn.Module,
        optimizer: ServerOptimizer,
        overrides: Mapping[Any, ServerOptimizer] | None = None,
        dense: bool = True,
        parameters: Iterable[Key] | None = None,
        on_conflict: str = "error",
    ) -> None:
        if (catalog := catalog_of(client)) is None:
            raise InvalidError(
                f"training needs a client from ps.connect, not {type(client).__name__}"
            )
        rules = assign_optimizers(model, optimizer, overrides or {}, dense, parameters)
        tables = tables_of(model)
        self._client = client
        self._tables = [table for table in tables if table.handle in rules and not table.freeze]
        self._frozen = [table for table in tables if table.freeze]
        self._dense = {n: p for n, p in dense_of(model).items() if p in rules} if dense else {}
        declarations = declarations_of(tables, self._dense, rules)

        used = [r for r in [optimizer, *(overrides or {}).values()] if r in rules.values()]
        self._rules = [rule for index, rule in enumerate(used) if rule not in used[:index]]
        named = {table.name: table.handle for table in self._tables} | self._dense
        self._group = {name: self._rules.index(rules[p]) for name, p in named.items()}
        groups = [
            {"params": [p for p in rules if rules[p] == rule], "lr": rule.lr}
            for rule in self._rules
        ]
        super().__init__(groups, {"lr": optimizer.lr})
        self.register_load_state_dict_pre_hook(_warn_of_state)
        self._clashing_name: str | None = None
        self._scheduled: set[int] = set()  # The groups whose rate the script has taken over.
        self._overridden: dict[str, float] = {}  # The servers' rates that it has warned of.
        self._thread = threading.get_ident()  # The thread that trains the model.

        specs = specs_of(client)
        for table in tables:
            if table.name in specs:
                check_table(table, specs)
        # Another optimizer may yet claim the model's other tables, so one that is missing is
        # created, frozen, only if it is read first.
        claimed = {table.name for table in (*self._tables, *self._frozen)}
        missing: dict[str, Callable[[], object]] = {
            name: partial(catalog.declare, [declarations.pop(name)], "error")
            for name in {table.name for table in tables} - claimed - specs.keys()
        }
        values = catalog.declare(list(declarations.values()), on_conflict, pull=self._dense)

        # Nothing can be refused from here on, so the model may be changed.
        self._reader = attach(client, tables, self._dense.values())
        self._reader.missing = missing
        self._gradients = [
            gradient_of(table.handle) or TableGradient(table.name, table.handle)
            for table in self._tables
        ]
        load_dense(self._reader, self._dense, values)
        self._follow_rules()
        catalog.after_restore(self._catch_up)
        self._flag_name_clashes()

    def _flag_name_clashes(self) -> None:
        """Tells older optimizers on this client if one of their names now has a second parameter.

        They warn only if they step again, because replacing a model with a new one is fine.
        """
        with _live_lock:
            for other in _live:
                if other._client is self._client:
                    taken = (n for n, p in self._dense.items() if other._dense.get(n, p) is not p)
                    other._clashing_name = next(taken, other._clashing_name)
            _live.add(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes every gradient and pulls the dense parameters, in one round trip.

        With no gradient at all it still takes part in a synchronous round.
        """
        self._check_usable()
        self._warn_of_misuse()
        self._thread = threading.get_ident()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gradients: dict[str, Any] = {
            name: BagGradient(*part) for name, part in by_table(self._gradients).items()
        }
        live = {n: p for n, p in self._dense.items() if p.requires_grad or p.grad is not None}
        for name, parameter in live.items():
            if (grad := parameter.grad) is not None:
                gradients[name] = _to_pushable(grad)
        names = self._reader.names
        if restored := names.restored(self._dense):
            gradients, live = {}, live | {name: self._dense[name] for name in restored}
        rates = self._rates(gradients)
        reply = self._reader.step(
            gradients,
            live,
            lambda rows: self._client.push_pull(gradients, rows | dict.fromkeys(live), lr=rates),
        )
        for gradient in self._gradients:
            gradient.mark_pushed()
        changed = [name for name, p in live.items() if p._version != self._reader.versions[name]]
        late = names.restored(self._dense)
        load_dense(self._reader, live, reply)
        self._catch_up()  # The reply lacks the parameters that are not being trained.
        if restored or (late and gradients):
            fate = "were discarded" if restored else "may have been applied"
            warnings.warn(
                f"{(restored or late)[0]!r} was restored, and this step's gradients came from the"
                f" weights before that; they {fate}. To go on exactly, call"
                " ps.torch.bind(client, model) on each worker after a restore",
                RuntimeWarning,
                stacklevel=3,
            )
        if changed:
            warnings.warn(
                f"a change made to {changed[0]!r} in this process was replaced by the servers'"
                " value: make it before creating the optimizer, or with client.assign",
                RuntimeWarning,
                stacklevel=3,
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for gradient in self._gradients:
            gradient.clear()
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:  # The base class's wrappers cost more than this loop.
            for parameter in group["params"]:
                parameter.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._rules):
            raise InvalidError(
                "groups cannot be added later: give the parameters a rule with overrides=,"
                " or make a second ps.torch.Optimizer with parameters="
            )
        super().add_param_group(param_group)

    def _rates(self, names: Iterable[str]) -> dict[str, float] | None:
        """Returns, by name, the rates that a scheduler or the script has set."""
        for index, (group, rule) in enumerate(zip(self.param_groups, self._rules, strict=True)):
            if "initial_lr" in group or float(group["lr"]) != rule.lr:  # A scheduler adds that key.
                self._scheduled.add(index)
        rates, entries = {}, self._reader.names.entries
        for name in names if self._scheduled else ():
            if (index := self._group[name]) not in self._scheduled:
                continue
            rate, declared = float(self.param_groups[index]["lr"]), self._rules[index].lr
            current = entries[name].spec.optimizer if name in entries else None
            served = current.lr if current else declared
            if not rate == declared == served:
                rates[name] = rate
            if served not in (declared, rate, self._overridden.get(name)):
                self._overridden[name] = served
                warnings.warn(
                    f"the rate of {name!r} was altered to {served} on the servers, but this"
                    f" script sets param_groups[{index}]['lr'], which replaces it: change the"
                    " rate there",
                    RuntimeWarning,
                    stacklevel=4,
                )
        return rates or None

    def _follow_rules(self) -> None:
        """Tells the tables how the servers' rules, which may have been altered, take duplicates."""
        entries = self._reader.names.entries
        for gradient in self._gradients:
            if (entry := entries.get(gradient.name)) and (rule := entry.spec.optimizer):
                gradient.adds_duplicates = rule.slice_dedup == "sum"

    def _catch_up(self) -> None:
        """Gives the model the servers' rules and restored values, if it is safe to change it now.

        On any thread but the one that trains, a backward pass might need the old values.
        """
        bound = all(table._reader is self._reader for table in (*self._tables, *self._frozen))
        if not bound or threading.get_ident() != self._thread:
            return
        self._follow_rules()
        if dense := {name: self._dense[name] for name in self._reader.names.restored(self._dense)}:
            load_dense(self._reader, dense, self._client.pull_many(dict.fromkeys(dense)))

    def _check_usable(self) -> None:
        if hasattr(self, "found_inf"):
            del self.found_inf  # The scaler would have removed these if this step had returned.
            vars(self).pop("grad_scale", None)
            raise InvalidError(NO_SCALER)
        for table, gradient in zip(self._tables, self._gradients, strict=True):
            if gradient_of(table.handle) is not gradient:
                raise InvalidError(
                    f"table {table.name!r} was bound elsewhere, or its parameters replaced, after"
                    " this optimizer was made: bind a copy.deepcopy of the model instead"
                )

    def _warn_of_misuse(self) -> None:
        problems = [
            f"table {table.name!r} was made with freeze=True, so requires_grad cannot thaw it:"
            ' make it with freeze=False, give the optimizer on_conflict="update", and pause it'
            " with requires_grad_(False)"
            for table in self._frozen
            if table.handle.requires_grad
        ]
        if name := self._clashing_name:
            self._clashing_name = None
            problems.append(
                f"two models on this client have a parameter {name!r}, so they train one value:"
                " unless they are replicas, put both in one nn.ModuleDict and give that to each"
                " optimizer, with parameters="
            )
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=4)


def served_parameters() -> set[Tensor]:
    """Returns the dense parameters that some optimizer in this process trains on the servers."""
    with _live_lock:
        return {parameter for optimizer in _live for parameter in optimizer._dense.values()}


def _warn_of_state(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    if state_dict.get("state"):
        warnings.warn(
            "only the rates are taken from this state_dict: the servers keep their own optimizer"
            " state, which client.save and restore= carry over",
            RuntimeWarning,
            stacklevel=3,
        )


def _to_pushable(grad: Tensor) -> Floats | GradientSlice:
    if grad.is_sparse and grad.sparse_dim() == 1:
        grad = grad.coalesce()
        return GradientSlice(grad.indices()[0].cpu().numpy(), host_floats(grad.values()))
    return grad.to_dense().float().numpy(force=True)
