"""Reads libSVM and libFM files, in which a row is a label and then index:value pairs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps.arrays import Floats, Ints
from ps.train.data.batch import Batch, offsets_of
from ps.train.data.cells import BadCellError, Cells, buffers, quoted
from ps.train.data.ids import hash_cells
from ps.train.data.numbers import Notation, read_numbers
from ps.train.data.reader import Selection, kept_text
from ps.train.data.records import LINE, RECORD, Dialect, Rows
from ps.train.data.text import Text, TextReader

# Every index is hashed with this name, so it has one id wherever in the row it stands.
FEATURES = "features"
_MOST_FIELDS = 100
_ROW = re.compile(r"\s*([^\s:,;]+\s+)?(qid:\S+\s+)?\d+:[-+.:\deE]+(\s+\S+:\S+)*\s*")


def is_libsvm(first_lines: list[str]) -> bool:
    """Whether the first row that is more than a label is made of pairs."""
    rows = (line.partition("#")[0] for line in first_lines)
    row = next((row for row in rows if not re.fullmatch(r"[-+.\d\s]*", row)), "")
    return _ROW.fullmatch(row) is not None


def _field_names(first_lines: list[str]) -> tuple[str, ...]:
    """One column for each place if the rows are one-hot fields, so that fields can interact."""
    rows = [re.findall(r"(?<!\S)(\d+):", line.partition("#")[0]) for line in first_lines]
    rows = [row for row in rows if row]
    if len({len(row) for row in rows}) == 1 and 1 < len(rows[0]) <= _MOST_FIELDS:
        places = [set(place) for place in zip(*rows, strict=True)]
        if sum(map(len, places)) == len(set().union(*places)):
            return tuple(f"field_{number + 1}" for number in range(len(places)))
    return (FEATURES,)


@dataclass
class _Pairs:
    """Rows split into a label for each row, and the index:value tokens of all rows."""

    labels: Cells
    tokens: Cells
    rows: Ints
    """The row of each token."""


class LibsvmReader(TextReader):
    """A libSVM or libFM file. An index becomes an id, and its value becomes the id's weight."""

    def __init__(
        self, text: Text, first_lines: list[str], label: str, fields: Sequence[str]
    ) -> None:
        super().__init__(text, Dialect(), [])
        self._label, self._fields = label, tuple(fields) or _field_names(first_lines)
        self.columns = (label, *self._fields)
        self.notation = Notation(".", certain=True)
        self.notes.add("format", "read as libSVM")

    def cells(self, rows: Rows, columns: Sequence[str]) -> dict[str, Cells]:
        return self._cells(self._split(rows), columns)

    def convert(self, rows: Rows, selection: Selection) -> Batch:
        pairs = self._split(rows)
        try:
            ids, weights = self._read_pairs(pairs.tokens)
        except BadCellError as error:
            raise self.error(rows[LINE][pairs.rows[error.row]].as_py(), str(error)) from None
        cells = self._cells(pairs, selection.as_text)
        batch = Batch(
            self._labels(rows, {self._label: pairs.labels}, selection.labels),
            np.empty((len(rows), 0), np.float32),
            *([], [], []),
            text=kept_text(cells, selection),
            groups=self._groups(rows, cells, selection.group),
        )
        fields = self._field_of(pairs)
        for field in range(len(self._fields)):
            chosen = np.flatnonzero(fields == field)
            batch.ids.append(ids[chosen])
            batch.offsets.append(offsets_of(np.bincount(pairs.rows[chosen], minlength=len(rows))))
            batch.weights.append(weights[chosen])
        return batch

    def _split(self, rows: Rows) -> _Pairs:
        lines = self.strings(rows, rows[RECORD], FEATURES)
        if (buffers(lines)[0] == ord("#")).any():
            lines = pc.replace_substring_regex(lines, "#.*", "")
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        tokens, starts = words.flatten(), words.offsets.to_numpy()[:-1]
        firsts = tokens.take(starts)
        unlabelled = pc.match_substring(firsts, ":")
        is_pair = ~pc.starts_with(tokens, "qid:").to_numpy(zero_copy_only=False)
        if not is_pair.all():
            self.notes.add("qid", "ignored the qid of each row")
        is_pair[starts] &= unlabelled.to_numpy(zero_copy_only=False)
        owners = pc.list_parent_indices(words).to_numpy()[is_pair]
        return _Pairs(pc.if_else(unlabelled, "", firsts), tokens.filter(is_pair), owners)

    def _read_pairs(self, tokens: Cells) -> tuple[Ints, Floats]:
        halves = pc.split_pattern(tokens, ":")
        _require(tokens, pc.equal(pc.list_value_length(halves), 2))
        indices, values = pc.list_element(halves, 0), pc.list_element(halves, 1)
        _require(tokens, pc.ascii_is_decimal(indices))
        # A weight cannot be missing, and has no comma.
        _require(
            tokens,
            pc.ascii_is_decimal(pc.utf8_slice_codeunits(pc.ascii_ltrim(values, "+-."), 0, 1)),
        )
        _require(tokens, pc.invert(pc.match_substring(values, ",")))
        return hash_cells(indices, FEATURES)[0], read_numbers(values, self.notation)

    def _field_of(self, pairs: _Pairs) -> Ints:
        """The field of each pair. A row with more pairs than fields has the rest in the last."""
        counts = np.bincount(pairs.rows)
        places = np.arange(len(pairs.rows)) - (np.cumsum(counts) - counts)[pairs.rows]
        return np.asarray(np.minimum(places, len(self._fields) - 1))

    def _cells(self, pairs: _Pairs, columns: Sequence[str]) -> dict[str, Cells]:
        cells = {self._label: pairs.labels}
        for name in set(columns) - {self._label}:
            chosen = self._field_of(pairs) == self._fields.index(name)
            counts = np.bincount(pairs.rows[chosen], minlength=len(pairs.labels))
            bounds = np.append(0, np.cumsum(counts)).astype(np.int32)
            lists = pa.ListArray.from_arrays(bounds, pairs.tokens.filter(chosen))
            cells[name] = pc.binary_join(lists, " ")
        return cells


def _require(tokens: Cells, good: Cells) -> None:
    if (bad := good.index(False).as_py()) >= 0:
        token = quoted(tokens[bad].as_py())
        raise BadCellError(bad, f"{token} is not an index:value pair such as 12:0.5; mend it")
