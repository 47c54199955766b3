"""The PyTorch optimizer that sends a model's gradients to the servers, which apply them."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from ps.arrays import Floats
from ps.client.declarations import Declaration
from ps.errors import ConflictError, InvalidError
from ps.optim import Optimizer as ServerOptimizer
from ps.slices import GradientSlice
from ps.torch.binding import as_tensor, attach, check_table, load_dense, specs_of
from ps.torch.compiling import eager
from ps.torch.declaring import declarations_of
from ps.torch.gradient import GradientGroup, TableGradient, gradient_of
from ps.torch.memory import host_floats
from ps.torch.names import catalog_of
from ps.torch.rates import ScriptRates
from ps.torch.scaling import forget_scaler, unscale
from ps.torch.selection import Key, assign_optimizers
from ps.torch.state_dicts import check_optimizer_state, fill_optimizer_state, watch_loads
from ps.torch.stock import watch_stock_optimizers
from ps.torch.structure import check_origins, clash, dense_of, tables_of
from ps.torch.table import TableModule
from ps.torch.warming import TurnTaker

if TYPE_CHECKING:
    from ps.client.client import Client

# `_live_lock` guards these keys, which are all the optimizers in the process, oldest first.
_live: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()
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
        tables = tables_of(model)
        for table in tables:
            _check_handle(table)
        check_origins(tables)
        rules = assign_optimizers(model, optimizer, overrides or {}, dense, parameters)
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
        self.register_load_state_dict_pre_hook(check_optimizer_state)
        self.register_load_state_dict_post_hook(fill_optimizer_state)
        fill_optimizer_state(self)
        self._expects_restore = False  # Other workers may yet repeat this one's `ps.torch.load`.
        self._clashing_name: str | None = None
        self._rates = ScriptRates(self._rules, self._group)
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
        for table in self._tables:
            table._gradient = gradient_of(table.handle) or TableGradient(table.name, table.handle)
        self._gradients = [cast(TableGradient, table._gradient) for table in self._tables]
        self._gradient_group = GradientGroup(self._gradients, local_layers=not self._dense)
        watch_stock_optimizers(Optimizer)
        watch_loads(model)
        load_dense(self._reader, self._dense, values)
        self._turn_taker: TurnTaker | None = None
        if client.mode == "warmup" and client._session.warmup and self._dense:
            self._turn_taker = TurnTaker(client, self._dense)
            self._reader.before_lookup = self._turn_taker.before_lookup
        self._follow_rules()
        catalog.after_restore(self._after_restore)
        self._flag_name_clashes()
        self._hand_over(tables, created=claimed - specs.keys())

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has a GradScaler call `step` even to skip it, which a synchronous round needs.

        Only the scaler is told so. Lightning would take it to mean that the gradients cannot be
        unscaled beforehand, and refuse to clip them.
        """
        return isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler)

    def _hand_over(self, tables: list[TableModule], created: set[str]) -> None:
        """Frees the weights that the tables were converted from, and warns of half a model."""
        for table in tables:
            step = table._layers_step
            if step is not None and self._reader.warn_if_other_step(table.name, step, created):
                break
        for table in tables:
            table._note_layers()
            if table._rows_released and table.name in created:
                self._reader.doubts["rows"] = partial(_warn_of_new_rows, table.name)
            if table.num_embeddings is not None and table._options.pop("rows", None):
                table._rows_released = True

    def _flag_name_clashes(self) -> None:
        """Tells older optimizers on this client if one of their names now has a second parameter.

        They warn only if they step again, because replacing a model with a new one is fine.
        """
        with _live_lock:
            for other in _live:
                if other._client is self._client:
                    taken = (n for n, p in self._dense.items() if other._dense.get(n, p) is not p)
                    theirs = {table.name: table._origin for table in other._tables}
                    tables = (t.name for t in self._tables if clash(t._origin, theirs.get(t.name)))
                    other._clashing_name = next(chain(taken, tables), other._clashing_name)
            _live[self] = None

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes every gradient and pulls the dense parameters, in one round trip.

        With no gradient at all it still takes part in a synchronous round.
        """
        try:
            return self._step(closure)
        except BaseException:
            forget_scaler(self)
            raise

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._check_usable()
        self._warn_of_misuse()
        self._thread = threading.get_ident()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        live = {n: p for n, p in self._dense.items() if p.requires_grad or p.grad is not None}
        gradients: dict[str, Any] = {}
        if unscale(self, self._gradient_group, live.values()):
            gradients |= self._gradient_group.to_push()
            gradients |= {n: _to_pushable(p.grad) for n, p in live.items() if p.grad is not None}
        names, expected = self._reader.names, self._expects_restore
        changed = self._changed_here(live)
        if restored := [] if expected else names.restored(self._dense):
            gradients, live = {}, live | {name: self._dense[name] for name in restored}
        rates = self._rates.for_push(gradients, self.param_groups, names.entries)
        reply = self._reader.step(
            gradients,
            live,
            lambda rows: self._client.push_pull(gradients, rows | dict.fromkeys(live), lr=rates),
        )
        for gradient in self._gradients:
            gradient.mark_pushed()
        self._expects_restore = False
        late = [] if expected else names.restored(self._dense)
        load_dense(self._reader, live, reply)
        if self._turn_taker:
            self._turn_taker.after_step()
        self._catch_up()  # The reply lacks the parameters that are not being trained.
        if restored or (late and gradients):
            fate = "were discarded" if restored else "may have been applied"
            warnings.warn(
                f"{(restored or late)[0]!r} was restored, and this step's gradients came from the"
                f" weights before that; they {fate}. To go on exactly, call"
                " ps.torch.bind(client, model) on each worker after a restore",
                RuntimeWarning,
                stacklevel=5,
            )
        if changed:
            warnings.warn(
                f"a change made to {changed[0]!r} in this process was replaced by the servers'"
                " value: make it before creating the optimizer, with client.assign, or with"
                " ps.torch.load",
                RuntimeWarning,
                stacklevel=5,
            )
        return loss

    @eager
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

    def _changed_here(self, live: Mapping[str, Tensor]) -> list[str]:
        """Returns the parameters that have been written to, and now differ from the servers'."""
        written = [name for name, p in live.items() if p._version != self._reader.versions[name]]
        if not written:
            return []
        self._reader.names.check(written)
        served = self._client.pull_many(dict.fromkeys(written))
        return [n for n in written if not torch.equal(as_tensor(served[n]).to(live[n]), live[n])]

    def _follow_rules(self) -> None:
        """Tells the tables how the servers' rules, which may have been altered, take duplicates."""
        entries = self._reader.names.entries
        for gradient in self._gradients:
            if (entry := entries.get(gradient.name)) and (rule := entry.spec.optimizer):
                gradient.adds_duplicates = rule.slice_dedup == "sum"

    def _keep_rules(self) -> None:
        """Gives the shards this optimizer's rules again, where a restore has brought others."""
        catalog = self._client._catalog
        wanted = [
            Declaration(replace(catalog.entries[name].spec, optimizer=self._rules[i], dormant=None))
            for name, i in self._group.items()
            if name in catalog.entries and catalog.entries[name].spec.optimizer != self._rules[i]
        ]
        if wanted:
            try:
                catalog.declare(wanted, "update")
            except ConflictError:  # The saved state means nothing to these rules.
                catalog.declare(wanted, "reset")
            self._follow_rules()

    def _after_restore(self) -> None:
        self._reader.just_restored = True
        self._catch_up()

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
        for table, gradient in zip(self._tables, self._gradients, strict=True):
            _check_handle(table)
            # FSDP leaves a stand-in in the handle's place until it shards the model again.
            if table._gradient is not gradient or not (
                gradient.sharded or table.handle is gradient.handle
            ):
                raise InvalidError(
                    f"table {table.name!r} was bound elsewhere, or its parameters replaced, after"
                    " this optimizer was made: make it after FSDP or to_empty, and bind only a"
                    " copy.deepcopy of the model"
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
                " optimizer, with parameters=; convert them together, or each with a prefix="
            )
        if problem := self._gradient_group.replicas.mismatch(
            self._client.mode, self._client.workers
        ):
            problems.append(problem)
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=6)


