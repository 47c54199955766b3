"""The model in Shardwell: the shards pool the bags, and train the dense layers too."""

import numpy as np
import torch

import ps
import ps.torch
from benchmarks import ranks
from benchmarks.bag_workload import Bags
from benchmarks.dlrm.model import CORES, DLRM, EPSILON, LR, first_rows, keep_to_the_cores, train
from benchmarks.our_bags import collection, features
from benchmarks.ours import warm_log
from benchmarks.workload import SHARDS, WIDTH

_ADAGRAD = ps.Adagrad(lr=LR, epsilon=EPSILON)


def _look_up(bags, batch):
    sums = bags(batch, concat=True)
    return lambda: sums


def _fill(client, work):
    for number, name in enumerate(work.tables):
        client.create_table(name, WIDTH, optimizer=_ADAGRAD)
        client.assign(name, np.arange(work.rows), first_rows(work, number))


def run_worker(data, address, transport, workers, rank):
    torch.set_num_threads(CORES // workers)
    ranks.join(rank, workers)  # only to share the losses and the number of steps
    work = Bags.load(data)
    group = {"mode": "sync", "rank": rank, "workers": workers} if workers > 1 else {}
    with ps.connect(address, transport=transport, **group) as client:
        model = DLRM(collection(work, "shards"), _look_up, len(work.tables))
        optimizer = ps.torch.Optimizer(client, model, _ADAGRAD)
        return train(model, optimizer, work, features, rank, workers)


def measure(data, transport, workers, durability):
    keep_to_the_cores()
    work = Bags.load(data)
    with ps.launch(SHARDS, durability=durability) as cluster:
        with ps.connect(cluster.address) as admin:
            _fill(admin, work)
            if durability == "log":  # training would take a minute to write as much
                warm_log(admin, lambda: _fill(admin, work), work.seconds)
        job = {"data": data, "address": cluster.address, "transport": transport, "workers": workers}
        ranks.start_others(f"{__name__}:run_worker", job, workers)
        return run_worker(**job, rank=0)
