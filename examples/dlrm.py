"""DLRM with 26 tables, an optimizer for each kind of parameter, and a rate schedule.

shardwell run --shards 2 --workers 2 --mode sync -- python examples/dlrm.py
"""

import torch
from torch import nn

import ps
import ps.torch

FEATURES, DIM, STEPS = [f"c{number}" for number in range(26)], 16, 150


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = ps.torch.EmbeddingBagCollection(
            ps.torch.EmbeddingBag(name, DIM, mode="sum") for name in FEATURES
        )
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + 27 * 26 // 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers, ids):
        dense = self.bottom(numbers)
        pooled = self.bags(ids, concat=True)  # one request per shard
        vectors = torch.cat([dense, pooled], 1).view(-1, 27, DIM)
        first, second = torch.tril_indices(27, 27, -1)
        dots = (vectors @ vectors.mT)[:, first, second]
        return self.top(torch.cat([dense, dots], 1)).squeeze(1)


def made_up_batch(size=256):
    numbers = torch.randn(size, 13)
    ids = {name: torch.randint(20, (size, 2)) * 10**15 for name in FEATURES}  # any int64 will do
    odds = numbers[:, 0] + 3 * (ids["c0"] % 3 == 0).sum(1) - 2
    return numbers, ids, torch.bernoulli(odds.sigmoid())


with ps.connect() as client:
    torch.manual_seed(client.rank)
    model = DLRM()
    optimizer = ps.torch.Optimizer(
        client, model, ps.Adam(lr=0.01), overrides={"bags": ps.Adagrad(lr=0.03, rowwise=True)}
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    coming = made_up_batch()
    for step in range(STEPS + 1):
        (numbers, ids, clicks), coming = coming, made_up_batch()
        model.bags.prefetch(coming[1], with_step=True)  # the next rows come back with this push
        loss = nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), clicks)
        optimizer.zero_grad()
        loss.backward()
        ps.torch.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
