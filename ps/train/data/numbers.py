"""Reads numbers and labels."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ps.arrays import Bytes, Doubles, Floats
from ps.kernels.jit import F64, I64, reads, writes
from ps.train.data.cells import (
    BOUND,
    BYTE,
    BadCellError,
    Bounds,
    Cells,
    buffers,
    checked_kernel,
    each_distinct,
    quoted,
)

_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"})
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "t": 1.0, "f": 0.0}
_OR_EMPTY = ", or leave the cell empty"
_LARGEST = float(np.finfo(np.float32).max)
_POWERS = np.array([float(10**power) for power in range(19)])
# For each decimal mark, the numbers written with it. The other mark may group digits.
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '\u2019])\d{{3}}(\2\d{{3}})*)"
        rf"([{mark}]\d*)?(e[-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers. Unless `certain`, a comma is never guessed to group digits."""

    decimal: str | None = "."
    """The decimal mark, or None if it may be either."""
    certain: bool = False

    def read(self, cell: str) -> float:
        """The cell's number; 0 if it is missing."""
        text = _plain(cell)
        if text in _MISSING:
            return 0.0
        readings = _readings(text)
        if not readings:
            raise ValueError(f"{quoted(cell)} is not a finite number; mend it{_OR_EMPTY}")
        if self.decimal is not None and self.decimal not in readings:
            raise ValueError(
                f"{quoted(cell)} does not fit the decimal mark {self.decimal!r}; "
                "mend it, or give the file's mark with --decimal"
            )
        if len(set(readings.values())) == 1:
            return readings.popitem()[1]
        if self.decimal is not None and (self.certain or self.decimal in text):
            return readings[self.decimal]
        raise ValueError(
            f"{quoted(cell)} could mean {min(readings.values(), key=abs):g} or "
            f"{max(readings.values(), key=abs):g}; say which with --decimal ',' or --decimal '.'"
        )


def shown_decimal(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first number that can be read in one way only."""
    for cell in cells:
        if ("," in cell or "." in cell) and len(readings := _readings(_plain(cell))) == 1:
            return readings.popitem()[0]
    return None


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip("\ufeff \t\n").lower()


def _readings(text: str) -> dict[str, float]:
    """What the text means under each decimal mark that it fits."""
    return {
        mark: float(re.sub(rf"[^-+\de{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }


def read_numbers(cells: Cells, notation: Notation) -> Floats:
    """Numbers from text or from a column of doubles. Missing ones are 0."""
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        values = np.where(np.isnan(values), 0, values)
    else:
        values = np.empty(len(cells))
        if _read_plain(*buffers(cells), ord(notation.decimal or "\0"), values):
            rows = np.flatnonzero(np.isnan(values))
            try:
                values[rows] = each_distinct(cells.take(rows), notation.read, pa.float64())
            except BadCellError as error:
                raise BadCellError(int(rows[error.row]), str(error)) from None
    if len(beyond := np.flatnonzero(np.abs(values) > _LARGEST)):
        cell = quoted(str(cells[beyond[0]]))
        raise BadCellError(int(beyond[0]), f"{cell} is beyond the range of float32; mend it")
    return np.asarray(values + 0.0, np.float32)  # Adding 0 turns -0 into 0.


def read_weights(cells: Cells, notation: Notation) -> Floats:
    """The weights of rows from text. Unlike other numbers, none may be missing or negative."""

    def check(cell: str) -> bool:
        if _plain(cell) in _MISSING:
            raise ValueError("the weight is missing; fill it in or delete the row")
        if notation.read(cell) < 0:
            raise ValueError(f"the weight {quoted(cell)} is negative; weights are 0 or more")
        return True

    try:
        values = read_numbers(cells, notation)
    except BadCellError as error:
        raise BadCellError(error.row, str(error).removesuffix(_OR_EMPTY)) from None
    doubtful = np.flatnonzero(values <= 0)
    try:
        each_distinct(cells.take(doubtful), check, pa.bool_())
    except BadCellError as error:
        raise BadCellError(int(doubtful[error.row]), str(error)) from None
    return values


def log_scale(values: Floats) -> Floats:
    return np.copysign(np.log1p(np.abs(values)), values)


def label_of(cell: str) -> float | None:
    """1, 0 or -1, or None if the cell is no label."""
    text = _plain(cell)
    if text in _TRUTH:
        return _TRUTH[text]
    return next((value for value in _readings(text).values() if value in (-1, 0, 1)), None)


@checked_kernel(I64(reads(BYTE), reads(BOUND), I64, writes(F64)))
def _read_plain(data: Bytes, bounds: Bounds, mark: int, values: Doubles) -> int:
    """Read cells like -12.5. Leave NaN for every other form, and return how many those are."""
    others = 0
    for row in range(len(values)):
        at, end = np.uint64(bounds[row]), np.uint64(bounds[row + 1])
        empty, one = at == end, np.uint64(1)
        while at < end and data[at] == 32:
            at += one
        negative = at < end and data[at] == 45
        at += np.uint64(negative)
        whole, digits, scale, point = 0, 0, 0, 0
        while at < end:
            digit = np.int64(data[at]) - 48
            if 0 <= digit <= 9:
                if whole < 10**17 and scale < 18:
                    whole, scale = whole * 10 + int(digit), scale + point
                elif not point:
                    break
                digits += 1
            elif data[at] == mark and not point:
                point = 1
            else:
                break
            at += one
        if at < end or not (digits or empty):
            values[row] = math.nan
            others += 1
        else:
            values[row] = (-whole if negative else whole) / _POWERS[scale]
    return others
