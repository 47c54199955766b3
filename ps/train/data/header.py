"""Finds the delimiter, the header and the first row of a delimited file."""

import csv
import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ps.train.data.cells import quoted
from ps.train.data.files import File
from ps.train.data.numbers import label_of
from ps.train.data.options import ReadOptions, column_name

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
CRITEO_COUNTS = tuple(f"i{number}" for number in range(1, 14))
CRITEO_HASHES = tuple(f"c{number}" for number in range(1, 27))

_SEARCHED_LINES = 100
_COUNT = re.compile(r"\s*(-?\d+(\.0*)?)?\s*")


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: tuple[str, ...]
    title_lines: int
    """Lines above the header, or above the first row if there is none."""
    lines: int
    """Lines above the first row."""


@dataclass(frozen=True)
class _Row:
    delimiter: str
    start: int
    stop: int
    cells: list[str]

    @property
    def names(self) -> tuple[str, ...]:
        names = [column_name(cell) for cell in (self.cells[0].removeprefix("# "), *self.cells[1:])]
        while names and not names[-1]:
            names.pop()
        return tuple(names)


def find_header(
    file: File, head: list[str], options: ReadOptions, label: str, features: Collection[str]
) -> Header:
    """The header is the row that has most of the names looked for, and of those the widest."""
    tables = [_split(head, delimiter, options.quotes) for delimiter in _delimiters(head, options)]
    if not (tables := [table for table in tables if table]):
        raise file.error("the file has no rows")
    widest = max(tables, key=_usual_width)
    if options.columns:
        return _given_header(widest[0], tuple(options.columns))
    if options.format == "criteo":
        return _criteo_header(file, widest, label)
    wanted = {label, *features}
    rows = [row for table in tables for row in table]
    best = max(rows, key=lambda r: (len(wanted.intersection(r.names)), sum(map(bool, r.names))))
    # A header's own names may also be values further down, but never half of them.
    if len(wanted.intersection(best.names)) >= (
        1 if label in best.names else len(features) / 2 or 1
    ):
        best = next(row for row in rows if row.names == best.names)
        above = [row for row in rows if row.delimiter == best.delimiter and row.stop <= best.start]
        _refuse_rows_above(file, best, above, label)
        return Header(best.delimiter, best.names, best.start, best.stop)
    if any(map(_is_criteo, widest[:2])):
        return _criteo_header(file, widest, label)
    first = next(row for row in widest if len(row.cells) == _usual_width(widest))
    if len(first.cells) == 1:
        cause = (
            f"found no column {label!r} and no comma, tab, semicolon or bar in "
            f"{quoted(first.cells[0])}; name the --delimiter or the --format"
        )
        raise file.error(cause, f"line {first.start + 1}")
    return Header(first.delimiter, first.names, first.start, first.stop)


def no_such_column(name: str, columns: Sequence[str]) -> str:
    names = [column for column in columns if column]
    listed = ", ".join(map(quoted, names[:45])) + (", ..." if len(names) > 45 else "")
    close = difflib.get_close_matches(name, names, 1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"there is no column {name!r}{hint}. The columns are {listed}"


def _delimiters(head: list[str], options: ReadOptions) -> Collection[str]:
    if options.delimiter:
        return options.delimiter
    if options.format == "tsv":
        return "\t"
    if head and (declared := re.fullmatch(r'"?sep=([\t -~])"?\s*', head[0], re.IGNORECASE)):
        return declared[1]
    return DELIMITERS


def _split(head: list[str], delimiter: str, quotes: bool) -> list[_Row]:
    """The first rows that are not blank. Each line is read alone: a title may open a quote."""
    rows = []
    for number, line in enumerate(head):
        if re.fullmatch(r'"?sep=."?\s*', line, re.IGNORECASE):
            continue
        cells, lines = line.rstrip("\r\n").split(delimiter), 1
        if quotes and '"' in line:
            following = head[number : number + 20]
            reader = csv.reader(following, delimiter=delimiter, skipinitialspace=delimiter != " ")
            try:
                cells, lines = next(reader), reader.line_num
            except csv.Error:  # a field beyond the csv module's limit: no header has one
                pass
        if any(cell.strip() for cell in cells):
            rows.append(_Row(delimiter, number, number + lines, cells))
        if len(rows) == _SEARCHED_LINES:
            break
    return rows


def _usual_width(table: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in table)
    return max(widths, key=lambda width: (widths[width], width))


def _refuse_rows_above(file: File, header: _Row, above: list[_Row], label: str) -> None:
    if label not in header.names:
        return
    for row in above:
        if len(row.cells) == len(header.cells) > 1 and (
            label_of(row.cells[header.names.index(label)]) is not None
        ):
            cause = (
                f"this looks like data, but the header is on line {header.start + 1}; move it up"
            )
            raise file.error(cause, f"line {row.start + 1}")


def _given_header(first: _Row, names: tuple[str, ...]) -> Header:
    lines = first.stop if first.names == names else first.start
    return Header(first.delimiter, names, first.start, lines)


def _is_criteo(row: _Row) -> bool:
    cells = row.cells[:40] if not any(row.cells[40:]) else row.cells
    counts = cells[: len(cells) - len(CRITEO_HASHES)]
    return len(cells) in (39, 40) and all(map(_COUNT.fullmatch, counts[-13:]))


def _criteo_header(file: File, table: list[_Row], label: str) -> Header:
    """Columns go by their place. Kaggle's test file has no label."""
    first = table[0]
    if len(first.cells) < 39:
        cause = f"a Criteo row has 40 fields, but this has {len(first.cells)}; check --format"
        raise file.error(cause, f"line {first.start + 1}")
    labelled = _usual_width(table) != 39
    names = (label,) * labelled + CRITEO_COUNTS + CRITEO_HASHES
    is_header = not any(map(_COUNT.fullmatch, first.cells[:13]))
    return Header(first.delimiter, names, first.start, first.stop if is_header else first.start)
