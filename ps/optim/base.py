"""What all optimizers share, and what a shard asks of one."""

from __future__ import annotations

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from ps.arrays import Floats, Ints
from ps.optim.ema import Ema
from ps.optim.fields import (
    FLOAT_MAX,
    BadValue,
    Hyperparameters,
    NonNegative,
    Period,
    instance,
    optional,
    to_float32,
)
from ps.optim.lars import Lars
from ps.optim.schedules import Schedule
from ps.optim.step import Rule, Step

_SQUARE_LIMIT = to_float32(math.sqrt(FLOAT_MAX) * (1 - 2**-23))

ScheduleOption: TypeAlias = Annotated[
    Schedule | None, optional(instance(Schedule, "one of ps.schedules"))
]


def _dedup(value: Any) -> str | None:
    if value is None:
        return None
    if not (isinstance(value, str) and value.lower() in ("sum", "mean")):
        raise BadValue('"sum", "mean" or None')
    return value.lower()


class Push(NamedTuple):
    """What the coefficients of one update may depend on."""

    t: int  # This is the step's number, which is `first_step` on the first push.
    rate: float  # This is the learning rate, with the schedule applied.
    lars: float  # This is the LARS factor of the whole parameter, or 1.
    sparse: bool
    ndim: int
    # This is the running sum of squared gradients, for an optimizer with an `initial_sum`.
    total: float


