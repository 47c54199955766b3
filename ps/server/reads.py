"""Answers pulls."""

import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.kernels import wire
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Pull, Reply, State
from ps.server.batch import Batch, item_bytes, read_ids
from ps.server.model import Model


def pull(model: Model, request: Pull, payload: Bytes, allocate: Allocate, reply: Reply) -> Bytes:
    batch = read_ids(model.plan(request.parts), request.parts, payload)
    encoding, size = request.encoding, batch.size + batch.plan.whole_size
    if request.column:
        return _column(model, batch, request, allocate, reply)
    out = allocate(size * item_bytes(encoding))
    if encoding == wire.FLOAT32:
        model.gather(batch, out.view(np.float32))
    else:
        model.gather(batch, values := np.empty(size, np.float32))
        wire.encode(values, encoding, out)
    return out


def _column(model: Model, batch: Batch, request: Pull, allocate: Allocate, reply: Reply) -> Bytes:
    if len(batch.plan.stores) != 1:
        raise InvalidError("a pull of a column takes exactly one name")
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
    out = allocate(values.size * item_bytes(request.encoding))
    return wire.encode(values.reshape(-1), request.encoding, out)
