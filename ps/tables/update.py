"""Writing a batch. `prepare` may refuse it and changes nothing; what follows cannot fail."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ps import limits
from ps.arrays import NO_INTS, Floats, Ints
from ps.errors import InvalidError, LimitError
from ps.kernels import wire
from ps.kernels.backend import Backend, Groups, Update
from ps.layout import mix
from ps.optim.step import Step
from ps.tables.bags import BagPart
from ps.tables.batch import Batch, check_gradients
from ps.tables.dense_slice import DenseSlice
from ps.tables.parameter_store import Found, ParameterStore
from ps.tables.store import Store


class Prepared(NamedTuple):
    """Rows to update. With `sums`, the batch has no values, and each part has a gradient there."""

    batch: Batch
    found: Found
    distinct: bool
    sums: Sequence[tuple[Floats, Groups]] = ()


def prepare(model: ParameterStore, batch: Batch, limited: bool) -> list[Prepared]:
    if batch.bags and any(map(BagPart.may_overflow, batch.bags, batch.plan.of_bags.limits)):
        batch = without_bags(model, batch)  # Only the merged gradients can tell.
    check_gradients(batch)
    rows = _prepare_rows(model, batch)
    work, new_rows = [rows], model.new_rows(rows.batch, rows.found)
    if batch.bags:
        work.append(bags := _prepare_bags(model, batch))
        new_rows |= model.new_rows(bags.batch, bags.found)
    model.reserve(new_rows, limited)
    return work


def without_bags(model: ParameterStore, batch: Batch) -> Batch:
    """The same gradients as listed rows, merged only where the optimizer adds duplicates."""
    listed = batch.listed()
    for part in batch.bags:
        spec = part.table.spec
        if wire.exceeds(part.values.reshape(-1), wire.LARGEST[wire.FLOAT32]):
            raise InvalidError(f"the gradient of {spec.name!r} has NaN or infinity")
        ids, groups = _gradients(model, part, _dedup_mode(part.table) == "sum")
        if 4 * len(ids) * spec.width > limits.MESSAGE_BYTES:
            raise LimitError(
                f"the bags of {spec.name!r} stand for {len(ids):,} rows, which exceed the limit of "
                f"{limits.MESSAGE_BYTES:,} bytes for one call to one shard; split the call"
            )
        listed.append((part.table, ids, model.context.backend.sum_groups(part.values, groups)))
    return _with_rows(
        replace(batch, plan=batch.plan.of_all, bags=()), Batch.of(listed, batch.whole())
    )


def unpacked_bytes(work: list[Prepared]) -> int:
    """For a batch that came with bags, the size of their gradients as listed rows."""
    batch = work[-1].batch
    return 4 * int(batch.counts @ batch.plan.widths)


def _prepare_rows(model: ParameterStore, batch: Batch) -> Prepared:
    distinct = not model.has_repeats(batch)
    if not distinct and any(_dedup_mode(store) for store in batch.plan.listed):
        backend = model.context.backend
        merged = Batch.of([dedup(backend, *part) for part in batch.listed()], batch.whole())
        batch = _with_rows(batch, merged)
        check_gradients(batch)
        distinct = not model.has_repeats(batch)
    return Prepared(batch, model.find_again(batch), distinct)


def _prepare_bags(model: ParameterStore, batch: Batch) -> Prepared:
    modes = [_dedup_mode(part.table) for part in batch.bags]
    ids, sums = [], []
    for part, mode in zip(batch.bags, modes, strict=True):
        own, groups = _gradients(model, part, mode is not None)
        ids.append(own)
        sums.append((part.values, groups._replace(mean=mode == "mean")))
    listed = batch.of_bags(ids)
    return Prepared(listed, model.find_again(listed), all(modes), sums)


def _gradients(model: ParameterStore, part: BagPart, merged: bool) -> tuple[Ints, Groups]:
    """Ids, and the gradient of each as a sum of the bags' gradients."""
    if not merged:
        return part.ids, part.by_occurrence()
    found = model.recent_bags.take(part)
    return found.ids, part.by_id(found)


def _with_rows(batch: Batch, rows: Batch) -> Batch:
    return replace(batch, counts=rows.counts, ids=rows.ids, size=rows.size, values=rows.values)


def dedup(backend: Backend, store: Store, ids: Ints, values: Floats) -> tuple[Store, Ints, Floats]:
    mode = _dedup_mode(store)
    if mode is None or len(ids) < 2:
        return store, ids, values
    return store, *backend.dedup(ids, values, mode == "mean")


def apply_gradients(model: ParameterStore, work: list[Prepared]) -> None:
    for prepared in work:
        if prepared.batch.plan.listed:
            _update_listed(model, prepared)
        if prepared.batch.plan.whole:
            for piece, values in prepared.batch.whole():
                _update_whole(model.context.backend, prepared.batch, piece, values)


