"""Works out which of a model's parameters the servers train, and with which optimizer."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ps.errors import InvalidError
from ps.optim import Optimizer as ServerOptimizer
from ps.torch.structure import dense_of, named_parameters, tables_of

Key = str | nn.Module | Tensor
_STOCK_TABLES = (nn.Embedding, nn.EmbeddingBag)


def assign_optimizers(
    model: nn.Module,
    rule: ServerOptimizer,
    overrides: Mapping[Any, ServerOptimizer],
    dense: bool,
    parameters: Iterable[Key] | None,
) -> dict[Tensor, ServerOptimizer]:
    """Returns the optimizer of every dense parameter and table handle that is to be trained.

    The arguments are those of `ps.torch.Optimizer`.
    """
    for given in (rule, *overrides.values()):
        if not isinstance(given, ServerOptimizer):
            raise InvalidError(
                f"give an optimizer that the servers run, such as ps.Adagrad(lr=0.05),"
                f" not {type(given).__name__}"
            )
    chosen: list[Tensor] = [table.handle for table in tables_of(model)]
    chosen += dense_of(model).values() if dense else []
    if parameters is not None:
        keys = [parameters] if isinstance(parameters, str | nn.Module | Tensor) else parameters
        wanted = set().union(*(_selected(model, key, "parameters") for key in keys))
        chosen = [parameter for parameter in chosen if parameter in wanted]
    chosen = list(dict.fromkeys(chosen))
    if not chosen:
        raise InvalidError(
            "there is nothing to put on the servers: the model needs a ps.torch table,"
            " or dense=True and a parameter"
        )
    rules = dict.fromkeys(chosen, rule)
    selections = [(_selected(model, key, "overrides") & rules.keys(), key) for key in overrides]
    # The narrowest selection is applied last, so that it wins.
    for selection, key in sorted(selections, key=lambda pair: -len(pair[0])):
        if not selection:
            raise InvalidError(
                f"overrides: {_describe(key)} is left out by dense=False or parameters=; remove it"
            )
        rules.update(dict.fromkeys(selection, overrides[key]))
    _check_kinds(model, rules)
    return rules


def _check_kinds(model: nn.Module, rules: Mapping[Tensor, ServerOptimizer]) -> None:
    """Refuses an optimizer that cannot take its parameter's kind of gradient, dense or sparse.

    The first step would refuse it too, but by then the servers would have stored it.
    """
    sliced = {m.weight for m in model.modules() if isinstance(m, _STOCK_TABLES) and m.sparse}
    kinds = [(table.name, table.handle, True) for table in tables_of(model)]
    kinds += [(name, p, p in sliced) for name, p in named_parameters(model).items() if p.numel()]
    for name, parameter, sparse in kinds:
        trained = parameter in rules and parameter.requires_grad
        if trained and (refusal := rules[parameter].refusal(sparse)):
            raise InvalidError(f"{name!r}: {refusal} (overrides= gives it a rule of its own)")


def _selected(model: nn.Module, key: object, argument: str) -> set[Tensor]:
    """Returns the parameters and handles that one key of `overrides` or `parameters` selects."""
    named = named_parameters(model)
    tables = tables_of(model)
    found: set[Tensor] = set()
    if isinstance(key, str):
        names = [*named.items(), *((table.name, table.handle) for table in tables)]
        found = {
            parameter
            for name, parameter in names
            if name == key or name.startswith(f"{key}.") or fnmatchcase(name, key)
        }
    elif isinstance(key, nn.Module | Tensor):
        found = {*(key.parameters() if isinstance(key, nn.Module) else [key])} & {*named.values()}
    if not found:
        known = ", ".join(dict.fromkeys([*(table.name for table in tables), *dense_of(model)]))
        raise InvalidError(f"{argument}: {_describe(key)} matches nothing in the model: {known}")
    # Modules that share a table cannot be trained apart.
    shared = {table.name for table in tables if table.handle in found}
    return found | {table.handle for table in tables if table.name in shared}


def _describe(key: object) -> str:
    return repr(key) if isinstance(key, str) else f"a {type(key).__name__}"
