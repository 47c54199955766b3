"""Answers pulls."""

import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.kernels import wire
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Pull, Reply, State
from ps.tables.batch import Batch, read_keys
from ps.tables.parameter_store import ParameterStore


def pull(
    model: ParameterStore, request: Pull, payload: Bytes, allocate: Allocate, reply: Reply
) -> Bytes:
    encoding = request.encoding
    batch, shape = read_keys(model.plan(request.parts), request.parts, payload, encoding)
    if request.column:
        return _column(model, batch, request, allocate, reply)
    out = allocate(shape.value_bytes)
    values = np.empty(shape.values, np.float32) if encoding else out.view(np.float32)
    model.gather(batch, values)
    if batch.bags:
        model.pool(batch, shape.cut_values(values)[2])
    return wire.encode(values, encoding, out) if encoding else out


def _column(
    model: ParameterStore, batch: Batch, request: Pull, allocate: Allocate, reply: Reply
) -> Bytes:
    if len(batch.plan.stores) != 1 or batch.bags:
        raise InvalidError("a pull of a column takes exactly one name, and no bags")
    store, column = batch.plan.stores[0], request.column
    if column not in store.spec.columns:
        raise InvalidError(
            f"{store.spec.name!r} has no {column!r}, only {', '.join(store.spec.columns)}"
        )
    if batch.plan.whole:
        values = store.rows.read(column, slice(0, len(store)))
    else:
        values = store.read(column, batch.ids, model.find(batch).slots)
    reply.state.CopyFrom(State(**store.progress()))
    out = allocate(values.size * wire.ITEM_BYTES[request.encoding])
    return wire.encode(values.reshape(-1), request.encoding, out)
