"""Checks what users pass against the specs, before anything is sent."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ps.arrays import NO_FLOATS, Ints
from ps.bags import BagGradient, Bags, Features, check_vectors
from ps.client.directory import Directory
from ps.client.pending import PendingPush
from ps.client.push_request import PushPart
from ps.errors import InvalidError
from ps.kernels import wire
from ps.kernels.pooling import features_of
from ps.protocol.catalog import Entry
from ps.protocol.deadline import Deadline
from ps.protocol.spec import Spec, check_name
from ps.protocol.v1.ps_pb2 import Push
from ps.slices import GradientSlice, as_flag, as_ids, as_values


def entry_of(directory: Directory, name: Any, deadline: Deadline) -> Entry:
    """Returns what a name was declared as, asking the coordinator if it is not known yet."""
    if not isinstance(name, str):
        raise InvalidError(f"a name must be a string, not {name!r:.80}")
    return directory.entry(name, deadline)


def as_names(given: Any, what: str = "names") -> list[str]:
    """Checks a list of names that may not be empty. A single name stands for itself."""
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names:
        raise InvalidError(f"{what} is empty; give at least one")
    for name in names:
        check_name(name)
    return list(dict.fromkeys(names))


def renaming(given: Any) -> dict[str, str]:
    _check_mapping(given, "rename={name in the checkpoint: name in the cluster}")
    for name in (*given, *given.values()):
        check_name(name)
    return dict(given)


def wanted(
    directory: Directory, given: Any, deadline: Deadline
) -> dict[str, Ints | Features | None]:
    """Checks what a pull asks for, and sets aside memory for its pooled bags."""
    _check_mapping(given, "{name: ids or None}")
    checked: dict[str, Ints | Features | None] = {}
    for name, ids in given.items():
        spec = entry_of(directory, name, deadline).spec
        if ids is None and spec.is_table:
            raise InvalidError(f"{name!r} is a table, with a row for every id; say which ids")
        if isinstance(ids, Bags | Features):
            checked[name] = features_of(name, ids, spec.row_shape)
        else:
            checked[name] = None if ids is None else as_ids(ids, name)
    return checked


def gradients(directory: Directory, given: Any, lr: Any, deadline: Deadline) -> PendingPush:
    """Checks a push's gradients and rates. Their values are checked later, as they are packed."""
    try:
        return _gradients(directory, given, lr, deadline)
    except InvalidError:
        known = directory.view.layout.version  # The name may have been thawed or altered since.
        if not directory.try_load(deadline) or directory.view.layout.version == known:
            raise
    return _gradients(directory, given, lr, deadline)


def _gradients(directory: Directory, given: Any, lr: Any, deadline: Deadline) -> PendingPush:
    _check_mapping(given, "{name: gradient}")
    parts, entries, version = [], {}, directory.view.layout.version
    for name, gradient in given.items():
        entry = entries[name] = entry_of(directory, name, deadline)
        spec = entry.spec
        if isinstance(gradient, GradientSlice | BagGradient):
            if not (spec.is_table and spec.optimizer):  # Otherwise its creation checked this.
                spec.check_gradient(True)
            if isinstance(gradient, BagGradient):
                parts.append(_bag_rows(spec, gradient))
            else:
                parts.append(rows(spec, gradient.indices, gradient.values))
        else:
            spec.check_gradient(False)
            parts.append(PushPart(name, None, as_values(gradient, name, spec.shape).reshape(-1)))
    rates = {} if lr is None else _rates(lr, given)
    for name, rate in rates.items():
        optimizer = entries[name].spec.optimizer
        if rate and optimizer and not optimizer.enabled:
            raise InvalidError(
                f"{name!r} has an optimizer with lr=0, which switches it off; give it a positive "
                "lr with client.alter, and push lr=0 while it should rest"
            )
    return PendingPush(parts, rates, entries, version)


def assignment(
    directory: Directory, name: Any, ids: Any, values: Any, reset_state: Any, deadline: Deadline
) -> PendingPush:
    """Checks values that are to overwrite some rows, or with no ids a whole parameter."""
    version, entry = directory.view.layout.version, entry_of(directory, name, deadline)
    if ids is not None:
        part = rows(entry.spec, ids, values)
    elif entry.spec.is_table:
        raise InvalidError(f"{name!r} is a table, with a row for every id; say which ids")
    else:
        part = PushPart(name, None, as_values(values, name, entry.spec.shape).reshape(-1))
    reset = as_flag(reset_state, "reset_state")
    return PendingPush([part], {}, {name: entry}, version, Push.ASSIGN, reset)


def deletion(directory: Directory, name: Any, ids: Any, deadline: Deadline) -> PendingPush:
    version, entry = directory.view.layout.version, entry_of(directory, name, deadline)
    entry.spec.check_table("delete")
    part = PushPart(name, as_ids(ids, name).reshape(-1), NO_FLOATS)
    return PendingPush([part], {}, {name: entry}, version, Push.DELETE)


def rows(spec: Spec, ids: Any, values: Any) -> PushPart:
    """Checks that `values` has a row for each of the ids."""
    ids = as_ids(ids, spec.name)
    return PushPart(
        spec.name, ids, as_values(values, spec.name, ids.shape + spec.row_shape).ravel()
    )


def _bag_rows(spec: Spec, gradient: BagGradient) -> PushPart:
    name, bags = spec.name, gradient.bags
    if not isinstance(bags, Bags):
        raise InvalidError(f"the BagGradient of {name!r} needs ps.Bags, not {type(bags).__name__}")
    check_vectors(name, spec.row_shape)
    values = bags.gradient_of_sums(as_values(gradient.values, name, (len(bags), spec.width)))
    return PushPart(name, bags.ids, values.ravel(), bags=bags.summed)


def _rates(lr: Any, gradients: Mapping[str, Any]) -> dict[str, float]:
    _check_mapping(lr, "lr={name: rate}")
    for name, rate in lr.items():
        if name not in gradients:
            raise InvalidError(f"lr names {name!r}, which has no gradient in this push")
        real = isinstance(rate, numbers.Real) and not isinstance(rate, bool)
        if not (real and 0 <= rate <= wire.LARGEST[wire.FLOAT32] and math.isfinite(rate)):
            raise InvalidError(f"the lr of {name!r} must be a finite number from 0, not {rate!r}")
    return {name: float(rate) for name, rate in lr.items()}


def _check_mapping(given: Any, form: str) -> None:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise InvalidError(f"expected a dict, as in {form}, not {type(given).__name__}")
