"""Loops that work on raw addresses refuse arguments that would take them out of their memory."""

import numpy as np
import pytest

from ps.kernels import copying, wire
from ps.kernels.backend import Groups, Update
from ps.kernels.index.admission import screen
from ps.optim import Sgd
from tests.kernels.backends import backend_for, bits, ints


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def rows():
    rows = backend_for("cpu").rows({"w": 4, "h": 1, "ema": 4})
    rows.resize(3)
    rows.write("w", slice(0, 3), 1.0)
    return rows


@pytest.mark.parametrize(
    "groups",
    [
        Groups(ints(0, 1, 2), ints(0, 3)),
        Groups(ints(0, 1, 2), ints(0, -1)),
        Groups(ints(0, 1, 3), ints(0, 1)),
        Groups(ints(0, 2, 1), ints(0, 1)),
        Groups(ints(-1, 1, 2), ints(0, 1)),
        Groups(ints(0, 1, 2), ints(0, 1), ones(1)),
    ],
)
def test_groups_must_fit_their_rows(rows, groups):
    backend, before = backend_for("cpu"), bits(rows)
    update = Update(rows, Sgd(1.0).step(1, sparse=True, ndim=2))
    with pytest.raises(ValueError, match="member"):
        backend.pool(rows, groups, ones(0, 4), ones(2, 4))
    with pytest.raises(ValueError, match="member"):
        backend.sum_groups(ones(3, 4), groups)
    with pytest.raises(ValueError, match="member"):
        backend.update_groups(update, ints(0, 1), ones(3, 4), groups)
    assert bits(rows) == before


ONE = Groups(ints(0, 1), ints(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: rows.blend("ema", ints(0, 3), 0.5), "beyond the capacity"),
        (lambda rows: rows.blend("ema", ints(0, -1), 0.5), "beyond the capacity"),
        (lambda rows: rows.blend("ema", ints(0, 1, 2), ones(2)), "one for each slot"),
        (lambda rows: rows.blend("h", ints(0), 0.5), "cannot hold an average"),
        (lambda rows: backend_for("cpu").gather_all(rows, ones(13)), "fewer than 13"),
        (lambda rows: backend_for("cpu").pool(rows, ONE, ones(0, 4), ones(1, 5)), "do not fit"),
        (lambda rows: backend_for("cpu").pool(rows, ONE, ones(1, 3), ones(1, 4)), "do not fit"),
        (lambda _: copying.copy_exceeds(ones(4), ones(3), 1.0), "do not fit"),
        (lambda _: copying.copy(ones(1 << 20), ones(3)), "do not fit"),
        (lambda _: copying.columns(ones(2, 4), [0, 2, 5]), "do not cut"),
        (lambda _: wire.encode(ones(4), wire.BFLOAT16, np.empty(6, np.uint8)), "do not fit"),
        (lambda _: wire.first_exceeding(ones(4), ints(1, 1), ints(2), ones(2)), "a width"),
        (lambda _: screen(np.zeros((9, 8), np.uint8), ints(1), 2, ints(-1)), "each bucket"),
    ],
)
def test_arrays_must_fit(rows, call, message):
    before = bits(rows)
    with pytest.raises(ValueError, match=message):
        call(rows)
    assert bits(rows) == before
