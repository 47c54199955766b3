import numpy as np
import psutil
import pytest
import torch

from ps.kernels import bfloat16
from ps.kernels.backend import Update
from ps.optim import Sgd
from tests.kernels.backends import DEVICES, WIDTHS, backend_for, bits, filled, ints, normal

each_device = pytest.mark.parametrize("device", DEVICES)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def stored(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()


@each_device
@each_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_survive_growing_and_shrinking(device, dtype, width):
    rng = np.random.default_rng(width)
    rows = backend_for(device).rows({"w": width, "h": 1}, dtype)
    weights, state = normal(rng, 5, width), normal(rng, 5, 1)
    rows.resize(5)
    rows.write("w", ints(4, 3, 2, 1, 0), weights[::-1])
    rows.write("h", slice(0, 5), state)
    for capacity in (900, 5, 4, 30):
        rows.resize(capacity)
        assert rows.capacity == capacity
        np.testing.assert_array_equal(rows.read("w", slice(0, 4)), stored(weights[:4], dtype))
        np.testing.assert_array_equal(rows.read("h", ints(3, 0, 3)), state[[3, 0, 3]])
    assert rows.read("w", ints()).shape == (0, width)


@each_device
def test_a_read_is_a_copy(device):
    rows = filled(backend_for(device), Sgd(), np.ones((3, 2), np.float32))
    first = rows.read("w", slice(0, 3))
    rows.write("w", slice(0, 3), 2.0)
    assert first.tolist() == [[1, 1]] * 3


@each_device
def test_a_failed_resize_changes_nothing(device):
    backend = backend_for(device)
    rows = backend.rows({"w": 1, "m": 2**16})
    rows.resize(3)
    rows.write("w", slice(0, 3), 5.0)
    rows.write("m", slice(0, 3), 6.0)
    before = bits(rows)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        if device == "emulated":
            patch.setattr(backend._gpu._runtime, "capacity", 1 << 28)
        rows.resize(2**31)  # 8 GiB of weights may be mapped; 512 TiB of state cannot
    assert rows.capacity == 3 and bits(rows) == before
    out = np.zeros(1, np.float32)
    backend.gather([rows], ints(1), ints(2), out)
    assert out[0] == 5


def test_capacity_takes_no_memory_until_it_is_written():
    rows = backend_for("cpu").rows({"w": 64, "h": 64})
    rows.resize(1)
    before = psutil.Process().memory_info().rss
    rows.resize(2_000_000)
    assert psutil.Process().memory_info().rss - before < 50 << 20


@each_device
@each_dtype
def test_gather_serves_many_tables_and_skips_negative_slots(device, dtype):
    backend, rng = backend_for(device), np.random.default_rng(0)
    weights = [normal(rng, 50, width) for width in (*WIDTHS, 3)]
    slots = [rng.integers(-1, 50, count) for count in (70, 0, 33, 5, 1)]
    out = np.empty(sum(len(s) * w.shape[1] for s, w in zip(slots, weights, strict=True)), "f4")
    sources = [filled(backend, Sgd(momentum=0.5), each, dtype) for each in weights]
    backend.gather(sources, ints(*map(len, slots)), np.concatenate(slots), out)
    for own, source in zip(slots, weights, strict=True):
        block, out = np.split(out, [len(own) * source.shape[1]])
        found = block.reshape(len(own), source.shape[1])[own >= 0]
        np.testing.assert_array_equal(found, stored(source, dtype)[own[own >= 0]])


@each_device
@pytest.mark.parametrize("count", [0, 1, 30, 35])
def test_the_first_weights_and_their_norm(device, count):
    backend, weights = backend_for(device), normal(np.random.default_rng(0), 5, 7)
    rows, out = filled(backend, Sgd(momentum=0.5), weights), np.empty(count, np.float32)
    backend.gather_all(rows, out)
    np.testing.assert_array_equal(out, weights.ravel()[:count])
    expected = np.sum(out.astype(np.float64) ** 2)
    assert backend.weight_square_sum(rows, count) == pytest.approx(expected, rel=1e-13)


@each_device
@pytest.mark.parametrize("width", [*WIDTHS, 10_001])
def test_square_sums_do_not_overflow_or_depend_on_position(device, width):
    backend, values = backend_for(device), normal(np.random.default_rng(0), 6, width) * 1e30
    sums = backend.square_sums(values)
    np.testing.assert_allclose(sums, (values.astype(np.float64) ** 2).sum(1), rtol=1e-13)
    assert backend.square_sums(values[3:4])[0] == sums[3]
    assert backend.square_sums(values[:0]).shape == (0,)


@each_device
@each_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_blend(device, dtype, width):
    rng = np.random.default_rng(0)
    rows = backend_for(device).rows({"w": width, "h": 1, "ema": width}, dtype)
    rows.resize(4)
    weights, average = stored(normal(rng, 4, width), dtype), normal(rng, 4, width)
    average[2] = np.nan  # as a new row may be
    rows.write("w", slice(0, 4), weights)
    rows.write("ema", slice(0, 4), average)
    keep = np.float32([0, 0.3, 1])
    rows.blend("ema", ints(2, 0, 3), keep)
    average[2], average[0] = weights[2], keep[1] * average[0] + (1 - keep[1]) * weights[0]
    np.testing.assert_array_equal(rows.read("ema", slice(0, 4)), average)
    rows.blend("ema", slice(1, 4), 0.75)
    average[1:] = 0.75 * average[1:] + 0.25 * weights[1:]
    np.testing.assert_array_equal(rows.read("ema", slice(0, 4)), average)


@each_device
def test_bfloat16_rounds_ties_to_even_and_never_to_infinity(device):
    largest = np.finfo(np.float32).max
    values = np.float32([[1 + 2**-8, 1 + 3 * 2**-8, largest, -largest]])
    backend = backend_for(device)
    rows = filled(backend, Sgd(), values, "bfloat16")
    expected = [[1, 1 + 2**-6, bfloat16.LARGEST, -bfloat16.LARGEST]]
    assert rows.read("w", ints(0)).tolist() == expected
    update = Update(rows, Sgd(1.0).step(1, sparse=True, ndim=2))
    backend.update([update], ints(1), ints(0), np.float32([0, 0, -1.3e36, 1.3e36]), ints(-7))
    assert rows.read("w", ints(0)).tolist() == expected
    assert rows.row_bytes == 8


@each_device
@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_keeps_steps_too_small_to_store(device, sign):
    backend, rng = backend_for(device), np.random.default_rng(0)
    rows = filled(backend, Sgd(), np.full((200, 64), sign, np.float32), "bfloat16")
    update = Update(rows, Sgd(1.0).step(1, sparse=True, ndim=2))
    tenth_of_a_unit = np.full(200 * 64, -sign * 0.1 * 2**-7, np.float32)
    noise = rng.integers(-(2**63), 2**63 - 1, 200)
    backend.update([update], ints(200), np.arange(200), tenth_of_a_unit, noise)
    units = (sign * rows.read("w", slice(0, 200)) - 1) * 2**7
    assert set(units.ravel()) == {0, 1}
    assert units.mean() == pytest.approx(0.1, abs=0.01)  # 3.8 standard errors
    # The elements of a row share a word of noise and must not move together.
    assert units.sum(1).var() == pytest.approx(64 * 0.1 * 0.9, rel=0.4)


@each_device
@each_dtype
@pytest.mark.parametrize("width", [1, 3, 64])
def test_moving_rows_copies_every_column_and_nothing_else(device, dtype, width):
    rng = np.random.default_rng(width)
    rows = backend_for(device).rows({"w": width, "h": 1}, dtype)
    rows.resize(40)
    expected = {"w": stored(normal(rng, 40, width), dtype), "h": normal(rng, 40, 1)}
    sources, targets = np.arange(22, 40), rng.permutation(22)[:18]
    for column, values in expected.items():
        rows.write(column, slice(0, 40), values)
        values[targets] = values[sources]
    rows.move(sources, targets)
    rows.move(ints(), ints())
    for column, values in expected.items():
        np.testing.assert_array_equal(rows.read(column, slice(0, 40)), values)
