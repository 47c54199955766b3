"""The corners of decoding, where a library left to itself would give other ids or an error."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ps.train.data import text
from ps.train.data.encodings import decode_any
from tests.train.data.support import id_of, open_data, read, refusal, save

CITY = "label,city\n1,Köln\n"
PIECES = b"a \r \n \x1a \x80 \x81 \xc0 \xe9 \xed \xfe \xff \xed\xa0\xbd \xed\xb8\x80".split(b" ")
PIECES += [character.encode() for character in "é한\ufeff\ufffd"]


def ids(path, **options):
    return [row[2][0][0] for row in read(open_data(path, **options))]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join))
@example(b"K\xf6ln\r")
@example(b"\xff\xfeab")
@example(b"\xc0\x80")
@example(b"VOIL\xc0\n")
@example(b"\xed\xa0\xbd\xed\xb8\x80")
@example(b"K\xf6ln\x1a")
@example("한\ufffd".encode())
@example(bytes(range(256)))
def test_a_value_is_utf_8_or_else_windows_1252(raw):
    try:
        expected = raw.decode()
    except UnicodeDecodeError:
        expected = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in raw)
    assert decode_any(raw) == expected


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_may_mix_utf_8_and_windows_1252(tmp_path, end):
    content = f"label,höhe{end}1,5 €{end}".encode("cp1252") + f"0,5 €{end}".encode()
    assert ids(save(tmp_path, content)) == [id_of("höhe", "5 €")] * 2


def test_windows_1252_is_shuffled_in_place(tmp_path, monkeypatch):
    monkeypatch.delattr("tempfile.TemporaryFile")
    content = "label,x\n" + "".join(f"1,é{n}\n" for n in range(20))
    shuffled = read(open_data(save(tmp_path, content.encode("cp1252")), shuffle_rows=4), seed=0)
    assert sorted(row[2][0][0] for row in shuffled) == sorted(
        id_of("x", f"é{n}") for n in range(20)
    )


@pytest.mark.parametrize(("mark", "options"), [("", {"encoding": "utf-8"}), ("\ufeff", {})])
def test_a_file_that_is_said_to_be_utf_8_must_be(tmp_path, mark, options):
    path = save(tmp_path, mark.encode() + CITY.encode("cp1252"))
    assert "line 2: in column 'city', 'Köln' is not UTF-8" in refusal(path, **options)


@pytest.mark.parametrize("stated", [None, "utf-16"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("title", ["東京", "一"])
def test_unmarked_utf_16_may_start_with_any_character(tmp_path, title, encoding, stated):
    path = save(tmp_path, f"{title}\n{CITY}".encode(encoding))
    assert ids(path, encoding=stated) == [id_of("city", "Köln")]


def test_unmarked_utf_16_that_is_mostly_not_latin_needs_the_option(tmp_path):
    path = save(tmp_path, f"label,city\n1,{'東京' * 20}\n".encode("utf-16-le"))
    assert "it needs another --encoding" in refusal(path)
    assert ids(path, encoding="utf-16-le") == [id_of("city", "東京" * 20)]


def test_a_run_of_zeros_is_damage_and_not_utf_16(tmp_path):
    assert "line 3: the row holds a NUL byte" in refusal(save(tmp_path, CITY.encode() + bytes(500)))
    assert "line 1: this is not text" in refusal(save(tmp_path, bytes(500)))


def test_damage_in_a_later_chunk_of_utf_16_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 37)
    content = (CITY + "0,a\n" * 30).encode("utf-16") + b"\x00\xd8a\x00"
    assert "line 33: this is not utf-16-le" in refusal(save(tmp_path, content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_overrides_the_option(tmp_path, encoding):
    path = save(tmp_path, f"\ufeff{CITY}".encode(encoding))
    assert ids(path, encoding="cp1252") == [id_of("city", "Köln")]


@pytest.mark.parametrize(("encoding", "value"), [("latin-1", "a\x80"), ("shift_jis", "ソ\u301c")])
def test_an_encoding_means_what_it_does_in_python_not_on_the_web(tmp_path, encoding, value):
    path = save(tmp_path, f"label,x\n1,{value}\n".encode(encoding))
    assert ids(path, encoding=encoding) == [id_of("x", value)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_invalid_bytes_in_an_ignored_column_do_no_harm(tmp_path, mark):
    rows = b"".join(b"1,\xe6\x9d,\xc3\xa9%d\n" % n for n in range(20))
    path = save(tmp_path, f"{mark}label,note,x\n".encode() + rows)
    shuffled = read(open_data(path, ignore=["note"], shuffle_rows=4), seed=0)
    assert sorted(row[2][0][0] for row in shuffled) == sorted(
        id_of("x", f"é{n}") for n in range(20)
    )


def test_invalid_bytes_in_a_libsvm_comment_do_no_harm(tmp_path):
    assert ids(save(tmp_path, b"1 7:1 # K\xf6ln\n")) == [id_of("features", "7")]
