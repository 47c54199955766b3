"""Learning-rate schedules: Caffe2's 18 policies, with its argument names and defaults.

Each docstring gives the factor on the base rate at step t, which is 1 on a parameter's first push.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from ps.optim import fields
from ps.optim.fields import Count, Flag, NonNegative, Period, Positive

__all__ = [
    "Alter",
    "Composite",
    "CompositeCosine",
    "CompositeCyclical",
    "ConstantThenLinearWarmup",
    "ConstantWarmup",
    "Cosine",
    "Cyclical",
    "Exp",
    "Fixed",
    "Gate",
    "Hill",
    "Inv",
    "LinearWarmup",
    "PieceWarmup",
    "Poly",
    "Schedule",
    "Slope",
    "Step",
]


@dataclass(frozen=True)
class Schedule(fields.Hyperparameters):
    """The base of all schedules."""

    def rate(self, base: float, t: int) -> float:
        """Returns the rate at step `t`, for the base rate `base`."""
        try:
            return min(self._rounded._rate(base, t), fields.FLOAT_MAX)
        except OverflowError:  # Some factors grow without bound.
            return fields.FLOAT_MAX if base else 0.0

    def _check(self) -> None:
        if type(self) is Schedule:
            raise self._invalid("this is only a base class; use ps.schedules.Step or another")

    def _rate(self, base: float, t: int) -> float:
        return base * self._factor(t)

    def _factor(self, t: int) -> float:
        raise NotImplementedError


def _ramp(t: int, start: float, steps: int) -> float:
    return start + (1 - start) * t / steps if t < steps else 1.0


@dataclass(frozen=True)
class Fixed(Schedule):
    """The factor is always 1."""

    def _factor(self, t: int) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class Step(Schedule):
    """The factor is gamma ** (t // stepsize)."""

    stepsize: Period
    gamma: NonNegative

    def _factor(self, t: int) -> float:
        return self.gamma ** (t // self.stepsize)


@dataclass(frozen=True, kw_only=True)
class Exp(Schedule):
    """The factor is gamma ** t."""

    gamma: NonNegative

    def _factor(self, t: int) -> float:
        return self.gamma**t


@dataclass(frozen=True, kw_only=True)
class Inv(Schedule):
    """The factor is (1 + gamma * t) ** -power."""

    gamma: NonNegative
    power: NonNegative

    def _factor(self, t: int) -> float:
        return math.pow(1 + self.gamma * t, -self.power)


@dataclass(frozen=True, kw_only=True)
class Poly(Schedule):
    """The factor is (1 - t / max_iter) ** power, and 0 from `max_iter` on."""

    max_iter: Period
    power: NonNegative

    def _factor(self, t: int) -> float:
        return math.pow(1 - t / self.max_iter, self.power) if t < self.max_iter else 0.0


@dataclass(frozen=True, kw_only=True)
class LinearWarmup(Schedule):
    """The factor goes linearly from `start_multiplier` at t = 0 to 1 at `num_iter`, and stays."""

    num_iter: Count
    start_multiplier: NonNegative = 0.0

    def _factor(self, t: int) -> float:
        return _ramp(t, self.start_multiplier, self.num_iter)


@dataclass(frozen=True, kw_only=True)
class ConstantWarmup(Schedule):
    """The factor is `multiplier` before `num_iter`, then 1."""

    num_iter: Count
    multiplier: NonNegative = 0.5

    def _factor(self, t: int) -> float:
        return self.multiplier if t < self.num_iter else 1.0


@dataclass(frozen=True, kw_only=True)
class PieceWarmup(Schedule):
    """The factor is `m1` before `n1`, `m2` before `n2`, then `m3`."""

    n1: Count
    n2: Count
    m1: NonNegative = 0.5
    m2: NonNegative = 0.5
    m3: NonNegative = 0.5

    def _factor(self, t: int) -> float:
        return self.m1 if t < self.n1 else self.m2 if t < self.n2 else self.m3


@dataclass(frozen=True, kw_only=True)
class Gate(Schedule):
    """The factor is `multiplier_1` before `num_iter`, then `multiplier_2`."""

    num_iter: Count
    multiplier_1: NonNegative = 1.0
    multiplier_2: NonNegative = 1.0

    def _factor(self, t: int) -> float:
        return self.multiplier_1 if t < self.num_iter else self.multiplier_2


@dataclass(frozen=True, kw_only=True)
class Alter(Schedule):
    """The factor is 1 for `active_period` steps and 0 for `inactive_period` steps, in turn."""

    active_period: Period
    inactive_period: Count
    active_first: Flag = True

    def _factor(self, t: int) -> float:
        phase = t % (self.active_period + self.inactive_period)
        active = phase < self.active_period if self.active_first else phase >= self.inactive_period
        return float(active)


@dataclass(frozen=True, kw_only=True)
class Hill(Schedule):
    """Follows `LinearWarmup`, then `Inv` counted from `num_iter`, down to `end_multiplier`."""

    num_iter: Count
    gamma: NonNegative
    power: NonNegative
    start_multiplier: NonNegative = 0.0
    end_multiplier: NonNegative = 0.0

    def _factor(self, t: int) -> float:
        if t < self.num_iter:
            return _ramp(t, self.start_multiplier, self.num_iter)
        return max(self.end_multiplier, math.pow(1 + self.gamma * (t - self.num_iter), -self.power))


@dataclass(frozen=True, kw_only=True)
class Slope(Schedule):
    """The factor is `multiplier_1`, and from `num_iter_1` on it falls linearly.

    It reaches `multiplier_2` at `num_iter_2`, and stays there.
    """

    num_iter_1: Count
    num_iter_2: Count
    multiplier_1: NonNegative = 0.0
    multiplier_2: NonNegative = 0.0

    def _check(self) -> None:
        if self.num_iter_2 <= self.num_iter_1:
            raise self._invalid("num_iter_2 must be above num_iter_1")

    def _factor(self, t: int) -> float:
        first, second = self.multiplier_1, self.multiplier_2
        if t < self.num_iter_1:
            return first
        part = (t - self.num_iter_1) / (self.num_iter_2 - self.num_iter_1)
        return max(second, first + (second - first) * part)


@dataclass(frozen=True, kw_only=True)
class Cyclical(Schedule):
    """The rate goes linearly from the base rate to the absolute rate `max_lr`, and back.

    Each way takes `stepsize` steps. Each triangle is `decay` times as high as the one before.
    """

    stepsize: Period
    max_lr: NonNegative = 0.005
    decay: fields.Fraction = 1.0

    def _rate(self, base: float, t: int) -> float:
        cycle, phase = divmod(t, 2 * self.stepsize)
        height = (1 - abs(phase / self.stepsize - 1)) * self.decay**cycle
        return base + (self.max_lr - base) * height


@dataclass(frozen=True, kw_only=True)
class Cosine(Schedule):
    """The factor falls from `max_lr` to `min_lr` along a half cosine, and then restarts.

    The first cycle is `period` steps long. Each is `t_mult` times as long and `lr_shrink` times as
    high as the one before.
    """

    min_lr: NonNegative = 0.1
    max_lr: NonNegative = 0.5
    period: Period = 50
    t_mult: Positive = 1.0
    lr_shrink: NonNegative = 0.99

    def _check(self) -> None:
        if self.t_mult < 1:
            raise self._invalid("t_mult must be at least 1, or the cycles shrink to nothing")

    def _factor(self, t: int) -> float:
        if self.t_mult == 1:
            cycle, steps = divmod(t, self.period)
            phase = steps / self.period
        else:
            growth = 1 + (self.t_mult - 1) * t / self.period
            cycle = math.floor(math.log(growth, self.t_mult))
            # On a restart the logarithm can round to just below the new cycle's number.
            cycle += self.t_mult ** (cycle + 1) <= growth
            phase = (growth / self.t_mult**cycle - 1) / (self.t_mult - 1)
        wave = (1 + math.cos(math.pi * phase)) / 2
        return self.lr_shrink**cycle * (self.min_lr + (self.max_lr - self.min_lr) * wave)


@dataclass(frozen=True, kw_only=True)
class ConstantThenLinearWarmup(Schedule):
    """The factor is `start_warmup_multiplier` at first, and then goes linearly to 1.

    The two phases last `constant_warmup_num_iter` and `linear_warmup_num_iter` steps.
    """

    start_warmup_multiplier: NonNegative = 0.1
    constant_warmup_num_iter: Count = 10_000_000
    linear_warmup_num_iter: Count = 10_000_000

    def _check(self) -> None:
        self._then.rate(1.0, 0)  # Building the schedule that follows checks its fields.

    def _rate(self, base: float, t: int) -> float:
        start, t = self.start_warmup_multiplier, t - self.constant_warmup_num_iter
        if t >= self.linear_warmup_num_iter:
            return self._then.rate(base, t - self.linear_warmup_num_iter)
        return base * (start if t < 0 else _ramp(t, start, self.linear_warmup_num_iter))

    @functools.cached_property
    def _then(self) -> Schedule:
        """What follows the warmup, with t counted from its end."""
        return Fixed()


@dataclass(frozen=True, kw_only=True)
class CompositeCyclical(ConstantThenLinearWarmup):
    """Follows `ConstantThenLinearWarmup`, then `Cyclical` counted from its end."""

    cyclical_max_lr: NonNegative = 0.05
    cyclical_step_size: Period = 1_000_000
    cyclical_decay: fields.Fraction = 1.0

    @functools.cached_property
    def _then(self) -> Schedule:
        return Cyclical(
            stepsize=self.cyclical_step_size, max_lr=self.cyclical_max_lr, decay=self.cyclical_decay
        )


@dataclass(frozen=True, kw_only=True)
class CompositeCosine(ConstantThenLinearWarmup):
    """Follows `ConstantThenLinearWarmup`, then `Cosine` counted from its end."""

    cosine_min_lr: NonNegative = 0.1
    cosine_max_lr: NonNegative = 0.5
    cosine_period: Period = 50
    cosine_t_mult: Positive = 1.0
    cosine_lr_shrink: NonNegative = 0.99

    @functools.cached_property
    def _then(self) -> Schedule:
        return Cosine(
            min_lr=self.cosine_min_lr,
            max_lr=self.cosine_max_lr,
            period=self.cosine_period,
            t_mult=self.cosine_t_mult,
            lr_shrink=self.cosine_lr_shrink,
        )


@dataclass(frozen=True, kw_only=True)
class Composite(Schedule):
    """Follows each `schedules[i]`, times `lr_scales[i]`, for `num_iters[i]` steps in turn.

    The last one never ends. Each sees the global t, not the steps since it took over. `lr_scales`
    are 1 unless given.
    """

    schedules: Annotated[Sequence[Schedule], fields.each(fields.instance(Schedule, "a schedule"))]
    num_iters: Annotated[Sequence[int], fields.each(fields.period)]
    lr_scales: Annotated[Sequence[float], fields.each(fields.non_negative)] = ()

    def _check(self) -> None:
        object.__setattr__(self, "lr_scales", self.lr_scales or (1.0,) * len(self.schedules))
        if not 0 < len(self.schedules) == len(self.num_iters) == len(self.lr_scales):
            raise self._invalid("schedules, num_iters and lr_scales need the same length, above 0")
        if any(isinstance(schedule, Composite) for schedule in self.schedules):
            raise self._invalid("one Composite cannot hold another; list their parts in one")

    def _rate(self, base: float, t: int) -> float:
        stage = sum(t > end for end in itertools.accumulate(self.num_iters[:-1]))
        return fields.to_float32(self.lr_scales[stage]) * self.schedules[stage].rate(base, t)
