"""Checks of the values in a batch. Each raises `InvalidError`, and changes nothing."""

from ps.errors import InvalidError
from ps.kernels import wire
from ps.tables.batch import Batch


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
    """Checks that each store can take its kind of gradient, dense or sparse."""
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
