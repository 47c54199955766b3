"""Answers pulls as a shard does, from a model that is locked for reading."""

import numpy as np

from ps import limits
from ps.arrays import Bytes, Floats
from ps.errors import InvalidError, LimitError
from ps.kernels import grouping, wire
from ps.kernels.backend import WEIGHTS, Groups
from ps.kernels.cpu.sums import sum_rows
from ps.protocol.parts import begin_stored_rows, bounds_of, measure
from ps.protocol.payloads import BagKeys, Shape
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Pull, ReadRows, Reply
from ps.serving.model import Catalog, Served
from ps.storage.checkpoint.loaded import LoadedParameter, LoadedTable


def pull(catalog: Catalog, request: Pull, keys: Bytes, allocate: Allocate, reply: Reply) -> Bytes:
    """Returns the payload of the reply."""
    parts, encoding = request.parts, request.encoding
    bagged = tuple([bags.name for bags in parts.bags]) if parts.bags else ()
    plan = catalog.plan(tuple(parts.names[:]), tuple(parts.whole[:]), bagged)
    counts, shape = measure(parts, plan.widths, plan.whole_size, plan.bag_widths, encoding)
    ids, bags = shape.cut_keys(keys)
    if request.column:
        if len(named := plan.listed + plan.whole) != 1 or bagged:
            raise InvalidError("a pull of a column takes exactly one name, and no bags")
        _check_column(named[0], request.column)
        reply.state.step = named[0].step
    out = allocate(shape.value_bytes)
    values = np.empty(shape.values, np.float32) if encoding else out.view(np.float32)
    row = at = 0
    for served, count, width in zip(plan.listed, counts, plan.widths, strict=True):
        served.store.read(ids[row : (row := row + count)], values[at : (at := at + count * width)])
    for served in plan.whole:
        assert isinstance(served.store, LoadedParameter)
        served.store.read_all(values[at : (at := at + len(served.store) * served.spec.width)])
    for served, own, width in zip(plan.bagged, bags, plan.bag_widths, strict=True):
        _pool(served, own, values[at : (at := at + len(own.sizes) * width)].reshape(-1, width))
    return wire.encode(values, encoding, out) if encoding else out


def read_rows(catalog: Catalog, request: ReadRows, keys: Bytes, allocate: Allocate) -> Bytes:
    """Returns the payload of the reply."""
    table = table_of(catalog, request.name, "ReadRows")
    for column in request.columns:
        _check_column(catalog.get(request.name), column)
    slots = table.index.find(Shape(len(keys) // 8, 0).cut_keys(keys)[0])
    stored = slots >= 0
    slots = slots[stored]
    size = len(slots) * table.spec.width
    out, values = begin_stored_rows(stored, size * len(request.columns), allocate)
    for place in range(len(request.columns)):
        table.rows.gather(slots, values[place * size : (place + 1) * size])
    return out


def table_of(catalog: Catalog, name: str, call: str) -> LoadedTable:
    served = catalog.get(name)
    served.spec.check_table(call)
    assert isinstance(served.store, LoadedTable)
    return served.store


def _check_column(served: Served, column: str) -> None:
    if column != WEIGHTS:
        raise InvalidError(
            f"a model server has only the weights of {served.spec.name!r}, not {column!r}: ask the"
            " cluster, or serve an average of a checkpoint with source="
        )


def _pool(served: Served, keys: BagKeys, out: Floats) -> None:
    name, width = served.spec.name, served.spec.width
    bounds, (ids, places) = bounds_of(name, keys), grouping.distinct(keys.ids)
    if 4 * width * len(ids) > limits.MESSAGE_BYTES:
        raise LimitError(
            f"the bags of {name!r} have {len(ids):,} distinct ids, whose rows exceed the limit of "
            f"{limits.MESSAGE_BYTES:,} bytes; split the call"
        )
    rows = np.empty((len(ids), width), np.float32)
    served.store.read(ids, rows.reshape(-1))
    sum_rows(rows, Groups(bounds, places, keys.weights), out)
