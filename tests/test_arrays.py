import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ps.arrays import is_among, sorted_distinct

ints = st.lists(st.integers(-3, 3) | st.sampled_from([-(2**63), 2**63 - 1])).map(
    lambda values: np.array(values, np.int64)
)


@given(ints, ints)
def test_they_agree_with_numpy(values, others):
    assert sorted_distinct(values).tolist() == np.unique(values).tolist()
    assert is_among(values, others).tolist() == np.isin(values, others).tolist()
