"""Gets a batch of gradients ready to be applied. This may refuse it, and changes no store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ps import limits
from ps.arrays import Floats, Ints
from ps.errors import InvalidError, LimitError
from ps.kernels import wire
from ps.kernels.backend import Groups
from ps.tables.bags import BagPart
from ps.tables.batch import Batch
from ps.tables.checks import check_gradients
from ps.tables.duplicates import dedup, dedup_mode
from ps.tables.parameter_store import Found, ParameterStore
from ps.tables.store import Store


class Prepared(NamedTuple):
    """Checked gradients, with their duplicates merged and their rows looked up."""

    batch: Batch
    found: Found
    distinct: bool  # No store has an id twice.
    # For bags, the batch has no values. Each table's gradients are sums of these rows instead.
    sums: Sequence[tuple[Floats, Groups]] = ()


def prepare(parameters: ParameterStore, batch: Batch) -> tuple[list[Prepared], dict[Store, int]]:
    """Returns the work for `apply_gradients`, and the most rows that it can add to each table."""
    if batch.bags and any(map(BagPart.may_overflow, batch.bags, batch.plan.of_bags.limits)):
        batch = without_bags(parameters, batch)  # Only the merged gradients can tell.
    check_gradients(batch)
    rows = _prepare_rows(parameters, batch)
    work, new_rows = [rows], parameters.new_rows(rows.batch, rows.found)
    if batch.bags:
        work.append(bags := _prepare_bags(parameters, batch))
        new_rows |= parameters.new_rows(bags.batch, bags.found)
    return work, new_rows


def without_bags(parameters: ParameterStore, batch: Batch) -> Batch:
    """Returns the same gradients as listed rows, merged only where the optimizer adds them."""
    listed, backend = batch.listed(), parameters.context.backend
    for part in batch.bags:
        spec = part.table.spec
        if wire.exceeds(part.values.reshape(-1), wire.LARGEST[wire.FLOAT32]):
            raise InvalidError(f"the gradient of {spec.name!r} has NaN or infinity")
        ids, groups = _gradients(parameters, part, dedup_mode(spec) == "sum")
        if 4 * len(ids) * spec.width > limits.MESSAGE_BYTES:
            raise LimitError(
                f"the bags of {spec.name!r} stand for {len(ids):,} rows, which exceed the limit of "
                f"{limits.MESSAGE_BYTES:,} bytes for one call to one shard; split the call"
            )
        listed.append((part.table, ids, backend.sum_groups(part.values, groups)))
    return _with_rows(
        replace(batch, plan=batch.plan.of_all, bags=()), Batch.of(listed, batch.whole())
    )


def unpacked_bytes(work: list[Prepared]) -> int:
    """For a batch that came with bags, returns the size of their gradients as listed rows."""
    batch = work[-1].batch
    return 4 * int(batch.counts @ batch.plan.widths)


def _prepare_rows(parameters: ParameterStore, batch: Batch) -> Prepared:
    distinct = not parameters.has_repeats(batch)
    if not distinct and any(dedup_mode(store.spec) for store in batch.plan.listed):
        backend = parameters.context.backend
        listed = [(s, *dedup(backend, s.spec, ids, values)) for s, ids, values in batch.listed()]
        batch = _with_rows(batch, Batch.of(listed, batch.whole()))
        check_gradients(batch)
        distinct = not parameters.has_repeats(batch)
    return Prepared(batch, parameters.find_again(batch), distinct)


def _prepare_bags(parameters: ParameterStore, batch: Batch) -> Prepared:
    modes = [dedup_mode(part.table.spec) for part in batch.bags]
    ids, sums = [], []
    for part, mode in zip(batch.bags, modes, strict=True):
        own, groups = _gradients(parameters, part, mode is not None)
        ids.append(own)
        sums.append((part.values, groups._replace(mean=mode == "mean")))
    listed = batch.of_bags(ids)
    return Prepared(listed, parameters.find_again(listed), all(modes), sums)


def _gradients(parameters: ParameterStore, part: BagPart, merged: bool) -> tuple[Ints, Groups]:
    """Returns ids, and the gradient of each as a sum of the bags' gradients."""
    if not merged:
        return part.ids, part.by_occurrence()
    distinct = parameters.distinct_ids(part, keep=False)
    return distinct.ids, part.by_id(distinct)


def _with_rows(batch: Batch, rows: Batch) -> Batch:
    return replace(batch, counts=rows.counts, ids=rows.ids, size=rows.size, values=rows.values)
