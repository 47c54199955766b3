"""Reads the ids that a command is given, as arguments or in a file with one on each line."""

import re
import sys
from array import array
from collections.abc import Iterable
from typing import Annotated

import numpy as np
import typer

from ps.arrays import Ints
from ps.errors import InvalidError

Ids = Annotated[list[str] | None, typer.Argument(help="Ids, as whole numbers.")]
IdFile = Annotated[
    str | None,
    typer.Option(
        "--file", help="A file with one id on each line, or - for standard input.", metavar="PATH"
    ),
]
# With these settings a command takes a negative id for an argument, and not for an unknown option.
NEGATIVE_IDS = {"ignore_unknown_options": True}

_ID = re.compile(r'("?)([+-]?[0-9]{1,40})\1')
_FLOAT = re.compile(r'"?[+-]?[0-9]+([.,][0-9]+)?[eE][+-]?[0-9]+"?|"?[+-]?[0-9]+\.0+"?')
_SPREADSHEET_DIGITS = 15  # A spreadsheet keeps so many digits of a number, and zeroes the rest.


def read_ids(words: list[str] | None, file: str | None) -> Ints:
    """Returns all the ids in their order. It raises at the first bad one, or if there are none."""
    if words and file is not None:
        raise InvalidError(f"give ids or --file, not both; {words[0]!r:.60} is an argument")
    if words == ["-"]:
        file = "-"
    if file is not None:
        return _read_file(file)
    if not words:
        raise InvalidError("no ids: give them as arguments, or --file PATH, or --file - for a pipe")
    try:
        return np.array([_parse(word.strip()) for word in words], np.int64)
    except ValueError as error:
        raise InvalidError(str(error)) from None


def _read_file(file: str) -> Ints:
    piped = file == "-"
    where = "standard input" if piped else file
    try:
        source = sys.stdin.fileno() if piped else file
        with open(source, encoding="utf-8-sig", closefd=not piped) as lines:
            ids = _parse_lines(lines, where)
    except OSError as error:
        raise InvalidError(f"cannot read {where}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidError(f"{where} is not plain text in UTF-8; save it as that") from None
    if not len(ids):
        raise InvalidError(f"{where} has no ids")
    return ids


def _parse_lines(lines: Iterable[str], where: str) -> Ints:
    ids = array("q")
    long: list[tuple[int, int]] = []  # These are the lines and values of ids that may be rounded.
    exact = False  # This is set by a long id that no spreadsheet can have written.
    for number, line in enumerate(lines, 1):
        # A spreadsheet writes separators for the empty columns beside the ids.
        if not (text := line.strip().rstrip(",; \t")):
            continue
        try:
            ids.append(value := _parse(text))
        except ValueError as error:
            header = "; the file must have no header" * (not ids and text.strip('"')[:1].isalpha())
            raise InvalidError(f"{where}, line {number}: {error}{header}") from None
        if not exact and abs(value) >= 10**_SPREADSHEET_DIGITS:
            exact = _significant_digits(value) > _SPREADSHEET_DIGITS
            long.append((number, value))
    if not exact:
        _refuse_rounded(long, where)
    return np.frombuffer(ids, np.int64)


def _parse(text: str) -> int:
    if not (match := _ID.fullmatch(text)):
        if _FLOAT.fullmatch(text):
            raise ValueError(
                f"{text!r:.60} is a floating-point number, which may have lost digits of the id; "
                "export the ids from their source again, as text"
            )
        raise ValueError(f"{text!r:.60} is not an id, which is one whole number such as 42 or -7")
    value = int(match[2])
    if not -(2**63) <= value < 2**63:
        signed = f"; as a signed hash it is {value - 2**64}" * (0 < value < 2**64)
        raise ValueError(f"{value} does not fit in int64{signed}")
    return value


def _refuse_rounded(long: list[tuple[int, int]], where: str) -> None:
    """Raises if the long ids, which all end in zeros, are hardly so by chance or by design.

    Random ids have four such zeros once in 10,000 times, and round ones have few other digits.
    """
    zeros = sum(len(str(abs(value))) - _SPREADSHEET_DIGITS for _, value in long)
    for number, value in long if zeros >= 4 else ():
        if _significant_digits(value) >= _SPREADSHEET_DIGITS - 2:
            raise InvalidError(
                f"{where}, line {number}: {value} has only zeros after its 15th digit, as every "
                "long id there has, so a spreadsheet seems to have rounded them; export the ids "
                "from their source again, as text, or give them as arguments if they are right"
            )


def _significant_digits(value: int) -> int:
    return len(str(abs(value)).rstrip("0"))
