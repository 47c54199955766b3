"""Reads Parquet. Values become the text that a CSV file would hold, so both give the same ids."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ps.train.data.cells import Cells, is_ascii
from ps.train.data.files import File
from ps.train.data.options import column_name
from ps.train.data.reader import FileReader, Selection
from ps.train.data.records import LINE, Rows

_ROWS = 16384
_PANDAS_INDEX = "__index_level_"


class ParquetReader(FileReader):
    """A Parquet file, of which only the requested columns are read."""

    unit = "row"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with file.open() as stored:
            self._stored = pq.ParquetFile(stored).schema_arrow.names
        self.columns = tuple(
            "" if name.startswith(_PANDAS_INDEX) else column_name(name) for name in self._stored
        )

    def rows(self, selection: Selection) -> Iterator[Rows]:
        names = {name: self._stored[self.columns.index(name)] for name in selection.columns}
        numeric = set(selection.schema.numeric) - set(selection.as_text)
        row = 1
        for stored in self._batches(list(names.values())):
            columns = {
                name: self._plain(stored[own], name, name in numeric) for name, own in names.items()
            }
            yield pa.record_batch({**columns, LINE: np.arange(row, row + len(stored))})
            row += len(stored)

    def cells(self, rows: Rows, columns: Sequence[str]) -> dict[str, Cells]:
        return {name: rows[name] for name in columns}

    def _batches(self, columns: list[str]) -> Iterator[Rows]:
        with self.file.open() as stored:
            parquet = pq.ParquetFile(
                stored, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
            )
            # Read one row group at a time, because a reader of all groups keeps what it has read.
            for group in range(parquet.num_row_groups):
                yield from filter(len, parquet.iter_batches(_ROWS, [group], columns, False))

    def _plain(self, values: Cells, name: str, numeric: bool) -> Cells:
        kind = values.type
        is_number = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        try:
            if numeric and any(test(kind) for test in is_number):
                return values.cast(pa.float64(), safe=False)
            return _as_text(values)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise self.file.error(
                f"column {name!r} holds {kind}, which cannot be read as text; "
                f"convert it, or pass --ignore {name}"
            ) from None


def _as_text(values: Cells) -> Cells:
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _as_text(values.dictionary_decode())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        counts = pc.list_value_length(values).fill_null(0).to_numpy()
        bounds = np.append(0, np.cumsum(counts)).astype(np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(bounds, _as_text(values.flatten())), "|")
    if pa.types.is_floating(kind):
        # pandas stores whole numbers as floats once a cell is missing.
        numbers = values.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
        digits = pc.if_else(whole, numbers, 0.0).cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(whole, digits, values.cast(pa.string()))
        return pc.if_else(pc.is_nan(numbers), "", text).fill_null("")
    text = values.cast(pa.string()).fill_null("")
    if not is_ascii(text):
        text.validate(full=True)
    return text
