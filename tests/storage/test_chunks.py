"""Chunks are safetensors files, with the safetensors library as the oracle."""

import json
import os

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ps.storage.chunks import Chunk, ChunkWriter, read_chunk
from ps.storage.fs.opener import open_folder
from ps.storage.tensors import views


@given(
    name=st.text(),
    tensors=st.dictionaries(
        st.sampled_from(["m", "v", "ema", "counts"]),
        arrays.arrays(
            st.sampled_from([np.float32, np.float64, np.int64, np.uint8, np.uint16, np.bool_]),
            arrays.array_shapes(min_dims=0, max_dims=2, min_side=0),
        ),
    ),
)
def test_the_safetensors_library_reads_what_we_write_and_we_what_it_writes(tmp_path, name, tensors):
    tensors = {key: array.T for key, array in tensors.items()}  # strided
    writer = ChunkWriter(open_folder(str(tmp_path)), "id", 3, sync=False)
    writer.write(Chunk(name, "other", tensors))
    (entry,) = writer.finish()
    assert os.listdir(tmp_path) == ["chunk-id-0003-000000.safetensors"]
    with safetensors.safe_open(tmp_path / entry.file, "np") as file:
        assert file.metadata() == {"version": "1", "name": name, "kind": "other"}
    ours = read_chunk(open_folder(str(tmp_path)), entry).tensors
    theirs = safetensors.numpy.load_file(tmp_path / entry.file)
    ours_of_theirs = views(np.frombuffer(b"\0" + safetensors.numpy.save(theirs), np.uint8)[1:])
    assert all(array.flags.aligned for array in ours_of_theirs.values())
    for loaded in (theirs, ours, ours_of_theirs):
        assert loaded.keys() == tensors.keys()
        for key, array in tensors.items():
            np.testing.assert_array_equal(loaded[key], array, strict=True)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"w": 1},
        {"w": {"dtype": "F32", "shape": [2]}},
        {"w": {"dtype": "O", "shape": [1], "data_offsets": [0, 8]}},
        {"w": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
        {"w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}},
        {"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}},
        {"w": {"dtype": "F32", "shape": [2**70], "data_offsets": [0, 2**72]}},
        dict.fromkeys("ab", {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}),  # noqa: RUF024
    ],
)
def test_we_refuse_the_headers_that_the_safetensors_library_refuses(header):
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(8)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load(data)
    with pytest.raises(ValueError):
        views(np.frombuffer(data, np.uint8))