@dataclass(frozen=True)
class Optimizer(Hyperparameters):
    """The base of all optimizers. It holds settings only; the state lives on the shards.

    lr: the base rate. 0 switches the optimizer off: no update, no state, no average.
    dedup: what happens to an index that a slice repeats. "sum" and "mean" merge its values and
        update once; None updates once per occurrence, in order.
    ema: averages of the weights to keep.
    first_step: the t that schedules, bias corrections and averages see on the first push.
    """

    lr: NonNegative = 0.01
    _: KW_ONLY
    dedup: Annotated[str | None, _dedup] = "sum"
    ema: Annotated[Ema | None, optional(instance(Ema, "a ps.Ema, such as ps.Ema(0.999)"))] = None
    first_step: Period = 1

    # Set this if `_step` reads `t` or `total`, so that its result cannot be reused.
    _varies: ClassVar[bool] = False
    # This says whether the state holds squares of the gradient, which lowers `gradient_limit`.
    _squares: ClassVar[bool] = True
    # This says whether one parameter may get dense gradients and slices in turn.
    mixes: ClassVar[bool] = True

    def _rule(self, sparse: bool) -> Rule:
        """Returns the rule for that kind of gradient. Its arguments name the state columns."""
        raise NotImplementedError

    def _step(self, push: Push) -> Step | None:
        """Returns the rule with its coefficients for one push, or None to skip the update.

        It is called on a copy whose real fields have been rounded to float32.
        """
        raise NotImplementedError

    def _check(self) -> None:
        if type(self) is Optimizer:
            raise self._invalid("this is only a base class; use ps.Sgd, ps.Adagrad or another")

    @property
    def enabled(self) -> bool:
        return self._rounded.lr > 0

    @property
    def slice_dedup(self) -> str | None:
        """What happens to duplicates in a slice. It is `dedup`, unless merging is harmless."""
        return self.dedup

    @property
    def gradient_limit(self) -> float:
        """The largest magnitude of a gradient that the state can hold."""
        return _SQUARE_LIMIT if self._squares or self._lars else FLOAT_MAX

    def refusal(self, sparse: bool) -> str | None:
        """Returns why that kind of gradient is not allowed, or None if it is."""
        if not sparse and self._rule(sparse).per_row:
            return (
                f"{type(self).__name__} with rowwise=True takes only slices; "
                "push a GradientSlice, or give this parameter an optimizer with rowwise=False"
            )
        return None

    def state(self, width: int, table: bool) -> dict[str, int]:
        """Returns the width of each state column. See `initial_state` for their start."""
        rules = [self._rule(sparse) for sparse in ([True] if table else [False, True])]
        columns = {name: 1 if name in r.per_row else width for r in rules for name in r.state}
        return columns if self.enabled else {}

    @property
    def initial_state(self) -> dict[str, float]:
        """The start value of each state column that does not start at 0."""
        return {}

    def continues(self, earlier: Optimizer) -> bool:
        """Says whether this optimizer can go on from the state that `earlier` has built up.

        That takes the same columns and running sum, with the same meaning. Both optimizers must be
        enabled, and moving averages are not considered.
        """
        # A width of 2 tells a column with one number for each row from a full one.
        same_columns = self.state(2, table=False) == earlier.state(2, table=False)
        return same_columns and self._state_meaning() == earlier._state_meaning()

    def _state_meaning(self) -> object:
        """Returns a value that two optimizers share if their like-named state means the same."""
        return type(self)

    @property
    def rebuilds_weights(self) -> bool:
        """Whether an update computes the weights from the state, discarding any that were given."""
        return False

    def symbols(self, sparse: bool) -> dict[str, str]:
        """Returns the state column behind each symbol of the documented formula."""
        return {name: name for name in self._rule(sparse).state if self.enabled}

    def needs_norms(self, sparse: bool) -> bool:
        """Says whether `step` must be given the norms of the whole parameter, for LARS."""
        return not sparse and self._lars is not None and self.enabled

    @property
    def initial_sum(self) -> float | None:
        """Where the running sum of squared gradients starts, if one is kept."""
        return None

    def add_sum(self, total: float, gradient_square_sum: float) -> float:
        """Returns the running sum of squared gradients after one more push, in float32."""
        return to_float32(total + gradient_square_sum)

    def step(
        self,
        t: int,
        *,
        sparse: bool,
        ndim: int,
        lr: float | None = None,
        norms: tuple[float, float] | None = None,
        total: float | None = None,
    ) -> Step | None:
        """Returns the update for a parameter's `t`-th push, or None if there is nothing to do.

        `lr` replaces the base rate, `norms` are the sums of w² and of g², and `total` is the
        running sum with this push in it.
        """
        cache = self._step_cache
        if cache is None or norms is not None:
            return self._new_step(t, sparse, ndim, lr, norms, total)
        known = cache.get((sparse, ndim))
        if known is None or known[0] != lr:
            known = cache[sparse, ndim] = lr, self._new_step(t, sparse, ndim, lr, None, None)
        return known[1]

    def _new_step(
        self,
        t: int,
        sparse: bool,
        ndim: int,
        lr: float | None,
        norms: tuple[float, float] | None,
        total: float | None,
    ) -> Step | None:
        rounded, lars, schedule = self._rounded, self._lars, self._schedule
        if rounded.lr == 0:
            return None
        t += self.first_step - 1
        rate = rounded.lr if lr is None else to_float32(lr)
        # A rate of 0 stays 0, even under a schedule that has an absolute rate.
        if schedule is not None and rate:
            rate = schedule.rate(rate, t)
        factor = lars.factor(*norms) if lars and norms and not sparse else 1.0
        step = rounded._step(Push(t, rate, factor, sparse, ndim, total or 0.0))
        return lars.by_row(step) if step and sparse and lars and lars.sparse else step

    def averages(self, sparse: bool) -> tuple[str, ...]:
        """Returns the columns of the moving averages that this kind of push maintains."""
        if self.ema is None or not self.enabled or (sparse and not self.ema.sparse):
            return ()
        return tuple(self.ema.alphas)

    def keep(self, column: str, first: Ints | int, last: int) -> Floats | float:
        """Returns the k for which `e = k * e + (1 - k) * w` covers pushes `first` to `last`.

        Both ends are included, and the weights `w` are taken to be constant over them.
        """
        assert self.ema is not None
        offset = self.first_step - 1
        return self.ema.keep(column, first + offset, last + offset)

    @functools.cached_property
    def _lars(self) -> Lars | None:
        return getattr(self, "lars", None)

    @functools.cached_property
    def _schedule(self) -> Schedule | None:
        return getattr(self, "schedule", None)

    @functools.cached_property
    def _step_cache(self) -> dict[tuple[bool, int], tuple[float | None, Step | None]] | None:
        """The last rate and step for each kind of push, or None if steps cannot be reused."""
        return None if self._varies or self._schedule else {}
