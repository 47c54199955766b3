"""Copies a model and its rows into one of plain PyTorch operations."""

import copy
import sys
from typing import Any

import numpy as np
import torch
from torch import nn

from ps.arrays import NO_INTS
from ps.client.client import Client
from ps.errors import InvalidError
from ps.protocol.spec import Spec
from ps.torch import plain
from ps.torch.binding import as_tensor, find_sources, pull_served, without_statistics
from ps.torch.local import load_entries
from ps.torch.modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from ps.torch.refreshing import RefreshingForward
from ps.torch.replicas import is_sharded
from ps.torch.structure import check_model, wrapped_by
from ps.torch.table import TableModule
from ps.torch.unsourced import UnsourcedLayers

_FORWARDS = Embedding.forward, EmbeddingBag.forward, EmbeddingBagCollection.forward


def materialize(
    model: nn.Module, source: Any, *, average: str | None = None, strict: bool = True
) -> nn.Module:
    """Returns a copy of the model that holds its rows itself, in evaluation mode.

    `torch.export`, `torch.jit.trace` and ONNX take it, and what they make needs no Shardwell. Any
    int64 id works in it. One that has no stored row reads as the mean of its table's `init`.

    Args:
        model: It is left as it is, and need not be bound.
        source: A client or `ps.load(path)`, from which the values come as they do for `bind`.
        average: "ema" or "teacher", to take that in place of the weights.
        strict: As for `bind`.
    """
    check_model(model)
    if any(map(is_sharded, model.parameters())):
        raise InvalidError(
            "FSDP has sharded this model: save it with ps.torch.save, and materialize a new one"
            " from ps.load(path)"
        )
    column = average or "weights"
    found = find_sources(source, model, column, strict)
    UnsourcedLayers(model, found.tables, found.unsourced if strict else {}).check_now(source)
    new = not found.local and all(table._layers_step is None for table in found.tables)
    if strict and new and found.tables and (layer := without_statistics(model)):
        raise InvalidError(
            f"layer {layer!r} has no running statistics, because the servers hold no buffers: give"
            " the trained model, or ps.load of a checkpoint from ps.torch.save"
        )
    values = pull_served(source, found, column)

    # `deepcopy` puts these in the originals' places, wherever the model refers to them.
    copies: dict[int, Any] = {}
    rows: dict[Any, plain.Rows] = {}
    for table in found.tables:
        key = table.name, table.handle.dtype, table.handle.device
        if key not in rows:
            own = _rows_of(source, found.specs[table.name], column)
            rows[key] = own.to(table.handle.device, table.handle.dtype)
        copies[id(table)] = _plain_table(table, rows[key], source)
    for module in reversed(list(model.modules())):
        copies |= {id(value): None for value in vars(module).values() if isinstance(value, Client)}
        if isinstance(module, EmbeddingBagCollection):
            tables = {feature: copies[id(module[feature])] for feature in module._features}
            copies[id(module)] = _in_place_of(module, plain.EmbeddingBagCollection(tables))
        elif (inner := wrapped_by(module)) is not None:
            copies[id(module)] = copy.deepcopy(inner, copies)
    result: nn.Module = copy.deepcopy(model, copies)
    result.apply(RefreshingForward.remove_from)

    if torchrec := sys.modules.get("ps.torch.torchrec"):
        result.apply(torchrec.make_plain)
    load_entries(result, found.local)
    with torch.no_grad():
        for name, parameter in found.served.items():
            if average or not _trained_here(found.tables, source, name, parameter):
                copies[id(parameter)].copy_(as_tensor(values[name]))
    return result.eval()


def _trained_here(
    tables: list[TableModule], source: Any, name: str, parameter: nn.Parameter
) -> bool:
    """Says whether the model has changed a value since it was pulled, as with dense=False."""
    readers = (table._reader for table in tables if table._gradient)
    reader = next((one for one in readers if one and one.client is source), None)
    pulled = reader and reader.versions.get(name)
    return pulled is not None and pulled != parameter._version


def _rows_of(source: Any, spec: Spec, column: str) -> plain.Rows:
    batches = list(source.scan(spec.name, source=column))
    ids = np.concatenate([NO_INTS, *(ids for ids, _ in batches)])
    order = np.argsort(ids)
    places, end = np.argsort(order), len(ids)
    values = np.empty((len(ids) + 1, spec.width), np.float32)
    quantiles = spec.init.quantiles()
    values[-1] = (quantiles[0] + quantiles[-1]) / 2  # Every initializer is symmetric.
    while batches:  # Each batch is freed once it has been copied.
        _, rows = batches.pop()
        values[places[end - len(rows) : end]] = rows
        end -= len(rows)
    return plain.Rows(torch.from_numpy(ids[order]), torch.from_numpy(values))


def _plain_table(table: TableModule, rows: plain.Rows, source: Any) -> nn.Module:
    padding = table.padding_idx
    module: nn.Module
    if isinstance(table, EmbeddingBag):
        module = plain.EmbeddingBag(rows, padding, table.mode, table.include_last_offset)
    else:
        converted = table.num_embeddings is not None and padding is not None
        stored = converted and source.contains(table.name, [padding])[0]
        module = plain.Embedding(rows, None if stored else padding)
    vars(module).update(padding_idx=padding, num_embeddings=table.num_embeddings)
    return _in_place_of(table, module)


def _in_place_of(ours: nn.Module, module: nn.Module) -> nn.Module:
    """Gives the plain module the hooks of ours, and raises if it would lose other code."""
    if type(ours).forward not in _FORWARDS:
        raise InvalidError(
            f"{type(ours).__name__} has a forward of its own, which a plain table would lose: move"
            " that code into a module that holds the table"
        )
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        for suffix in ("", "_with_kwargs"):
            setattr(module, hooks + suffix, copy.copy(getattr(ours, hooks + suffix)))
    return module
