"""Turns what a request names and carries into checked arrays. A shard trusts no client."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ps import limits
from ps.arrays import NO_FLOATS, Bytes, Floats, Ints
from ps.errors import InvalidError, LimitError
from ps.kernels import wire
from ps.protocol.messages import ids_offset
from ps.protocol.v1.ps_pb2 import Parts, Push
from ps.server.piece import Piece
from ps.server.store import Store


class Plan:
    """What is the same for every request with the same names."""

    def __init__(self, listed: Sequence[Store], whole: Sequence[Piece]) -> None:
        self.listed, self.whole = listed, whole
        self.stores = [*listed, *whole]
        self.names = tuple(store.spec.name for store in self.stores)
        self.rows = [store.rows for store in listed]
        self.addresses = np.array([store.address for store in listed], np.int64)
        self.width_list = [store.spec.width for store in listed]
        self.widths = np.array(self.width_list, np.int64)
        self.whole_size = sum(piece.size for piece in whole)
        self.noisy = any(store.spec.dtype == "bfloat16" for store in listed)

    @cached_property
    def limits(self) -> Floats:
        """On the magnitude of each part's gradient."""
        optimizers = (store.spec.optimizer for store in self.stores)
        largest = wire.LARGEST[wire.FLOAT32]
        return np.array([o.gradient_limit if o else largest for o in optimizers], np.float32)

    @cached_property
    def fussy(self) -> list[tuple[Store, bool]]:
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
    plan: Plan
    counts: Ints
    ids: Ints
    size: int  # of the listed rows' values, which the whole pieces' follow
    values: Floats = field(default_factory=lambda: NO_FLOATS)
    lr: Mapping[str, float] = field(default_factory=dict)
    square_sums: Mapping[str, float] = field(default_factory=dict)
    resumed: Sequence[str] = ()
    dense_rows: Sequence[str] = ()

    @classmethod
    def of(
        cls, listed: Sequence[tuple[Store, Ints, Floats]], whole: Sequence[tuple[Piece, Floats]]
    ) -> "Batch":
        plan = Plan([part[0] for part in listed], [part[0] for part in whole])
        counts = np.array([len(part[1]) for part in listed], np.int64)
        ids = np.concatenate([counts[:0], *(part[1] for part in listed)])
        arrays = [part[2] for part in listed] + [part[1] for part in whole]
        values = np.concatenate([NO_FLOATS, *(array.reshape(-1) for array in arrays)])
        return cls(plan, counts, ids, len(values) - plan.whole_size, values)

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

    def whole(self) -> list[tuple[Piece, Floats]]:
        parts, start = [], self.size
        for piece in self.plan.whole:
            parts.append((piece, self.values[start : start + piece.size]))
            start += piece.size
        return parts

    def parts(self) -> list[tuple[Store, Floats]]:
        """Every store with its flat values."""
        return [(store, self.values[values]) for store, _, values in self.spans()] + [*self.whole()]


def read_ids(plan: Plan, parts: Parts, payload: Bytes) -> Batch:
    """For a payload of ids alone."""
    counts, rows, size = _measure(plan, parts)
    _check_length(payload, 8 * rows)
    return Batch(plan, counts, payload.view(np.int64), size)


def read_push(plan: Plan, push: Push, payload: Bytes) -> tuple[Batch, Bytes]:
    """The batch, and the rest of the payload, which is for `then_pull`."""
    counts, rows, size = _measure(plan, push.parts)
    value_bytes = (size + plan.whole_size) * item_bytes(push.encoding)
    start = ids_offset(value_bytes)
    stop = start + 8 * rows
    if push.HasField("then_pull"):
        _check_length(payload, stop + 8 * sum(push.then_pull.parts.counts))
    elif rows or len(payload) != value_bytes:  # with no ids, the padding is optional
        _check_length(payload, stop)
    ids = payload[start:stop].view(np.int64)
    values = wire.decode(payload[:value_bytes], push.encoding)
    batch = Batch(
        plan, counts, ids, size, values, push.lr, push.square_sums, push.resumed, push.dense_rows
    )
    for numbers, what in ((batch.lr, "rate"), (batch.square_sums, "sum of squares")):
        if numbers:
            for name, number in numbers.items():
                if not (math.isfinite(number) and number >= 0):
                    raise InvalidError(f"the {what} for {name!r} cannot be {number}")
    return batch, payload[stop:]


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
    for store, sparse in batch.plan.fussy:
        store.check_kind(sparse and store.spec.name not in batch.dense_rows)
    if batch.dense_rows:
        for store in batch.plan.listed:
            if store.spec.name in batch.dense_rows:
                store.check_kind(False)
                if not store.spec.may_split:
                    raise InvalidError(f"{store.spec.name!r} takes a dense gradient only whole")


def check_weights(batch: Batch) -> None:
    for store, values in batch.parts():
        if wire.exceeds(values, store.spec.largest_weight):
            raise InvalidError(f"the values for {store.spec.name!r} have NaN or infinity")


def item_bytes(encoding: int) -> int:
    if not 0 <= encoding < len(wire.ITEM_BYTES):
        raise InvalidError(f"there is no encoding {encoding}")
    return wire.ITEM_BYTES[encoding]


def _measure(plan: Plan, parts: Parts) -> tuple[Ints, int, int]:
    """In Python's integers, which no count can overflow."""
    counts = parts.counts[:]
    if len(counts) != len(plan.listed):
        raise InvalidError(f"{len(plan.listed)} names need as many counts, not {len(counts)}")
    size = sum(map(int.__mul__, counts, plan.width_list))
    if 4 * (size + plan.whole_size) > limits.MESSAGE_BYTES:
        raise LimitError(
            f"{size + plan.whole_size:,} values exceed the limit of {limits.MESSAGE_BYTES:,} bytes "
            "for one call to one shard; split the call"
        )
    return np.array(counts, np.int64), sum(counts), size


def _check_length(payload: Bytes, expected: int) -> None:
    if len(payload) != expected:
        raise InvalidError(f"the payload should have {expected:,} bytes, not {len(payload):,}")
