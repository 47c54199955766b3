"""Binds a model's tables and dense parameters to a client or to a saved model."""

import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.weak import WeakIdKeyDictionary

from ps.arrays import Floats
from ps.errors import ConflictError, InvalidError, NotFoundError
from ps.protocol.spec import Spec
from ps.torch.gradient import drop_gradient
from ps.torch.names import catalog_of
from ps.torch.reader import ParameterProvider, RowReader
from ps.torch.table import TableModule

Model = TypeVar("Model", bound=nn.Module)

# This has a weak reference to the reader of each dense parameter. A model with no table has no
# other place for it, and `bind` has to find the one that the model's optimizer uses.
_readers: Any = WeakIdKeyDictionary()


def bind(client: ParameterProvider, model: Model, *, source: str = "weights") -> Model:
    """Makes `model` read the values of a client or of `ps.load(path)`. It changes none of them.

    The dense parameters are copied now, so call it again to refresh them, as after another
    client's restore; those that the servers do not hold stay as they are. An optimizer on the same
    client goes on training the model. `source` may be "ema" or "teacher".
    """
    specs = specs_of(client)
    tables = tables_of(model)
    for table in tables:
        own = table._reader
        awaited = own and (own.client, own.source) == (client, source) and table.name in own.missing
        if table.name in specs or not awaited:
            check_table(table, specs)
    dense = dense_of(model)
    held = {name: p for name, p in dense.items() if name in specs}
    absent = [name for name in dense if name not in specs]
    unread = [name for name, spec in specs.items() if not spec.is_table and name not in dense]
    if absent and unread:
        raise NotFoundError(
            f"the model's parameter {absent[0]!r} was never trained there, while {unread[0]!r}"
            " was: bind the model that the optimizer had, under the same attribute names"
        )
    for name, parameter in held.items():
        if specs[name].is_table or tuple(specs[name].shape) != tuple(parameter.shape):
            raise ConflictError(
                f"parameter {name!r} has shape {tuple(parameter.shape)} in the model and"
                f" {tuple(specs[name].shape)} where it was trained: build the same model, or"
                f" discard the trained one with client.drop({name!r})"
            )
    if catalog := catalog_of(client):
        catalog.adopt(specs[n] for n in (*held, *(table.name for table in tables)) if n in specs)
    values = client.pull_many(dict.fromkeys(held), source=source) if held else {}
    load_dense(attach(client, tables, held.values(), source), held, values)
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.num_batches_tracked == 0:
            warnings.warn(
                f"layer {name!r} has no running statistics, because the servers hold no buffers:"
                " load the trained model's state_dict before bind",
                RuntimeWarning,
                stacklevel=2,
            )
            break
    return model


def attach(
    client: ParameterProvider,
    tables: list[TableModule],
    dense: Iterable[nn.Parameter],
    source: str = "weights",
) -> RowReader:
    """Gives the tables and parameters one reader. Tables that have it keep their optimizer."""
    dense = list(dense)
    readers = [table._reader for table in tables] or [_readers[p]() for p in dense if p in _readers]
    same = (r for r in readers if r is not None and r.client is client and r.source == source)
    reader = next(same, None) or RowReader(client, source)
    for table in tables:
        if table._reader is not reader:
            table._reader = reader
            drop_gradient(table.handle)
    for parameter in dense:
        _readers[parameter] = weakref.ref(reader)
    reader.names.note(table.name for table in tables)
    return reader


def specs_of(client: ParameterProvider) -> dict[str, Spec]:
    if not hasattr(client, "pull_many"):
        raise InvalidError(f"the first argument must be a client, not {type(client).__name__}")
    return {name: Spec.from_json(spec) for name, spec in client.parameters().items()}


def check_table(table: TableModule, specs: Mapping[str, Spec]) -> None:
    """Raises unless `specs` has a table of the module's name and width."""
    spec = specs.get(table.name)
    if spec is None:
        raise NotFoundError(
            f"there is no table {table.name!r}: ps.torch.Optimizer creates a model's tables"
        )
    if not spec.is_table or spec.width != table.dim:
        kind = f"a table of dim {spec.width}" if spec.is_table else "a fixed-shape parameter"
        raise ConflictError(
            f"{table.name!r} is {kind}, but the module wants a table of dim {table.dim}:"
            f" change its dim or its name, or discard the other with client.drop({table.name!r})"
        )


def tables_of(model: nn.Module) -> list[TableModule]:
    if not isinstance(model, nn.Module):
        raise InvalidError(f"give the model itself, an nn.Module, not {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, TableModule)]


def named_parameters(model: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """Returns the parameters by name, without the prefixes that DDP and `torch.compile` add."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    named = {prefix + name: p for name, p in model.named_parameters(recurse=False)}
    for name, child in model.named_children():
        named |= named_parameters(child, prefix if name == "_orig_mod" else f"{prefix}{name}.")
    return named


def dense_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that servers can hold. A tied one has only its first name."""
    first: dict[nn.Parameter, str] = {}
    for name, parameter in named_parameters(model).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InvalidError(f"parameter {name!r} is lazy and has no shape yet: give it one")
        if parameter.is_complex():
            raise InvalidError(f"parameter {name!r} is complex: store it as two real ones")
        if parameter.numel() and parameter.is_floating_point():
            first.setdefault(parameter, name)
    return {name: parameter for parameter, name in first.items()}


def load_dense(reader: RowReader, dense: Mapping[str, Any], values: Mapping[str, Floats]) -> None:
    """Copies pulled values into the parameters, and notes versions to detect local changes."""
    reader.names.note(dense)
    with torch.no_grad():
        for name, parameter in dense.items():
            value = values[name]
            parameter.copy_(torch.from_numpy(value if value.flags.writeable else value.copy()))
            # An inference tensor has no version, and cannot be trained.
            if not parameter.is_inference():
                reader.versions[name] = parameter._version
