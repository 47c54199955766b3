"""MXNet's KVStore, on ps-lite. A store has one optimizer, so sparse and dense are separate jobs."""

import importlib
import os

import numpy as np
import scipy.sparse

from benchmarks import jobs, timing
from benchmarks.workload import EPSILON, LR, SHARDS, WIDTH, Workload, first_rows, group

_CLUSTER = {
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "29612",
    "DMLC_NODE_HOST": "127.0.0.1",
    "DMLC_INTERFACE": "lo",
    "DMLC_NUM_WORKER": "1",
    "DMLC_NUM_SERVER": str(SHARDS),
}


def load():
    """MXNet reads its role when it is imported, and a server never returns from the import."""
    return importlib.import_module("mxnet")


class Sparse:
    def __init__(self, work):
        self._mx = mx = load()
        self._shape = (work.rows, WIDTH)
        self._store = mx.kv.create("dist_async")
        # Its epsilon is under the square root.
        self._store.set_optimizer(mx.optimizer.AdaGrad(learning_rate=LR, eps=EPSILON**2))
        every = np.arange(work.rows)
        self._store.init(0, self._rows(first_rows(every), self._view(every)))
        self._pulled = mx.nd.sparse.zeros("row_sparse", self._shape)
        self._ones = np.ones(len(work.gradient), np.float32)

    def tensor(self, array):
        return array

    def numpy(self, tensor):
        return tensor.asnumpy()

    def step(self, ids, gradient):
        distinct, inverse, order, starts = group(ids)
        distinct, count = self._view(distinct), len(ids)
        self._store.row_sparse_pull(0, out=self._pulled, row_ids=distinct)
        rows = self._mx.nd.take(self._pulled.data, self._view(inverse))
        rows.wait_to_read()
        adder = (self._ones[:count], order, np.append(starts, count))
        summed = scipy.sparse.csr_matrix(adder, (len(starts), count)) @ gradient
        self._store.push(0, self._rows(summed, distinct))
        self._mx.nd.waitall()
        return rows

    def _view(self, array):
        return self._mx.nd.from_numpy(array, zero_copy=True)

    def _rows(self, values, ids):
        return self._mx.nd.sparse.row_sparse_array((self._view(values), ids), shape=self._shape)


class Dense:
    def __init__(self, work):
        self._mx = mx = load()
        self._store = mx.kv.create("dist_async")
        self._store.set_optimizer(mx.optimizer.Adam(learning_rate=LR))
        self._value = mx.nd.zeros(len(work.dense))
        self._store.init(0, self._value)
        self.tensor, self.numpy = mx.nd.array, mx.nd.NDArray.asnumpy

    def dense_step(self, gradient):
        self._store.pull(0, out=self._value)
        self._value.wait_to_read()
        self._store.push(0, gradient)
        self._mx.nd.waitall()
        return self._value


def measure(data, dense):
    os.environ.update(_CLUSTER, DMLC_ROLE="worker")
    if dense:
        os.environ["MXNET_ENGINE_TYPE"] = "NaiveEngine"  # the faster engine for this step only
    for role in ["scheduler"] + ["server"] * SHARDS:
        jobs.start_helper(f"{__name__}:load", {}, DMLC_ROLE=role)
    work = Workload.load(data)
    if dense:
        return {"MXNet, tcp": timing.measure_dense(Dense(work), work)}
    return {"MXNet, tcp": timing.measure_sparse(Sparse(work), work)}