def live_optimizers() -> list[Optimizer]:
    with _live_lock:
        return list(_live)


def _check_handle(table: TableModule) -> None:
    """Refuses the tools that would clear a table's gradient before every step."""
    handle = table._parameters.get("handle")
    if hasattr(handle, "_in_backward_optimizers"):
        raise InvalidError(
            f"table {table.name!r} has an optimizer in its backward pass: leave that out, and give"
            " the rule to ps.torch.Optimizer"
        )
    if handle is None or hasattr(handle, "_fsdp_flattened"):
        raise InvalidError(
            f"FullyShardedDataParallel has taken over table {table.name!r}: list the tables in its"
            " ignored_modules, or use fully_shard"
        )


def _warn_of_new_rows(name: str) -> None:
    warnings.warn(
        f"table {name!r} has started from initial rows, because the weights that it was converted"
        " from went to an earlier table: bring the model over with ps.torch.save and ps.torch.load",
        RuntimeWarning,
        stacklevel=2,
    )


def _to_pushable(grad: Tensor) -> Floats | GradientSlice:
    if grad.is_sparse and grad.sparse_dim() == 1:
        grad = grad.coalesce()
        return GradientSlice(grad.indices()[0].cpu().numpy(), host_floats(grad.values()))
    return grad.to_dense().float().numpy(force=True)
