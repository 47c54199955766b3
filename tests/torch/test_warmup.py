"""A model's dense layers during the warm-up."""

import torch
from torch import nn

import ps.torch


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(2, 2), nn.Linear(2, 1)
        self.rows = ps.torch.Embedding("rows", 2)

    def forward(self, ids):
        return self.top(self.bottom(torch.ones(2, requires_grad=True)) + self.rows(ids)).sum()


def test_the_first_step_uses_the_layers_as_they_are_in_its_turn(cluster, client):
    with cluster.connect(mode="warmup", workers=2) as late:
        first, second, ids = Tower(), Tower(), torch.tensor([1])
        optimizers = [
            ps.torch.Optimizer(own, model, ps.Sgd(0.5))
            for own, model in ((client, first), (late, second))
        ]
        first(ids).backward()
        optimizers[0].step()
        with torch.no_grad():
            second(ids)
        assert not torch.equal(second.top.weight, first.top.weight)
        second(ids).backward()  # This would raise if autograd had seen `bottom` change.
        assert torch.equal(second.top.weight, first.top.weight)
        optimizers[1].step()
    assert client.status()["shards"][0]["staleness"]["max"] == 0
