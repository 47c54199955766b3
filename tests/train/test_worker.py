"""How a training worker holds its batches."""

import weakref

import numpy as np

from ps.train.worker import preload_first


def test_the_first_batch_is_read_at_once_and_not_kept():
    made = []

    def batch(number):
        made.append(weakref.ref(array := np.array([number])))
        return array

    batches = preload_first(map(batch, range(3)))
    assert len(made) == 1
    assert [next(batches).item() for _ in range(2)] == [0, 1]
    assert made[0]() is None
