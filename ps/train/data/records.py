"""Cuts text into records without parsing their fields.

Knowing where each record starts lets a worker hand only its own rows to the parser, and lets
every message name a line. Records come out tidy: LF ends, no blank rows, no surplus delimiters.
Arrow's CSV reader, which parses the fields afterwards, reports neither offsets nor lines.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ps.arrays import Bytes, Ints
from ps.kernels.jit import BOOL, I64, reads, writes
from ps.train.data.cells import (
    BYTE,
    READS_WORDS,
    WRITES_WORDS,
    Words,
    checked_inline,
    checked_kernel,
    quoted,
    words_of,
)
from ps.train.data.encodings import decode_any
from ps.train.data.files import File

Rows: TypeAlias = Any  # A pyarrow RecordBatch of rows that are not yet converted.
# The names of its columns. The leading space keeps them apart from a user's names.
RECORD, LINE, OFFSET = " record", " line", " offset"

# The kinds of remark: a row is blank, has a line break inside quotes, or ends in empty fields.
BLANK, BROKEN, SURPLUS = range(3)
LONGEST_RECORD = 16 << 20

_LF, _CR, _SPACE, _QUOTE, _HASH = b'\n\r "#'
_NONE = 256  # No byte equals this.
# Why a scan stopped. The last three are errors in the file.
_DONE, _UNFINISHED, _WIDTH, _AFTER_QUOTE, _NUL = range(5)
_ONES = np.uint64(0x0101010101010101)
_LOW_BITS = np.uint64(0x7F7F7F7F7F7F7F7F)


@dataclass(frozen=True)
class Dialect:
    """How records are written. With no delimiter, one is any line that does not start with `#`."""

    delimiter: str | None = None
    width: int = 1
    """The number of fields in a record."""
    quotes: bool = False


@dataclass
class Scanner:
    """One pass over a file, or over a part of it that starts with a record."""

    file: File
    dialect: Dialect
    line: int
    offset: int
    remarks: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For BLANK, BROKEN and SURPLUS: how many such rows there were, and the first one's line."""

    def scan(self, chunks: Iterable[bytes]) -> Iterator[Rows]:
        """The records of a stream, whose chunks may end anywhere."""
        rest = b""
        for chunk in chunks:
            rows, rest = self._cut(rest + chunk, last=False)
            if len(rows):
                yield rows
            if len(rest) > LONGEST_RECORD:
                raise self._error(f"the row is longer than {LONGEST_RECORD >> 20} MB", rest)
        if rest and len(rows := self.scan_whole(rest)):
            yield rows

    def scan_whole(self, text: bytes) -> Rows:
        """The records of a text that ends with a record."""
        rows, rest = self._cut(text if text.endswith(b"\n") else text + b"\n", last=True)
        if rest:
            raise self._error("a quote is never closed; close it, or pass --no-quotes", rest)
        return rows

    def _cut(self, text: bytes, last: bool) -> tuple[Rows, bytes]:
        """The complete records in `text`, and the unfinished rest."""
        data, dialect = np.frombuffer(text, np.uint8), self.dialect
        tidy, report = np.empty(len(data), np.uint8), np.zeros((4, 3), np.int64)
        table = np.empty((3, _count_line_ends(data) + 1), np.int64)
        delimiter = ord(dialect.delimiter) if dialect.delimiter else _NONE
        quote = _QUOTE if dialect.quotes else _NONE
        source, target = (data, words_of(data)), (tidy, words_of(tidy))
        count = _scan(*source, delimiter, quote, dialect.width, last, *target, table, report)
        *remarks, (status, used, fields) = report.tolist()
        for kind, (found, line, _) in enumerate(remarks):
            if found:
                before, first = self.remarks.get(kind, (0, self.line + line))
                self.remarks[kind] = before + found, first
        bounds, lines, starts = table[0, : count + 1], table[1, :count], table[2, :count]
        parts = [None, pa.py_buffer(bounds.astype(np.int32)), pa.py_buffer(tidy)]
        records = pa.Array.from_buffers(pa.binary(), count, parts)
        columns = [records, pa.array(lines + self.line), pa.array(starts + self.offset)]
        self.line += int(table[1, count])
        self.offset += used
        if status not in (_DONE, _UNFINISHED):
            raise self._error(self._cause(status, fields), text[used:])
        return pa.RecordBatch.from_arrays(columns, [RECORD, LINE, OFFSET]), text[used:]

    def _cause(self, status: int, fields: int) -> str:
        if status == _NUL:
            return "the row holds a NUL byte, so the file is damaged or needs another --encoding"
        if status == _AFTER_QUOTE:
            return "text follows a closing quote; double a quote inside quotes, or pass --no-quotes"
        remedy = (
            f"put values that hold {self.dialect.delimiter!r} in quotes"
            if fields > self.dialect.width
            else "complete the row or delete it"
        )
        return f"expected {self.dialect.width} fields but found {fields}; {remedy}"

    def _error(self, cause: str, record: bytes) -> Exception:
        shown = decode_any(record.splitlines()[0])
        return self.file.error(f"{cause}. It reads {quoted(shown)}", f"line {self.line}")


