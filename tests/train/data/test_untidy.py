"""Files as people save them give exactly the batches of the clean file."""

import bz2
import codecs
import csv
import gzip
import lzma
import math
import unicodedata

import pyarrow as pa
import pytest

from ps.train.data import text
from tests.train.data.support import (
    HEADER,
    NUMERIC,
    as_csv,
    everything,
    id_of,
    open_data,
    read,
    save,
    table,
)

ROWS = table()
CLEAN = as_csv(ROWS)


def changed(column, change):
    place = HEADER.index(column)
    return [ROWS[0], *([*r[:place], change(r[place]), *r[place + 1 :]] for r in ROWS[1:])]


def labels(negative, positive):
    return as_csv(changed("label", {"0": negative, "1": positive}.get))


def renamed(change):
    return as_csv([[change(name) for name in HEADER], *ROWS[1:]])


def prices(group, mark, delimiter):
    marks = str.maketrans({",": group, ".": mark})
    rows = changed("price", lambda price: f"{float(price):,.2f}".translate(marks))
    return as_csv(rows, delimiter=delimiter)


def with_line(line):
    lines = CLEAN.splitlines(keepends=True)
    return "".join([*lines[:9], line, *lines[9:]])


FORMS = {
    "utf-8 bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-8 bom before a quote": "\ufeff" + as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "utf-16 big-endian without bom": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "excel unicode text": as_csv(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "latin-1": CLEAN.encode("latin-1"),
    "title in latin-1": "Klicks im März\n".encode("latin-1") + CLEAN.encode(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN.encode()[:99]) + gzip.compress(CLEAN.encode()[99:]),
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 20),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip("\n"),
    "dos end of file": CLEAN + "\x1a",
    "semicolons": as_csv(ROWS, delimiter=";"),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "bars": as_csv(ROWS, delimiter="|"),
    "excel's sep line": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "decimal commas": prices("", ",", ";"),
    "decimal commas in quotes": prices("", ",", ","),
    "decimal commas with tabs": prices("", ",", "\t"),
    "thousands commas": prices(",", ".", ","),
    "thousands points": prices(".", ",", ";"),
    "thousands spaces": prices("\xa0", ",", ";"),
    "exponents": as_csv(changed("price", lambda price: f"{float(price):.6E}")),
    "counts as floats": as_csv(changed("views", lambda views: views and f"{views}.0")),
    "ids as floats": as_csv(changed("user_id", lambda u: u + ".0" * (u in ("7", "-1")))),
    "words for missing": as_csv(changed("views", lambda views: views or "N/A")),
    "typographic minus": as_csv(changed("views", lambda views: views.replace("-", "\u2212"))),
    "all in quotes": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "space after delimiters": as_csv(ROWS, delimiter="\x01", quoting=csv.QUOTE_ALL).replace(
        "\x01", ", "
    ),
    "padded cells": as_csv([[f" {cell}  " for cell in row] for row in ROWS]),
    "no-break spaces": as_csv(changed("user_id", lambda user: f"\xa0{user}\xa0")),
    "spaces around bars": as_csv(changed("tags", lambda tags: tags.replace("|", " | "))),
    "bar after each value": as_csv(changed("tags", lambda tags: tags + "|")),
    "header in capitals": renamed(str.upper),
    "header with spaces": renamed(lambda name: f" {name} "),
    "header as words": renamed(lambda name: name.replace("_", " ").title()),
    "header with types": renamed(lambda name: name + ":token"),
    "header as a comment": "# " + CLEAN,
    "blank row": with_line("\n"),
    "row of spaces": with_line("   \n"),
    "row of delimiters": with_line(",,,,,\n"),
    "row of empty quotes": with_line('"","","","","",""\n'),
    "blank rows around": "\n\n" + CLEAN + "\n\n,,,,,\n",
    "title": "Clicks in March\n\n" + CLEAN,
    "title padded by a spreadsheet": "Clicks in March,,,,,\n,,,,,\n" + CLEAN,
    "title that names the label": "Label,click\nExported,2024-03-01\n" + CLEAN,
    "title with an open quote": '"Clicks; 12 screens\n' + CLEAN,
    "title with commas over semicolons": "a, b, c, d, e, f, g\n" + as_csv(ROWS, delimiter=";"),
    "group names above the header": "Outcome,Who,Who,What,What,What\n" + CLEAN,
    "columns reversed": as_csv([row[::-1] for row in ROWS]),
    "label second": as_csv([[row[1], row[0], *row[2:]] for row in ROWS]),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter on rows only": as_csv([HEADER, *([*row, ""] for row in ROWS[1:])]),
    "trailing delimiter on the header only": as_csv([[*HEADER, ""], *ROWS[1:]]),
    "trailing empty quotes": as_csv([[*row, "", ""] for row in ROWS], quoting=csv.QUOTE_ALL),
    "pandas index": as_csv([[n - 1 if n else "", *row] for n, row in enumerate(ROWS)]),
    "labels -1/1": labels("-1", "1"),
    "labels -1/+1": labels("-1", "+1"),
    "labels true/false": labels("false", "true"),
    "labels TRUE/False": labels("False", "TRUE"),
    "labels yes/no": labels("no", "Yes"),
    "labels 0.0/1.0": labels("0.0", "1.0"),
    "labels 0,0/1,0": labels("0,0", "1,0"),
}


