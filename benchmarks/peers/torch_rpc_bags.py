"""`torch.distributed.rpc` with whole tables on each server, which pools and updates with FBGEMM."""

import signal

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks import jobs, timing
from benchmarks.bag_workload import BATCHES, Bags
from benchmarks.peers.torch_rpc import call_all, join
from benchmarks.reference import BagReference
from benchmarks.workload import EPSILON, LR, SHARDS, WIDTH, first_rows

shard = None  # in a server


class Shard:
    def __init__(self, work):
        self.bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(work.rows, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * len(work.ids),
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            learning_rate=LR,
            eps=EPSILON,
            pooling_mode=tbe.PoolingMode.SUM,
            device="cpu",
        )
        first = torch.from_numpy(first_rows(np.arange(work.rows)))
        for weights in self.bags.split_embedding_weights():
            weights.copy_(first)
        # The bags' lengths never change, so they need not travel.
        self.offsets = torch.from_numpy(np.cumsum([0, *np.repeat(work.lengths, work.batch)]))
        self.pooled = None


def forward(ids):
    shard.pooled = shard.bags(ids, shard.offsets)
    return shard.pooled.detach()


def backward(gradient):
    pooled, shard.pooled = shard.pooled, None
    pooled.backward(gradient)


def serve(data, index, path):
    global shard
    work = Bags.load(data)
    shard = Shard(work.select(work.placement()[index]))
    join(f"ps{index}", index + 1, path)
    signal.pause()


def measure(data, path):
    """The ids and the gradient are split beforehand, and the sums stay in the servers' order."""
    for index in range(SHARDS):
        jobs.start_helper(f"{__name__}:serve", {"data": data, "index": index, "path": path})
    work = Bags.load(data)
    join("worker", 0, path)
    parts = [work.select(tables) for tables in work.placement()]
    ids = [[(torch.from_numpy(part.flat_ids(k)),) for part in parts] for k in range(BATCHES)]
    gradients = [(torch.from_numpy(part.flat_gradient()),) for part in parts]

    def step(k):
        pooled = torch.cat(call_all(forward, enumerate(ids[k])), 1)
        call_all(backward, enumerate(gradients))
        return pooled

    error = BagReference(work.select(np.concatenate(work.placement()))).check(step)
    sample = timing.time_passes(step, work.seconds) | {"error": error}
    return {f"PyTorch RPC, {path}": {work.name: sample}}