@checked_kernel(I64(reads(BYTE)))
def _count_line_ends(data: Bytes) -> int:
    count = 0
    for at in range(len(data)):
        count += (data[at] == _LF) | (data[at] == _CR)
    return count


@checked_inline
def _matches(word: Any, byte: int) -> Any:
    """A word with 1 in each byte where `word` has `byte`."""
    other = word ^ (_ONES * np.uint64(byte & 255))
    return (~(((other & _LOW_BITS) + _LOW_BITS) | other) >> np.uint64(7)) & _ONES


@checked_inline
def _copy_plain(source: Words, at: int, target: Words, end: int, delimiter: int) -> tuple[int, int]:
    """Copy eight bytes at a time, while they hold no line end, quote or NUL.

    Returns how many bytes it copied and how many were delimiters. The last byte is never copied.
    """
    copied = delimiters = 0
    while at + copied + 1 < len(source):
        word = source[np.uint64(at + copied)]
        if _matches(word, _LF) | _matches(word, _CR) | _matches(word, _QUOTE) | _matches(word, 0):
            break
        target[np.uint64(end + copied)] = word
        delimiters += int(np.int64((_matches(word, delimiter) * _ONES) >> np.uint64(56)))
        copied += 8
    return copied, delimiters


@checked_inline
def _copy_quoted(data: Bytes, at: int, tidy: Bytes, end: int) -> tuple[int, int, int]:
    """Copy from an opening quote to its closing one, and turn line breaks into LF.

    Returns the places after it in `data` and in `tidy`, and the number of line breaks. If the quote
    is not closed, the place in `data` is that of a NUL or the end.
    """
    size, lines = len(data), 0
    tidy[end] = _QUOTE
    at, end = at + 1, end + 1
    while at + 1 < size and data[at] != 0:
        byte = data[at]
        at += 1 + (byte == _CR and data[at + 1] == _LF)
        lines += byte in (_CR, _LF)
        tidy[end] = _LF if byte == _CR else byte
        end += 1
        if byte == _QUOTE:
            if data[at] != _QUOTE:
                return at, end, lines
            tidy[end] = _QUOTE
            at, end = at + 1, end + 1
    return (at if at < size and data[at] == 0 else size), end, lines


@checked_inline
def _is_filler(byte: int, delimiter: int, quote: int) -> bool:
    """Whether a row of only such bytes is blank."""
    return byte <= _SPACE or byte in (delimiter, quote)