def assign(model: ParameterStore, batch: Batch, found: Found) -> None:
    for (store, ids, values), (_, span, _) in zip(batch.listed(), batch.spans(), strict=True):
        last = last_of_each(ids)
        if len(last) < len(ids):
            store.assign(ids[last], found.slots[span][last], values[last])
        else:
            store.assign(ids, found.slots[span], values)
    for piece, values in batch.whole():
        piece.assign(NO_INTS, slice(0, len(piece)), values.reshape(len(piece), -1))
    model.resized()


def last_of_each(ids: Ints) -> Ints:
    """The places of the values that win, in an order that no grouping by shard changes."""
    last: Ints = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
    return last


def square_sums(backend: Backend, values: Floats) -> list[float]:
    """One per row."""
    sums: list[float] = backend.square_sums(values).tolist() if len(values) else []
    return sums


def _dedup_mode(store: Store) -> str | None:
    return store.spec.optimizer.slice_dedup if store.spec.optimizer else None


def _update_listed(model: ParameterStore, prepared: Prepared) -> None:
    batch, found, distinct, sums = prepared
    plan, context, slots = batch.plan, model.context, found.slots
    backend = context.backend
    lr, resumed, dense_rows = dict(batch.lr), batch.resumed[:], batch.dense_rows[:]
    spans = None
    updates, steps, hooked = [], [], []
    for part, store in enumerate(plan.listed):
        name = plan.names[part]
        fresh = name not in resumed
        store.step += fresh
        store.sparse = name not in dense_rows
        if store.hooks or store.total is not None or (found.any_missing and found.missing[part]):
            spans = spans or batch.spans()
            _, ids, values = spans[part]
            if store.total is not None and fresh:
                _add_sum(backend, batch, store, batch.values[values])
            store.before_update(batch.ids[ids], slots[ids])
            hooked.append((store, batch.ids[ids]))
        steps.append(store.step)
        if step := _step(store, lr.get(name)):
            updates.append(Update(store.rows, step))
        else:
            updates.append(None)  # type: ignore[arg-type]
    plan.indexes.touch(batch.counts, slots, np.array(steps), context.era)
    noise = _noise(batch) if plan.noisy else None
    if sums:
        for change, (_, ids, _), (rows, groups) in zip(updates, batch.spans(), sums, strict=True):
            if change:
                words = None if noise is None else noise[ids]
                backend.update_groups(change, slots[ids], rows, groups, words, distinct)
    elif all(updates):
        backend.update(updates, batch.counts, slots, batch.values[: batch.size], noise, distinct)
    else:
        for part, (_, ids, values) in enumerate(batch.spans()):
            if updates[part]:
                backend.update(
                    updates[part : part + 1],
                    batch.counts[part : part + 1],
                    slots[ids],
                    batch.values[values],
                    None if noise is None else noise[ids],
                    distinct,
                )
    if (suspect := backend.diverged()) or context.diverged:
        for store, ids, _ in batch.spans():
            store.check_finite(slots[ids], suspect)
    for store, written in hooked:
        store.after_update(written)
    if hooked:
        model.resized()


def _update_whole(backend: Backend, batch: Batch, piece: DenseSlice, values: Floats) -> None:
    spec = piece.spec
    assert spec.optimizer
    piece.step += spec.name not in batch.resumed
    piece.sparse = False
    norms = None
    if piece.total is not None:
        _add_sum(backend, batch, piece, values)
    if spec.optimizer.needs_norms(False):
        gradient = float(backend.square_sums(values.reshape(1, -1))[0])
        norms = backend.weight_square_sum(piece.rows, piece.size), gradient
    if step := _step(piece, batch.lr.get(spec.name), norms):
        backend.update_all(Update(piece.rows, step), values)
        piece.check_finite(slice(0, len(piece)), backend.diverged())
    if piece.hooks:
        piece.after_update(NO_INTS)


def _step(store: Store, lr: float | None, norms: tuple[float, float] | None = None) -> Step | None:
    spec = store.spec
    assert spec.optimizer and store.sparse is not None
    return spec.optimizer.step(
        max(store.step, 1),
        sparse=store.sparse,
        ndim=spec.ndim,
        lr=lr,
        norms=norms,
        total=store.total,
    )


def _add_sum(backend: Backend, batch: Batch, store: Store, values: Floats) -> None:
    spec = store.spec
    assert spec.optimizer and store.total is not None
    if spec.is_table:
        added = batch.square_sums[spec.name]
    else:
        rows = values.reshape(-1, spec.width) if store.sparse else values.reshape(1, -1)
        added = math.fsum(square_sums(backend, rows))
    if spec.optimizer.enabled:
        store.total = spec.optimizer.add_sum(store.total, added)


def _noise(batch: Batch) -> Ints:
    """A function of the table, the step and the id, so that replay rounds the same way."""
    seeds = np.array([store.spec.key ^ store.step for store in batch.plan.listed], np.int64)
    salt = np.repeat(mix(seeds.view(np.uint64)), batch.counts)
    noise: Ints = mix(batch.ids.view(np.uint64) ^ salt).view(np.int64)
    return noise
