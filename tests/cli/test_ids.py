"""The reader of the ids that `delete` and `contains` are given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.cli.ids import read_ids
from ps.errors import InvalidError


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("ids") / "ids.txt"

    def read(data):
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_ids(None, str(path)).tolist()

    return read


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["{}", " {}\t", '"{}"', "{}\xa0", "{:+}", "{},,", "{};"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    st.booleans(),
)
def test_a_file_as_people_save_it_gives_the_same_ids(read, ids, mark, form, end, last_end):
    ids = [*ids, 2**63 - 1]
    assert read(mark + end.join(map(form.format, ids)) + end * last_end) == ids
    assert read_ids(list(map(str, ids)), None).tolist() == ids


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("1\n\n1.23E+15\n", "line 3: '1.23E+15' is a floating-point number"),
        ("1,23E+15", "floating-point"),
        ("12.0", "floating-point"),
        ("7\n4611686018427380000\n", "line 2: 4611686018427380000 has only zeros after"),
        ("user_id\n1\n", "must have no header"),
        ("1\n1,234\n", "line 2: '1,234' is not an id"),
        ("1 2", "not an id"),
        ("1_000", "not an id"),
        ("9" * 5000, "not an id"),
        (f"{2**64 - 1}", "as a signed hash it is -1"),
        (f"{-(2**63) - 1}", "does not fit in int64"),
        ("\ufeff \r\n", "has no ids"),
        ("12\n".encode("utf-16"), "not plain text in UTF-8"),
        ("12\n".encode("utf-16-le"), "line 1"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_refused_with_the_cause(read, data, words):
    with pytest.raises(InvalidError) as caught:
        read(data)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "ids", [[10**18, 2 * 10**18], [4611686018427380000, 4611686018427387904], [1234567890123450]]
)
def test_ids_that_end_in_zeros_by_design_or_by_chance_are_read(read, ids):
    assert read("\n".join(map(str, ids))) == ids
