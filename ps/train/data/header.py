"""Finds the delimiter, the header and the first row of a delimited file."""

import csv
import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ps.train.data.cells import quoted
from ps.train.data.files import File
from ps.train.data.numbers import label_of
from ps.train.data.options import ReadOptions, column_name

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
CRITEO_COUNTS = tuple(f"i{number}" for number in range(1, 14))
CRITEO_HASHES = tuple(f"c{number}" for number in range(1, 27))

_SEARCHED_ROWS = 100
_TITLE_CELLS = 3
_HASH = re.compile(r"\s*([0-9a-fA-F]{8})?\s*")
_COUNT = re.compile(r"\s*(-?\d+(\.0*)?)?\s*")


@dataclass(frozen=True)
class Header:
    """How a delimited file starts: its delimiter, its column names and where its rows begin."""

    delimiter: str
    names: tuple[str, ...]
    title_lines: int
    """The number of lines above the header, or above the first row if there is none."""
    lines: int
    """The number of lines above the first row."""


@dataclass(frozen=True)
class _Row:
    """The lines from `start` up to `stop`, split at one candidate delimiter."""

    delimiter: str
    start: int
    stop: int
    cells: list[str]

    @cached_property
    def names(self) -> tuple[str, ...]:
        names = [column_name(cell) for cell in (self.cells[0].removeprefix("# "), *self.cells[1:])]
        while names and not names[-1]:
            names.pop()
        return tuple(names)


def find_header(
    file: File, first_lines: list[str], options: ReadOptions, label: str, features: Collection[str]
) -> Header:
    """Find the header among a file's first lines.

    If no row has the label or a feature, the result is a guess, good for the error message.
    """
    tables = [
        _split(first_lines, delimiter, options.quotes)
        for delimiter in _delimiters(first_lines, options)
    ]
    if not (tables := [table for table in tables if table]):
        raise file.error("the file has no rows")
    widest = max(tables, key=_usual_width)
    if options.columns:
        return _given_header(widest[0], tuple(options.columns))
    if options.format == "criteo":
        return _criteo_header(file, widest, label)
    if found := _named_header(tables, label, features):
        table, header = found
        _refuse_rows_above(file, table, header, label)
        return Header(header.delimiter, header.names, header.start, header.stop)
    if _is_criteo(_below_title(widest)):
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


def _delimiters(first_lines: list[str], options: ReadOptions) -> Collection[str]:
    if options.delimiter:
        return options.delimiter
    if options.format == "tsv":
        return "\t"
    if first_lines and (
        declared := re.fullmatch(r'"?sep=([\t -~])"?\s*', first_lines[0], re.IGNORECASE)
    ):
        return declared[1]
    return DELIMITERS


def _split(first_lines: list[str], delimiter: str, quotes: bool) -> list[_Row]:
    """The first rows that are not blank. Each line is read alone: a title may open a quote."""
    rows = []
    for number, line in enumerate(first_lines):
        if re.fullmatch(r'"?sep=."?\s*', line, re.IGNORECASE):
            continue
        cells, lines = line.rstrip("\r\n").split(delimiter), 1
        if quotes and '"' in line:
            following = first_lines[number : number + 20]
            reader = csv.reader(following, delimiter=delimiter, skipinitialspace=delimiter != " ")
            with suppress(csv.Error):  # No header has a field beyond the csv module's limit.
                cells, lines = next(reader), reader.line_num
        if any(cell.strip() for cell in cells):
            rows.append(_Row(delimiter, number, number + lines, cells))
        if len(rows) == _SEARCHED_ROWS:
            break
    return rows


def _usual_width(table: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in table)
    return max(widths, key=lambda width: (widths[width], width))


def _named_header(
    tables: list[list[_Row]], label: str, features: Collection[str]
) -> tuple[list[_Row], _Row] | None:
    """The row with most of the names looked for. A title or a value may be such a name too."""
    wanted, best, found = {label, *features}, (0, False, 0), None
    for table in tables:
        widths = set()
        for number, row in enumerate(table):
            hits = len(wanted.intersection(row.names))
            labelled = any(_has_label(below, row, label) for below in table[number + 1 :][:3])
            words = sum(any(map(str.isalpha, name)) for name in row.names) if hits else 0
            likely = hits > 1 or (hits and (labelled or len(row.names) not in widths))
            if likely and (hits, labelled, words) > best:
                best, found = (hits, labelled, words), (table, row)
            widths.add(len(row.names))
    return found


def _has_label(row: _Row, header: _Row, label: str) -> bool:
    if label not in header.names or len(row.cells) < len(header.names):
        return False
    return label_of(row.cells[header.names.index(label)]) is not None


def _refuse_rows_above(file: File, table: list[_Row], header: _Row, label: str) -> None:
    for row in table[: table.index(header)]:
        if len(header.names) > 1 and _has_label(row, header, label):
            cause = f"this looks like a row of data, but the header is on line {header.start + 1}"
            raise file.error(f"{cause}; move the header above it", f"line {row.start + 1}")


def _given_header(first: _Row, names: tuple[str, ...]) -> Header:
    """The header that --columns gives. A first row that repeats those names is skipped."""
    lines = first.stop if first.names == names else first.start
    return Header(first.delimiter, names, first.start, lines)


def _below_title(table: list[_Row]) -> _Row:
    """The first row that starts with a label, or fills more cells than a title does."""
    for row in table:
        if label_of(row.cells[0]) is not None or sum(map(bool, row.names)) > _TITLE_CELLS:
            return row
    return table[0]


def _is_criteo(row: _Row) -> bool:
    cells = row.cells if any(row.cells[40:]) else row.cells[:40]
    return len(cells) in (39, 40) and any(
        all(map(_COUNT.fullmatch, cells[start : start + 13]))
        and all(map(_HASH.fullmatch, cells[start + 13 :]))
        for start in (0, 1)
    )


def _criteo_header(file: File, table: list[_Row], label: str) -> Header:
    """Name the columns by their place. A file of 39, like Kaggle's test file, has no label."""
    first = _below_title(table)
    if _usual_width(table) < 39:
        cause = f"a Criteo row has 40 fields, but these have {_usual_width(table)}; check --format"
        raise file.error(cause, f"line {first.start + 1}")
    labelled = _usual_width(table) != 39
    names = (label,) * labelled + CRITEO_COUNTS + CRITEO_HASHES
    is_header = not any(map(_COUNT.fullmatch, first.cells[:13]))
    return Header(first.delimiter, names, first.start, first.stop if is_header else first.start)
