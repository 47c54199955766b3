"""TorchRec: two ranks over gloo, each with half of the batch and half of the tables."""

import numpy as np
import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, comm_ops
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from benchmarks import ranks, timing
from benchmarks.bag_workload import BATCHES, Bags
from benchmarks.reference import BagReference
from benchmarks.workload import EPSILON, LR, SHARDS, WIDTH, first_rows

RANKS = SHARDS


def collection(work, lr=LR, epsilon=EPSILON):
    """Tables that have no memory yet, with Adagrad fused into their backward pass."""
    configs = [
        torchrec.EmbeddingBagConfig(
            name=name, embedding_dim=WIDTH, num_embeddings=work.rows, feature_names=[name]
        )
        for name in work.tables
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": lr, "eps": epsilon})
    return bags


def distribute(model, path, work, placement, first):
    """Shards the collection at `path` in `model`. `first(number)` gives a table's rows."""
    comm_ops.set_gradient_division(False)
    bags, sharder = model.get_submodule(path), EmbeddingBagCollectionSharder()
    places = {
        work.tables[table]: table_wise(rank=rank)
        for rank, tables in enumerate(placement)
        for table in tables
    }
    plan = construct_module_sharding_plan(
        bags, places, sharder=sharder, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({path: plan}), sharders=[sharder]
    )
    state = model.module.get_submodule(path).state_dict()
    for number, name in enumerate(work.tables):
        for shard in state[f"embedding_bags.{name}.weight"].local_shards():
            shard.tensor.copy_(torch.from_numpy(first(number)))
    return model


def features(work):
    lengths = torch.from_numpy(np.repeat(work.lengths, work.batch))
    return [
        torchrec.KeyedJaggedTensor(work.tables, torch.from_numpy(work.flat_ids(k)), lengths=lengths)
        for k in range(BATCHES)
    ]


def measure(data, rank=0):
    """The sums stay in the order in which TorchRec gives them."""
    if rank == 0:
        ranks.start_others(f"{__name__}:measure", {"data": data}, RANKS)
    torch.set_num_threads(1)
    ranks.join(rank, RANKS)
    work = Bags.load(data)
    ids = np.arange(work.rows)
    model = distribute(collection(work), "", work, work.placement(), lambda _: first_rows(ids))
    batches = features(work.share(rank, RANKS))
    names = model(batches[0]).wait().keys()
    ordered = work.select([work.tables.index(name) for name in names])
    gradient = torch.from_numpy(ordered.share(rank, RANKS).flat_gradient())

    def step(k):
        pooled = model(batches[k]).wait().values()
        pooled.backward(gradient)
        return pooled.detach()

    error = ranks.most(BagReference(ordered).check(step, rank, RANKS))
    sample = timing.time_passes(step, work.seconds, agree=ranks.most) | {"error": error}
    return {"TorchRec": {work.name: sample}}
