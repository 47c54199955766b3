import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ps
from ps.kernels.initial import initial_rows
from ps.layout import BUCKETS, Layout, buckets_of, mix
from ps.protocol.rounds import exact_terms
from ps.protocol.spec import Spec
from tests import training
from tests.local import LocalCluster


@pytest.mark.parametrize("shards", [2, 5])
def test_neither_shards_nor_transport_change_a_bit(undisturbed, shards, transport):
    with LocalCluster(shards) as cluster, cluster.connect(transport=transport) as client:
        training.create(client)
        training.train(client, range(12))
        assert not training.differences(training.everything(client), undisturbed)


@pytest.mark.parametrize("shards", [2, 5, 64])
@pytest.mark.parametrize("stride", [1, 2, 4096, 2**32, 0])
def test_ids_balance(shards, stride):
    count = 500_000
    hashed = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, count)
    ids = np.arange(count) * stride if stride else hashed
    loads = np.bincount(Layout.even(shards).owners_of(ids), minlength=shards)
    assert np.abs(loads / loads.mean() - 1).max() < 0.05


def test_the_mixer_is_splitmix64():
    # The first output of SplitMix64 from seed 0, as published with the algorithm.
    assert mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF
    assert buckets_of(np.zeros(1, np.int64))[0] == 0xE22


@given(st.lists(st.integers(1, 70), min_size=2, max_size=5))
def test_resizing_stays_even_and_moves_no_more_than_it_must(counts):
    layout = Layout.even(counts[0])
    for count in counts[1:]:
        resized = layout.resized(count)
        old = np.bincount(layout.owners, minlength=70)
        new = np.bincount(resized.owners, minlength=70)
        assert set(new[:count]) <= {BUCKETS // count, BUCKETS // count + 1}
        moved = np.count_nonzero(layout.owner_array != resized.owner_array)
        assert moved == np.maximum(old - new, 0).sum()
        assert moved <= BUCKETS - np.minimum(old[:count], BUCKETS // count).sum()
        layout = Layout.from_json(resized.to_json())
        assert layout == resized


@pytest.mark.parametrize(
    ("init", "law"),
    [(ps.Normal(2.0, 1.0), stats.norm(1.0, 2.0)), (ps.Uniform(-1, 3), stats.uniform(-1, 4))],
)
def test_initial_rows_follow_their_law(init, law):
    rows = initial_rows(init, 1, np.arange(20_000), 4, "float32")
    assert stats.kstest(rows.ravel(), law.cdf).pvalue > 0.01
    neighbours = np.hstack([rows[1:], rows[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(8)).max() < 0.03


def test_initial_rows_are_frozen():
    """Saved models read their unseen ids from this function."""

    def row(name, seed):
        spec = Spec(name=name, is_table=True, shape=(2,), optimizer=None, seed=seed)
        return initial_rows(spec.init, spec.key, np.array([7]), 2, "float32").tobytes().hex()

    assert row("items", 0) == "7cd92dbc7f80a53b"
    assert len({row("items", 0), row("items", 1), row("users", 0)}) == 3


@given(st.lists(st.floats(0, 1e40), max_size=30), st.integers(0, 30))
def test_shares_of_a_sum_add_up_exactly(values, cut):
    from fractions import Fraction

    terms = exact_terms(values[:cut]) + exact_terms(values[cut:])
    assert sum(map(Fraction, terms)) == sum(map(Fraction, values))


def test_importing_is_light():
    code = "import ps, sys; ps.connect; print(*{'ray', 'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
