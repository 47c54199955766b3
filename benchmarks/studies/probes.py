"""Readings of a cluster's shards, taken from the operating system."""

import re
from pathlib import Path

import psutil


def pids(client):
    return [shard["pid"] for shard in client.status()["shards"]]


def total(client, field):
    return sum(shard[field] for shard in client.status()["shards"])


def cpu_seconds(processes):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in processes)


def resident(processes):
    return _memory(processes, "VmRSS")


def peak(processes):
    """The most that was resident since `reset_peak`."""
    return _memory(processes, "VmHWM")


def reset_peak(processes):
    for pid in processes:
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def _memory(processes, field):
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in processes)
    return sum(1024 * int(re.search(rf"{field}:\s*(\d+)", text)[1]) for text in texts)
