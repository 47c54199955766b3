"""A file gives the ids of its text or an error that names the encoding, but never other ids."""

import pytest

from ps.train.data import text
from tests.train.data.support import id_of, open_data, read, refusal, save

CITY = "label,city\n1,Köln\n"


def ids(path, **options):
    return [row[2][0][0] for row in read(open_data(path, **options))]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (CITY.encode("cp1252"), {}, "line 2: in column 'city', 'K\ufffdln' is not UTF-8"),
        (CITY.encode() + b"0,K\xf6ln\n", {}, "line 3: in column 'city'"),
        (b"Title\nlabel,gr\xf6\xdfe\n1,a\n", {}, "line 2: 'label,gr\ufffd\ufffde' is not UTF-8"),
        (
            b"gr\xf6\xdfe,city\n1,a\n",
            {"columns": ["größe", "city"], "ignore": ["größe"], "need_label": False},
            "line 1: 'gr\ufffd\ufffde,city' is not UTF-8",
        ),
        (b"1 1:1\n0 2:1\xa03:1\n", {}, "line 2: in column 'features'"),
        (b"label,city\n1,\x81\n", {"encoding": "cp1252"}, "is not cp1252"),
        (CITY.encode("utf-16-le"), {}, "line 1: this is not text, or it is in another encoding"),
        (CITY.encode("utf-16-be"), {}, "line 1: this is not text, or it is in another encoding"),
        (f"東京\n{CITY}".encode("utf-16-le"), {}, "it is in another encoding"),
        (CITY.encode("utf-16-be"), {"encoding": "utf-16"}, "line 1: this is not utf-16"),
    ],
)
def test_an_encoding_is_not_guessed(tmp_path, content, options, cause):
    message = refusal(save(tmp_path, content), **options)
    assert cause in message
    assert "save the file as UTF-8, or name its --encoding" in message


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf_32_is_not_taken_for_utf_16(tmp_path, encoding):
    path = save(tmp_path, f"\ufeff{CITY}".encode(encoding))
    assert "this is UTF-32; save it as UTF-8" in refusal(path, encoding=encoding)


def test_latin_1_may_first_show_far_down(tmp_path):
    content = "label,city\n" + "0,Paris\n" * 200_000 + "1,Köln\n"
    path = save(tmp_path, content.encode("latin-1"))
    assert "line 200002" in refusal(path)
    *_, last = open_data(path, encoding="latin-1").batches(1000)
    assert last.ids[0].tolist() == [id_of("city", "Köln")]


def test_damage_in_a_later_chunk_of_utf_16_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 37)
    content = (CITY + "0,a\n" * 30).encode("utf-16") + b"\x00\xd8a\x00"
    assert "line 33: this is not utf-16-le" in refusal(save(tmp_path, content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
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
