"""Trains the model in each system in interleaved rounds, and reports examples per second."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import jobs
from benchmarks.bag_workload import Bags
from benchmarks.findings import finding, number, publish, table
from benchmarks.peers import install

TOLERANCE = 1e-4  # of a loss
_PEER = "TorchRec, 2 ranks"
_ONE, _TWO = "Shardwell, 1 worker with 2 threads", "Shardwell, 2 synchronous workers"
# One round, in order: the label, the system, and its arguments.
_RUNS = [
    (_ONE, "shardwell", {"workers": 1, "durability": "checkpoint"}),
    (_TWO, "shardwell", {"workers": 2, "durability": "checkpoint"}),
    (_PEER, "torch", {}),
    (f"{_ONE}, log", "shardwell", {"workers": 1, "durability": "log"}),
    (f"{_TWO}, log", "shardwell", {"workers": 2, "durability": "log"}),
]


def compare(folder, *, systems, rounds, quick, transport):
    if not (runs := [run for run in _RUNS if run[1] in systems]):
        raise jobs.JobError("it runs only in the systems shardwell and torch")
    python = install.ensure("torch") if "torch" in systems else None
    work, samples = Bags.generate("M", quick), {}
    with tempfile.TemporaryDirectory() as scratch:
        data = str(Path(scratch, "workload.npz"))
        # This is the order in which TorchRec gives the sums, so that it need not rearrange them.
        work.select(np.concatenate(work.placement())).save(data)
        for turn in range(1, rounds + 1):
            for label, system, arguments in runs:
                if system == "torch":
                    target = "benchmarks.dlrm.in_torchrec:measure"
                    sample = jobs.run(target, {"data": data}, python=python)
                else:
                    target = "benchmarks.dlrm.in_shardwell:measure"
                    sample = jobs.run(target, {"data": data, "transport": transport, **arguments})
                samples.setdefault(label, []).append(sample)
                print(f"[round {turn}] {label}: {number(sample['mean'])} ms", file=sys.stderr)
                error = check_losses(samples)
    # Unlike the median step, the mean counts the steps that compaction slows.
    rates = {k: [1e3 * work.batch / s["mean"] for s in each] for k, each in samples.items()}
    medians = {label: statistics.median(each) for label, each in rates.items()}
    findings = [
        finding(f"{label}, against TorchRec", rate / medians[_PEER], "x")
        for label, rate in medians.items()
        if label != _PEER and _PEER in medians
    ]
    result = {"findings": findings, "examples_per_second": medians, "rounds": samples}
    preface = (
        f"A batch of {work.batch:,}; Shardwell over {transport}, pooling on the shards. The median"
        f" of {rounds} rounds, and their range. The first losses of all runs agree to within"
        f" {error:.1e}.\n\n{_table(samples, rates)}\n"
    )
    publish(folder, "dlrm", result, quick, preface)


def check_losses(samples):
    """The widest gap between any two runs' losses at one step."""
    gap = np.ptp([sample["losses"] for each in samples.values() for sample in each], axis=0).max()
    if not gap <= TOLERANCE:
        losses = "".join(f"\n{label}: {each[-1]['losses']}" for label, each in samples.items())
        raise jobs.JobError(f"the losses differ by {gap:.3g}, more than {TOLERANCE:.3g}:{losses}")
    return float(gap)


def _table(samples, rates):
    rows = [
        [
            label,
            f"{number(statistics.median(each))} ({number(min(each))} to {number(max(each))})",
            *(number(statistics.median(s[key] for s in samples[label])) for key in ("mean", "ms")),
        ]
        for label, each in sorted(rates.items())
    ]
    return table(["System", "Examples per second", "Mean step, ms", "Median step, ms"], rows)
