"""Cuts text into records without parsing their fields.

Knowing where each record starts lets a worker hand only its own rows to the parser, and lets
every message name a line. Records come out tidy: LF ends, no blank rows, no surplus delimiters.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ps.arrays import Bytes, Ints
from ps.kernels.jit import BOOL, I64, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, bytes_at, ints_at
from ps.train.data.cells import BYTE, decode_any, quoted
from ps.train.data.files import File

Rows: TypeAlias = Any  # a pyarrow RecordBatch of rows that are not yet converted
# Its columns. The space keeps them apart from a user's.
RECORD, LINE, OFFSET = " record", " line", " offset"

# Rows that are blank, have a line break inside quotes, or end in surplus empty fields.
BLANK, BROKEN, SURPLUS = range(3)
LONGEST_RECORD = 16 << 20

_LF, _CR, _SPACE, _QUOTE, _HASH = b'\n\r "#'
_NONE = 256  # equals no byte
_DONE, _UNFINISHED, _WIDTH, _AFTER_QUOTE, _NUL = range(5)
_ONES = np.uint64(0x0101010101010101)
_LOW_BITS = np.uint64(0x7F7F7F7F7F7F7F7F)


@dataclass(frozen=True)
class Dialect:
    """With no delimiter, a record is any line that does not start with `#`."""

    delimiter: str | None = None
    width: int = 1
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
        rows, rest = self._cut(text if text.endswith(b"\n") else text + b"\n", last=True)
        if rest:
            raise self._error("a quote is never closed; close it, or pass --no-quotes", rest)
        return rows

    def _cut(self, text: bytes, last: bool) -> tuple[Rows, bytes]:
        data, dialect = np.frombuffer(text, np.uint8), self.dialect
        tidy, report = np.empty(len(data) + 8, np.uint8), np.zeros((4, 3), np.int64)
        table = np.empty((3, _count_line_ends(data) + 1), np.int64)
        delimiter = ord(dialect.delimiter) if dialect.delimiter else _NONE
        quote = _QUOTE if dialect.quotes else _NONE
        count = _scan(data, delimiter, quote, dialect.width, last, tidy, table, report)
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
        mend = (
            f"put values that hold {self.dialect.delimiter!r} in quotes"
            if fields > self.dialect.width
            else "complete the row or delete it"
        )
        return f"expected {self.dialect.width} fields but found {fields}; {mend}"

    def _error(self, cause: str, record: bytes) -> Exception:
        shown = decode_any(record.splitlines()[0])
        return self.file.error(f"{cause}. It reads {quoted(shown)}", f"line {self.line}")


@kernel(I64(reads(BYTE)))
def _count_line_ends(data: Bytes) -> int:
    count = 0
    for at in range(len(data)):
        count += (data[at] == _LF) | (data[at] == _CR)
    return count


@inline
def _matches(word: Any, byte: int) -> Any:
    """A word with 1 in each byte where `word` has `byte`."""
    other = word ^ (_ONES * np.uint64(byte & 255))
    return (~(((other & _LOW_BITS) + _LOW_BITS) | other) >> np.uint64(7)) & _ONES


@inline
def _copy_plain(text: int, size: int, out: int, delimiter: int) -> tuple[int, int]:
    """Copy whole words that hold no line end, quote or NUL. Returns bytes and delimiters."""
    at = delimiters = 0
    while at + 8 <= size:
        word = np.uint64(ints_at(text + at)[0])
        if _matches(word, _LF) | _matches(word, _CR) | _matches(word, _QUOTE) | _matches(word, 0):
            break
        ints_at(out + at)[0] = word
        delimiters += int(np.int64((_matches(word, delimiter) * _ONES) >> np.uint64(56)))
        at += 8
    return at, delimiters


@inline
def _copy_quoted(text: Any, at: int, size: int, out: Any, end: int) -> tuple[int, int, int]:
    """Copy from an opening quote to its closing one. Returns both places and the lines passed."""
    lines = 0
    out[end] = _QUOTE
    at, end = at + 1, end + 1
    while at + 1 < size and text[at] != 0:
        byte = text[at]
        at += 1 + (byte == _CR and text[at + 1] == _LF)
        lines += byte in (_CR, _LF)
        out[end] = _LF if byte == _CR else byte
        end += 1
        if byte == _QUOTE:
            if text[at] != _QUOTE:
                return at, end, lines
            out[end] = _QUOTE
            at, end = at + 1, end + 1
    return (at if at < size and text[at] == 0 else size), end, lines


@inline
def _is_filler(byte: int, delimiter: int, quote: int) -> bool:
    return byte <= _SPACE or byte in (delimiter, quote)


@inline
def _copy_record(
    data: Bytes, at: int, tidy: Bytes, start: int, delimiter: int, quote: int
) -> tuple[int, int, int, int, int]:
    """Returns a status, the line end's place, the copy's end, its fields and its line breaks."""
    source, target, size = address_of(data), address_of(tidy), len(data)
    text, out = bytes_at(source), bytes_at(target)
    end, fields, breaks, closed, retry = start, 1, 0, False, at
    while at < size:
        if at >= retry and not closed:
            copied, found = _copy_plain(source + at, size - at - 1, target + end, delimiter)
            at, end, fields = at + copied, end + copied, fields + found
            retry = at + 8
        byte = text[at]
        if byte in (_LF, _CR, 0):
            return (_DONE if byte else _NUL), at, end, fields, breaks
        if byte == delimiter:
            fields, closed = fields + 1, False
        elif closed and byte != _SPACE:
            return _AFTER_QUOTE, at, end, fields, breaks
        elif byte == quote:
            opening = end
            while opening > start and out[opening - 1] == _SPACE and delimiter != _SPACE:
                opening -= 1
            if opening == start or out[opening - 1] == delimiter:
                at, end, lines = _copy_quoted(text, at, size, out, opening)
                breaks, closed = breaks + lines, True
                continue
        out[end] = byte
        at, end = at + 1, end + 1
    return _UNFINISHED, at, end, fields, breaks


@inline
def _drop_empty_fields(
    tidy: Bytes, end: int, fields: int, width: int, delimiter: int, quote: int
) -> tuple[int, int]:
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


@inline
def _remark(report: Ints, kind: int, line: int) -> None:
    if not report[kind, 0]:
        report[kind, 1] = line
    report[kind, 0] += 1


@kernel(I64(reads(BYTE), I64, I64, I64, BOOL, writes(BYTE), writes(I64, 2), writes(I64, 2)))
def _scan(
    data: Bytes,
    delimiter: int,
    quote: int,
    width: int,
    last: bool,
    tidy: Bytes,
    table: Ints,
    report: Ints,
) -> int:
    """Fill `table` with each record's place in `tidy`, its line and its place in `data`."""
    count = used = filled = line = fields = 0
    status = _DONE
    while used < len(data):
        status, at, end, fields, breaks = _copy_record(data, used, tidy, filled, delimiter, quote)
        if status == _DONE and data[at] == _CR and at + 1 == len(data) and not last:
            status = _UNFINISHED  # an LF may follow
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
