"""Writes a checked batch to the stores, once room has been reserved. Nothing here refuses."""

import math

import numpy as np

from ps.arrays import NO_INTS, Floats, Ints
from ps.kernels.backend import Backend, Update
from ps.layout import mix
from ps.tables.batch import Batch
from ps.tables.context import StoreContext
from ps.tables.duplicates import last_of_each
from ps.tables.journal import WHOLE, Change, Journal
from ps.tables.parameter_store import Found, ParameterStore
from ps.tables.prepare import Prepared
from ps.tables.store import Store


def apply_gradients(parameters: ParameterStore, work: list[Prepared]) -> None:
    """Runs the optimizers. Other writes may have been applied since the work was prepared."""
    if work[0].found.slots_version != parameters.slots_version:
        work = [item._replace(found=_find_anew(parameters, item.batch)) for item in work]
    context = parameters.context
    for prepared in work:
        if context.journal.is_open:
            _note(context.journal, prepared.batch)
        if prepared.batch.plan.listed:
            _update_listed(context, prepared)
        if prepared.batch.plan.whole:
            for store, values in prepared.batch.whole():
                _update_whole(context.backend, prepared.batch, store, values)


def assign(context: StoreContext, batch: Batch, found: Found, reset_state: bool) -> None:
    """Overwrites weights. No other write may have been applied since the ids were `found`."""
    if context.journal.is_open:
        _note(context.journal, batch)
    for (store, ids, values), (_, span, _) in zip(batch.listed(), batch.spans(), strict=True):
        winners = last_of_each(ids)
        store.assign(ids[winners], found.slots[span][winners], values[winners], reset_state)
    for store, values in batch.whole():
        store.assign_all(values, reset_state)


def delete(batch: Batch, found: Found) -> None:
    """Removes rows. No other write may have been applied since the ids were `found`."""
    for store, span, _ in batch.spans():
        store.delete(found.slots[span])


def square_sums(backend: Backend, values: Floats) -> list[float]:
    """Returns the sum of squares of each row."""
    sums: list[float] = backend.square_sums(values).tolist() if len(values) else []
    return sums


def _note(journal: Journal, batch: Batch) -> None:
    if (plan := batch.plan).stores:
        counts = batch.counts.tolist() + [WHOLE] * len(plan.whole)
        journal.note(Change(plan.stores[0].spec.namespace, plan.names, counts, batch.ids))


def _find_anew(parameters: ParameterStore, batch: Batch) -> Found:
    found = parameters.find(batch)
    # The room was reserved before, but a table that has evicted rows may have given it back.
    parameters.reserve(parameters.new_rows(batch, found))
    return found


def _update_listed(context: StoreContext, prepared: Prepared) -> None:
    batch, found, distinct, sums = prepared
    plan, backend, slots = batch.plan, context.backend, found.slots
    lr, resumed, dense_rows = dict(batch.lr), batch.resumed[:], batch.dense_rows[:]
    spans = None
    updates, steps, hooked = [], [], []
    for part, store in enumerate(plan.listed):
        name = plan.names[part]
        counts = name not in resumed
        store.begin_step(name not in dense_rows, counts)
        has_new_rows = found.any_missing and found.missing[part]
        summed = store.spec.initial_sum is not None
        if store.has_hooks or summed or has_new_rows:
            spans = spans or batch.spans()
            _, ids, values = spans[part]
            if summed and counts:
                store.add_to_total(_square_sum(backend, batch, store, batch.values[values]))
            store.before_update(batch.ids[ids], slots[ids])
            hooked.append((store, batch.ids[ids]))
        steps.append(store.step)
        if rule := store.rule(lr.get(name)):
            updates.append(Update(store.rows, rule))
        else:
            updates.append(None)  # type: ignore[arg-type]
    plan.indexes.touch(batch.counts, slots, np.array(steps), context.checkpoint_generation)
    noise = _rounding_noise(batch) if plan.has_bfloat16 else None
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
    if (suspect := backend.diverged()) or context.has_diverged:
        for store, ids, _ in batch.spans():
            store.check_finite(slots[ids], suspect)
    for store, written in hooked:
        store.after_update(written)


def _update_whole(backend: Backend, batch: Batch, store: Store, values: Floats) -> None:
    spec = store.spec
    assert spec.optimizer
    store.begin_step(False, spec.name not in batch.resumed)
    norms = None
    if spec.initial_sum is not None:
        store.add_to_total(_square_sum(backend, batch, store, values))
    if spec.optimizer.needs_norms(False):
        gradient = float(backend.square_sums(values.reshape(1, -1))[0])
        norms = backend.weight_square_sum(store.rows, len(values)), gradient
    if rule := store.rule(batch.lr.get(spec.name), norms):
        backend.update_all(Update(store.rows, rule), values)
        store.check_finite(slice(0, len(store)), backend.diverged())
    if store.has_hooks:
        store.after_update(NO_INTS)


def _square_sum(backend: Backend, batch: Batch, store: Store, values: Floats) -> float:
    """Returns the whole gradient's sum of squares. A table's spans shards, so the push has it."""
    if store.spec.is_table:
        return batch.square_sums[store.spec.name]
    rows = values.reshape(-1, store.spec.width) if store.sparse else values.reshape(1, -1)
    return math.fsum(square_sums(backend, rows))


def _rounding_noise(batch: Batch) -> Ints:
    """It is a function of the table, the step and the id, so that replay rounds the same way."""
    seeds = np.array([store.spec.key ^ store.step for store in batch.plan.listed], np.int64)
    salt = np.repeat(mix(seeds.view(np.uint64)), batch.counts)
    noise: Ints = mix(batch.ids.view(np.uint64) ^ salt).view(np.int64)
    return noise