def opened(folder, content, name="data.csv", **options):
    return open_data(save(folder, content, name), numeric=NUMERIC, **options)


def test_the_clean_file_gives_the_documented_values(tmp_path):
    rows = read(opened(tmp_path, CLEAN))
    assert len(rows) == len(ROWS) - 1
    for (label, numbers, ids, _), (y, user, city, tags, *counts) in zip(
        rows, ROWS[1:], strict=True
    ):
        assert label == float(y)
        values = [float(count or 0) for count in counts]
        assert numbers == pytest.approx([math.copysign(math.log1p(abs(x)), x) for x in values])
        assert ids == [
            [id_of("city", city)],
            [id_of("tags", tag) for tag in tags.split("|")],
            [id_of("user_id", user)],
        ]


@pytest.mark.parametrize("shuffle_rows", [16, 1000])
@pytest.mark.parametrize("form", FORMS)
def test_an_untidy_file_gives_the_clean_batches(tmp_path, form, shuffle_rows):
    clean = opened(tmp_path, CLEAN, "clean.csv", shuffle_rows=shuffle_rows)
    assert everything(opened(tmp_path, FORMS[form], shuffle_rows=shuffle_rows)) == everything(clean)


@pytest.mark.parametrize("form", ["utf-16", "crlf", "cr", "all in quotes", "title", "gzip"])
def test_the_size_of_reads_does_not_matter(tmp_path, monkeypatch, form):
    clean = everything(opened(tmp_path, CLEAN, "clean.csv"))
    monkeypatch.setattr(text, "CHUNK_BYTES", 37)
    assert everything(opened(tmp_path, FORMS[form])) == clean


