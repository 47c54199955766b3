"""Ids, numbers and fields, against outside oracles."""

import csv
import itertools
import json
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.errors import InvalidError, StorageError
from ps.train.data import Schema
from ps.train.data.ids import hash_cells
from ps.train.data.numbers import Notation, read_numbers
from tests.train.data.support import as_csv, id_of, open_data, read, save

SCHEMA_V1 = """{"version": 1, "label": "y", "categorical": ["tags", "user"], "numeric": ["price"],
"ignored": ["when"], "multi": ["tags"], "multi_separator": ";", "weighted": false}"""


def test_ids_are_frozen(tmp_path):
    path = save(tmp_path, "label,User ID\n1,7\n1,007\n1,\n1,Köln\n")
    assert [row[2][0][0] for row in read(open_data(path))] == [
        -1324317411049834261,
        7339551422677837255,
        -6699546029971684479,
        -1986131914100631948,
    ]


def test_one_value_has_another_id_in_each_column(tmp_path):
    [(_, _, (movie, user), _)] = read(open_data(save(tmp_path, "label,user,movie\n1,5,5\n")))
    assert movie != user


def test_the_hash_is_xxh64_at_every_length():
    values = [("0123456789abcdefghijklmnopqrstuvwxyz" * 4)[:size] for size in range(140)]
    ids, offsets = hash_cells(pa.array(["skipped", *values])[1:], "c")
    assert offsets is None
    assert ids.tolist() == [id_of("c", value) for value in values]


@pytest.mark.parametrize("around", ["{}", " {}\t", "\xa0{}", "{}|x"])
def test_only_a_whole_number_loses_its_point_and_zero(around):
    values = ["".join(v) for n in range(1, 6) for v in itertools.product("-.,09/:", repeat=n)]
    ids, offsets = hash_cells(pa.array(map(around.format, values)), "c")
    expected = [id_of("c", re.sub(r"^(-?[0-9]+)\.0$", r"\1", value)) for value in values]
    assert (ids if offsets is None else ids[offsets[:-1]]).tolist() == expected


@given(st.lists(st.text("ab| \t\x1f\xa0é\u0301東", max_size=12), min_size=1, max_size=8))
def test_an_id_does_not_depend_on_the_other_cells(cells):
    ids, offsets = hash_cells(pa.array(cells), "c")
    bags = np.split(ids, range(1, len(cells)) if offsets is None else offsets[1:-1])
    for cell, bag in zip(cells, bags, strict=True):
        values = [value.strip() for value in unicodedata.normalize("NFC", cell).split("|")]
        assert bag.tolist() == [id_of("c", value) for value in list(filter(None, values)) or [""]]


@given(
    st.lists(st.floats(-1e30, 1e30) | st.integers(-(10**25), 10**25), min_size=1),
    st.sampled_from(["{}", "{:.3f}", "{:.25f}", "{:e}", " {:+,.2f} "]),
    st.sampled_from(".,"),
)
def test_numbers_are_read_as_python_reads_them(numbers, style, mark):
    texts = [style.format(number) for number in numbers]
    expected = np.array([float(text.replace(",", "")) for text in texts], np.float32)
    if mark == ",":
        texts = [text.translate(str.maketrans(".,", ",.")) for text in texts]
    values = read_numbers(pa.array(texts), Notation(mark, certain=True))
    np.testing.assert_allclose(values, expected, rtol=2**-23, atol=1e-37)


@pytest.mark.parametrize(("mark", "expected"), [(".", 1.234), (",", 1234)])
def test_the_decimal_option_settles_an_ambiguous_number(tmp_path, mark, expected):
    dataset = open_data(save(tmp_path, "label;x\n1;1.234\n"), numeric=["x"], decimal=mark)
    assert read(dataset)[0][1] == pytest.approx([np.log1p(expected)])


@given(
    st.lists(st.lists(st.text('ab,;\t" \né\\', max_size=20), min_size=2, max_size=2), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_fields_are_those_that_the_csv_module_wrote(tmp_path, rows, delimiter, quoting, end):
    rows = [["a", "label", "b"], *([a, "1", b] for a, b in rows)]
    path = save(tmp_path, as_csv(rows, delimiter=delimiter, quoting=quoting, lineterminator=end))
    [batch] = open_data(path).batches(1000, keep=["A", "b"])
    assert batch.text == {"A": [row[0] for row in rows[1:]], "b": [row[2] for row in rows[1:]]}


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*'01a,,,"" \n\r\t|', '""', "\n1,", "\xef\xbb\xbf", "\xe9", "\0"])))
def test_any_text_is_read_or_refused(tmp_path, pieces):
    path = save(tmp_path, ("a,label\n" + "".join(pieces)).encode("latin-1"))
    try:
        dataset = open_data(path, need_label=False, shuffle_rows=2)
        count = dataset.count()
    except InvalidError as error:
        assert "data.csv" in str(error)
    else:
        assert len(read(dataset)) == count
        assert sorted(read(dataset, seed=0)) == sorted(read(dataset))


def test_a_byte_order_mark_in_a_row_is_not_part_of_a_value(tmp_path):
    path = save(tmp_path, 'a,b,label\n\ufeff"x,y",1\n\ufeffz,w,0\n')
    assert [row[2][0] for row in read(open_data(path))] == [[id_of("a", '"x')], [id_of("a", "z")]]


def test_a_stored_schema_still_loads():
    schema = Schema.from_json(json.loads(SCHEMA_V1))
    assert schema == Schema("y", ("tags", "user"), ("price",), ("when",), ("tags",), ";")
    assert schema.to_json() == json.loads(SCHEMA_V1)
    assert schema.describe() == [
        ("y", "label"),
        ("tags", "categorical, several values split at '|' and ';'"),
        ("user", "categorical"),
        ("price", "numeric, on a log scale; empty, NA and NaN count as 0"),
        ("when", "ignored"),
    ]


@pytest.mark.parametrize(
    ("data", "cause"), [({"version": 3}, "upgrade"), ({"version": 1}, "damaged"), ([], "damaged")]
)
def test_a_newer_or_damaged_schema_is_refused(data, cause):
    with pytest.raises(StorageError, match=cause):
        Schema.from_json(data)
