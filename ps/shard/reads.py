"""Answers pulls. Many threads may do so at once, each with the shard's rows locked for reading."""

import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.kernels import wire
from ps.kernels.backend import WEIGHTS
from ps.protocol.parts import begin_stored_rows
from ps.protocol.payloads import Shape
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Pull, ReadRows, Reply, State
from ps.shard.requests import plan_of, read_keys
from ps.tables.batch import Batch
from ps.tables.parameter_store import ParameterStore
from ps.tables.store import Store


def pull(
    parameters: ParameterStore,
    namespace: str,
    request: Pull,
    payload: Bytes,
    allocate: Allocate,
    reply: Reply,
) -> Bytes:
    """Returns the payload of the reply."""
    encoding, parts = request.encoding, request.parts
    batch, shape = read_keys(plan_of(parameters, namespace, parts), parts, payload, encoding)
    if request.column:
        return _column(parameters, batch, request, allocate, reply)
    out = allocate(shape.value_bytes)
    values = np.empty(shape.values, np.float32) if encoding else out.view(np.float32)
    parameters.gather(batch, values)
    if batch.bags:
        parameters.pool(batch, shape.cut_values(values)[2])
    return wire.encode(values, encoding, out) if encoding else out


def read_rows(
    parameters: ParameterStore, namespace: str, request: ReadRows, keys: Bytes, allocate: Allocate
) -> Bytes:
    """Returns the payload of the reply."""
    plan, columns = parameters.plan(namespace, (request.name,), (), ()), request.columns[:]
    (table,) = plan.listed
    table.spec.check_table("ReadRows")
    for column in columns:
        _check_column(table, column)
    ids, _ = Shape(len(keys) // 8, 0).cut_keys(keys)
    found = parameters.find(Batch(plan, np.array([len(ids)]), ids, 0))
    slots, stored = found.slots, found.slots >= 0
    if found.any_missing:
        ids, slots = ids[stored], slots[stored]
    sizes = [len(slots) * table.spec.columns[column] for column in columns]
    out, values = begin_stored_rows(stored, sum(sizes), allocate)
    for column, count in zip(columns, sizes, strict=True):
        own, values = values[:count], values[count:]
        if column == WEIGHTS:
            parameters.context.backend.gather(plan.rows, np.array([len(slots)]), slots, own)
        else:
            own[:] = table.read(column, ids, slots).reshape(-1)
    return out


def _check_column(store: Store, column: str) -> None:
    if column not in store.spec.columns:
        raise InvalidError(
            f"{store.spec.name!r} has no {column!r}, only {', '.join(store.spec.columns)}"
        )


def _column(
    parameters: ParameterStore, batch: Batch, request: Pull, allocate: Allocate, reply: Reply
) -> Bytes:
    if len(batch.plan.stores) != 1 or batch.bags:
        raise InvalidError("a pull of a column takes exactly one name, and no bags")
    store, column = batch.plan.stores[0], request.column
    _check_column(store, column)
    if batch.plan.whole:
        values = store.rows.read(column, slice(0, len(store)))
    else:
        values = store.read(column, batch.ids, parameters.find(batch).slots)
    reply.state.CopyFrom(State(step=store.step, sum=store.total))
    if store.sparse is not None:
        reply.state.sparse = store.sparse
    out = allocate(values.size * wire.ITEM_BYTES[request.encoding])
    return wire.encode(values.reshape(-1), request.encoding, out)
