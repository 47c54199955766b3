"""A shard's share of the machine that it runs on."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

import psutil

from ps.node import cgroups

_MEMORY_SHARE = 0.8  # The rest is for buffers, Ray, and workers on the same machine.
_MOST_THREADS = 8  # Beyond this, memory bandwidth is the limit.


def memory_pools() -> dict[str, int]:
    """Return the bytes that shards may take of this machine, and of each cgroup that limits them.

    Two processes have a key in common exactly if they compete for that memory. Host names cannot
    tell, because containers have their own. A cgroup's inode is the same in every namespace.
    """
    machine, total = socket.gethostname(), psutil.virtual_memory().total
    with contextlib.suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    machine = hashlib.sha256(machine.encode()).hexdigest()[:12]
    sizes = {machine: total}
    for group, size in cgroups.memory_limits().items():
        if size < total:
            with contextlib.suppress(OSError):
                sizes[f"{machine}/{group.stat().st_ino}"] = size
    return {pool: int(size * _MEMORY_SHARE) for pool, size in sizes.items()}


def spare_threads(neighbours: int) -> int:
    """Return the threads for each of a machine's `neighbours` shards.

    The cores are divided equally, with one share left for the workers.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (quota := cgroups.cpu_quota()) is not None:
        cores = min(cores or 1, int(quota))
    return min(max((cores or 1) // (neighbours + 1), 1), _MOST_THREADS)


def core_to_pin(place: int | None, neighbours: int) -> int | None:
    """Return the core for shard number `place` of a machine's `neighbours`, or None for any core.

    Shards that one worker wakes at the same moment often queue up on a single core. They are pinned
    only where there are no more cores than shards, because all of a pinned shard's requests share
    its one core. `python -m benchmarks pinning` measures the gain.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[place % len(cores)] if place is not None and 1 < len(cores) <= neighbours else None


def pin_thread(core: int) -> None:
    """Pin the calling thread, and keep its waking from displacing what runs on that core.

    That may be the worker that woke it, which has yet to send its requests to the other shards.
    """
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, {core})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def usage() -> dict[str, float]:
    """Return the memory and the CPU time that this process uses."""
    process = psutil.Process()
    times = process.cpu_times()
    return {"resident_bytes": process.memory_info().rss, "cpu_seconds": times.user + times.system}
