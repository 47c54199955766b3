"""Binds a model's tables and dense parameters to a client or to a saved model."""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.weak import WeakIdKeyDictionary

from ps.arrays import Floats
from ps.client.client import Client
from ps.errors import ConflictError, InvalidError, NotFoundError
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec
from ps.slices import as_seconds
from ps.storage.checkpoint.saved import SavedModel
from ps.torch.compiling import eager
from ps.torch.gradient import drop_gradient
from ps.torch.local import LocalState, load_entries
from ps.torch.names import BoundNames, catalog_of
from ps.torch.reader import ParameterProvider, RowReader
from ps.torch.refreshing import Bound, RefreshingForward
from ps.torch.structure import check_model, check_origins, dense_of, places, tables_of
from ps.torch.table import TableModule
from ps.torch.unsourced import UnsourcedLayers

Model = TypeVar("Model", bound=nn.Module)

# This has a weak reference to the reader of each dense parameter. A model with no table has no
# other place for it, and `bind` has to find the one that the model's optimizer uses.
_readers: Any = WeakIdKeyDictionary()


class Sources(NamedTuple):
    """Where each part of a model gets its values from."""

    specs: dict[str, Spec]
    tables: list[TableModule]
    served: dict[str, nn.Parameter]  # The parameters that the servers hold, by their names there.
    local: dict[str, Any]  # The entries that `ps.torch.save` has kept, by their plain keys.
    unsourced: dict[str, nn.Parameter]  # The parameters that neither has.

    @property
    def names(self) -> list[str]:
        """All that the model reads from the servers."""
        return [*self.served, *(table.name for table in self.tables)]


@eager
def bind(
    client: ParameterProvider,
    model: Model,
    *,
    source: str = "weights",
    strict: bool = True,
    refresh: float | None = None,
) -> Model:
    """Makes `model` read the values of a client or of `ps.load(path)`. It changes none of them.

    The dense parameters are copied now, so call it again to refresh them, as after another
    client's restore. A checkpoint from `ps.torch.save` also brings the buffers and local layers.
    Layers that come from nowhere stay as they are, and unless `strict=False` they must have been
    trained or loaded. An optimizer on the same client goes on training the model. `source` may be
    "ema" or "teacher".

    With `refresh`, a forward pass first copies the dense parameters again if they are that many
    seconds old. They never change during a pass, on any thread. A pass during which the rows are
    restored, or a server takes up another checkpoint, is repeated with the layers that fit them.
    """
    if refresh is not None:
        refresh = as_seconds(refresh, "refresh", zero=True)
        check_model(model)
        if model._forward_pre_hooks and any(True for _ in model.parameters(recurse=False)):
            raise InvalidError(
                "this model has parameters and a pre-hook, which would run before refresh= has"
                " refreshed them: bind nn.Sequential(model)"
            )
    bound = _bind(client, model, source, strict, refresh is not None)
    RefreshingForward.remove_from(model)
    if refresh is not None:
        again = partial(_bind, client, source=source, strict=strict, refreshes=True)
        model.forward = RefreshingForward(model, refresh, again, bound)
    return model


def _bind(
    client: ParameterProvider, model: nn.Module, source: str, strict: bool, refreshes: bool
) -> Bound:
    found, values, entries = _gather(client, model, source, strict, refreshes)
    unsourced = UnsourcedLayers(model, found.tables, found.unsourced if strict else {})
    if found.local:
        load_entries(model, found.local)
    reader = attach(client, found.tables, found.served.values(), source)
    load_dense(reader, found.served, values)
    names = found.names
    reader.names.note(names, entries)  # Another thread may have met newer ones since.
    unsourced.watch(reader)
    if found.local:
        for table in found.tables:
            table._note_layers()
    elif layer := without_statistics(model):
        warnings.warn(
            f"layer {layer!r} has no running statistics, because the servers hold no buffers:"
            " save with ps.torch.save, or load the trained model's state_dict before bind",
            RuntimeWarning,
            stacklevel=4,
        )
    if refreshes and strict and found.unsourced and not found.served:
        warnings.warn(
            f"refresh= cannot keep {next(iter(found.unsourced))!r} fresh, because the servers do"
            " not hold it: train with dense=True, or serve checkpoints from ps.torch.save",
            RuntimeWarning,
            stacklevel=4,
        )

    def pull_dense() -> Callable[[], None]:
        pulled = client.pull_many(dict.fromkeys(found.served), source=source)

        def load() -> None:
            load_dense(reader, found.served, pulled)
            reader.names.note(names, entries)

        return load

    def is_current() -> bool:
        dense = (_readers[parameter]() for parameter in islice(found.served.values(), 1))
        tables = (None if table._gradient else table._reader for table in found.tables)
        return all(own is reader for own in (*dense, *tables))

    return Bound(reader, names, pull_dense, is_current)


