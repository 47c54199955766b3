"""What the readers of text files share: encodings, and the way from bytes to records."""

import codecs
import itertools
import os
from collections.abc import Iterator

import pyarrow as pa

from ps.train.data.cells import Cells, decode_any, each_distinct, quoted, western
from ps.train.data.files import File, find_encoding
from ps.train.data.records import BLANK, BROKEN, LINE, SURPLUS, Dialect, Rows, Scanner
from ps.train.data.source import Request, Source

CHUNK_BYTES = 4 << 20
HEAD_BYTES = 1 << 20
HEAD_LINES = 1000

_REMARKS = {
    BLANK: "skipped {} with nothing in any field",
    BROKEN: "found a line break inside quotes in {}; if quotes are plain text, pass --no-quotes",
    SURPLUS: "ignored empty fields after the last column in {}",
}


class Text:
    """A file as bytes in which ASCII stands for itself: UTF-8, or perhaps Windows-1252."""

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file = file
        self.encoding, self.mark_size = find_encoding(file.start(4096), encoding)
        self.recoded = self.encoding not in (None, "utf-8")

    def chunks(self, skip: int = 0) -> Iterator[bytes]:
        chunks = _without(self.file.chunks(CHUNK_BYTES), self.mark_size)
        return _without(self._recode(chunks) if self.recoded else chunks, skip)

    def head(self) -> list[bytes]:
        """The first lines, with their ends."""
        start = b""
        for chunk in self.chunks():
            start += chunk
            if len(start) > HEAD_BYTES:
                lines = start[:HEAD_BYTES].splitlines(keepends=True)
                return lines[: min(HEAD_LINES, max(1, len(lines) - 1))]
        return start.splitlines(keepends=True)[:HEAD_LINES]

    def _recode(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        encoding, line = str(self.encoding), 1
        decoder = codecs.getincrementaldecoder(encoding)()
        for chunk in itertools.chain(chunks, [b""]):
            try:
                text = decoder.decode(chunk, final=not chunk).encode()
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    line += error.object[: error.start].decode(encoding, "ignore").count("\n")
                cause = f"this is not {encoding}; mend it, or name the right --encoding"
                raise self.file.error(cause, f"line {line}") from None
            line += text.count(b"\n")
            yield text


def _without(chunks: Iterator[bytes], skip: int) -> Iterator[bytes]:
    for chunk in chunks:
        if len(chunk) > skip:
            yield chunk[skip:]
        skip = max(0, skip - len(chunk))


class TextSource(Source):
    def __init__(self, text: Text, dialect: Dialect, above: list[bytes]) -> None:
        """`above` is the lines before the first row."""
        super().__init__(text.file)
        self.text, self.dialect = text, dialect
        self.seekable = not text.recoded and not text.file.is_compressed()
        self._skip, self._first_line = sum(map(len, above)), len(above) + 1
        if text.recoded:
            self.notes.add("encoding", f"read as {text.encoding}")

    def rows(self, request: Request) -> Iterator[Rows]:
        offset = self.text.mark_size + self._skip
        scanner = Scanner(self.file, self.dialect, self._first_line, offset)
        yield from scanner.scan(self.text.chunks(self._skip))
        for kind, (count, line) in scanner.remarks.items():
            rows = f"{counted(count, 'row')} ({'first ' * (count > 1)}on line {line})"
            self.notes.add(f"remark {kind}", _REMARKS[kind].format(rows))

    def rows_between(self, start: int, stop: int, line: int) -> Rows:
        with self.file.open() as stored:
            text = os.pread(stored.fileno(), stop - start, start)
        return Scanner(self.file, self.dialect, line, start).scan_whole(text)

    def decode(self, rows: Rows, cells: Cells, column: str) -> Cells:
        """Bytes as strings. Each value is judged alone, as the first accent may come late."""
        try:
            return cells if cells.type == pa.string() else cells.cast(pa.string())
        except pa.ArrowInvalid:
            pass
        if self.text.encoding:
            with self.reading(rows, column):
                return each_distinct(cells, _utf8, pa.string())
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


def _utf8(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        cause = f"{quoted(western(raw))} is not UTF-8; mend it, or name the right --encoding"
        raise ValueError(cause) from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
