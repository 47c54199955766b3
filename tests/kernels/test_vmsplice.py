"""The checked call of `vmsplice`."""

import os

import numpy as np
import pytest

from ps.kernels.unsafe.vmsplice import AVAILABLE, vmsplice

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="only Linux has vmsplice")


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


def test_the_pipe_gets_exactly_the_view_and_no_copy_of_it(pipe):
    data = np.arange(100, dtype=np.uint8)
    assert vmsplice(pipe[1], data[10:13]) == 3
    data[11] = 99
    assert os.read(pipe[0], 100) == bytes([10, 99, 12])


@pytest.mark.parametrize("step", [2, -1])
def test_an_array_whose_bytes_are_not_in_a_row_is_refused(pipe, step):
    with pytest.raises(ValueError, match="contiguous"):
        vmsplice(pipe[1], np.zeros(100, np.uint8)[::step])


def test_a_call_that_the_system_refuses_takes_nothing(tmp_path):
    with open(tmp_path / "not a pipe", "wb") as file:
        assert vmsplice(file.fileno(), np.zeros(100, np.uint8)) == 0
