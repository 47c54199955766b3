"""Compiled loops over a user's bytes raise, where an unchecked one would leave its array."""

import numpy as np
import pytest

from ps.train.data import ids, numbers, records
from ps.train.data.cells import words_of

DATA = np.frombuffer(b"1,2345678901234567\n", np.uint8)
BEYOND = np.array([0, len(DATA) + 1], np.int32)


def test_words_end_with_their_bytes():
    assert words_of(DATA)[-1].tobytes() == DATA[-8:].tobytes()
    assert len(words_of(DATA[:7])) == 0


def test_hashing_checks_bytes_and_words():
    seed, out = np.uint64(0), np.empty(1, np.int64)
    with pytest.raises(IndexError):
        ids._hash_whole(DATA, words_of(DATA), BEYOND, seed, out)
    with pytest.raises(IndexError):
        ids._hash_whole(DATA, words_of(DATA[:9]), np.array([0, 16], np.int32), seed, out)


def test_reading_numbers_checks_its_bounds():
    with pytest.raises(IndexError):
        numbers._read_plain(DATA[2:9], BEYOND, ord("."), np.empty(1))


def test_scanning_checks_its_output():
    tidy, table, report = np.empty(9, np.uint8), np.empty((3, 2), int), np.zeros((4, 3), int)
    dialect = ord(","), ord('"'), 2
    with pytest.raises(IndexError):
        records._scan(DATA, words_of(DATA), *dialect, True, tidy, words_of(tidy), table, report)
