"""Turns a model's tables and dense parameters into declarations, with no request to the servers."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from ps.arrays import Floats
from ps.client.declarations import Declaration
from ps.errors import ConflictError, InvalidError
from ps.optim import Optimizer as ServerOptimizer
from ps.torch.replicas import is_sharded
from ps.torch.table import TableModule


def declarations_of(
    tables: Iterable[TableModule],
    dense: Mapping[str, Tensor],
    rules: Mapping[Tensor, ServerOptimizer],
) -> dict[str, Declaration]:
    """Returns one declaration for each name, and raises if the model contradicts itself.

    A table that is frozen, or has no rule, is only read. Those come last, so that a module that
    trains the same table decides its settings.
    """
    own = [_of_table(table, None if table.freeze else rules.get(table.handle)) for table in tables]
    own += [_of_parameter(name, parameter, rules[parameter]) for name, parameter in dense.items()]
    by_name: dict[str, Declaration] = {}
    for one in sorted(own, key=lambda one: one.read_only):
        name = one.spec.name
        if keys := one.differences(by_name.setdefault(name, one).spec):
            raise ConflictError(
                f"the model declares {name!r} twice, and the two differ in {', '.join(keys)}: give"
                " modules that share a table the same dim and options, or rename the table"
            )
    return by_name


def _of_table(table: TableModule, rule: ServerOptimizer | None) -> Declaration:
    declaration = Declaration.of_table(table.name, table.dim, optimizer=rule, **table._options)
    return declaration._replace(read_only=rule is None)


def _of_parameter(name: str, parameter: Tensor, rule: ServerOptimizer) -> Declaration:
    """Checks the value and lets go of it, so that main memory holds one copy at a time at most."""
    if is_sharded(parameter):
        raise InvalidError(f"FSDP has sharded {name!r}: give dense=False, and a stock optimizer")
    if parameter.is_meta:
        raise InvalidError(f"parameter {name!r} is on the meta device: give it values first")
    if parameter.is_inference() and not torch.is_inference_mode_enabled():
        raise InvalidError(f"parameter {name!r} was made in inference mode, and cannot be trained")
    read = partial(_flat_values, parameter)
    spec = Declaration.of_parameter(name, read().reshape(parameter.shape), rule).spec
    return Declaration(spec, read)


def _flat_values(parameter: Tensor) -> Floats:
    """Copies only a parameter that is not contiguous float32 in main memory already."""
    return parameter.detach().to("cpu", torch.float32).contiguous().numpy(force=True).reshape(-1)
