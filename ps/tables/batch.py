"""CallQueue what a request names and carries into checked arrays. A shard trusts no client."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ps import limits
from ps.arrays import NO_FLOATS, Bytes, Floats, Ints
from ps.errors import InvalidError, LimitError
from ps.kernels import wire
from ps.kernels.index.index_set import IndexSet
from ps.protocol.payloads import BagKeys, Shape, key_bytes
from ps.protocol.v1.ps_pb2 import Parts, Push
from ps.tables.bags import BagPart
from ps.tables.dense_slice import DenseSlice
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.store import Store


class BatchPlan:
    """What is the same for every request with the same names.

    Tables that come as bags are in `bagged` alone, and have a plan of their own in `of_bags`.
    """

    def __init__(
        self,
        listed: Sequence[Store],
        whole: Sequence[DenseSlice],
        bagged: Sequence[EmbeddingTable] = (),
    ) -> None:
        self.listed, self.whole, self.bagged = listed, whole, bagged
        self.stores = [*listed, *whole]
        self.names = tuple(store.spec.name for store in self.stores)
        self.rows = [store.rows for store in listed]
        self.indexes = IndexSet([store.index for store in listed])
        self.width_list = [store.spec.width for store in listed]
        self.widths = np.array(self.width_list, np.int64)
        self.whole_size = sum(piece.size for piece in whole)
        self.noisy = any(store.spec.dtype == "bfloat16" for store in listed)

    @cached_property
    def of_bags(self) -> "BatchPlan":
        """Lists the tables of the bags."""
        return BatchPlan(self.bagged, [])

    @cached_property
    def of_all(self) -> "BatchPlan":
        """Lists the tables of the bags after the other listed names."""
        return BatchPlan([*self.listed, *self.bagged], self.whole) if self.bagged else self

    @cached_property
    def limits(self) -> Floats:
        """On the magnitude of each part's gradient."""
        optimizers = (store.spec.optimizer for store in self.stores)
        largest = wire.LARGEST[wire.FLOAT32]
        return np.array([o.gradient_limit if o else largest for o in optimizers], np.float32)

    @cached_property
    def restricts_gradient_kind(self) -> list[tuple[Store, bool]]:
        """The stores, each with its kind of gradient, that may refuse it."""
        kinds = [(store, part < len(self.listed)) for part, store in enumerate(self.stores)]
        return [
            (store, sparse)
            for store, sparse in kinds
            if not (o := store.spec.optimizer) or o.refusal(sparse) or not o.mixes
        ]

    @cached_property
    def summed(self) -> list[str]:
        """The tables whose optimizer needs a sum over all shards."""
        specs = (store.spec for store in self.listed)
        return [spec.name for spec in specs if spec.is_table and spec.initial_sum is not None]


@dataclass(slots=True)
class Batch:
    plan: BatchPlan
    counts: Ints
    ids: Ints
    size: int  # of the listed rows' values, which the whole pieces' follow
    values: Floats = field(default_factory=lambda: NO_FLOATS)
    lr: Mapping[str, float] = field(default_factory=dict)
    square_sums: Mapping[str, float] = field(default_factory=dict)
    resumed: Sequence[str] = ()
    dense_rows: Sequence[str] = ()
    bags: Sequence[BagPart] = ()

    @classmethod
    def of(
        cls,
        listed: Sequence[tuple[Store, Ints, Floats]],
        whole: Sequence[tuple[DenseSlice, Floats]],
    ) -> "Batch":
        plan = BatchPlan([part[0] for part in listed], [part[0] for part in whole])
        counts = np.array([len(part[1]) for part in listed], np.int64)
        ids = np.concatenate([counts[:0], *(part[1] for part in listed)])
        arrays = [part[2] for part in listed] + [part[1] for part in whole]
        values = np.concatenate([NO_FLOATS, *(array.reshape(-1) for array in arrays)])
        return cls(plan, counts, ids, len(values) - plan.whole_size, values)

    def of_bags(self, ids: Sequence[Ints]) -> "Batch":
        """Lists these ids, with no values, for each of the bags' tables."""
        counts = np.array([len(own) for own in ids], np.int64)
        terms = self.lr, self.square_sums, self.resumed
        return Batch(self.plan.of_bags, counts, np.concatenate(ids), 0, NO_FLOATS, *terms)

    def spans(self) -> list[tuple[Store, slice, slice]]:
        """Each listed store, with the place of its ids and of its values."""
        spans, row, value = [], 0, 0
        for store, count in zip(self.plan.listed, self.counts.tolist(), strict=True):
            size = count * store.spec.width
            spans.append((store, slice(row, row + count), slice(value, value + size)))
            row, value = row + count, value + size
        return spans

    def listed(self) -> list[tuple[Store, Ints, Floats]]:
        return [
            (store, self.ids[ids], self.values[values].reshape(-1, store.spec.width))
            for store, ids, values in self.spans()
        ]

    def whole(self) -> list[tuple[DenseSlice, Floats]]:
        parts, start = [], self.size
        for piece in self.plan.whole:
            parts.append((piece, self.values[start : start + piece.size]))
            start += piece.size
        return parts

    def parts(self) -> list[tuple[Store, Floats]]:
        """Every store with its flat values."""
        return [(store, self.values[values]) for store, _, values in self.spans()] + [*self.whole()]


