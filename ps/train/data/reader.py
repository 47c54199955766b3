"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.train.data.batch import Batch
from ps.train.data.cells import BadCellError, Cells, each_distinct, quoted
from ps.train.data.files import File
from ps.train.data.ids import hash_cells
from ps.train.data.numbers import Notation, label_of, log_scale, read_numbers, read_weights
from ps.train.data.options import column_name
from ps.train.data.records import LINE, Rows
from ps.train.data.schema import Schema


class BadLabelError(InvalidError):
    """A label is missing or unknown, so the rows can be scored but not trained on."""


@dataclass(frozen=True)
class Selection:
    """What to take from each row besides the schema's features. Columns to `keep` stay text."""

    schema: Schema
    labels: tuple[str, ...]
    weight: str | None = None
    group: str | None = None
    keep: tuple[str, ...] = ()

    @property
    def as_text(self) -> list[str]:
        """The columns whose text is needed, even if they are numeric features too."""
        return [*map(column_name, self.keep), *filter(None, [self.group])]

    @property
    def columns(self) -> tuple[str, ...]:
        names = (*self.labels, self.weight, *self.schema.features, *self.as_text)
        return tuple(name for name in dict.fromkeys(names) if name)


@dataclass
class Notes:
    """Things to tell the user about one file. Only the first note on a topic is kept."""

    topics: dict[str, str] = field(default_factory=dict)

    def add(self, topic: str, text: str) -> None:
        self.topics.setdefault(topic, text)


class FileReader(ABC):
    """One file. Reading has two steps, so that a worker converts only its own rows."""

    unit = "line"
    """What messages call a place in the file."""
    seekable = False
    """Whether `rows_between` works. Otherwise shuffling needs a copy that can be read anywhere."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.columns: tuple[str, ...] = ()
        """The normalised names. A column that has none has the empty string."""
        self.notes = Notes()
        self.notation = Notation()
        # For each label, the line on which each way to write a negative, 0 or -1, first appeared.
        self._negatives: dict[str, dict[float, int]] = {}

    @abstractmethod
    def rows(self, selection: Selection) -> Iterator[Rows]:
        """All rows in order, each with its LINE, a few megabytes at a time."""

    @abstractmethod
    def cells(self, rows: Rows, columns: Sequence[str]) -> dict[str, Cells]:
        """These columns as strings, or as doubles where a numeric column is stored so."""

    def rows_between(self, start: int, stop: int, line: int) -> Rows:
        """The rows from one OFFSET up to another."""
        raise NotImplementedError

    def error(self, line: int, cause: str) -> InvalidError:
        return self.file.error(cause, f"{self.unit} {line}")

    @contextmanager
    def reading(self, rows: Rows, column: str) -> Iterator[None]:
        """Turn a BadCellError in this column into an error that names the file and the line."""
        try:
            yield
        except BadCellError as error:
            line = rows[LINE][error.row].as_py()
            raise self.error(line, f"in column {column!r}, {error}") from None

    def convert(self, rows: Rows, selection: Selection) -> Batch:
        schema, cells = selection.schema, self.cells(rows, selection.columns)
        # Labels come first, because their error says most about a stray row.
        labels = self._labels(rows, cells, selection.labels)
        weights = None
        if selection.weight:
            with self.reading(rows, selection.weight):
                weights = read_weights(cells[selection.weight], self.notation)
        numeric = np.empty((len(schema.numeric), len(rows)), np.float32)
        for values, name in zip(numeric, schema.numeric, strict=True):
            with self.reading(rows, name):
                values[:] = log_scale(read_numbers(cells[name], self.notation))
        hashed = [hash_cells(cells[c], c, schema.separator(c)) for c in schema.categorical]
        return Batch(
            labels,
            np.ascontiguousarray(numeric.T),
            [ids for ids, _ in hashed],
            [offsets for _, offsets in hashed],
            [None] * len(hashed),
            kept_text(cells, selection),
            weights,
            self._groups(rows, cells, selection.group),
        )

    def _groups(self, rows: Rows, cells: Mapping[str, Cells], column: str | None) -> Ints | None:
        if column is None:
            return None
        ids, offsets = hash_cells(cells[column], column)
        if offsets is not None:
            with self.reading(rows, column):
                row = int(np.argmax(np.diff(offsets) != 1))
                raise BadCellError(row, "there are several values, and --gauc needs one in a row")
        return ids

    def _labels(
        self, rows: Rows, cells: Mapping[str, Cells], columns: Sequence[str]
    ) -> Floats | None:
        labels = [self._label_column(rows, cells, column) for column in columns]
        return np.stack(labels, axis=1) if len(labels) > 1 else next(iter(labels), None)

    def _label_column(self, rows: Rows, cells: Mapping[str, Cells], column: str) -> Floats:
        try:
            with self.reading(rows, column):
                signs = each_distinct(cells[column], lambda c: _label(c, column), pa.float32())
            self._refuse_third_class(rows, signs.to_numpy(), column)
        except InvalidError as error:
            raise BadLabelError(str(error)) from None
        return np.asarray(signs.to_numpy() > 0, np.float32)

    def _refuse_third_class(self, rows: Rows, signs: Floats, column: str) -> None:
        negatives = self._negatives.setdefault(column, {})
        for negative in (0, -1):
            if negative not in negatives and (found := signs == negative).any():
                negatives[negative] = rows[LINE][int(found.argmax())].as_py()
        if len(negatives) == 2:
            (other, before), (value, line) = sorted(negatives.items(), key=lambda x: x[1])
            raise self.error(
                line,
                f"the label is {value}, but {self.unit} {before} has {other}, which makes three "
                f"classes; use 0/1 or -1/1 throughout column {column!r}",
            )


def kept_text(cells: Mapping[str, Cells], selection: Selection) -> dict[str, list[str]]:
    return {name: cells[column_name(name)].to_pylist() for name in selection.keep}


def _label(cell: str, column: str) -> float:
    if (label := label_of(cell)) is not None:
        return label
    if not cell.strip():
        raise ValueError("the label is missing; fill it in or delete the row")
    if column_name(cell) == column:
        raise ValueError("the header appears again; delete it, or pass the joined files one by one")
    raise ValueError(
        f"{quoted(cell)} is not a label. Labels are 0/1, -1/1, true/false or yes/no; "
        "mend the row, or choose another column with --label"
    )
