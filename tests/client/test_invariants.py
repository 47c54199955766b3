"""What must hold whatever the shards, the transport or the release."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import ps
from ps.kernels.initial import initial_rows
from ps.protocol.spec import Spec
from tests import training
from tests.local import LocalCluster


@pytest.mark.parametrize("shards", [2, 5])
def test_neither_shards_nor_transport_change_a_bit(undisturbed, shards, transport):
    with LocalCluster(shards) as cluster, cluster.connect(transport=transport) as client:
        training.create(client)
        training.train(client, range(12))
        assert not training.differences(training.everything(client), undisturbed)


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


def test_importing_is_light():
    code = "import ps, sys; ps.connect; print(*{'ray', 'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
