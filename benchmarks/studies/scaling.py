"""The longest pause that a worker sees while the cluster is scaled under it."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ps
from benchmarks.findings import finding
from benchmarks.ours import fill_table
from benchmarks.reference import WrongAnswerError
from benchmarks.workload import BATCHES, SHARDS, WIDTH, Workload, first_rows

_ROWS = (2_000_000, 8_000_000)  # With Adagrad's state, half of these is 0.55 GB and 2.2 GB.
_SHRINK = 100  # A quick run is this many times smaller.
_AFTERWARDS = 2.0  # The worker is watched for so many seconds more, as shards compact their logs.
_TARGET = 0.5


def scaling(quick, transport, sizes=_ROWS, durability="log"):
    """The worker pushes flat out: W's skewed batches, and then ids that are uniformly random."""
    findings = []
    for rows in [sizes[0] // _SHRINK] if quick else sizes:
        work = Workload.generate(quick, rows=rows)
        random, count = np.random.default_rng(0), len(work.gradient)
        # No push names the last rows, so they show whether the moves have kept what they carried.
        pushed, kept = rows - rows // 100, np.arange(rows - rows // 100, rows)
        draws = {
            "skewed ids": lambda k, work=work, pushed=pushed: work.ids[k % BATCHES] % pushed,
            "uniform ids": lambda _, r=random, n=count, pushed=pushed: r.integers(pushed, size=n),
        }
        with (
            ps.launch(SHARDS, durability=durability) as cluster,
            ps.connect(cluster.address, transport=transport, timeout=300) as worker,
            ps.connect(cluster.address, timeout=300) as operator,
        ):
            fill_table(worker, "table", np.arange(rows), WIDTH)
            for label, draw in draws.items():
                for shards in (2 * SHARDS, SHARDS):
                    findings += _scale(worker, operator, shards, label, draw, work)
            if not np.array_equal(worker.pull("table", kept), first_rows(kept)):
                raise WrongAnswerError("the rows did not come back as they were")
    return {"findings": findings}


def _scale(worker, operator, shards, label, draw, work):
    def push_while(going_on):
        times = []
        while going_on() or not times:
            gradient = ps.GradientSlice(draw(len(times)), work.gradient)
            start = time.perf_counter()
            worker.push({"table": gradient})
            times.append(time.perf_counter() - start)
        return times

    def push_for(seconds):
        end = time.perf_counter() + seconds
        return push_while(lambda: time.perf_counter() < end)

    calm, before = push_for(work.seconds), operator.status()["shards"]
    with ThreadPoolExecutor(1) as background:
        start, moving = time.perf_counter(), background.submit(operator.scale, shards)
        during = push_while(lambda: not moving.done())
        seconds = time.perf_counter() - start
        moving.result()
    longest = max(during + push_for(min(_AFTERWARDS, work.seconds)))
    moved = sum(shard["bytes"] for shard in before) / 2e9  # Doubling or halving moves half.
    name = f"{len(before)} to {shards} shards, {moved:.2f} GB moved, {label}"
    return [
        finding(f"{name}: longest push", longest, "s", at_most=_TARGET),
        finding(f"{name}: longest push before it", max(calm), "s"),
        finding(f"{name}: time in all", seconds, "s"),
        finding(f"{name}: rate of pushes meanwhile", 100 * np.mean(calm) / np.mean(during), "%"),
    ]
