"""Broken and ambiguous files are refused with file, line and cause."""

import gzip
import os
import re

import pytest

from ps.errors import InvalidError
from ps.train.data import ReadOptions, records, text
from tests.train.data.support import open_data, read, refusal, save

TOP = "label,user,price\n1,a,2.5\n"

BAD_THIRD_LINES = {
    "0,b\n": "expected 3 fields but found 2",
    "0,b,2,5\n": "expected 3 fields but found 4",
    "Total: 1 row\n": "expected 3 fields but found 1",
    '0,"b,1\n1,c,2\n': "a quote is never closed",
    '0,"b" c,1\n': "text follows a closing quote",
    "0,b\0\0\0,1\n": "NUL byte",
    '0,"b\0",1\n': "NUL byte",
    ",b,1\n": "the label is missing",
    "4,b,1\n": "'4' is not a label",
    "0.5,b,1\n": "'0.5' is not a label",
    "nan,b,1\n": "'nan' is not a label",
    "label,user,1\n": "the header appears again",
    "label,user,price\n": "the header appears again",
    "0,b,cheap\n": "in column 'price', 'cheap' is not a finite number",
    "0,b,inf\n": "'inf' is not a finite number",
    "0,b,-\n": "'-' is not a finite number",
    "0,b,1.2.3\n": "'1.2.3' is not a finite number",
    "0,b,#DIV/0!\n": "'#DIV/0!' is not a finite number",
    "0,b,1e39\n": "beyond the range of float32",
    '0,b,"2,5"\n': "does not fit the decimal mark '.'",
}


