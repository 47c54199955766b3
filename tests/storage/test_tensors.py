"""Whole safetensors files in memory, checked against the safetensors library."""

import numpy as np
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ps.storage.tensors import serialize, views

TENSORS = arrays.arrays(
    st.sampled_from([np.float32, np.float64, np.int64, np.uint8, np.uint16, np.bool_]),
    arrays.array_shapes(min_dims=0, max_dims=2, min_side=0),
)


@given(st.dictionaries(st.sampled_from(["ids", "w", "m", "label"]), TENSORS))
def test_serialized_tensors_are_read_by_the_library_and_viewed_without_a_copy(tensors):
    tensors = {key: array.T for key, array in tensors.items()}  # They are now strided.
    data = serialize(tensors)
    ours = views(data)
    assert all(np.shares_memory(array, data) for array in ours.values() if array.size)
    for loaded in (ours, safetensors.numpy.load(data.tobytes())):
        assert loaded.keys() == tensors.keys()
        for key, array in tensors.items():
            np.testing.assert_array_equal(loaded[key], array, strict=True)