def read_keys(plan: BatchPlan, parts: Parts, payload: Bytes, encoding: int) -> tuple[Batch, Shape]:
    """For a pull or a check. The shape is that of the pull's reply, or of the push to come."""
    counts, shape = _measure(plan, parts, encoding)
    ids, keys = shape.cut_keys(payload)
    batch = Batch(plan, counts, ids, shape.listed)
    if keys:
        batch.bags = _read_bags(plan, keys, NO_FLOATS)
    return batch, shape


def read_push(plan: BatchPlan, push: Push, payload: Bytes) -> tuple[Batch, Bytes]:
    """The batch, and the rest of the payload, which is for `then_pull`."""
    counts, shape = _measure(plan, push.parts, push.encoding)
    pulled = key_bytes(push.then_pull.parts) if push.HasField("then_pull") else 0
    encoded, key_data, rest = shape.cut_push(payload, pulled)
    ids, keys = shape.cut_keys(key_data)
    values = wire.decode(encoded, push.encoding)
    terms = push.lr, push.square_sums, push.resumed, push.dense_rows
    batch = Batch(plan, counts, ids, shape.listed, values[: shape.listed + shape.whole], *terms)
    if keys:
        batch.bags = _read_bags(plan, keys, shape.cut_values(values)[2])
    for numbers, what in ((batch.lr, "rate"), (batch.square_sums, "sum of squares")):
        if numbers:
            for name, number in numbers.items():
                if not (math.isfinite(number) and number >= 0):
                    raise InvalidError(f"the {what} for {name!r} cannot be {number}")
    return batch, rest


def check_gradients(batch: Batch) -> None:
    plan = batch.plan
    check_kinds(batch)
    bad = wire.first_exceeding(batch.values, batch.counts, plan.widths, plan.limits)
    if plan.whole:
        for part, (_, values) in enumerate(batch.whole(), len(plan.listed)):
            if wire.exceeds(values, plan.limits[part]):
                bad = part
    if bad >= 0:
        raise InvalidError(
            f"the gradient of {plan.names[bad]!r} has NaN, infinity or a value beyond "
            f"{plan.limits[bad]:.3g}"
        )


def check_kinds(batch: Batch) -> None:
    for store, sparse in batch.plan.of_all.restricts_gradient_kind:
        store.check_kind(sparse and store.spec.name not in batch.dense_rows)
    if batch.dense_rows:
        for store in batch.plan.of_all.listed:
            if store.spec.name in batch.dense_rows:
                store.check_kind(False)
                if not store.spec.may_split:
                    raise InvalidError(f"{store.spec.name!r} takes a dense gradient only whole")


def check_weights(batch: Batch) -> None:
    for store, values in batch.parts():
        if wire.exceeds(values, store.spec.largest_weight):
            raise InvalidError(f"the values for {store.spec.name!r} have NaN or infinity")


def _read_bags(plan: BatchPlan, keys: list[BagKeys], values: Floats) -> list[BagPart]:
    parts, start = [], 0
    for table, own in zip(plan.bagged, keys, strict=True):
        stop = start + len(own.sizes) * table.spec.width
        parts.append(BagPart.of(table, own, values[start:stop]))
        start = stop
    return parts


def _measure(plan: BatchPlan, parts: Parts, encoding: int) -> tuple[Ints, Shape]:
    counts = parts.counts[:]
    if len(counts) != len(plan.listed):
        raise InvalidError(f"{len(plan.listed)} names need as many counts, not {len(counts)}")
    listed, pooled = sum(map(int.__mul__, counts, plan.width_list)), 0
    entries = parts.bags[:] if plan.bagged else []
    for table, bags in zip(plan.bagged, entries, strict=True):
        if bags.ids >= limits.BAG_IDS:
            raise LimitError(
                f"the bags of {bags.name!r} must have fewer than {limits.BAG_IDS:,} ids"
            )
        pooled += bags.bags * table.spec.width
    shape = Shape(sum(counts), listed, plan.whole_size, encoding, entries, pooled)
    if 4 * shape.values > limits.MESSAGE_BYTES:
        raise LimitError(
            f"{shape.values:,} values exceed the limit of {limits.MESSAGE_BYTES:,} bytes "
            "for one call to one shard; split the call"
        )
    return np.array(counts, np.int64), shape
