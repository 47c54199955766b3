"""Models that exist twice, on our modules and on PyTorch's."""

import copy

import numpy as np
import torch
from torch import nn

import ps.torch

ROWS = 60


class DeepFM(nn.Module):
    """Three single-valued fields and one bag."""

    def __init__(self, dim=8):
        super().__init__()
        self.wide = nn.Embedding(ROWS, 1)
        self.deep = nn.Embedding(ROWS, dim)
        self.tags = nn.EmbeddingBag(ROWS, dim, mode="mean")
        self.bias = nn.Parameter(torch.zeros(()))
        self.mlp = nn.Sequential(nn.Linear(4 * dim, 16), nn.Tanh(), nn.Linear(16, 1))
        for table in (self.wide, self.deep, self.tags):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids, tags):
        fields = torch.cat([self.deep(ids), self.tags(tags).unsqueeze(1)], 1)
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        return self.bias + self.wide(ids).sum((1, 2)) + pairs + self.mlp(fields.flatten(1))[:, 0]


class Normed(DeepFM):
    """It has buffers, so that the shards cannot hold all of it."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))  # FSDP takes no scalar.
        self.mlp.insert(1, nn.BatchNorm1d(16))


def scores(model, step=99, size=32):
    with torch.no_grad():
        found = model.eval()(*batch(step, size)[:2])
    model.train()
    return found


def on_servers(twin):
    """A copy of the model with each table replaced by ours, under the attribute's name."""
    model = copy.deepcopy(twin)
    for name, child in twin.named_children():
        if isinstance(child, nn.Embedding | nn.EmbeddingBag):
            kind = getattr(ps.torch, type(child).__name__)
            setattr(model, name, kind.from_pretrained(name, child, freeze=False))
    return model


def batch(step, size=32):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(ROWS, (size, 3), generator=generator)
    tags = torch.randint(ROWS, (size, 2), generator=generator)
    noise = torch.rand(size, generator=generator) < 0.2
    return ids, tags, ((ids[:, 0] % 2 == ids[:, 1] % 2) ^ noise).float()


def loss_of(model, ids, tags, labels):
    return nn.functional.binary_cross_entropy_with_logits(model(ids, tags), labels)


def train(model, optimizer, steps, *, scheduler=None):
    losses = []
    for step in range(steps):
        loss = loss_of(model, *batch(step))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        losses.append(loss.item())
    return losses


def assert_same(client, model, twin, atol=1e-5):
    ours = dict(model.named_parameters())
    for name, expected in twin.named_parameters():
        if name in ours:
            actual = ours[name].numpy(force=True)
        else:
            actual = client.pull(name.removesuffix(".weight"), np.arange(len(expected)))
        expected = expected.numpy(force=True)
        np.testing.assert_allclose(actual, expected, atol=atol, rtol=0, err_msg=name)


def rows_of(client, name):
    return client.status()["parameters"][name]["rows"]


def requests(client):
    """What each shard has served: (pulls, pushes)."""
    return np.array([(s["pulls"], s["pushes"]) for s in client.status()["shards"]])
