"""Reads CSV, TSV and raw Criteo files."""

import codecs
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ps.train.data.cells import Cells, buffers, is_ascii, quoted
from ps.train.data.encodings import decode_any
from ps.train.data.header import DELIMITERS, Header
from ps.train.data.numbers import Notation
from ps.train.data.records import RECORD, Dialect, Rows
from ps.train.data.text import Text, TextReader, counted


class DelimitedReader(TextReader):
    """A file of delimited fields. Arrow's CSV parser splits the records that are asked for."""

    def __init__(self, text: Text, first_lines: list[bytes], header: Header, quotes: bool) -> None:
        dialect = Dialect(header.delimiter, len(header.names), quotes)
        super().__init__(text, dialect, first_lines[: header.lines])
        self.columns = header.names
        if header.delimiter != ",":
            self.notation = Notation(None)  # The comma is free to be the decimal mark.
            spelled = DELIMITERS.get(header.delimiter, repr(header.delimiter))
            self.notes.add("delimiter", f"fields are separated by {spelled}")
        if header.title_lines:
            start = quoted(decode_any(b"".join(first_lines[: header.title_lines])).strip())
            lines = counted(header.title_lines, "line")
            self.notes.add("title", f"skipped {lines} above the table: {start}")
        if header.lines == header.title_lines:
            self.notes.add("header", "there is no header, so columns go by their place")

    def cells(self, rows: Rows, columns: Sequence[str]) -> dict[str, Cells]:
        data, _ = buffers(rows[RECORD])
        if data[:3].tobytes() == codecs.BOM_UTF8:  # Arrow would take it off the first value.
            data = np.concatenate((data[:3], data))
        kind = pa.string() if is_ascii(rows[RECORD]) else pa.binary()
        places = [str(self.columns.index(name)) for name in columns]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.csv.ReadOptions(
                column_names=[str(place) for place in range(len(self.columns))],
                use_threads=False,
                block_size=len(data) + 1,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char='"' if self.dialect.quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, kind), include_columns=places, check_utf8=False
            ),
        )
        return {
            name: self.strings(rows, _whole(table[place]), name)
            for name, place in zip(columns, places, strict=True)
        }


def _whole(column: Cells) -> Cells:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
