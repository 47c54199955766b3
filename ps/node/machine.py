"""A shard's share of the machine that it runs on."""

import contextlib
import os
from pathlib import Path

import psutil

_MEMORY_SHARE = 0.8  # the rest is for buffers, Ray, and workers on the same machine
_MOST_THREADS = 8  # beyond this, memory bandwidth is the limit


def memory_limit(neighbours: int) -> int:
    total = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return int(total * _MEMORY_SHARE / neighbours)


def spare_threads(neighbours: int) -> int:
    """One share of the cores is left for the workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, quota // period)
    return min(max((cores or 1) // (neighbours + 1), 1), _MOST_THREADS)


def own_core(place: int | None, neighbours: int) -> int | None:
    """The core on which to serve, where no core is spare.

    Woken at the same moment by one worker, shards otherwise often queue up on a single core.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[place % len(cores)] if place is not None and 1 < len(cores) <= neighbours else None


def serve_on(core: int) -> None:
    """Pin the calling thread, and keep its waking from displacing what runs on that core.

    That may be the worker that woke it, which has yet to send its requests to the other shards.
    """
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, {core})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def usage() -> dict[str, float]:
    process = psutil.Process()
    times = process.cpu_times()
    return {"resident_bytes": process.memory_info().rss, "cpu_seconds": times.user + times.system}
