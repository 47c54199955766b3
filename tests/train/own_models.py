"""Modules as users would write them for `--model`, good and bad."""

import torch
from torch import nn

import ps.torch


class Towers(nn.Module):
    """It has a table for each of two columns, and buffers. It draws random numbers, and prints."""

    def __init__(self, setup):
        super().__init__()
        self.users, self.items = setup.table("users", 4), setup.table("items", 4)
        self.top = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, inputs):
        if not self.training:
            print("scoring")
        both = self.users(*inputs["user"]), self.items(*inputs["item"])
        return self.top(torch.cat(both, 1)).squeeze()


class Transposed(Towers):
    def forward(self, inputs):
        return super().forward(inputs)[None]


class ReturnsPair(Towers):
    def forward(self, inputs):
        return super().forward(inputs), None


class WrongColumn(Towers):
    def forward(self, inputs):
        return self.users(*inputs["customer"])


class Failing(Towers):
    def forward(self, inputs):
        return self.top(inputs.numeric[0, 5])


class NoArgument(nn.Module):
    def __init__(self):
        super().__init__()


class OwnTable(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.table = ps.torch.EmbeddingBag("own", 1)

    def forward(self, inputs):
        return self.table(*inputs["user"])


class PartOfTowers(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.users = setup.table("users", 4)

    def forward(self, inputs):
        return self.users(*inputs["user"]).sum(1)


class FixedWidth(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.embedding, self.top = setup.embedding(), nn.Linear(2 * setup.dim, 2)

    def forward(self, inputs):
        return self.top(self.embedding(inputs).flatten(1)).squeeze()


class Lazy(Towers):
    def __init__(self, setup):
        super().__init__(setup)
        self.top = nn.LazyLinear(1)
