"""Points out categorical columns that are probably not meant to be read as they are."""

from collections.abc import Iterator, Mapping

import pyarrow.compute as pc

from ps.train.data.cells import Cells, quoted
from ps.train.data.schema import Schema

_ENOUGH_ROWS = 100
# Whole numbers as a spreadsheet respells them: 1994.00, 1.23457E+11 or 1,994.
_RESPELLED = r"^-?(\d+[.,]0+|\d([.,]\d+)?[eE][-+]\d+|\d{1,3}([,.\x{a0}\x{202f} ]\d{3})+([.,]0+)?)$"
_WHOLE_FLOAT = r"^-?\d+\.0$"
_FRACTION = r"^-?\d*[.,]\d+([eE]-\d+)?$"
_NUMBER = r"^-?\d+([.,]\d+)?([eE][-+]\d+)?$"


def advise(cells: Mapping[str, Cells], schema: Schema, training: bool) -> Iterator[tuple[str, str]]:
    """Yield a topic and a note for each doubtful column, judging by a file's first rows."""
    for name in () if schema.weighted else schema.categorical:
        values = pc.utf8_trim_whitespace(cells[name])
        filled = values.filter(pc.not_equal(values, ""))
        if note := _remark(filled, len(values), name, training):
            yield f"column {name}", f"column {name!r} {note}"
        if training and name not in schema.multi and len(several := _matching(filled, r"\|")):
            example = quoted(several[0].as_py())
            yield f"values {name}", f"column {name!r} holds several values, as in {example}"


def _remark(filled: Cells, rows: int, name: str, training: bool) -> str | None:
    if not len(filled):
        return f"is empty in the first {rows:,} rows" if rows > 1 else None
    distinct = filled.unique()
    all_numbers = len(_matching(distinct, _NUMBER)) == len(distinct)
    floats = _matching(distinct, _WHOLE_FLOAT)
    respelled = _matching(distinct.filter(pc.invert(pc.is_in(distinct, floats))), _RESPELLED)
    fractions = len(_matching(distinct, _FRACTION)) - len(_matching(distinct, r"[.,]0+$"))
    if training and all_numbers and fractions > 20:
        return f"looks like measurements, but is read as categories; consider --numeric {name}"
    if len(respelled) > len(distinct) / 2 or (all_numbers and len(respelled) >= max(1, fractions)):
        return (
            f"has numbers written like {quoted(respelled[0].as_py())}. Categories are compared "
            "as text, so 1,200 is not 1200: write them the same way in all files"
        )
    if training and len(filled) >= _ENOUGH_ROWS and len(distinct) > 0.9 * rows:
        remedy = f"--ignore {name}" + (f" or --numeric {name}" if all_numbers else "")
        return (
            f"has {len(distinct):,} different values in the first {rows:,} rows. If it is a key "
            f"or a time, a model can only memorise it; consider {remedy}"
        )
    if len(floats):
        example = floats[0].as_py()
        return (
            f"has numbers written like {quoted(example)}, which is read as {quoted(example[:-2])}"
        )
    return None


def _matching(values: Cells, pattern: str) -> Cells:
    return values.filter(pc.match_substring_regex(values, pattern))
