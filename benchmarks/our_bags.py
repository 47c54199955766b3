"""Shardwell on the workloads of embedding bags, through `ps.torch`."""

import contextlib
import itertools

import numpy as np
import torch

import ps
import ps.torch
from benchmarks import timing
from benchmarks.bag_workload import BATCHES, Bags
from benchmarks.ours import ADAGRAD, fill_table, warm_log
from benchmarks.reference import BagReference
from benchmarks.workload import SHARDS, WIDTH

TRANSPORTS, POOLS = ("shm", "tcp"), ("worker", "shards")
# With the log a step is timed this many times as long, to take in the steps that compaction slows.
LOG_STRETCH = 2


@contextlib.contextmanager
def filled_cluster(work, *, transport="auto", durability="checkpoint", **options):
    """A cluster that holds the workload's tables, and a client of it."""
    with (
        ps.launch(SHARDS, durability=durability, **options) as cluster,
        ps.connect(cluster.address, transport=transport) as client,
    ):
        for name in work.tables:
            fill_table(client, name, np.arange(work.rows), WIDTH)
        yield cluster, client


def collection(work, pool):
    bags = [ps.torch.EmbeddingBag(name, WIDTH, mode="sum", pool=pool) for name in work.tables]
    return ps.torch.EmbeddingBagCollection(bags)


def features(work):
    return [
        dict(zip(work.tables, map(torch.from_numpy, batch), strict=True))
        for batch in zip(*work.ids, strict=True)
    ]


def bag_step(client, work, pool):
    """Like the peers' steps, it makes two trips and overlaps nothing."""
    bags, batches = collection(work, pool), features(work)
    optimizer = ps.torch.Optimizer(client, bags, ADAGRAD)
    gradient = torch.from_numpy(work.flat_gradient())

    def step(k):
        pooled = bags(batches[k], concat=True)
        pooled.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        return pooled.detach()

    return step


def label(transport, pool, durability):
    words = ["Shardwell", transport]
    if pool != "worker":
        words.append(f"pool={pool}")
    if durability == "log":
        words.append("log")
    return ", ".join(words)


def measure(data, durability):
    torch.set_num_threads(1)
    work = Bags.load(data)
    with contextlib.ExitStack() as stack:
        cluster, admin = stack.enter_context(filled_cluster(work, durability=durability))
        steps = {}
        for transport, pool in itertools.product(TRANSPORTS, POOLS):
            client = stack.enter_context(ps.connect(cluster.address, transport=transport))
            steps[label(transport, pool, durability)] = bag_step(client, work, pool)
        # All checks come first, as the reference cannot follow the timed steps.
        reference, seconds = BagReference(work), work.seconds
        errors = {system: reference.check(step) for system, step in steps.items()}
        if durability == "log":
            heaviest = steps[label("shm", "worker", durability)]  # it fills the log soonest
            warm_log(admin, lambda: [heaviest(k) for k in range(BATCHES)], seconds)
            seconds *= LOG_STRETCH
        return {
            system: {work.name: times | {"error": errors[system]}}
            for system, times in timing.time_in_turns(steps, seconds).items()
        }
