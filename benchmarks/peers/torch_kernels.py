"""FBGEMM's fused embedding updates and PyTorch's Adams, in one process on one thread."""

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks import timing
from benchmarks.workload import EPSILON, LR, WIDTH, Workload, first_rows


def _measure_module(rule, work, forward, optimizer=None):
    batches, gradient = list(torch.from_numpy(work.ids)), torch.from_numpy(work.gradient)
    rows = None

    def lookup(k):
        nonlocal rows
        rows = forward(batches[k])
        return rows.detach().numpy()

    def update(_):
        rows.backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return timing.measure_kernel(rule, work, lookup, update)


def _fbgemm(rule, work, first):
    kind = EmbOptimType.EXACT_ROWWISE_ADAGRAD if rule == "rowwise" else EmbOptimType.EXACT_ADAGRAD
    bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=kind,
        learning_rate=LR,
        eps=EPSILON,
        pooling_mode=tbe.PoolingMode.SUM,
        device="cpu",
    )
    bags.split_embedding_weights()[0].copy_(first)
    offsets = torch.arange(len(work.gradient) + 1)
    return _measure_module(rule, work, lambda ids: bags(ids, offsets))


def _sparse_adam(work, first):
    table = torch.nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True)
    return _measure_module("adam", work, table, torch.optim.SparseAdam([table.weight], lr=LR))


def _dense_adam(work):
    value = torch.zeros(len(work.dense))
    value.grad = torch.from_numpy(work.dense)
    return timing.measure_dense_kernel(
        work, value.numpy, torch.optim.Adam([value], lr=LR, fused=True).step
    )


def measure(data):
    torch.set_num_threads(1)
    work = Workload.load(data)
    first = torch.from_numpy(first_rows(np.arange(work.rows)))
    return {
        "FBGEMM": _fbgemm("adagrad", work, first) | _fbgemm("rowwise", work, first),
        "PyTorch": _sparse_adam(work, first) | _dense_adam(work),
    }
