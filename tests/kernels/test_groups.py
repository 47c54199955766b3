"""Sums of groups of rows: every backend against a plain loop, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.kernels import bfloat16, grouping
from ps.kernels.backend import Groups, Update
from ps.kernels.cpu.backend import CpuBackend
from ps.optim import Adagrad, Sgd
from tests.kernels.backends import DEVICES, OPTIMIZERS, backend_for, bits, filled, ints, normal

WIDTHS = [1, 7, 64, 100, 1000]


def some_groups(rng, count, low, high, weighted=False, mean=False):
    sizes = np.minimum(rng.zipf(1.6, count), 50)
    weights = normal(rng, sizes.sum()) if weighted else None
    return Groups(np.append(0, sizes.cumsum()), rng.integers(low, high, sizes.sum()), weights, mean)


def plain_sums(rows, groups):
    sums = []
    for start, stop in zip(groups.bounds, groups.bounds[1:], strict=False):
        terms = rows[groups.members[start:stop]]
        if groups.weights is not None:
            terms = terms * groups.weights[start:stop, None]
        total = terms[0]
        for term in terms[1:]:
            total = total + term
        sums.append(total / np.float32(len(terms)) if groups.mean else total)
    return np.array(sums)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("weighted", "mean"), [(False, False), (True, False), (False, True)])
def test_groups_are_added_in_order(device, width, weighted, mean):
    rng = np.random.default_rng(width)
    values, groups = normal(rng, 30, width), some_groups(rng, 40, 0, 30, weighted, mean)
    values[:10] = -0.0
    found = backend_for(device).sum_groups(values, groups)
    assert found.tobytes() == plain_sums(values, groups).tobytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("weighted", [False, True])
def test_pooling_takes_stored_rows_and_others(device, width, dtype, weighted):
    rng, backend = np.random.default_rng(width), backend_for(device)
    rows = bfloat16.widen(bfloat16.round_nearest(normal(rng, 25, width)))
    groups, out = some_groups(rng, 40, -5, 20, weighted), np.empty((40, width), np.float32)
    backend.pool(filled(backend, Sgd(0.1), rows[:20], dtype), groups, rows[:19:-1], out)
    assert out.tobytes() == plain_sums(rows, groups).tobytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("width", "dtype", "distinct"), [(7, "float32", False), (200, "bfloat16", True)]
)
def test_an_update_from_groups_is_one_with_their_sums(device, name, width, dtype, distinct):
    rng, optimizer = np.random.default_rng(0), OPTIMIZERS[name]
    weights, values = normal(rng, 20, width), normal(rng, 6, width)
    groups = some_groups(rng, 15, 0, 6, weighted=distinct, mean=not distinct)
    slots = (rng.permutation(21)[:15] if distinct else rng.integers(0, 8, 15)) - 1
    noise = rng.integers(0, 2**62, 15) if dtype == "bfloat16" else None
    step = optimizer.step(1, sparse=True, ndim=2, total=1.0)
    backend, reference = backend_for(device), backend_for("numpy")
    ours, theirs = (filled(each, optimizer, weights, dtype) for each in (backend, reference))
    backend.update_groups(Update(ours, step), slots, values, groups, noise, distinct)
    sums = plain_sums(values, groups).ravel()
    reference.update([Update(theirs, step)], ints(15), slots, sums, noise, distinct)
    assert bits(ours) == bits(theirs)


def test_threads_change_no_bit():
    results = []
    for backend in (CpuBackend(1), CpuBackend(3)):
        rng, optimizer = np.random.default_rng(0), Adagrad(0.1)
        rows = filled(backend, optimizer, normal(rng, 5000, 64), "bfloat16")
        groups, out = some_groups(rng, 5000, 0, 99, True), np.empty((5000, 64), np.float32)
        update = Update(rows, optimizer.step(1, sparse=True, ndim=2))
        slots = rng.permutation(5000)
        backend.update_groups(update, slots, normal(rng, 99, 64), groups, slots * 77)
        backend.pool(rows, groups, out[:0], out)
        results.append((bits(rows), out.tobytes()))
    assert results[0] == results[1]


@given(st.lists(st.lists(st.sampled_from([-(2**63), -1, 0, 5, 6, 2**63 - 1]), max_size=6)))
def test_transposing_bags_lists_each_ids_occurrences(bags):
    ids = ints(*(id_ for bag in bags for id_ in bag))
    found, places = grouping.distinct(ids)
    assert found.tolist() == list(dict.fromkeys(ids.tolist()))
    assert found[places].tolist() == ids.tolist()
    bounds = ints(0, *map(len, bags)).cumsum()
    by_id = grouping.transposed(Groups(bounds, places, np.arange(len(ids), dtype="f4")), len(found))
    for place, id_ in enumerate(found):
        own = by_id.part(place, place + 1)
        assert own.members.tolist() == [n for n, bag in enumerate(bags) for i in bag if i == id_]
        assert own.weights.tolist() == np.flatnonzero(ids == id_).tolist()
