"""How two specs of one name differ, and whether an `alter` can turn one into the other."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ps.errors import ConflictError, InvalidError
from ps.optim.fields import Hyperparameters
from ps.optim.schedules import Schedule
from ps.protocol.spec import Spec

ALTERABLE = ("optimizer", "min_count", "max_age", "max_rows", "evict", "counters")


def altered(spec: Spec, settings: Mapping[str, Any], reset_state: bool) -> Spec:
    """Returns the spec with other settings, or raises if its state would not fit them."""
    allowed = ALTERABLE if spec.is_table else ALTERABLE[:1]
    if fixed := [setting for setting in settings if setting not in allowed]:
        raise InvalidError(
            f"{fixed[0]!r} of {spec.name!r} cannot be altered, only {', '.join(allowed)}"
        )
    new = replace(spec, **settings, dormant=None)
    if reset_state:
        return new
    if not _continues(spec, new):
        assert spec.state_optimizer and new.optimizer
        raise ConflictError(
            f"{spec.name!r} has the state of {_source(spec.state_optimizer)}, which means "
            f"something else to {_source(new.optimizer)}. To keep the weights and start the "
            f"state afresh, call {_alter_call(spec, new)}"
        )
    return new if new.state_optimizer else replace(new, dormant=spec.state_optimizer)


def differences(spec: Spec, other: Spec) -> list[str]:
    """Returns the keys of `Spec.declaration` in which the two differ."""
    if spec.is_table != other.is_table:
        return ["kind"]
    mine, theirs = spec.declaration(), other.declaration()
    return [key for key in mine if mine[key] != theirs[key]]


def differs_in_rate_alone(spec: Spec, other: Spec) -> bool:
    old, new = spec.optimizer, other.optimizer
    if old is None or new is None or differences(spec, other) != ["optimizer"]:
        return False
    return replace(old, lr=new.lr) == new


def check_same(spec: Spec, other: Spec) -> None:
    """Raises `ConflictError`, naming the differences, unless `other` declares the same."""
    if not (keys := differences(spec, other)):
        return
    mine, theirs = spec.declaration(), other.declaration()
    if set(keys) <= set(ALTERABLE):
        advice = f"change it with {_alter_call(spec, other)}"
    else:
        advice = f"discard it with client.drop({spec.name!r}) and create it again"
    listed = "; ".join(f"{key} {mine[key]}, not {theirs[key]}" for key in keys)
    raise ConflictError(
        f"{spec.name!r} already exists with {listed}. Declare it the same way "
        f"everywhere, choose another name or namespace, or {advice}"
    )


def _continues(earlier: Spec, later: Spec) -> bool:
    """Returns whether all the state of `earlier` means the same under `later`."""
    old, new = earlier.state_optimizer, later.state_optimizer
    if old is None or new is None:
        return True
    return new.continues(old) and set(earlier.averages) <= set(later.averages)


def _alter_call(spec: Spec, other: Spec) -> str:
    """Returns the call that turns `spec` into `other`."""
    settings = [f"{key}={_source(getattr(other, key))}" for key in differences(spec, other)]
    settings += ["reset_state=True"] * (not _continues(spec, other))
    return f"client.alter({spec.name!r}, {', '.join(settings)})"


def _source(value: Any) -> str:
    """Returns a setting as a user would write it, without the arguments that are defaults."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_source, value))}]"
    if not isinstance(value, Hyperparameters):
        return repr(value)
    given = (f for f in fields(value) if f.name == "lr" or getattr(value, f.name) != f.default)
    arguments = ", ".join(f"{f.name}={_source(getattr(value, f.name))}" for f in given)
    package = "ps.schedules" if isinstance(value, Schedule) else "ps"
    return f"{package}.{type(value).__name__}({arguments})"
