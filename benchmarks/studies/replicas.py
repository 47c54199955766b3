"""What backups cost a step, and how soon one takes over. W's table with its state is 1 GB."""

import os
import signal
import statistics
import time

import numpy as np

import ps
from benchmarks import ours, timing
from benchmarks.findings import finding
from benchmarks.reference import WrongAnswerError
from benchmarks.studies import probes
from benchmarks.workload import Workload

ROUNDS = 7
_LEVEL_SECONDS = 120
_STEP_ROUNDS = 3


def failover(quick, transport):
    work, findings = Workload.generate(quick), []
    options = {"transport": transport, "durability": "log", "replicas": 2}
    with ours.filled_cluster(work, 1, **options) as (_, client):
        name = f"a shard of {probes.total(client, 'bytes') / 1e9:.2f} GB"

        def kill(primary):
            os.kill(primary["pid"], signal.SIGKILL)
            return lambda: None

        def freeze(primary):
            os.kill(primary["pid"], signal.SIGSTOP)
            return lambda: os.kill(primary["pid"], signal.SIGCONT)

        for fault, strike, median, worst in ("Kill", kill, 0.5, 1), ("Freeze", freeze, 3, 3):
            pauses, repairs = time_failovers(client, work, strike, 1 if quick else ROUNDS)
            findings += pause_findings(
                f"{fault} to the next acknowledged push, {name}", pauses, median, worst
            )
            findings.append(
                finding(
                    f"{fault}: until the copy is level again, median",
                    statistics.median(repairs),
                    "s",
                )
            )
    return {"findings": findings}


def time_failovers(client, work, strike, rounds):
    """Returns the pauses, and the times until two copies are level again while pushes go on.

    `strike` gets the primary's status, and returns what undoes the fault.
    """
    step, pauses, repairs = timing.sparse_step(ours.System(client), work), [], []
    untouched = np.setdiff1d(work.ids[1], work.ids[0])
    for number in range(rounds):
        # The faults fall at different points of the copies' timers and of their compactions.
        timing.step_times(step, work.seconds * (1 + number) / rounds)
        expected, before = client.pull("table", untouched), client.status()["shards"][0]
        start = time.perf_counter()
        undo = strike(before["replicas"][0])
        try:
            client.push({"table": ps.GradientSlice(work.ids[0], work.gradient)})
            pauses.append(time.perf_counter() - start)
        finally:
            undo()
        if not np.array_equal(client.pull("table", untouched), expected):
            raise WrongAnswerError("the new primary has other rows")
        while (after := client.status()["shards"][0])["short"]:
            if time.perf_counter() - start > _LEVEL_SECONDS:
                raise WrongAnswerError(f"the shard stays short of a copy: {after['replicas']}")
            timing.step_times(step, 0, warm_up=0)
        repairs.append(time.perf_counter() - start)
        if after["failovers"] != before["failovers"] + 1:
            raise WrongAnswerError("the fault did not cause exactly one failover")
    return pauses, repairs


def pause_findings(name, pauses, median, worst):
    return [
        finding(f"{name}, median", statistics.median(pauses), "s", at_most=median),
        finding(f"{name}, longest", max(pauses), "s", at_most=worst),
    ]


def replicas(quick, transport):
    """Launches with one and two copies take turns, and each figure is the median of its rounds."""
    findings = []
    for name, measure in ("W", _sparse), ("M", _bags):
        for durability in "log", "checkpoint":
            options = {"transport": transport, "durability": durability}
            rounds = [
                [measure(quick, replicas=copies, **options) for copies in (1, 2)]
                for _ in range(1 if quick else _STEP_ROUNDS)
            ]
            one, two = np.median(rounds, axis=0)
            label = f'{name}, `"{durability}"`'
            for place, what in enumerate(("median step", "mean step", "primaries' CPU per step")):
                findings += [
                    finding(f"{label}: {what}, 1 copy", one[place], "ms"),
                    finding(f"{label}: {what}, 2 copies", two[place], "ms"),
                    finding(
                        f"{label}: {what}, ratio",
                        two[place] / one[place],
                        "x",
                        at_most=2.2 if place < 2 else None,
                    ),
                ]
    return {"findings": findings}


def _sparse(quick, **options):
    work = Workload.generate(quick)
    with ours.filled_cluster(work, **options) as (_, client):
        return _time(client, timing.sparse_step(ours.System(client), work), work, options)


def _bags(quick, **options):
    import torch

    from benchmarks import bag_workload, our_bags

    torch.set_num_threads(1)
    work = bag_workload.Bags.generate("M", quick)
    with our_bags.filled_cluster(work, **options) as (_, client):
        step = our_bags.bag_step(client, work, "worker")
        return _time(client, lambda k: step(k % bag_workload.BATCHES), work, options)


def _time(client, step, work, options):
    timing.step_times(step, 0)
    if options["durability"] == "log":
        ours.warm_log(client, lambda: timing.step_times(step, 0), work.seconds)
    primaries = probes.pids(client)
    before = probes.cpu_seconds(primaries)
    times = timing.step_times(step, 2 * work.seconds, warm_up=0)
    cpu = 1e3 * (probes.cpu_seconds(primaries) - before) / len(times)
    if any(shard["short"] or shard["failovers"] for shard in client.status()["shards"]):
        raise WrongAnswerError("a copy was lost during the measurement")
    return np.median(times), times.mean(), cpu
