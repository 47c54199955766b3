"""`torch.distributed.rpc`, with Adagrad written as index operations, its fastest form here."""

import os
import signal

import numpy as np
import torch
from torch.distributed import rpc

from benchmarks import jobs, timing
from benchmarks.workload import EPSILON, LR, SHARDS, Workload, first_rows, group

shard = None  # in a server


def join(name, rank, path):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="29611"
    )
    torch.set_num_threads(1)
    # Left to itself, TensorPipe uses shared memory on one host.
    route = {"_transports": ["uv"], "_channels": ["basic"]} if path == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2, **route)
    rpc.init_rpc(name, rank=rank, world_size=SHARDS + 1, rpc_backend_options=options)


class Shard:
    def __init__(self, index, work):
        self.w = torch.from_numpy(first_rows(np.arange(*work.bounds()[index : index + 2]))).clone()
        self.h = torch.zeros_like(self.w)
        self.dense = torch.zeros(len(work.dense) // SHARDS)
        self.adam = torch.optim.Adam([self.dense], lr=LR, fused=True)


def pull(ids):
    return shard.w.index_select(0, ids)


def push(ids, g):
    h = shard.h.index_select(0, ids).addcmul_(g, g)
    shard.h.index_copy_(0, ids, h)
    w = shard.w.index_select(0, ids).addcdiv_(g, h.sqrt_().add_(EPSILON), value=-LR)
    shard.w.index_copy_(0, ids, w)


def dense_pull():
    return shard.dense


def dense_push(g):
    shard.dense.grad = g
    shard.adam.step()


def serve(data, index, path):
    global shard
    shard = Shard(index, Workload.load(data))
    join(f"ps{index}", index + 1, path)
    signal.pause()


def call_all(function, arguments):
    futures = [rpc.rpc_async(f"ps{index}", function, each) for index, each in arguments]
    return [future.wait() for future in futures]


def _alone(view):
    """RPC would send the view's whole storage. This copies nothing."""
    return torch.from_numpy(view.numpy())


class Client:
    tensor, numpy = staticmethod(torch.from_numpy), staticmethod(np.asarray)

    def __init__(self, work):
        self._bounds = work.bounds()

    def step(self, ids, gradient):
        distinct, *indices = group(ids.numpy())
        inverse, order, starts = map(torch.from_numpy, indices)
        cuts = [0, *np.searchsorted(distinct, self._bounds[1:-1]), len(distinct)]
        spans = {i: slice(cuts[i], cuts[i + 1]) for i in range(SHARDS) if cuts[i] < cuts[i + 1]}
        local = {i: torch.from_numpy(distinct[span] - self._bounds[i]) for i, span in spans.items()}
        rows = torch.cat(call_all(pull, ((i, (local[i],)) for i in spans))).index_select(0, inverse)
        summed = torch.nn.functional.embedding_bag(order, gradient, starts, mode="sum")
        call_all(push, ((i, (local[i], _alone(summed[span]))) for i, span in spans.items()))
        return rows

    def dense_step(self, gradient):
        value = torch.cat(call_all(dense_pull, enumerate([()] * SHARDS)))
        call_all(dense_push, enumerate((_alone(part),) for part in gradient.chunk(SHARDS)))
        return value


def measure(data, path):
    for index in range(SHARDS):
        jobs.start_helper(f"{__name__}:serve", {"data": data, "index": index, "path": path})
    work = Workload.load(data)
    join("worker", 0, path)
    client = Client(work)
    results = timing.measure_sparse(client, work) | timing.measure_dense(client, work)
    return {f"PyTorch RPC, {path}": results}
