"""The rows and the index of a table that is only served."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ps.kernels.index.static_index import StaticIndex
from ps.kernels.packing import DTYPES, PackedRows, quantize
from ps.kernels.stacking import StackedRows

_SHAPES = st.tuples(st.integers(0, 40), st.sampled_from([1, 3, 16, 67]))
_FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)
_IDS = st.integers(-(2**63), 2**63 - 1) | st.integers(-5, 5)


def stored(values, dtype):
    rows, out = PackedRows(values.shape[1], dtype), np.empty_like(values)
    rows.resize(len(values))
    slots = np.arange(len(values))[::-1].copy()
    rows.write(slots, rows.pack(values))
    rows.gather(slots, out.reshape(-1))
    return out


@given(arrays(np.float32, _SHAPES, elements=st.floats(-(2.0**99), 2.0**99, width=32)))
def test_rows_are_rounded_as_pytorch_rounds_them(values):
    tensor = torch.from_numpy(values)
    assert stored(values, "float32").tobytes() == values.tobytes()
    assert stored(values, "bfloat16").tobytes() == tensor.bfloat16().float().numpy().tobytes()
    numbers, scales = quantize(values)
    assert np.array_equal(scales, np.abs(values).max(1) / np.float32(127))
    normal = scales > 1e-30
    own, zeros = torch.from_numpy(scales[normal]), torch.zeros(normal.sum(), dtype=torch.int32)
    if normal.any():
        theirs = torch.fake_quantize_per_channel_affine(tensor[normal], own, zeros, 0, -127, 127)
        # PyTorch multiplies by the scale's inverse, which can tip a tie the other way.
        halfway = np.abs(np.abs(values[normal] / scales[normal, None] % 1) - 0.5) < 1e-4
        assert ((stored(values, "int8")[normal] == theirs.numpy()) | halfway).all()
    assert np.array_equal(stored(values, "int8"), numbers * scales[:, None])


@given(arrays(np.float32, _SHAPES, elements=_FINITE))
def test_int8_is_off_by_half_a_step_at_most_and_stays_finite(values):
    peaks = np.abs(values).max(1, keepdims=True).astype(float)
    assert (np.abs(stored(values, "int8") - values.astype(float)) <= peaks / 253.9 + 2e-43).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_diverged_row_never_looks_sound(dtype, bad):
    found = stored(np.float32([[1, bad], [127, -127]]), dtype)
    assert not np.isfinite(found[0]).all() and found[1].tolist() == [127, -127]


def test_int8_takes_at_most_three_tenths_at_a_width_of_64():
    assert PackedRows(64, "int8").row_bytes <= 0.3 * PackedRows(64, "float32").row_bytes


def test_no_gather_leaves_its_arrays():
    packed, stacked = PackedRows(2, "float32"), StackedRows([np.ones((3, 2), np.float32)], 8)
    packed.resize(3)
    for rows in (packed, stacked):
        rows.gather(np.array([-1]), out := np.float32([7, 7]))
        assert out.tolist() == [7, 7]
        for slots in ([3], [0, 0]):
            with pytest.raises(ValueError, match=r"beyond|do not fit"):
                rows.gather(np.array(slots), out)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=9))
def test_stacked_rows_are_those_of_one_array(sizes):
    whole = np.arange(3 * sum(sizes), dtype=np.float32).reshape(-1, 3)
    rows, out = StackedRows(np.split(whole, np.cumsum(sizes)[:-1]), 12), np.empty_like(whole)
    rows.gather(np.arange(len(whole))[::-1].copy(), out.reshape(-1))
    assert np.array_equal(out, whole[::-1])


@given(st.lists(_IDS, unique=True, max_size=200), st.lists(_IDS))
def test_a_static_index_is_a_dict(known, others):
    slots = {id_: slot for slot, id_ in enumerate(known)}
    found = StaticIndex(np.array(known, np.int64)).find(np.array(known + others, np.int64))
    assert found.tolist() == [slots.get(id_, -1) for id_ in known + others]
