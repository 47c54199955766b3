"""What both systems share: the dense layers, the first weights, the data and the training loop."""

import itertools
import os

import numpy as np
import torch
from torch import nn

from benchmarks import ranks, timing
from benchmarks.bag_workload import BATCHES
from benchmarks.workload import WIDTH

NUMBERS, BOTTOM, TOP = 13, (512, 256, WIDTH), (512, 256, 1)
# Adagrad's usual epsilon would let rounding decide the first move of a weight whose gradient is
# nearly zero, and then no two systems' losses would agree for long.
LR, EPSILON = 0.002, 1e-6
CORES, CHECKED_STEPS = 2, 6
_STRETCH = 2  # a step takes longer than one of M alone, so it is timed for longer


class DLRM(nn.Module):
    """`look_up(bags, features)` starts a lookup, and returns a function that gives its sums.

    That lets a system exchange the sums while the bottom layers run.
    """

    def __init__(self, bags, look_up, tables):
        super().__init__()
        self.bags, self._look_up = bags, look_up
        rows, columns = torch.triu_indices(tables + 1, tables + 1, 1)
        self._pairs = rows * (tables + 1) + columns
        torch.manual_seed(0)
        self.bottom = _layers(NUMBERS, *BOTTOM)
        self.top = _layers(WIDTH + len(self._pairs), *TOP)[:-1]

    def forward(self, numbers, features):
        sums = self._look_up(self.bags, features)
        bottom = self.bottom(numbers)
        vectors = torch.cat([bottom, sums()], 1).view(len(numbers), -1, WIDTH)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self._pairs)
        return self.top(torch.cat([bottom, dots], 1)).squeeze(1)

    def dense_parameters(self):
        return [*self.bottom.parameters(), *self.top.parameters()]


def _layers(*widths):
    pairs = ((nn.Linear(*each), nn.ReLU(inplace=True)) for each in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain.from_iterable(pairs))


def first_rows(work, table):
    """They are scaled so that the sums of long and of short bags are of like size."""
    rows = np.random.default_rng(table).random((work.rows, WIDTH), np.float32)
    return (rows - 0.5) * (0.5 / work.lengths[table] ** 0.5)


def keep_to_the_cores():
    """Processes that are started afterwards inherit the limit."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def _examples(work):
    """The numbers and the labels. A label depends on a number and on an id, so both are learnt."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal((BATCHES, work.batch, NUMBERS), np.float32)
    odds = numbers[..., 0] + 2 * (work.ids[0][..., 0] % 2) - 1
    labels = (odds > random.logistic(size=odds.shape)).astype(np.float32)
    return torch.from_numpy(numbers), torch.from_numpy(labels)


def train(model, optimizer, work, features, rank, workers):
    """The first steps' losses over the whole batch, and the time of a step. All ranks call it."""
    numbers, labels = (whole.chunk(workers, 1)[rank] for whole in _examples(work))
    batches = features(work.share(rank, workers))

    def step(k):
        logits = model(numbers[k], batches[k])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[k])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    # Each batch comes twice, so that a loss depends on the update of all the rows that it reads.
    losses = ranks.gather([step(k // 2) for k in range(CHECKED_STEPS)]).mean(0)
    sample = timing.time_passes(step, _STRETCH * work.seconds, agree=ranks.most)
    return sample | {"losses": losses.tolist()}