@pytest.mark.parametrize("line", BAD_THIRD_LINES)
def test_a_bad_row_is_named(tmp_path, line):
    message = refusal(save(tmp_path, TOP + line), numeric=["price"])
    assert "data.csv, line 3: " in message
    assert BAD_THIRD_LINES[line] in message


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("store", [str.encode, lambda t: gzip.compress(t.encode("utf-16"))])
@pytest.mark.parametrize("bad", ["7,b,1", "1,b"])
def test_lines_count_titles_blanks_and_breaks_in_quotes(tmp_path, monkeypatch, end, store, bad):
    monkeypatch.setattr(text, "CHUNK_BYTES", 23)
    content = "Title\n\n" + TOP + '\n0,"two\nlines",1\n' * 10 + bad + "\n"
    assert "line 35: " in refusal(save(tmp_path, store(content.replace("\n", end))))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("", {}, "the file is empty"),
        ("\n \n", {}, "the file has no rows"),
        ("label,user\n", {}, "no rows below the header"),
        ("label\n1\n", {}, "no column is left"),
        ("lable,user\n1,a\n", {}, "no column 'label' (did you mean 'lable'?)"),
        ("1,a\n0,b\n", {}, "--columns"),
        ("label user\n1 a\n", {}, "name the --delimiter"),
        ("y,event\n0,view\n1,click\n0,view\n", {"label": "click"}, "The columns are 'y', 'event'"),
        ("label,User,user \n1,a,b\n", {}, "2 columns are called 'user'"),
        ("1,a\nlabel,user\n0,b\n", {}, "line 1: this looks like a row of data"),
        ("label,u\n0,a\n1,b\n-1,c\n", {}, "line 4: the label is -1, but line 2 has 0"),
        (TOP, {"numeric": ["prize"]}, "--numeric: there is no column 'prize' (did you mean"),
        (TOP, {"ignore": ["when"]}, "--ignore: there is no column 'when'"),
        (TOP, {"format": "criteo"}, "a Criteo row has 40 fields"),
        (TOP, {"format": "parquet"}, "damaged"),
        ("label;x\n1;1.234\n", {"numeric": ["x"]}, "line 2: in column 'x', '1.234' could mean"),
        ("label\tx\n1\t17\n1\t1.748\n", {"numeric": ["x"]}, "could mean 1.748 or 1748"),
        ("label;x\n1;1,234\n", {"numeric": ["x"]}, "could mean 1.234 or 1234"),
        ('label,x\n1,"1,234"\n', {"numeric": ["x"]}, "could mean 1.234 or 1234"),
        ("label;x\n1;1,5\n1;2.5\n", {"numeric": ["x"]}, "line 3: in column 'x', '2.5' does not"),
        (b"label,u\n1,a\n0,K\xf6ln\n", {"encoding": "utf8"}, "line 3: in column 'u'"),
        (b"\xef\xbb\xbflabel,u\n1,a\n0,K\xf6ln\n", {}, "is not UTF-8"),
        (TOP.encode("utf-16") + b"\x00\xd8a\x00", {}, "line 3: this is not utf-16-le"),
        (gzip.compress(TOP.encode() * 9, mtime=0)[:-9], {}, "damaged or cut short"),
        (b"PK\x03\x04rest", {}, "Excel workbook"),
        (b"\x89PNG\0\0\x01\x02 and so on, for some time", {}, "this is not text"),
        ('{"label": 1, "user": "a"}\n', {}, "this is JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, options, expected):
    message = refusal(save(tmp_path, content), **options)
    assert "data.csv" in message
    assert expected in message


def test_an_open_quote_does_not_swallow_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(records, "LONGEST_RECORD", 5000)
    message = refusal(save(tmp_path, TOP + '0,"b,1\n' + "1,c,2\n" * 2000))
    assert "line 3: the row is longer than" in message


def test_files_must_agree_on_their_columns(tmp_path):
    first = save(tmp_path, TOP, "a.csv")
    fewer = save(tmp_path, "label,user\n1,a\n", "b.csv")
    assert re.search(r"b\.csv: there is no column 'price'.*a\.csv has it", refusal(first, fewer))
    assert re.search(r"a\.csv: .*b\.csv has no column 'price'", refusal(fewer, first))
    assert open_data(fewer, first, ignore=["price"]).count() == 2
    assert "the model was trained with it" in refusal(fewer, schema=open_data(first).schema)
    assert "cannot be used together" in refusal(first, save(tmp_path, "1 3:1\n", "c.svm"))


def test_paths_that_cannot_be_read(tmp_path):
    assert "no file was given" in refusal()
    assert "holds no files" in refusal(str(tmp_path))
    assert "no such file" in refusal(str(tmp_path / "*.csv"))
    path = save(tmp_path, TOP)
    assert "named twice" in refusal(path, str(tmp_path / "*.csv"))
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(str(tmp_path / "pipe"))


@pytest.mark.parametrize("shuffle_rows", [4, 1000])
@pytest.mark.parametrize(
    "new", ["1,a\n" * 41, "1,a\n" * 20 + "\n\n\n\n" * 20], ids=["grown", "same"]
)
def test_a_file_that_changes_after_counting_is_noticed(tmp_path, new, shuffle_rows):
    dataset = open_data(save(tmp_path, "label,u\n" + "1,a\n" * 40), shuffle_rows=shuffle_rows)
    dataset.count()
    save(tmp_path, "label,u\n" + new)
    with pytest.raises(InvalidError, match=r"data\.csv: the file changed"):
        read(dataset, seed=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"format": "xls"}, "--format"),
        ({"decimal": ";"}, "--decimal"),
        ({"delimiter": "::"}, "--delimiter"),
        ({"multi_separator": ""}, "--multi-separator"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"encoding": "hex"}, "--encoding"),
        ({"shuffle_rows": 0}, "--shuffle-rows"),
        ({"label": " "}, "--label"),
        ({"numeric": ["A"], "ignore": ["a"]}, "both --numeric and --ignore"),
        ({"ignore": ["Label"]}, "both --label and --ignore"),
    ],
)
def test_bad_options(options, expected):
    with pytest.raises(InvalidError, match=expected):
        ReadOptions(**options)


@pytest.mark.parametrize("how", [{"batch_size": 0}, {"rank": 1}, {"skip": -1}, {"keep": ["when"]}])
def test_bad_requests_fail_at_the_call(tmp_path, how):
    with pytest.raises(InvalidError):
        open_data(save(tmp_path, TOP)).batches(**{"batch_size": 1, **how})
