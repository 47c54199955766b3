"""Escapes CSV cells so that a spreadsheet neither runs them nor converts them to another type."""

import re

_MONTHS = "january february march april may june july august september october november december"
_MONTH = "|".join(f"{month}|{month[:4]}|{month[:3]}" for month in _MONTHS.split())

# A spreadsheet leaves these cells unchanged: an empty one, a short whole number, or text that
# starts with a letter and is neither a truth value nor a date.
_PLAIN = re.compile(
    rf"|0|[1-9][0-9]{{0,10}}|(?!(true|false)\s*$|({_MONTH})[-./, ]*\d)[^\W\d].*", re.I | re.S
)
# In some countries a spreadsheet starts a new cell at these, whatever the file means.
_INNER_FORMULA = re.compile(r"""([;\t\r\n][ "]*)([-=+@])""")
_SPECIAL = re.compile(r'[",\r\n]')


def as_text(cell: str) -> str:
    """Puts an apostrophe before whatever would become a formula, a date or another number."""
    cell = _INNER_FORMULA.sub(r"\1'\2", cell)
    return cell if _PLAIN.fullmatch(cell) else f"'{cell}"


def quoted(cell: str) -> str:
    """Quotes a cell if it needs that.

    `csv.writer` is not used because it leaves a carriage return bare unless its lines end in one.
    """
    return '"' + cell.replace('"', '""') + '"' if _SPECIAL.search(cell) else cell
