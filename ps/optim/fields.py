"""Hyperparameters: frozen dataclasses whose annotations say which values they take."""

import copy
import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeAlias, get_type_hints

import numpy as np

from ps.errors import InvalidError

FLOAT_MAX = float(np.finfo(np.float32).max)
_FLOAT_TINY = float(np.finfo(np.float32).tiny)
_STEP_MAX = 2**62

# A check returns the value in its one canonical form, or raises `BadValue`.
Check: TypeAlias = Callable[[Any], Any]


class BadValue(Exception):
    """Raised by a field's check. Its argument says what the value should have been."""


def to_float32(value: float) -> float:
    """Returns the nearest finite float32, as a Python float."""
    return float(np.float32(max(-FLOAT_MAX, min(value, FLOAT_MAX))))


def _real(wanted: str, fits: Callable[[float], bool]) -> Check:
    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise BadValue(wanted)
        try:
            number = float(value) + 0.0  # Adding 0.0 drops the sign of a zero.
        except OverflowError:
            raise BadValue(wanted) from None
        # The slack lets in float32's largest value as it is usually printed.
        if not (0 <= number <= FLOAT_MAX * (1 + 2**-25) and fits(to_float32(number))):
            raise BadValue(wanted)
        return number

    return check


def _whole(low: int) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, float | np.floating) and value.is_integer():
            value = int(value)  # 1e6 is a natural way to write a number of steps.
        integral = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not (integral and low <= value <= _STEP_MAX):
            raise BadValue(f"a whole number from {low} to 2**62")
        return int(value)

    return check


def _flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise BadValue("True or False")
    return bool(value)


def optional(check: Check) -> Check:
    def check_or_none(value: Any) -> Any:
        try:
            return None if value is None else check(value)
        except BadValue as expected:
            raise BadValue(f"None or {expected}") from None

    return check_or_none


def each(check: Check) -> Check:
    def check_each(values: Any) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple):
            raise BadValue("a list")
        try:
            return tuple(map(check, values))
        except BadValue as expected:
            raise BadValue(f"a list in which each is {expected}") from None

    return check_each


def instance(kind: type, wanted: str) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise BadValue(wanted)
        return value

    return check


non_negative = _real("a number from 0 up that is finite in float32", lambda _: True)
fraction = _real("a number from 0 to 1", lambda x: x <= 1)
count = _whole(0)
period = _whole(1)

NonNegative: TypeAlias = Annotated[float, non_negative]
Positive: TypeAlias = Annotated[
    float, _real("above 0 and finite in float32", lambda x: x >= _FLOAT_TINY)
]
Fraction: TypeAlias = Annotated[float, fraction]
BelowOne: TypeAlias = Annotated[float, _real("at least 0 and below 1 in float32", lambda x: x < 1)]
Count: TypeAlias = Annotated[int, count]
Period: TypeAlias = Annotated[int, period]
Flag: TypeAlias = Annotated[bool, _flag]


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """The base of optimizers, schedules, `Ema` and `Lars`, which checks fields on creation.

    Subclasses register under their class name, by which `ps.optim.data` finds them.
    """

    _kinds: ClassVar[dict[str, type["Hyperparameters"]]] = {}
    # These are the fields that the first release lacks. JSON omits each while it has its default.
    _added: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._kinds.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        kind: Any = type(self)
        for name, check in _checks(kind).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, check(value))
            except BadValue as expected:
                raise self._invalid(
                    f"{name} must be {expected}, not {reprlib.repr(value)}"
                ) from None
        self._check()

    def _check(self) -> None:
        """Rejects fields that are fine alone and contradict each other."""

    def _invalid(self, problem: str) -> InvalidError:
        return InvalidError(f"{type(self).__name__}: {problem}")

    def __getstate__(self) -> dict[str, Any]:
        """Returns the fields, without the cached properties that are stored beside them."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _added_defaults(self) -> dict[str, Any]:
        return {f.name: f.default for f in dataclasses.fields(self) if f.name in self._added}

    @functools.cached_property
    def _rounded(self) -> Self:
        """A copy with every real field rounded to float32, as Caffe2 does before any use."""
        rounded = copy.copy(self)
        for name, value in self.__getstate__().items():
            if isinstance(value, float):
                object.__setattr__(rounded, name, to_float32(value))
        return rounded


@functools.cache
def _checks(kind: Any) -> dict[str, Check]:
    """Returns the check in each field's `Annotated` type."""
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name].__metadata__[0] for field in dataclasses.fields(kind)}
