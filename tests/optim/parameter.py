"""One parameter on a bare backend, driven through the calls that a shard makes."""

import numpy as np

from ps.kernels.backend import Update
from tests.kernels.backends import backend_for, filled, ints


class Parameter:
    """A parameter's weights and optimizer state in a backend's rows."""

    def __init__(self, device, optimizer, value):
        self.backend, self.optimizer, self.shape = backend_for(device), optimizer, value.shape
        self.rows = filled(self.backend, optimizer, value.reshape(len(value), -1), table=False)
        for column, start in optimizer.initial_state.items():
            self.rows.write(column, slice(0, len(value)), start)
        self.t, self.total = 0, optimizer.initial_sum

    def push(self, indices, values, lr=None):
        """Returns the new weights. `indices` is None for a dense gradient."""
        backend, optimizer, sparse = self.backend, self.optimizer, indices is not None
        assert optimizer.refusal(sparse) is None
        values = values.reshape(len(values), self.rows.columns["w"])
        if sparse and optimizer.slice_dedup:
            indices, values = backend.dedup(ints(*indices), values, optimizer.slice_dedup == "mean")
        squares, norms = backend.square_sums(values).sum(), None
        if optimizer.needs_norms(sparse):
            norms = backend.weight_square_sum(self.rows, values.size), squares
        if self.total is not None:
            self.total = optimizer.add_sum(self.total, squares)
        self.t += 1
        step = optimizer.step(
            self.t, sparse=sparse, ndim=len(self.shape), lr=lr, norms=norms, total=self.total
        )
        if step and sparse:
            counts, slots = ints(len(indices)), ints(*indices)
            backend.update([Update(self.rows, step)], counts, slots, values.ravel(), None, False)
        elif step:
            backend.update_all(Update(self.rows, step), values.ravel())
        return self.read("w").reshape(self.shape)

    def read(self, column):
        return self.rows.read(column, slice(0, self.shape[0]))

    def state(self, sparse):
        state = {key: self.read(column) for key, column in self.optimizer.symbols(sparse).items()}
        return state if self.total is None else state | {"S": np.float32(self.total)}
