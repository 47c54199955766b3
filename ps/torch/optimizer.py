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
from ps.torch.gradient import NO_SCALER, TableGradient, by_table, gradient_of
from ps.torch.memory import host_floats
from ps.torch.selection import Key, assign_optimizers
from ps.torch.table import TableModule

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

    There is one entry in `param_groups` for each rule, and its "lr" is sent with every push.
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
    ) -> None:
        if not hasattr(client, "push_pull"):
            raise InvalidError(
                f"training needs a client from ps.connect, not {type(client).__name__}"
            )
        rules = assign_optimizers(model, optimizer, overrides or {}, dense, parameters)
        tables = tables_of(model)
        self._client = client
        self._tables = [table for table in tables if table.handle in rules and not table.freeze]
        self._frozen = [table for table in tables if table.freeze]
        self._dense = {n: p for n, p in dense_of(model).items() if p in rules} if dense else {}
        missing = self._create(tables, rules)
        self._reader = attach(client, tables)
        self._reader.missing = missing
        self._gradients = [
            gradient_of(table.handle) or TableGradient(table.name, table.handle)
            for table in self._tables
        ]
        for table, gradient in zip(self._tables, self._gradients, strict=True):
            gradient.adds_duplicates = rules[table.handle].slice_dedup == "sum"
        if self._dense:
            load_dense(self._reader, self._dense, client.pull_many(dict.fromkeys(self._dense)))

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

    def _create(
        self, tables: list[TableModule], rules: Mapping[Tensor, ServerOptimizer]
    ) -> dict[str, Callable[[], None]]:
        """Creates this optimizer's tables and parameters on the servers.

        Another optimizer may yet claim the model's other tables. For each of those that is missing,
        this returns a function that creates it frozen, to be called if it is read first.
        """
        for table in self._tables:
            self._create_table(table, rules[table.handle])
        for name, parameter in self._dense.items():
            self._client.create_parameter(name, host_floats(parameter), optimizer=rules[parameter])
        specs = specs_of(self._client)
        missing: dict[str, Callable[[], None]] = {}
        for table in tables:
            if table.name in specs:
                check_table(table, specs)
            elif table.freeze:
                self._create_table(table, None)
            else:
                missing[table.name] = partial(self._create_table, table, None)
        return missing

    def _create_table(self, table: TableModule, rule: ServerOptimizer | None) -> None:
        options: Mapping[str, Any] = table._options
        self._client.create_table(table.name, table.dim, optimizer=rule, **options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes every gradient and pulls the dense parameters, in one round trip.

        With no gradient at all it still takes part in a synchronous round.
        """
        self._check_usable()
        self._warn_of_misuse()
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
        rates = self._rates(gradients)
        reply = self._reader.step(
            gradients,
            lambda rows: self._client.push_pull(gradients, rows | dict.fromkeys(live), lr=rates),
        )
        for gradient in self._gradients:
            gradient.mark_pushed()
        changed = [name for name, p in live.items() if p._version != self._reader.versions[name]]
        load_dense(self._reader, live, reply)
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
        """Returns, by name, the learning rates that a scheduler has changed from the rule's."""
        rates = [float(group["lr"]) for group in self.param_groups]
        groups = ((name, self._group[name]) for name in names)
        return {name: rates[g] for name, g in groups if rates[g] != self._rules[g].lr} or None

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
            " make it with freeze=False, and pause it with requires_grad_(False)"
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