@checked_inline
def _copy_record(
    data: Bytes,
    data_words: Words,
    at: int,
    tidy: Bytes,
    tidy_words: Words,
    start: int,
    delimiter: int,
    quote: int,
) -> tuple[int, int, int, int, int]:
    """Copy the record at `data[at]` to `tidy[start]`, without spaces before opening quotes.

    Returns a status, the place of the line end in `data`, the end of the copy in `tidy`, the number
    of fields, and the number of line breaks inside quotes.
    """
    end, fields, breaks, closed, retry = start, 1, 0, False, at
    while at < len(data):
        if at >= retry and not closed:
            copied, found = _copy_plain(data_words, at, tidy_words, end, delimiter)
            at, end, fields = at + copied, end + copied, fields + found
            retry = at + 8  # The word that stopped it is copied a byte at a time.
        byte = data[at]
        if byte in (_LF, _CR, 0):
            return (_DONE if byte else _NUL), at, end, fields, breaks
        if byte == delimiter:
            fields, closed = fields + 1, False
        elif closed and byte != _SPACE:
            return _AFTER_QUOTE, at, end, fields, breaks
        elif byte == quote:
            opening = end
            while opening > start and tidy[opening - 1] == _SPACE and delimiter != _SPACE:
                opening -= 1
            if opening == start or tidy[opening - 1] == delimiter:
                at, end, lines = _copy_quoted(data, at, tidy, opening)
                breaks, closed = breaks + lines, True
                continue
        tidy[end] = byte
        at, end = at + 1, end + 1
    return _UNFINISHED, at, end, fields, breaks


@checked_inline
def _drop_empty_fields(
    tidy: Bytes, end: int, fields: int, width: int, delimiter: int, quote: int
) -> tuple[int, int]:
    """Drop empty fields beyond `width` from the record's end. Returns its new end and fields."""
    while fields > width:
        at = end - 1
        while tidy[at] == _SPACE and delimiter != _SPACE:
            at -= 1
        if at >= 2 and tidy[at] == quote and tidy[at - 1] == quote:
            at -= 2
        if tidy[at] != delimiter:
            break
        end, fields = at, fields - 1
    return end, fields


@checked_inline
def _remark(report: Ints, kind: int, line: int) -> None:
    if not report[kind, 0]:
        report[kind, 1] = line
    report[kind, 0] += 1


@checked_kernel(
    I64(
        *(reads(BYTE), READS_WORDS, I64, I64, I64, BOOL),
        *(writes(BYTE), WRITES_WORDS, writes(I64, 2), writes(I64, 2)),
    )
)
def _scan(
    data: Bytes,
    data_words: Words,
    delimiter: int,
    quote: int,
    width: int,
    last: bool,
    tidy: Bytes,
    tidy_words: Words,
    table: Ints,
    report: Ints,
) -> int:
    """Copy the complete records of `data` to `tidy`, and return how many there are.

    The three rows of `table` get each record's place in `tidy`, its line and its place in `data`.
    The rows BLANK, BROKEN and SURPLUS of `report` get a count and the first line. Its last row gets
    the status, the number of bytes consumed, and the number of fields in the last record seen.
    """
    count = used = filled = line = fields = 0
    status = _DONE
    while used < len(data):
        status, at, end, fields, breaks = _copy_record(
            data, data_words, used, tidy, tidy_words, filled, delimiter, quote
        )
        if status == _DONE and data[at] == _CR and at + 1 == len(data) and not last:
            status = _UNFINISHED  # The next chunk may start with this CR's LF.
        if status != _DONE:
            break
        first = filled
        while first < end and _is_filler(tidy[first], delimiter, quote):
            first += 1
        if first == end:
            _remark(report, BLANK, line)
        elif delimiter != _NONE or tidy[first] != _HASH:
            end, kept = _drop_empty_fields(tidy, end, fields, width, delimiter, quote)
            if kept != width:
                status = _WIDTH
                break
            table[0, count], table[1, count], table[2, count] = filled, line, used
            tidy[end] = _LF
            count, filled = count + 1, end + 1
            if breaks:
                _remark(report, BROKEN, line)
            if kept < fields:
                _remark(report, SURPLUS, line)
        line += 1 + breaks
        used = at + 1 + (data[at] == _CR and at + 1 < len(data) and data[at + 1] == _LF)
    table[0, count], table[1, count] = filled, line
    report[3, 0], report[3, 1], report[3, 2] = status, used, fields
    return count
