"""Optimizers as JSON data: `{"type": "Adagrad", "lr": 0.05, ...}`, nested where they nest.

This form is stored and sent, so a class or field never changes its name, nor a field its default.
The first release refuses fields that it does not know, so those are written only when they are set.
"""

import dataclasses
import reprlib
from typing import Any

from ps.errors import InvalidError
from ps.optim.adam import Adam, AdamW
from ps.optim.base import Optimizer
from ps.optim.fields import Hyperparameters
from ps.optim.lars import Lars

# The deepest nesting is an optimizer, its composite schedule, that schedule's list, a part in the
# list, and that part's fields.
_DEEPEST = 5


def to_json(settings: Hyperparameters) -> dict[str, Any]:
    omitted = settings._added_defaults()
    fields = {
        name: _encode(value)
        for name, value in settings.__getstate__().items()
        if name not in omitted or value != omitted[name]
    }
    return {"type": type(settings).__name__, **fields}


def as_first_released(optimizer: Optimizer) -> Optimizer:
    """Returns the nearest optimizer that a client of the first release can parse.

    That client merges and checks gradients under the result as it should under `optimizer`. The
    result describes a parameter to such a client, and must never be used for updates.
    """
    nearest = Adam(**optimizer.__getstate__()) if isinstance(optimizer, AdamW) else optimizer
    nearest = dataclasses.replace(nearest, **nearest._added_defaults())
    if nearest.slice_dedup != optimizer.slice_dedup:
        # Without its weight decay this Sgd is linear, so the client would merge duplicates that
        # must stay apart. A LARS factor that is always 1 prevents that, and adds no state.
        unit_lars: dict[str, Any] = {"lars": Lars(lr_min=1, lr_max=1)}
        return dataclasses.replace(nearest, **unit_lars)
    return nearest


def optimizer_from_json(data: Any) -> Optimizer:
    """Builds an optimizer from its JSON data. Omitted fields take their defaults."""
    optimizer = _decode(data, _DEEPEST)
    if not isinstance(optimizer, Optimizer):
        raise InvalidError(
            'an optimizer is an object such as {"type": "Adagrad", "lr": 0.05}, '
            f"not {reprlib.repr(data)}"
        )
    return optimizer


def build(kind: type[Hyperparameters], arguments: dict[Any, Any]) -> Any:
    """Returns `kind(**arguments)`. A missing or unknown argument raises `InvalidError`."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := [name for name in arguments if name not in fields]:
        raise InvalidError(
            f"{kind.__name__} has no argument {reprlib.repr(unknown[0])}; "
            f"it takes {', '.join(fields) or 'none'}"
        )
    needed = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in needed if name not in arguments]:
        raise InvalidError(f"{kind.__name__} needs {' and '.join(missing)}")
    return kind(**arguments)


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    return to_json(value) if isinstance(value, Hyperparameters) else value


def _decode(data: Any, depth: int) -> Any:
    if depth == 0:
        raise InvalidError("the optimizer is nested more deeply than any real one")
    if isinstance(data, list):
        return [_decode(item, depth - 1) for item in data]
    if not isinstance(data, dict):
        return data
    kinds, name = Hyperparameters._kinds, data.get("type")
    if not isinstance(name, str) or name not in kinds:
        known = sorted(title for title, kind in kinds.items() if Optimizer in kind.__mro__[1:])
        raise InvalidError(
            f"{reprlib.repr(name)} is not the type of an optimizer or of a part of one; "
            f"the optimizers are {', '.join(known)}"
        )
    arguments = {key: _decode(value, depth - 1) for key, value in data.items() if key != "type"}
    return build(kinds[name], arguments)
