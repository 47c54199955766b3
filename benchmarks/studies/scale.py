"""How time grows with rows, ids and workers."""

import multiprocessing
import statistics
import time

import numpy as np

import ps
from benchmarks import timing
from benchmarks.findings import finding
from benchmarks.ours import System, fill_table, filled_cluster
from benchmarks.studies import probes
from benchmarks.workload import IDS, ROWS, SHARDS, Workload

_ROUNDS = 3
_MANY_SHARDS, _MANY_WORKERS = 64, 256


def growth(quick, transport):
    base = Workload.generate(quick, width=16)
    more_ids = Workload.generate(quick, width=16, ids=10 * IDS)
    more_rows = Workload.generate(quick, width=16, rows=10 * ROWS)
    with filled_cluster(base, transport=transport) as (_, client):
        fill_table(client, "large", np.arange(more_rows.rows), 16)
        cases = [("table", base), ("large", more_rows), ("table", more_ids)]
        steps = [timing.sparse_step(System(client, name), work) for name, work in cases]
        rounds = [[timing.median_time(s, base.seconds / 2) for s in steps] for _ in range(_ROUNDS)]
    plain, rows, ids = np.median(rounds, 0)
    findings = [
        finding(
            f"A step of {len(base.gradient):,} ids on {base.rows:,} rows of width 16", plain, "ms"
        ),
        finding(f"On {more_rows.rows:,} rows", rows / plain, "x", at_most=1.5),
        finding(f"With {len(more_ids.gradient):,} ids", ids / plain, "x", at_most=11),
    ]
    return {"findings": findings, "rounds": rounds}


def launch(quick, transport):
    times = []
    for _ in range(2 if quick else 1 + _ROUNDS):  # the first warms the caches
        start = time.perf_counter()
        with ps.launch(SHARDS):
            times.append(time.perf_counter() - start)
    warm = statistics.median(times[1:])
    return {"findings": [finding("`ps.launch(shards=2)`", warm, "s", at_most=6)], "rounds": times}


def workers(quick, transport):
    work = Workload.generate(quick)
    with (
        filled_cluster(work) as (cluster, client),
        Workers(cluster.address, quick, transport) as pool,
    ):
        pool.run(client, 8, work.seconds)  # to warm up
        rounds = [[pool.run(client, n, 2 * work.seconds) for n in (2, 8)] for _ in range(_ROUNDS)]
        small = pool.run(client, 2, work.seconds, small=True)
    two, eight = (
        {key: statistics.median(run[key] for run in runs) for key in small}
        for runs in zip(*rounds, strict=True)
    )
    findings = [
        finding("Steps of W in all, 2 workers", two["rate"], "per s"),
        finding("Steps of W in all, 8 workers", eight["rate"], "per s"),
        finding("8 workers over 2", eight["rate"] / two["rate"], "x", at_least=1),
        finding("CPU time per step, worker", 1e3 * two["worker"], "ms"),
        finding("CPU time per step, each shard", 1e3 * two["shards"] / SHARDS, "ms"),
        finding("Sent per step, worker", two["bytes_in"] / 1e6, "MB"),
        finding("Received per step, worker", two["bytes_out"] / 1e6, "MB"),
        finding("Received per step, each shard", two["bytes_in"] / 1e6 / SHARDS, "MB"),
        finding("Sent per step, each shard", two["bytes_out"] / 1e6 / SHARDS, "MB"),
    ]
    return {"findings": findings + _estimate(two, small), "rounds": rounds, "small": small}


def syncs(quick, transport):
    work, findings = Workload.generate(quick), []
    with (
        filled_cluster(work, durability="fsync") as (cluster, client),
        Workers(cluster.address, quick, transport) as pool,
    ):
        for name, small in (("W", False), ("the small step", True)):
            pool.run(client, 8, work.seconds, small)  # This warms up.
            before = [probes.total(client, field) for field in ("log_syncs", "pushes")]
            rates = [pool.run(client, 8, work.seconds, small)["rate"] for _ in range(_ROUNDS)]
            after = [probes.total(client, field) for field in ("log_syncs", "pushes")]
            synced, pushed = np.subtract(after, before)
            findings += [
                finding(f"Steps of {name} in all, 8 workers", statistics.median(rates), "per s"),
                finding(f"Syncs for each push of {name}", synced / pushed, "x", at_most=1),
            ]
    return {"findings": findings}


def _estimate(large, small):
    """A line through the two measured steps gives a cost per byte and one per shard called.

    It assumes a core per process, an even spread, no model to compute and a network that keeps up.
    """

    def cpu_per_step(side):
        per_byte = max(large[side] - small[side], 0) / (large["bytes_in"] - small["bytes_in"])
        per_shard = max(small[side] - per_byte * small["bytes_in"], 0) / SHARDS
        return _MANY_SHARDS * per_shard + per_byte * large["bytes_in"]

    worker, shard = cpu_per_step("worker"), cpu_per_step("shards") / _MANY_SHARDS
    rate = min(_MANY_WORKERS / worker, 1 / shard)
    label = f"Estimate, not measured, for {_MANY_SHARDS} shards and {_MANY_WORKERS} workers:"
    return [
        finding(f"{label} CPU time per step, worker", 1e3 * worker, "ms"),
        finding(f"{label} CPU time per step, each shard", 1e3 * shard, "ms"),
        finding(f"{label} steps of W in all", rate, "per s"),
        finding(
            f"{label} traffic into each shard",
            8e-9 * rate * large["bytes_in"] / _MANY_SHARDS,
            "Gbit/s",
        ),
    ]


class Workers:
    """Eight worker processes that wait for orders."""

    def __init__(self, address, quick, transport):
        spawn = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(8):
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_work, args=(theirs, address, rank, quick, transport))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()

    def run(self, client, count, seconds, small=False):
        """Steps per second, and the rest per step."""
        shards = probes.pids(client)

        def counters():
            traffic = {name: probes.total(client, name) for name in ("bytes_in", "bytes_out")}
            return traffic | {"shards": probes.cpu_seconds(shards)}

        before, start = counters(), time.monotonic()
        for pipe in self._pipes[:count]:
            pipe.send((small, start + seconds))
        steps, cpu = np.sum([pipe.recv() for pipe in self._pipes[:count]], 0)
        rate = steps / (time.monotonic() - start)
        costs = {name: (value - before[name]) / steps for name, value in counters().items()}
        return costs | {"rate": rate, "worker": cpu / steps}


def _work(pipe, address, rank, quick, transport):
    work = Workload.generate(quick)
    with ps.connect(address, transport=transport) as client:
        kinds = [timing.sparse_step(System(client), each) for each in (work, work.small())]
        while True:
            small, end = pipe.recv()
            steps, start = 0, time.process_time()
            while steps == 0 or time.monotonic() < end:
                kinds[small]((8 * rank + steps) % len(work.ids))
                steps += 1
            pipe.send((steps, time.process_time() - start))
