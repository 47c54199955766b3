"""The model in TorchRec: sharded tables, and dense layers under DDP with a fused Adagrad."""

import functools

import numpy as np
import torch

from benchmarks import ranks
from benchmarks.bag_workload import Bags
from benchmarks.dlrm.model import DLRM, EPSILON, LR, first_rows, keep_to_the_cores, train
from benchmarks.peers.torchrec_bags import RANKS, collection, distribute, features


def _look_up(bags, batch):
    pending = bags(batch)
    return lambda: pending.wait().values()


def measure(data, rank=0):
    if rank == 0:
        keep_to_the_cores()
        ranks.start_others(f"{__name__}:measure", {"data": data}, RANKS)
    torch.set_num_threads(1)
    ranks.join(rank, RANKS)
    work = Bags.load(data)
    # The tables get the sum of the ranks' gradients, not their mean. Scaling epsilon likewise gives
    # the same update, and spares TorchRec the division.
    local = DLRM(collection(work, LR, RANKS * EPSILON), _look_up, len(work.tables))
    # The tables come rank by rank, and stay so, as TorchRec gives the sums in that order.
    placement = np.split(range(len(work.tables)), np.cumsum([*map(len, work.placement())])[:-1])
    model = distribute(local, "bags", work, placement, functools.partial(first_rows, work))
    optimizer = torch.optim.Adagrad(local.dense_parameters(), lr=LR, eps=EPSILON, fused=True)
    return train(model, optimizer, work, features, rank, RANKS)
