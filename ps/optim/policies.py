"""Turns Caffe2's `policy=`, and the keyword arguments that go with it, into a schedule."""

import dataclasses
import re
from typing import Any

from ps.errors import InvalidError
from ps.optim import schedules
from ps.optim.data import build

POLICIES: dict[str, type[schedules.Schedule]] = {
    name[0].lower() + name[1:]: getattr(schedules, name)
    for name in schedules.__all__
    if name != "Schedule"
}
_ARGUMENTS = {
    field.name
    for kind in POLICIES.values()
    if kind is not schedules.Composite
    for field in dataclasses.fields(kind)
}


def is_policy_argument(name: str) -> bool:
    """Says whether any policy takes an argument of that name."""
    if part := re.fullmatch(r"sub_policy_\d+_(.+)", name):
        return part[1] in _ARGUMENTS or part[1] in ("policy", "lr_scale")
    return name in _ARGUMENTS or name == "sub_policy_num_iters"


def as_flag(value: Any) -> Any:
    """Turns 0 and 1, which Caffe2 code often writes, into False and True."""
    return bool(value) if isinstance(value, int) and value in (0, 1) else value


def take_schedule(policy: Any, arguments: dict[str, Any], prefix: str = "") -> schedules.Schedule:
    """Builds the policy's schedule, and removes the arguments that it uses from `arguments`."""
    if not isinstance(policy, str) or policy not in POLICIES:
        raise InvalidError(f"{prefix}policy must be one of {', '.join(POLICIES)}, not {policy!r}")
    if policy == "composite":
        if prefix:
            raise InvalidError(f"{prefix}policy cannot be composite; list all parts in one policy")
        return _take_composite(arguments)
    names = [field.name for field in dataclasses.fields(POLICIES[policy])]
    own = {name: arguments.pop(prefix + name) for name in names if prefix + name in arguments}
    if "active_first" in own:
        own["active_first"] = as_flag(own["active_first"])
    try:
        schedule: schedules.Schedule = build(POLICIES[policy], own)
    except InvalidError as error:
        raise InvalidError(f"{prefix}policy={policy!r}: {error}") from None
    return schedule


def _take_composite(arguments: dict[str, Any]) -> schedules.Schedule:
    lengths = arguments.pop("sub_policy_num_iters", None)
    if not isinstance(lengths, list | tuple):
        raise InvalidError("policy='composite' needs sub_policy_num_iters, a list of step counts")
    prefixes = [f"sub_policy_{index}_" for index in range(len(lengths))]
    return schedules.Composite(
        schedules=[
            take_schedule(arguments.pop(f"{p}policy", None), arguments, p) for p in prefixes
        ],
        num_iters=lengths,
        lr_scales=[arguments.pop(f"{prefix}lr_scale", 1.0) for prefix in prefixes],
    )
