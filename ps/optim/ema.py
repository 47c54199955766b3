"""Exponential moving averages of the weights."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np

from ps.arrays import Floats, Ints
from ps.optim.fields import Count, Flag, Hyperparameters, Period, fraction, optional, period


@dataclass(frozen=True)
class Ema(Hyperparameters):
    """Keeps an average `e` of the weights, which `pull(..., source="ema")` reads.

    After the update of step t, the first line that matches applies:

        t > end:                e stays
        t <= max(start, 1):     e = w
        t is a multiple of step:  e = alpha * e + (1 - alpha) * w

    `teacher` is the alpha of a second, independent average: `source="teacher"`. Either alpha may
    be None. With `sparse=False` a parameter that gets slices keeps no average.
    """

    alpha: Annotated[float | None, optional(fraction)] = None
    _: KW_ONLY
    start: Count = 0
    end: Annotated[int | None, optional(period)] = None
    step: Period = 1
    teacher: Annotated[float | None, optional(fraction)] = None
    sparse: Flag = True

    def _check(self) -> None:
        if not self.alphas:
            raise self._invalid("give alpha, teacher or both, as in Ema(0.999)")
        if self.end is not None and self.end < self.start:
            raise self._invalid(f"end ({self.end}) must be None or at least start ({self.start})")

    @property
    def alphas(self) -> dict[str, float]:
        """The alpha of each average that is kept, by the name of its column."""
        both = {"ema": self.alpha, "teacher": self.teacher}
        return {column: alpha for column, alpha in both.items() if alpha is not None}

    def keep(self, column: str, first: Ints | int, last: int) -> Floats | float:
        """Returns how much of the average survives steps `first` to `last` of constant weights."""
        if self.end is not None:
            last = min(last, self.end)
        alpha, last_copy = self._rounded.alphas[column], min(max(self.start, 1), last)
        blends = last // self.step - (first - 1) // self.step
        if not isinstance(first, np.ndarray) and blends <= 1:
            return 0.0 if first <= last_copy else alpha if blends == 1 else 1.0
        kept = _powers(alpha, np.maximum(np.atleast_1d(blends), 0))
        kept[np.atleast_1d(first) <= last_copy] = 0
        return kept if isinstance(first, np.ndarray) else float(kept[0])


def _powers(base: float, exponents: Ints) -> Floats:
    """Computes powers by squaring, as numpy's `power` may round differently between machines."""
    result = np.ones(exponents.shape)
    for bit in range(int(exponents.max(initial=0)).bit_length()):
        result *= np.where(exponents & (1 << bit), base, 1.0)
        base *= base
    with np.errstate(under="ignore"):
        return result.astype(np.float32)
