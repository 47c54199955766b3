"""What the log, recovery and checkpoints cost. W's table with its state is 1 GB."""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import ps
from benchmarks import timing
from benchmarks.findings import finding
from benchmarks.ours import System, filled_cluster
from benchmarks.reference import WrongAnswerError
from benchmarks.studies import probes
from benchmarks.workload import SHARDS, Workload


def durability(quick, transport):
    work, findings, means = Workload.generate(quick), [], {}
    for level in ("checkpoint", "log", "fsync"):
        with filled_cluster(work, transport=transport, durability=level) as (_, client):
            step = timing.sparse_step(System(client), work)
            times = timing.step_times(step, 0.5 if quick else 60)
        means[level] = times.mean()  # unlike the median, it counts the steps that compaction slows
        findings += [
            finding(f'`"{level}"`: mean step', means[level], "ms"),
            finding(f'`"{level}"`: mean of the first 250', times[:250].mean(), "ms"),
            finding(f'`"{level}"`: median step', np.median(times), "ms"),
            finding(f'`"{level}"`: longest step', times.max(), "ms"),
        ]
    for level, target in (("log", 1.5), ("fsync", None)):
        ratio = means[level] / means["checkpoint"]
        findings.append(
            finding(f'Mean of `"{level}"` over `"checkpoint"`', ratio, "x", at_most=target)
        )
    return {"findings": findings}


def recovery(quick, transport):
    """The kills fall after different lengths of training, as the log's length varies."""
    work, times = Workload.generate(quick), []
    with filled_cluster(work, 1, transport=transport, durability="log") as (_, client):
        step, size = timing.sparse_step(System(client), work), probes.total(client, "bytes")
        for stretch in [1] if quick else [1, 2, 4]:
            timing.step_times(step, stretch * work.seconds)
            untouched = np.setdiff1d(work.ids[1], work.ids[0])
            expected = client.pull("table", untouched)
            os.kill(probes.pids(client)[0], signal.SIGKILL)
            start = time.perf_counter()
            client.push({"table": ps.GradientSlice(work.ids[0], work.gradient)})
            times.append(time.perf_counter() - start)
            _expect(client, untouched, expected)
    name = f"Kill to the next acknowledged push, a shard of {size / 1e9:.2f} GB"
    findings = [
        finding(f"{name}, median", statistics.median(times), "s", at_most=5),
        finding(f"{name}, longest", max(times), "s", at_most=5),
    ]
    return {"findings": findings, "rounds": times}


def checkpoint(quick, transport):
    work = Workload.generate(quick)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "saved")
        with filled_cluster(work, transport=transport) as (_, client):
            timing.step_times(timing.sparse_step(System(client), work), 0)
            shards, expected = probes.pids(client), client.pull("table", work.ids[0])
            probes.reset_peak(shards)
            resident, start = probes.resident(shards), time.perf_counter()
            client.save(str(path))
            saving, saving_peak = time.perf_counter() - start, probes.peak(shards)
        megabytes = sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) / 1e6
        start = time.perf_counter()
        with ps.launch(SHARDS, durability="checkpoint", restore=path) as cluster:
            ready = time.perf_counter()
            with ps.connect(cluster.address, transport=transport) as client:
                # A shard's uptime begins just before it restores, and so leaves out Ray's start.
                restoring = max(shard["uptime_seconds"] for shard in client.status()["shards"])
                restoring_peak = probes.peak(probes.pids(client))
                _expect(client, work.ids[0], expected)
                touching = _first_touch(megabytes)  # before the shards free warm pages
    findings = [
        finding("Checkpoint of 2 shards", megabytes, "MB"),
        finding("Saving", megabytes / saving, "MB/s", at_least=500),
        finding("Restoring", megabytes / restoring, "MB/s", at_least=500),
        finding("Merely touching as much fresh memory", touching, "MB/s"),
        finding("The whole launch with `restore=`", ready - start, "s"),
        finding("Extra memory to save", 100 * (saving_peak / resident - 1), "%", at_most=15),
        finding("Extra memory to restore", 100 * (restoring_peak / resident - 1), "%", at_most=15),
    ]
    return {"findings": findings}


def _first_touch(megabytes):
    """The bound on restoring, which is low in a virtual machine whose host lends pages lazily."""
    memory, start = np.empty(int(megabytes * 1e6), np.uint8), time.perf_counter()
    memory[::4096] = 1
    return megabytes / (time.perf_counter() - start)


def _expect(client, ids, rows):
    if not np.array_equal(client.pull("table", ids), rows):
        raise WrongAnswerError("the rows did not come back as they were")
