"""The compiled backends give the reference's bits, wherever a row lies in a call."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.kernels.backend import Groups, Update
from ps.kernels.devices import open_backend
from ps.optim import Adagrad, Adam, Ftrl, Sgd
from ps.optim.step import row_mean, row_rule, rule
from tests.kernels.backends import (
    COMPILED,
    DENSE,
    DEVICES,
    OPTIMIZERS,
    WIDTHS,
    backend_for,
    bits,
    filled,
    ints,
    normal,
)
from tests.optim.added import ADDED

ROWS = 6
seeds = st.integers(0, 2**32)
slot_lists = st.lists(st.integers(-1, ROWS - 1), max_size=12)


def sparse_step(optimizer, t=1):
    return optimizer.step(t, sparse=True, ndim=2, total=40.0)


@pytest.mark.parametrize("device", COMPILED)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@settings(max_examples=6)
@given(
    seed=seeds,
    pushes=st.lists(slot_lists, min_size=2, max_size=3),
    dtype=st.sampled_from(["float32", "bfloat16"]),
    scale=st.sampled_from([1, 1e-3, 1e-21]),  # the last has squares below the normal range
)
def test_backends_agree(device, width, name, seed, pushes, dtype, scale):
    check_against_numpy(device, width, OPTIMIZERS[name], seed, pushes, dtype, scale)


@pytest.mark.parametrize("device", COMPILED)
@pytest.mark.parametrize("name", ADDED)
def test_backends_agree_on_added_settings(device, name):
    pushes = [[5, 0, -1, 3, 3], [2, 1, 0, 4]]
    for dtype, scale in [("float32", 1), ("float32", 1e-21), ("bfloat16", 1)]:
        check_against_numpy(device, 37, ADDED[name], 0, pushes, dtype, scale)


def check_against_numpy(device, width, optimizer, seed, pushes, dtype, scale):
    def run(backend):
        rng = np.random.default_rng(seed)
        weights = normal(rng, ROWS, width)
        weights[0] = 0
        rows = filled(backend, optimizer, weights, dtype)
        for t, listed in enumerate([[0, 3, 1], *pushes], 1):
            values = normal(rng, len(listed), width) * np.float32(scale)
            values[2::4] = 0
            noise = rng.integers(-(2**63), 2**63 - 1, len(listed))
            update = Update(rows, sparse_step(optimizer, t))
            distinct = len(set(listed)) == len(listed)
            counts, slots = ints(len(listed)), ints(*listed)
            backend.update([update], counts, slots, values.ravel(), noise, distinct)
        return bits(rows)

    assert run(backend_for(device)) == run(backend_for("numpy"))


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=10)
@given(
    seed=seeds,
    tables=st.lists(
        st.tuples(st.sampled_from(list(OPTIMIZERS)), st.sampled_from(WIDTHS), slot_lists),
        max_size=4,
    ),
)
def test_one_call_equals_a_call_for_each_row(device, seed, tables):
    backend, rng = backend_for(device), np.random.default_rng(seed)
    together, apart, values = [], [], [np.empty(0, np.float32)]
    for name, width, listed in tables:
        weights, step = normal(rng, ROWS, width), sparse_step(OPTIMIZERS[name])
        together.append(Update(filled(backend, OPTIMIZERS[name], weights), step))
        apart.append(Update(filled(backend, OPTIMIZERS[name], weights), step))
        for slot in listed:
            values.append(normal(rng, width))
            backend.update(apart[-1:], ints(1), ints(slot), values[-1])
    counts = ints(*(len(listed) for *_, listed in tables))
    slots = ints(*(slot for *_, listed in tables for slot in listed))
    backend.update(together, counts, slots, np.concatenate(values), distinct=False)
    assert [bits(rows) for rows, _ in together] == [bits(rows) for rows, _ in apart]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", DENSE)
def test_a_dense_update_equals_a_slice_of_every_row(device, width, name):
    backend, optimizer, rng = backend_for(device), OPTIMIZERS[name], np.random.default_rng(0)
    weights = normal(rng, 21, width)
    dense = filled(backend, optimizer, weights, table=False)
    sliced = filled(backend_for("numpy"), optimizer, weights, table=False)
    for t in (1, 2):
        step = optimizer.step(t, sparse=False, ndim=2, norms=(3.0, 2.0), total=9.0)
        values = normal(rng, 19 * width)  # the last two rows are spare capacity
        backend.update_all(Update(dense, step), values)
        backend_for("numpy").update([Update(sliced, step)], ints(19), np.arange(19), values)
    assert bits(dense) == bits(sliced)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", WIDTHS)
@settings(max_examples=15)
@given(
    seed=seeds,
    mean=st.booleans(),
    ids=st.lists(st.integers(-3, 3) | st.sampled_from([-(2**63), 2**63 - 1, 2**40]), max_size=30),
)
def test_dedup_adds_in_order(device, width, seed, mean, ids):
    values = normal(np.random.default_rng(seed), len(ids), width)
    values[::5] = -0.0
    sums = {}
    for id_, row in zip(ids, values, strict=True):
        sums[id_] = sums[id_] + row if id_ in sums else row
    expected = [total / np.float32(ids.count(id_) if mean else 1) for id_, total in sums.items()]
    distinct, merged = backend_for(device).dedup(ints(*ids), values, mean)
    assert distinct.tolist() == list(sums)
    assert merged.shape == (len(sums), width)
    assert merged.tobytes() == b"".join(row.tobytes() for row in expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "optimizer",
    [
        Adagrad(),
        Adagrad(rowwise=True),
        Adam(beta2=0),
        Adam(rowwise=True),
        Ftrl(beta=0),
        Ftrl(beta=0, warm_start=True),
        Sgd(lars=0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("size", ["largest", 1e-30, 0])
def test_extreme_gradients_leave_everything_finite(device, optimizer, size):
    backend = backend_for(device)
    rows = filled(backend, optimizer, np.ones((1, 7), np.float32))
    values = np.full(7, optimizer.gradient_limit if size == "largest" else size, np.float32)
    for t in range(1, 5):
        backend.update([Update(rows, sparse_step(optimizer, t))], ints(1), ints(0), values)
    assert all(np.isfinite(rows.read(column, ints(0))).all() for column in rows.columns)


def test_threads_change_no_bit():
    def run(backend):
        rng, optimizer = np.random.default_rng(0), Adam(0.1)
        tables = [filled(backend, optimizer, normal(rng, 5000, width)) for width in (64, 7, 100)]
        updates = [Update(rows, sparse_step(optimizer)) for rows in tables]
        counts = ints(4001, 4999, 3003)
        slots = np.concatenate([rng.permutation(5000)[:count] for count in counts])
        values = normal(rng, counts @ (64, 7, 100))
        backend.update(updates, counts, slots, values)
        backend.update(updates, counts, slots % 3, values, distinct=False)
        backend.update_all(updates[2], values[:499_999])
        backend.gather(tables, counts, slots, values)
        everything = np.empty(499_999, np.float32)
        backend.gather_all(tables[2], everything)
        return [bits(rows) for rows in tables], values.tobytes(), everything.tobytes()

    assert run(open_backend("cpu", threads=3)) == run(backend_for("cpu"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_call_that_does_not_add_up_changes_nothing(device):
    backend, weights = backend_for(device), np.ones((2, 4), np.float32)
    plain, narrow = (filled(backend, Sgd(), weights, kind) for kind in ("float32", "bfloat16"))
    first, before = Update(plain, sparse_step(Sgd())), bits(plain)
    for second, size in [
        (first, 7),
        (Update(narrow, first.step), 8),  # without noise
        (Update(plain, sparse_step(Adam())), 8),  # without its state
    ]:
        with pytest.raises(ValueError):
            backend.update([first, second], ints(1, 1), ints(0, 1), np.ones(size, np.float32))
    with pytest.raises(ValueError):
        backend.update_all(first, np.ones(9, np.float32))
    assert bits(plain) == before


@row_rule("s")
def every_operation(w, g, s, u, *, a):
    spread = row_mean((g - row_mean(g)) * (g - row_mean(g)))
    u = np.where(g >= w, -abs(u + g), np.where(g <= a, 2, np.where(g != 0, w, a)))
    return np.where(g == 0, s, np.where(w < g, u, np.maximum(w, a))), s + row_mean(s + spread), u


@pytest.mark.parametrize("device", COMPILED)
@pytest.mark.parametrize("width", [1, 7, 33])
def test_a_new_rule_needs_no_work_in_the_backends(device, width):
    def run(backend):
        rng = np.random.default_rng(0)
        rows = backend.rows({"w": width, "s": 1, "u": width})
        rows.resize(9)
        for column, columns in rows.columns.items():
            rows.write(column, slice(0, 9), normal(rng, 9, columns))
        update = Update(rows, every_operation.step(-0.5))
        backend.update([update], ints(9), np.arange(9), normal(rng, 9 * width).round())
        return bits(rows)

    assert run(backend_for(device)) == run(backend_for("numpy"))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda w, g: (np.exp(g),), "np.exp"),
        (lambda w, g: (w if g > 0 else g,), "branch"),
        (lambda w, g: (w, g), "must return"),
    ],
)
def test_a_rule_that_cannot_be_compiled_says_why(formula, message):
    backend = backend_for("cpu")
    update = Update(filled(backend, Sgd(), np.ones((1, 1), np.float32)), rule(formula).step())
    with pytest.raises(TypeError, match=message):
        backend.update([update], ints(1), ints(0), np.ones(1, np.float32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("call", ["rows", "bfloat16", "groups", "dense"])
def test_an_update_tells_of_a_weight_that_is_not_finite(device, width, call):
    backend, sgd = backend_for(device), Sgd(1.0)
    backend.diverged()
    for place in {0, width // 2, width - 1}:
        weights = np.full((3, width), 3e38, np.float32)
        rows = filled(backend, sgd, weights, "bfloat16" if call == "bfloat16" else "float32")
        update, slots = Update(rows, sparse_step(sgd)), ints(0, 1, 2)
        for value, diverges in [(1, False), (-3e38, True), (np.nan, True)]:
            values = np.ones((3, width), np.float32)
            values[2, place] = value
            if call == "dense":
                backend.update_all(update, values.ravel())
            elif call == "groups":
                backend.update_groups(update, slots, values, Groups(ints(0, 1, 2, 3), slots))
            else:
                noise = slots if call == "bfloat16" else None
                backend.update([update], ints(3), slots, values.ravel(), noise)
            assert [backend.diverged(), backend.diverged()] == [diverges, False]