@pytest.mark.parametrize(
    ("form", "note"),
    [
        ("utf-16", "read as utf-16-le"),
        ("latin-1", "as Latin-1 (Windows-1252), such as 'Köln' on line"),
        ("semicolons", "separated by semicolons"),
        ("decimal commas", "decimal comma"),
        ("blank row", "skipped 1 row (on line 10)"),
        ("title", "skipped 2 lines above the table: 'Clicks in March'"),
        ("trailing delimiter", "after the last column in 60 rows (first on line 2)"),
        ("pandas index", "ignored column 1, which has no name"),
    ],
)
def test_what_was_tidied_is_noted(tmp_path, form, note):
    dataset = opened(tmp_path, FORMS[form])
    dataset.count()
    assert any(note in line and "data.csv" in line for line in dataset.notes), dataset.notes


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("mac-roman"), {"encoding": "MacRoman"}),
        (CLEAN.encode("utf-8-sig"), {"encoding": "utf-8-sig"}),
        (CLEAN.encode("utf-16-be"), {"encoding": "utf-16"}),
        (CLEAN.encode("latin-1"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16-be"), {"encoding": "utf-16-be"}),
        (as_csv(ROWS, delimiter="\x01"), {"delimiter": "\x01"}),
        (as_csv(ROWS, delimiter=" "), {"delimiter": "space"}),
        (as_csv(ROWS, delimiter="\t"), {"format": "TSV"}),
        (as_csv(ROWS[1:]), {"columns": HEADER}),
        (CLEAN, {"columns": HEADER}),
        (renamed(lambda name: name.replace("label", "Is Click")), {"label": "is_click"}),
        (as_csv([[*row, f"x{n}"] for n, row in enumerate(ROWS)]), {"ignore": ["X0"]}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_options_settle_what_cannot_be_found_out(tmp_path, content, options):
    clean = opened(tmp_path, CLEAN, "clean.csv")
    assert everything(opened(tmp_path, content, **options)) == everything(clean)


def test_a_test_file_may_have_other_order_case_and_extra_columns(tmp_path):
    train = opened(tmp_path, CLEAN, "train.csv")
    rows = [[*row[::-1], "x"] for row in [[name.upper() for name in HEADER], *ROWS[1:]]]
    test = open_data(save(tmp_path, as_csv(rows, delimiter=";")), schema=train.schema)
    assert everything(test) == everything(train)
    assert any("ignored 'x'" in note for note in test.notes)


def test_latin_1_may_first_show_far_down(tmp_path):
    content = "label,city\n" + "0,Paris\n" * 200_000 + "1,Köln\n"
    dataset = open_data(save(tmp_path, content.encode("latin-1")))
    *_, last = dataset.batches(1000)
    assert last.ids[0].tolist() == [id_of("city", "Köln")]
    assert "line 200002" in dataset.notes[0]


def test_a_value_that_equals_the_labels_name_is_not_the_header(tmp_path):
    dataset = open_data(save(tmp_path, ",label,kind\n0,1,label\n1,0,sticker\n"))
    assert [row[2] for row in read(dataset)] == [[[id_of("kind", k)]] for k in ("label", "sticker")]


def test_quotes_can_be_plain_text(tmp_path):
    path = save(tmp_path, 'label\ttitle\n1\t"Great" Cats\n0\t"12 inch\n')
    titles = [row[2][0] for row in read(open_data(path, quotes=False))]
    assert titles == [[id_of("title", '"Great" Cats')], [id_of("title", '"12 inch')]]


def test_multi_columns_split_at_their_separator_too(tmp_path):
    path = save(tmp_path, 'label,a,b\n1,"x, y|z","x, y"\n')
    [(_, _, ids, _)] = read(open_data(path, multi=["a"]))
    assert ids == [[id_of("a", value) for value in "xyz"], [id_of("b", "x, y")]]
    [(_, _, ids, _)] = read(open_data(path, multi=["b"], multi_separator="space"))
    assert ids[1] == [id_of("b", "x,"), id_of("b", "y")]


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ([f"k{n}" for n in range(200)], "200 different values"),
        ([f"{n % 50}.25" for n in range(200)], "consider --numeric x"),
        (["1994.0", "", "2003.0"], "like '1994.0', which is read as '1994'"),
        (["1994.0", "1994.00"], "like '1994.00'. Categories are compared as text"),
        (["1.23457E+11", "5", "6"], "written like '1.23457E+11'"),
        (["", ""], "is empty"),
        (["a|b", "c"], "several values"),
        (["26e81396", "728e0073", "007"] * 70, None),
    ],
)
def test_suspicious_categorical_columns_are_noted(tmp_path, values, note):
    notes = open_data(save(tmp_path, as_csv([["label", "x"], *([1, v] for v in values)]))).notes
    assert [note in line for line in notes] == [True] * (note is not None)
