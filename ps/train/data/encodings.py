"""Asks libraries for the encoding of a file, and of a value that may not be UTF-8.

An id is a hash of decoded text, so any change to what these functions return changes users' ids.
"""

import codecs
import json
import statistics

_WINDOWS_1252 = "sloppy-windows-1252"  # ftfy's codec reads the five unassigned bytes as Latin-1.


def file_encoding(start: bytes, stated: str | None) -> tuple[str | None, int]:
    """The encoding of a file with these first bytes, and the size of its byte order mark.

    A mark overrides `stated`. The encoding is None if neither the file nor the user tells it.
    """
    byte_order = "-le" if start.startswith(codecs.BOM_UTF16_LE) else "-be"
    marked = {
        "utf-8-sig": "utf-8",
        "utf-16": f"utf-16{byte_order}",
        "utf-32": f"utf-32{byte_order}",
    }
    if encoding := marked.get(json.detect_encoding(start)):
        return encoding, len("\ufeff".encode(encoding))
    if stated in (None, "utf-16") and b"\0" in start:
        # json judges by one character, which it takes to be ASCII. A table may start with any
        # character, so each pair of bytes is judged, except the zeros that a damaged file holds.
        pairs = (start[at : at + 2] for at in range(0, len(start), 2))
        verdicts = [json.detect_encoding(pair) for pair in pairs if any(pair)]
        if verdicts and (encoding := statistics.mode(verdicts)) != "utf-8":
            return encoding, 0
    return stated, 0


def decode_any(raw: bytes) -> str:
    """A value or a line as UTF-8 if it is valid, and otherwise as Windows-1252."""
    if raw.isascii():
        return raw.decode()
    import ftfy

    # Without the line feed, ftfy takes a lone CR for MacRoman and a leading FF FE for UTF-16.
    line = b"\n" + raw
    text, encoding = ftfy.guess_bytes(line)
    if encoding == "utf-8-variants" and text.encode() != line:
        # ftfy also accepts CESU-8 and Java's two-byte NUL, which are not UTF-8.
        text, encoding = line.decode(_WINDOWS_1252), _WINDOWS_1252
    # ftfy's codec turns the byte 1A, and no other, into the replacement character.
    return text[1:].replace("\ufffd", "\x1a") if encoding == _WINDOWS_1252 else text[1:]
