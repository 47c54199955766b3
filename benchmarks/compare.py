"""Runs the peers and Shardwell in interleaved rounds, and sets the medians against the targets."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import charts, jobs
from benchmarks.bag_workload import Bags
from benchmarks.findings import finding, number, publish, table
from benchmarks.peers import install
from benchmarks.workload import Workload

SYSTEMS, PARTS = ("shardwell", *install.PEERS), ("bags", "steps", "log", "kernels")
BAGS = {"M": "M: multi-hot bags", "H": "H: long histories"}
STEPS = ("W", "small", "dense", "26 tables")
KERNELS = ("adagrad", "rowwise", "ftrl", "adam", "dense adam")

_BAG_RUNS = [
    ("torch", "peers.torch_rpc_bags", {"path": "tcp"}),
    ("shardwell", "our_bags", {"durability": "checkpoint"}),
    ("torch", "peers.torchrec_bags", {}),
    ("torch", "peers.torch_rpc_bags", {"path": "shm"}),
    ("shardwell", "our_bags", {"durability": "log"}),
]
# One round, in order: the part, the system, the module and its arguments. Of those, "data" names
# the workload whose file it reads, by default W.
_RUNS = [
    *(
        ("bags", system, module, {"data": work, **arguments})
        for work in BAGS
        for system, module, arguments in _BAG_RUNS
    ),
    ("steps", "tf", "peers.tensorflow_ps", {}),
    ("steps", "mx", "peers.mxnet_kvstore", {"dense": False}),
    ("steps", "mx", "peers.mxnet_kvstore", {"dense": True}),
    ("steps", "torch", "peers.torch_rpc", {"path": "tcp"}),
    ("steps", "shardwell", "ours", {"durability": "checkpoint"}),
    ("steps", "torch", "peers.torch_rpc", {"path": "shm"}),
    ("log", "shardwell", "ours", {"durability": "log"}),
    ("kernels", "torch", "peers.torch_kernels", {}),
    ("kernels", "shardwell", "our_kernels", {}),
    ("kernels", "tf", "peers.tensorflow_kernels", {}),
]

_TORCH_TCP, _TORCH_SHM = "PyTorch RPC, tcp", "PyTorch RPC, shm"
_OVER_TCP = (_TORCH_TCP, "MXNet, tcp", "TensorFlow, tcp")
_BAGS_OVER_TCP = ("TorchRec", _TORCH_TCP)  # TorchRec's gloo uses TCP
_BAGS_ON_ONE_HOST = (*_BAGS_OVER_TCP, _TORCH_SHM)
_POOLED_SHM, _POOLED_TCP = "Shardwell, shm, pool=shards", "Shardwell, tcp, pool=shards"
# What is compared, on which work, our system, its rivals, and the least ratio to their fastest.
_TARGETS = [
    ("M on one host, pooled on the shards", "M", _POOLED_SHM, _BAGS_ON_ONE_HOST, 1.5),
    ("M over TCP, pooled on the shards", "M", _POOLED_TCP, _BAGS_OVER_TCP, 1.3),
    ("H on one host, pooled on the shards", "H", _POOLED_SHM, _BAGS_ON_ONE_HOST, 1.5),
    ("H over TCP, pooled on the shards", "H", _POOLED_TCP, _BAGS_OVER_TCP, 1.5),
    ("M on one host, default pooling", "M", "Shardwell, shm", _BAGS_ON_ONE_HOST, 1),
    ("M over TCP, default pooling", "M", "Shardwell, tcp", _BAGS_OVER_TCP, None),
    ("H on one host, default pooling", "H", "Shardwell, shm", _BAGS_ON_ONE_HOST, 1),
    ("H over TCP, default pooling", "H", "Shardwell, tcp", _BAGS_OVER_TCP, None),
    ("W over TCP", "W", "Shardwell, tcp", _OVER_TCP, 2.5),
    ("W on one host", "W", "Shardwell, shm", [_TORCH_SHM], 3),
    ("W over gRPC", "W", "Shardwell, grpc", [_TORCH_TCP], 1.2),
    ("Small step over TCP", "small", "Shardwell, tcp", (*_OVER_TCP, _TORCH_SHM), 3),
    ("Dense step over TCP", "dense", "Shardwell, tcp", _OVER_TCP, 1.3),
    ("Dense step on one host", "dense", "Shardwell, shm", (*_OVER_TCP, _TORCH_SHM), 1.3),
    ("Sparse Adagrad update", "adagrad", "Shardwell", ["FBGEMM"], 4),
    ("Row-wise Adagrad update", "rowwise", "Shardwell", ["FBGEMM"], 1),
    ("Ftrl update", "ftrl", "Shardwell", ["TensorFlow"], 5),
    ("Sparse Adam update", "adam", "Shardwell", ["PyTorch"], 5),
    ("Dense Adam update", "dense adam", "Shardwell", ["PyTorch"], 1),
]
_VARIANTS = {"log": 'with `durability="log"`', "whole push": "as a whole push, checks included"}
# The least ratio to the fastest rival, for the works and variants that have one.
_VARIANT_TARGETS = {("dense", "log"): 1.2}


def compare(folder, *, systems, parts, rounds, quick):
    runs = [run[1:] for run in _RUNS if run[0] in parts and run[1] in systems]
    pythons = {system: install.ensure(system) for system, _, _ in runs if system != "shardwell"}
    samples = {}  # by work, then by system: a {"ms", "error"} for each round
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        files = {work: str(Path(scratch, f"{work}.npz")) for work in ("W", *BAGS)}
        Workload.generate(quick).save(files["W"])
        for work in BAGS:
            Bags.generate(work, quick).save(files[work])
        for turn in range(1, rounds + 1):
            for system, module, arguments in runs:
                start, python = time.monotonic(), pythons.get(system, sys.executable)
                target = f"benchmarks.{module}:measure"
                work = arguments.get("data", "W")
                try:
                    results = jobs.run(target, arguments | {"data": files[work]}, python=python)
                except jobs.JobError as error:  # the other runs are still worth having
                    print(error, file=sys.stderr)
                    failures.append(f"{module} on {work} in round {turn}")
                else:
                    _collect(samples, results, f"round {turn}, {time.monotonic() - start:.0f} s")
    medians = {
        work: {system: statistics.median(s["ms"] for s in each) for system, each in row.items()}
        for work, row in samples.items()
    }
    result = {
        "findings": ratios(medians),
        "medians": medians,
        "rounds": samples,
        "failures": failures,
    }
    warning = f"**These runs failed: {', '.join(failures)}.**\n\n" if failures else ""
    publish(folder, "compare", result, quick, warning + _preface(samples, medians, rounds))
    panels = [
        {BAGS.get(work, work): medians[work] for work in row if work in medians}
        for row in (BAGS, STEPS[:3])
    ]
    charts.bars(folder / "compare.png", panels)
    if failures:
        raise jobs.JobError(", ".join(failures))


def ratios(medians):
    found = []
    for name, work, ours, rivals, target in _TARGETS:
        times = medians.get(work, {})
        if not (ran := [rival for rival in rivals if rival in times]):
            continue
        best = min(ran, key=times.get)
        against = f"against {best}" + ("" if len(ran) == len(rivals) else " (not all peers ran)")
        if ours in times:
            found.append(
                finding(f"{name}, {against}", times[best] / times[ours], "x", at_least=target)
            )
        for variant, label in _VARIANTS.items():
            if ms := times.get(f"{ours}, {variant}"):
                least = _VARIANT_TARGETS.get((work, variant))
                found.append(finding(f"{name}, {label}", times[best] / ms, "x", at_least=least))
    for work in BAGS:
        for system, ms in medians.get(work, {}).items():
            if logged := medians[work].get(f"{system}, log"):
                name = f"Time of {work} with the log over that with none ({system})"
                found.append(finding(name, logged / ms, "x", at_most=1.25))
    for system, ms in medians.get("26 tables", {}).items():
        name = f"Time of W in 26 tables over that in one ({system})"
        found.append(finding(name, ms / medians["W"][system], "x", at_most=1.3))
    return found


def _collect(samples, results, note):
    for system, works in results.items():
        for work, sample in works.items():
            samples.setdefault(work, {}).setdefault(system, []).append(sample)
        times = ", ".join(f"{work} {number(sample['ms'])}" for work, sample in works.items())
        print(f"[{note}] {system}: {times}", file=sys.stderr)


def _preface(samples, medians, rounds):
    def cell(work, system):
        if not (times := [sample["ms"] for sample in samples[work].get(system, [])]):
            return ""
        text = f"{number(medians[work][system])} ({number(min(times))} to {number(max(times))})"
        if means := [sample["mean"] for sample in samples[work][system] if "mean" in sample]:
            text += f", mean {number(statistics.mean(means))}"
        return text

    errors = [s.get("error", 0) for row in samples.values() for each in row.values() for s in each]
    text = (
        f"Milliseconds: the median of {rounds} rounds' medians, and their range. Every system shown"
        f" matched one float64 reference to within {max(errors, default=0):.1e}.\n\n"
    )
    for title, works in (
        ("Step through bags", BAGS),
        ("Step", STEPS),
        ("Update on one thread", KERNELS),
    ):
        if works := [work for work in works if work in samples]:
            systems = sorted({system for work in works for system in samples[work]})
            rows = [[system, *(cell(work, system) for work in works)] for system in systems]
            text += table([title, *works], rows) + "\n"
    return text
