"""Starts the ranks of a job that has several, and lets them agree."""

import datetime
import os

import torch
import torch.distributed as dist

from benchmarks import jobs

_PATIENCE = datetime.timedelta(minutes=3)


def start_others(target, arguments, ranks):
    """The caller is rank 0. Each of the others runs `target` with its `rank` added."""
    for rank in range(1, ranks):
        jobs.start_helper(target, {**arguments, "rank": rank})


def join(rank, ranks):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="29613")
    dist.init_process_group("gloo", rank=rank, world_size=ranks, timeout=_PATIENCE)


def gather(value):
    """Every rank's number or list of numbers, in order of rank."""
    mine = torch.tensor(value, dtype=torch.float64)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    return torch.stack(everyone).numpy()


def most(value):
    return float(gather(value).max())
