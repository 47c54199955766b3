"""The initializers, which give the values that a table's new rows start with."""

import dataclasses
import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np

from ps.arrays import Doubles
from ps.errors import InvalidError

_LARGEST = 1e37  # This leaves room for the normal distribution's tails within float32.


@dataclass(frozen=True)
class Initializer(ABC):
    """The base of all initializers. Each describes its distribution by quantiles."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            real = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (real and abs(value) <= _LARGEST and math.isfinite(value)):
                raise InvalidError(
                    f"{type(self).__name__}: {field.name} must be a finite number, not {value!r}"
                )
            object.__setattr__(self, field.name, float(value))

    @abstractmethod
    def quantiles(self) -> Doubles:
        """Returns two or more evenly spaced points of the inverse distribution function.

        Rows interpolate between them, which gives the same bits on every machine.
        """

    def to_json(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **dataclasses.asdict(self)}


@dataclass(frozen=True)
class Normal(Initializer):
    """Normally distributed values, cut off at 4 standard deviations."""

    std: float = 0.01
    mean: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise InvalidError(f"Normal: std must not be negative, but it is {self.std}")

    def quantiles(self) -> Doubles:
        return self.mean + self.std * _standard_normal()


@dataclass(frozen=True)
class Uniform(Initializer):
    """Values spread evenly from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InvalidError(f"Uniform: low ({self.low}) must not exceed high ({self.high})")

    def quantiles(self) -> Doubles:
        return np.array([self.low, self.high])


@dataclass(frozen=True)
class Constant(Initializer):
    """The same value everywhere."""

    value: float

    def quantiles(self) -> Doubles:
        return np.full(2, self.value)


@dataclass(frozen=True)
class Zeros(Initializer):
    """Zero everywhere."""

    def quantiles(self) -> Doubles:
        return np.zeros(2)


def initializer_from_json(data: Any) -> Initializer:
    kinds = {kind.__name__: kind for kind in (Normal, Uniform, Constant, Zeros)}
    try:
        arguments = dict(data)
        made: Initializer = kinds[arguments.pop("type")](**arguments)
    except InvalidError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidError(f"{data!r} is not one of the initializers {list(kinds)}") from error
    return made


@cache
def _standard_normal() -> Doubles:
    points, inverse = 16_385, NormalDist().inv_cdf
    exact = np.array([inverse((i + 0.5) / points) for i in range(points)])
    # The rounding hides differences between platforms' maths libraries.
    return exact.astype(np.float32).astype(np.float64)
