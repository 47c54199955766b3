"""Turns what a pull or push names and carries into a batch. A shard trusts no client."""

import math

import numpy as np

from ps.arrays import NO_FLOATS, Bytes, Floats, Ints
from ps.errors import InvalidError
from ps.kernels import wire
from ps.protocol.parts import bounds_of, counts_of, measure
from ps.protocol.payloads import BagKeys, Shape, key_bytes
from ps.protocol.v1.ps_pb2 import Parts, Push, Request
from ps.tables.bags import BagPart
from ps.tables.batch import Batch, BatchPlan
from ps.tables.parameter_store import ParameterStore


def plan_of(parameters: ParameterStore, namespace: str, parts: Parts) -> BatchPlan:
    bagged = tuple([bags.name for bags in parts.bags]) if parts.bags else ()
    return parameters.plan(namespace, tuple(parts.names[:]), tuple(parts.whole[:]), bagged)


def read_keys(plan: BatchPlan, parts: Parts, payload: Bytes, encoding: int) -> tuple[Batch, Shape]:
    """Reads a pull or a check. The shape is that of the pull's reply, or of the push to come."""
    counts, shape = _measure(plan, parts, encoding)
    ids, keys = shape.cut_keys(payload)
    batch = Batch(plan, counts, ids, shape.listed)
    if keys:
        batch.bags = _read_bags(plan, keys, NO_FLOATS)
    return batch, shape


def read_push(plan: BatchPlan, push: Push, payload: Bytes) -> Batch:
    """Reads a push. Unless its values need decoding, the batch is a view of `payload`."""
    counts, shape = _measure(plan, push.parts, push.encoding)
    pulled = key_bytes(push.then_pull.parts) if push.HasField("then_pull") else 0
    encoded, key_data, _ = shape.cut_push(payload, pulled)
    ids, keys = shape.cut_keys(key_data)
    values = wire.decode(encoded, push.encoding)
    options = push.lr, push.square_sums, push.resumed, push.dense_rows
    batch = Batch(plan, counts, ids, shape.listed, values[: shape.listed + shape.whole], *options)
    if keys:
        batch.bags = _read_bags(plan, keys, shape.cut_values(values)[2])
    for numbers, what in ((batch.lr, "rate"), (batch.square_sums, "sum of squares")):
        if numbers:
            for name, number in numbers.items():
                if not (math.isfinite(number) and number >= 0):
                    raise InvalidError(f"the {what} for {name!r} cannot be {number}")
    return batch


def read_deletion(plan: BatchPlan, parts: Parts, payload: Bytes) -> Batch:
    """Reads the ids of a deletion, or of its check."""
    if plan.bagged:
        raise InvalidError("a deletion takes ids, and no bags")
    for store in plan.stores:
        store.spec.check_table("delete")
    counts = counts_of(parts, len(plan.listed))
    ids, _ = Shape(sum(counts), 0).cut_keys(payload)
    return Batch(plan, np.array(counts, np.int64), ids, 0)


def names_in(request: Request) -> list[str]:
    """Returns every name that a worker's request has."""
    pulls = request.pull, request.push.then_pull, request.apply.then_pull
    names = [request.list_ids.name, request.read_rows.name]
    for parts in (request.push.parts, *(pull.parts for pull in pulls)):
        names += [*parts.names, *parts.whole, *(bags.name for bags in parts.bags)]
    return names


def then_pull_keys(push: Push, payload: Bytes) -> Bytes:
    """Returns the keys of the pull that follows a push which `read_push` has accepted."""
    return payload[len(payload) - key_bytes(push.then_pull.parts) :]


def _read_bags(plan: BatchPlan, keys: list[BagKeys], values: Floats) -> list[BagPart]:
    parts, start = [], 0
    for table, own in zip(plan.bagged, keys, strict=True):
        stop = start + len(own.sizes) * table.spec.width
        bounds, rows = bounds_of(table.spec.name, own), values[start:stop]
        parts.append(
            BagPart(table, own.ids, bounds, own.weights, rows.reshape(-1, table.spec.width))
        )
        start = stop
    return parts


def _measure(plan: BatchPlan, parts: Parts, encoding: int) -> tuple[Ints, Shape]:
    counts, shape = measure(parts, plan.width_list, plan.whole_size, plan.bag_widths, encoding)
    return np.array(counts, np.int64), shape
