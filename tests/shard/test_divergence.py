"""Finite gradients can still drive weights to NaN or infinity."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ps
from ps.kernels.devices import open_backend
from ps.tables.divergence import NonFiniteRows
from tests.local import LocalCluster

IDS = np.arange(40)
HUGE = 3e38  # Twice this overflows.


def counts(client):
    """By the status, and by looking at the weights."""
    status = client.status()
    found = {name: client.pull(name, IDS) for name in status["parameters"]}
    real = sum((~(np.abs(rows) < 3.38e38)).any(axis=1).sum() for rows in found.values())
    return sum(shard["nonfinite_rows"] for shard in status["shards"]), real


def rows_of(ids, value, dim=3):
    return ps.GradientSlice(ids, np.full((len(ids), dim), value))


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("options", [{}, {"mode": "sync", "workers": 1}], ids=["async", "sync"])
def test_the_push_that_does_it_warns_once(device, options):
    with (
        LocalCluster(2, device=device) as cluster,
        cluster.connect(**options) as client,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        client.create_table("t", 3, optimizer=ps.Storm(1.0))
        for step in range(100):
            client.push({"t": rows_of(IDS[:5], 0.001 * (-1) ** step)})
            assert len(caught) == (not np.isfinite(client.pull("t", IDS)).all())
        assert caught[0].category is ps.NonFiniteWarning
        assert "'t'" in str(caught[0].message)
        assert counts(client) == (5, 5)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.filterwarnings("ignore::ps.NonFiniteWarning")
def test_the_count_follows_the_rows_through_their_life(device, tmp_path):
    sgd, large = ps.Sgd(lr=1.0), ps.Constant(1e37)
    with LocalCluster(2, device=device) as cluster, cluster.connect() as client:
        client.create_table("aged", 3, optimizer=sgd, init=large, max_age=3)
        client.create_table("half", 3, optimizer=sgd, init=large, dtype="bfloat16")
        client.create_table("bags", 64, optimizer=ps.Sgd(lr=1e30), init=large)
        client.create_parameter("dense", np.zeros((40, 3)), optimizer=sgd)
        dense = np.where(IDS[:, None] < 4, -HUGE, np.zeros((40, 3)))
        for _ in range(2):
            client.push({"aged": rows_of(IDS[:16], -HUGE), "half": rows_of(IDS[:2], -HUGE)})
            client.push({"dense": dense})
        client.push({"bags": ps.BagGradient(ps.Bags(IDS[None, :32]), np.full((1, 64), 1e10))})
        assert counts(client) == (54, 54)
        client.assign("dense", [0], [[1, 2, 3]])
        client.assign("half", [1, 7], np.zeros((2, 3)))
        assert counts(client) == (52, 52)
        cluster.restart(0)
        client.scale(3)
        assert counts(client) == (52, 52)
        for _ in range(4):
            client.push({"aged": rows_of(IDS[8:], 0)})
        assert counts(client) == (44, 44)
        client.save(tmp_path)
    with LocalCluster(1, restore=tmp_path) as cluster, cluster.connect() as client:
        assert counts(client) == (44, 44)


@given(st.lists(st.tuples(st.sets(st.integers(0, 11)), st.sampled_from([0, np.nan, None]))))
def test_marks_follow_writes_and_removals(changes):
    rows, size = open_backend("numpy", 1).rows({"w": 2}), 12
    rows.resize(size)
    marks = NonFiniteRows(rows, 1e38)
    for chosen, value in changes:
        slots = np.array(sorted(slot for slot in chosen if slot < size), np.int64)
        if value is None:
            size -= len(slots)
            movers = np.setdiff1d(np.arange(size, size + len(slots)), slots)
            marks.remove(slots, movers)
            rows.write("w", slots[: len(movers)], rows.read("w", movers))
        else:
            rows.write("w", slots, value)
            marks.check(np.append(slots, [-1, *slots]).astype(np.int64))
        assert marks.count == np.isnan(rows.read("w", slice(0, size))).any(axis=1).sum()
