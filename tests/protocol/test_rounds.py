"""Sums over shards that do not depend on the grouping."""

from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from ps.protocol.rounds import exact_terms


@given(st.lists(st.floats(0, 1e40), max_size=30), st.integers(0, 30))
def test_shares_of_a_sum_add_up_exactly(values, cut):
    terms = exact_terms(values[:cut]) + exact_terms(values[cut:])
    assert sum(map(Fraction, terms)) == sum(map(Fraction, values))
