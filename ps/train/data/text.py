"""What the readers of text formats share: decoding a file, and cutting it into records."""

import codecs
import os
from collections.abc import Iterator

import pyarrow as pa
import webencodings

from ps.train.data.cells import Cells, each_distinct, quoted
from ps.train.data.files import File
from ps.train.data.reader import FileReader, Selection
from ps.train.data.records import BLANK, BROKEN, SURPLUS, Dialect, Rows, Scanner

CHUNK_BYTES = 4 << 20
FIRST_BYTES = 1 << 20
FIRST_LINES = 1000

NAME_THE_ENCODING = (
    "save the file as UTF-8, or name its --encoding, such as cp1252 (Windows' Latin-1), "
    "utf-16-le or utf-16-be"
)

_REMARKS = {
    BLANK: "skipped {} with nothing in any field",
    BROKEN: "found a line break inside quotes in {}; if quotes are plain text, pass --no-quotes",
    SURPLUS: "ignored empty fields after the last column in {}",
}


class Text:
    """A text file as a stream of UTF-8, whatever encoding it is stored in.

    Bytes that are invalid in that encoding pass through where they can. `checked` refuses them
    later, when their line and column are known, and in an ignored column they do no harm.
    """

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file = file
        self.encoding = encoding or "utf-8"
        """The codec's name. Once reading starts, that of a byte order mark replaces it."""

    def chunks(self) -> Iterator[bytes]:
        # Python's codec, because the web gives some names, such as latin-1, another meaning.
        stated = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        stored, line = self.file.chunks(CHUNK_BYTES), 1
        try:
            pieces, used = webencodings.iter_decode(stored, stated, "surrogateescape")
            self.encoding = used.codec_info.name
            for piece in pieces:
                yield piece.encode("utf-8", "surrogateescape")
                if self.encoding != "utf-8":  # Reading UTF-8 never raises, and counting is slow.
                    line += piece.count("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                self.encoding = error.encoding
                line += error.object[: error.start].decode(self.encoding, "ignore").count("\n")
            raise self.file.error(self._undecodable("this"), f"line {line}") from None

    def first_lines(self) -> list[bytes]:
        """The first lines, with their ends."""
        start = b""
        for chunk in self.chunks():
            start += chunk
            if len(start) > FIRST_BYTES:
                lines = start[:FIRST_BYTES].splitlines(keepends=True)
                return lines[: min(FIRST_LINES, max(1, len(lines) - 1))]
        return start.splitlines(keepends=True)[:FIRST_LINES]

    def checked(self, part: bytes) -> str:
        """A part of the stream as a string. Raises ValueError if it holds invalid bytes."""
        try:
            return part.decode()
        except UnicodeDecodeError:
            raise ValueError(self._undecodable(quoted(part.decode(errors="replace")))) from None

    def _undecodable(self, what: str) -> str:
        encoding = "UTF-8" if self.encoding == "utf-8" else self.encoding
        return f"{what} is not {encoding}; mend it, {NAME_THE_ENCODING}"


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
        self.seekable = text.encoding == "utf-8" and not text.file.is_compressed()
        self._skip, self._first_line = sum(map(len, above)), len(above) + 1
        if text.encoding != "utf-8":
            self.notes.add("encoding", f"read as {text.encoding}")

    def rows(self, selection: Selection) -> Iterator[Rows]:
        # Offsets count the stored bytes, and so the byte order mark that decoding has dropped.
        offset = self._skip + 3 * (self.file.start(3) == codecs.BOM_UTF8)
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
        """The cells as strings. If one holds invalid bytes, the error names its line."""
        try:
            return cells if cells.type == pa.string() else cells.cast(pa.string())
        except pa.ArrowInvalid:  # Arrow does not say which cell it is.
            with self.reading(rows, column):
                return each_distinct(cells, self.text.checked, pa.string())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
