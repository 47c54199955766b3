"""What the readers of text formats share: decoding a file, and cutting it into records."""

import codecs
import os
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from ps.train.data.cells import Cells, each_distinct, quoted
from ps.train.data.encodings import decode_any, file_encoding
from ps.train.data.files import File
from ps.train.data.reader import FileReader, Selection
from ps.train.data.records import BLANK, BROKEN, LINE, SURPLUS, Dialect, Rows, Scanner

CHUNK_BYTES = 4 << 20
FIRST_BYTES = 1 << 20
FIRST_LINES = 1000

_REMEDY = "mend it, or name the right --encoding"
_REMARKS = {
    BLANK: "skipped {} with nothing in any field",
    BROKEN: "found a line break inside quotes in {}; if quotes are plain text, pass --no-quotes",
    SURPLUS: "ignored empty fields after the last column in {}",
}


class Text:
    """A text file as a stream of bytes in which ASCII stands for itself.

    A file in UTF-8, or in no known encoding, passes through unchecked: `TextReader.strings` decodes
    the cells that are used. Any other file is recoded to UTF-8.
    """

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file = file
        self.encoding, self.mark_size = file_encoding(file.start(4096), encoding)
        self.recoded = self.encoding not in (None, "utf-8")

    def chunks(self) -> Iterator[bytes]:
        """The stream, without the byte order mark."""
        stored = _without(self.file.chunks(CHUNK_BYTES), self.mark_size)
        return self._recode(stored, str(self.encoding)) if self.recoded else stored

    def first_lines(self) -> list[bytes]:
        """The first lines, with their ends."""
        start = b""
        for chunk in self.chunks():
            start += chunk
            if len(start) > FIRST_BYTES:
                lines = start[:FIRST_BYTES].splitlines(keepends=True)
                return lines[: min(FIRST_LINES, max(1, len(lines) - 1))]
        return start.splitlines(keepends=True)[:FIRST_LINES]

    def _recode(self, stored: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        line = 1
        try:
            for text in codecs.iterdecode(stored, encoding):
                yield text.encode()
                line += text.count("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise self.file.error(f"this is not {encoding}; {_REMEDY}", f"line {line}") from None


def _without(chunks: Iterator[bytes], skip: int) -> Iterator[bytes]:
    """The chunks without their first `skip` bytes."""
    for chunk in chunks:
        if len(chunk) > skip:
            yield chunk[skip:]
        skip = max(0, skip - len(chunk))


class TextReader(FileReader):
    """A file whose rows are records of text. Subclasses split the records into cells."""

    def __init__(self, text: Text, dialect: Dialect, above: list[bytes]) -> None:
        """`above` is the lines before the first row."""
        super().__init__(text.file)
        self.text, self.dialect = text, dialect
        self.seekable = not text.recoded and not text.file.is_compressed()
        self._skip, self._first_line = sum(map(len, above)), len(above) + 1
        if text.recoded:
            self.notes.add("encoding", f"read as {text.encoding}")

    def rows(self, selection: Selection) -> Iterator[Rows]:
        offset = self.text.mark_size + self._skip
        scanner = Scanner(self.file, self.dialect, self._first_line, offset)
        yield from scanner.scan(_without(self.text.chunks(), self._skip))
        for kind, (count, line) in scanner.remarks.items():
            rows = f"{counted(count, 'row')} ({'first ' * (count > 1)}on line {line})"
            self.notes.add(f"remark {kind}", _REMARKS[kind].format(rows))

    def rows_between(self, start: int, stop: int, line: int) -> Rows:
        with self.file.open() as stored:
            text = os.pread(stored.fileno(), stop - start, start)
        return Scanner(self.file, self.dialect, line, start).scan_whole(text)

    def strings(self, rows: Rows, cells: Cells, column: str) -> Cells:
        """The cells as strings. Each value is decoded alone, as a file may mix two encodings."""
        with suppress(pa.ArrowInvalid):
            return cells if cells.type == pa.string() else cells.cast(pa.string())
        if self.text.encoding:  # The cast failed, but Arrow does not say at which cell.
            with self.reading(rows, column):
                return each_distinct(cells, _strict_utf8, pa.string())
        text = each_distinct(cells, decode_any, pa.string())
        if "encoding" not in self.notes.topics:
            row = next(r for r, cell in enumerate(text) if cell.as_buffer() != cells[r].as_buffer())
            self.notes.add(
                "encoding",
                f"read what is not UTF-8 as Latin-1 (Windows-1252), such as "
                f"{quoted(text[row].as_py())} on line {rows[LINE][row]}; "
                "if that looks wrong, pass --encoding",
            )
        return text


def _strict_utf8(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{quoted(decode_any(raw))} is not UTF-8; {_REMEDY}") from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
