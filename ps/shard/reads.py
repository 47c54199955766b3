"""Answers pulls. Many threads may do so at once, each with the shard's rows locked for reading."""

from dataclasses import asdict

import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.kernels import wire
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Pull, Reply, State
from ps.shard.requests import plan_of, read_keys
from ps.tables.batch import Batch
from ps.tables.parameter_store import ParameterStore


def pull(
    parameters: ParameterStore, request: Pull, payload: Bytes, allocate: Allocate, reply: Reply
) -> Bytes:
    """Returns the payload of the reply."""
    encoding, parts = request.encoding, request.parts
    batch, shape = read_keys(plan_of(parameters, parts), parts, payload, encoding)
    if request.column:
        return _column(parameters, batch, request, allocate, reply)
    out = allocate(shape.value_bytes)
    values = np.empty(shape.values, np.float32) if encoding else out.view(np.float32)
    parameters.gather(batch, values)
    if batch.bags:
        parameters.pool(batch, shape.cut_values(values)[2])
    return wire.encode(values, encoding, out) if encoding else out


def _column(
    parameters: ParameterStore, batch: Batch, request: Pull, allocate: Allocate, reply: Reply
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
        values = store.read(column, batch.ids, parameters.find(batch).slots)
    reply.state.CopyFrom(State(**asdict(store.progress)))
    out = allocate(values.size * wire.ITEM_BYTES[request.encoding])
    return wire.encode(values.reshape(-1), request.encoding, out)