def _gather(
    client: ParameterProvider, model: nn.Module, source: str, strict: bool, refreshes: bool
) -> tuple[Sources, Mapping[str, Floats], Mapping[str, Entry] | None]:
    """Returns the model's sources and its dense values.

    From a model server, or to be refreshed, both are of one catalog, which is returned too.
    """
    catalog = BoundNames(client)
    while True:
        entries = catalog.entries
        found = find_sources(client, model, source, strict)
        values = pull_served(client, found, source)
        if not (refreshes or _is_served(client)):
            return found, values, None
        if not catalog.changed_since(entries, found.names):
            return found, values, entries


def find_sources(
    client: ParameterProvider,
    model: nn.Module,
    source: str = "weights",
    strict: bool = True,
    saved: LocalState | None = None,
) -> Sources:
    """Checks that the model fits what the client has, and changes nothing."""
    specs, tables = specs_of(client), tables_of(model)
    check_origins(tables)
    for table in tables:
        own = table._reader
        awaited = own and (own.client, own.source) == (client, source) and table.name in own.missing
        if table.name in specs or not awaited:
            check_table(table, specs)
    if data := _attachment(client):
        saved = LocalState.from_bytes(data, client)
        if _is_served(client):  # Its weights may be an average.
            source = client.status()["source"]
    local, names = (saved.model, saved.served) if saved else ({}, {})
    if saved:
        if strict:
            saved.check(model, whole=False)
        saved.check_shapes(model)
    served, unsourced = {}, {}
    for own_name, parameter in dense_of(model).items():
        key = own_name.replace("_checkpoint_wrapped_module.", "")  # A `state_dict` lacks that part.
        if (name := names.get(key, own_name)) in specs and (
            key not in local or source != "weights"
        ):
            served[name] = parameter
        elif key not in local:
            unsourced[own_name] = parameter
    unread = [name for name, spec in specs.items() if not spec.is_table and name not in served]
    if unsourced and unread and strict:
        raise NotFoundError(
            f"the model's parameter {next(iter(unsourced))!r} was never trained there, while"
            f" {unread[0]!r} was: bind the model that the optimizer had, under the same attribute"
            " names"
        )
    for name, parameter in served.items():
        if specs[name].is_table or tuple(specs[name].shape) != tuple(parameter.shape):
            raise ConflictError(
                f"parameter {name!r} has shape {tuple(parameter.shape)} in the model and"
                f" {tuple(specs[name].shape)} where it was trained: build the same model, or"
                f" discard the trained one with client.drop({name!r})"
            )
    return Sources(specs, tables, served, local, unsourced)


def _is_served(client: object) -> TypeGuard[Client]:
    return isinstance(client, Client) and client._directory.serving


def _attachment(client: ParameterProvider) -> bytes:
    """Returns what `ps.torch.save` has kept with a loaded checkpoint, or with a served one."""
    if _is_served(client):
        return client._checkpoints.attachment("served").data
    return client._attachment() if isinstance(client, SavedModel) else b""


def pull_served(client: ParameterProvider, found: Sources, source: str) -> Mapping[str, Floats]:
    """Returns the dense parameters' values, also of names that have been created anew."""
    if catalog := catalog_of(client):
        catalog.adopt(found.specs[name] for name in found.names if name in found.specs)
    return client.pull_many(dict.fromkeys(found.served), source=source) if found.served else {}


def attach(
    client: ParameterProvider,
    tables: Collection[TableModule],
    dense: Iterable[nn.Parameter],
    source: str = "weights",
) -> RowReader:
    """Gives the tables and parameters one reader. Tables that have it keep their optimizer."""
    dense = list(dense)
    readers = [table._reader for table in tables] or [_readers[p]() for p in dense if p in _readers]
    same = (r for r in readers if r is not None and r.client is client and r.source == source)
    reader = next(same, None) or RowReader(client, source)
    reader.start_afresh()
    for table in tables:
        if table._reader is not reader:
            table._reader, table._gradient = reader, None
            drop_gradient(table.handle)
    for parameter in dense:
        _readers[parameter] = weakref.ref(reader)
    reader.names.note(table.name for table in tables)
    return reader


def specs_of(client: ParameterProvider) -> dict[str, Spec]:
    if not hasattr(client, "pull_many"):
        raise InvalidError(f"give a client or ps.load(path), not {type(client).__name__}")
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


def load_dense(reader: RowReader, dense: Mapping[str, Any], values: Mapping[str, Floats]) -> None:
    """Copies pulled values into the parameters, and notes versions to detect local changes."""
    reader.names.note(dense)
    with torch.no_grad():
        for name, parameter in dense.items():
            parameter.copy_(as_tensor(values[name]))
            # An inference tensor has no version, and cannot be trained.
            if not parameter.is_inference():
                reader.versions[name] = parameter._version


def as_tensor(value: Floats) -> torch.Tensor:
    return torch.from_numpy(value if value.flags.writeable else value.copy())


def without_statistics(model: nn.Module) -> str | None:
    """Returns the name of the first batch norm that has seen no batch."""
    for prefix, module in places(model):
        if isinstance(module, _BatchNorm) and module.num_batches_tracked == 0:
            return prefix[:-1] or type(module).__name__
    return None
