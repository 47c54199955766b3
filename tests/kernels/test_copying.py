import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ps
from ps.arrays import aligned_bytes
from ps.kernels import copying
from tests.local import LocalCluster


@settings(max_examples=500)
@given(
    size=st.integers(0, 100),
    shift=st.integers(0, 16),
    place=st.integers(0, 99),
    odd=st.sampled_from([np.nan, -np.nan, np.inf, -1000.5, 1000.5, 1000, -0.0]),
    stream=st.booleans(),
)
def test_a_copy_is_exact_and_notices_any_unfit_value(size, shift, place, odd, stream):
    values = np.arange(size, dtype=np.float32) - 50
    values[place % max(size, 1) :][:1] = odd
    room = aligned_bytes(4 * 140).view(np.float32)
    room[:] = 7
    expected = room.copy()
    expected[shift : shift + size] = values
    exceeds = copying._copy(values, room[shift:], 1000, stream)
    assert room.tobytes() == expected.tobytes()
    assert exceeds == (not (np.abs(values) <= 1000).all())


def test_a_parameter_large_enough_to_be_streamed(transport):
    random = np.random.default_rng(0)
    first, gradient = random.integers(-99, 99, (2, 2_200_003)).astype(np.float32)
    with LocalCluster(2) as cluster, cluster.connect(transport=transport) as client:
        client.create_parameter("w", first, optimizer=ps.Sgd(lr=1))
        before = client.pull("w")
        for place in (0, 1_000_001, len(first) - 1):
            spoiled = gradient.copy()
            spoiled[place] = np.nan
            with pytest.raises(ps.InvalidError, match="NaN"):
                client.push({"w": spoiled})
        client.push({"w": gradient})
        assert np.array_equal(client.pull("w"), first - gradient)
        assert np.array_equal(before, first)
