"""What each place of pooling costs on H: bytes, the worker's memory, and time as bags grow."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import ps
from benchmarks import timing
from benchmarks.bag_workload import BATCHES, Bags
from benchmarks.findings import finding
from benchmarks.our_bags import POOLS, bag_step, filled_cluster
from benchmarks.studies import probes
from benchmarks.workload import WIDTH

_ROUNDS, _LONGER = 3, 10
# Large blocks go back to the system when they are freed, so only what is in use is resident.
_THRIFTY_ALLOCATOR = "glibc.malloc.mmap_threshold=131072"


def bags(quick, transport):
    torch.set_num_threads(1)
    work = Bags.generate("H", quick)
    with filled_cluster(work, transport=transport) as (cluster, client):
        findings = _traffic(client, work) + _memory(cluster.address, transport, work)
        growth, rounds = _growth(client, work, Bags.generate("H", quick, longer=_LONGER))
    return {"findings": findings + growth, "rounds": rounds}


def _count(work):
    return work.batch * sum(work.lengths)


def _traffic(client, work):
    def moved():
        return probes.total(client, "bytes_in") + probes.total(client, "bytes_out")

    def per_step(step):
        before = moved()
        for k in range(BATCHES):
            step(k)
        return (moved() - before) / BATCHES

    def row_per_id(k):
        for number, name in enumerate(work.tables):
            ids = work.ids[number][k].reshape(-1)
            gradient = np.repeat(work.gradient[:, number], work.lengths[number], 0)
            client.pull(name, ids)
            client.push({name: ps.GradientSlice(ids, gradient)})

    plain = per_step(row_per_id)
    pooled = {pool: per_step(bag_step(client, work, pool)) for pool in POOLS}
    return [
        finding("Moved in a step, a row per id through `pull` and `push`", plain / 1e6, "MB"),
        *(finding(f'Moved in a step, `pool="{p}"`', pooled[p] / 1e6, "MB") for p in POOLS),
        finding('`pool="shards"` over a row per id', pooled["shards"] / plain, "x", at_most=0.1),
    ]


def _memory(address, transport, work):
    random = np.random.default_rng(0)
    plain = work._replace(ids=[ids[:1] for ids in work.ids])
    # Each id comes ten times as often, in bags chosen at random, so the distinct ids are the same.
    repeated = [random.permutation(np.repeat(ids, _LONGER)) for ids in plain.ids]
    longer = work._replace(ids=[ids.reshape(1, work.batch, -1) for ids in repeated])
    distinct, findings = sum(len(np.unique(ids)) for ids in plain.ids), []
    os.environ["GLIBC_TUNABLES"] = _THRIFTY_ALLOCATOR  # only new processes read it
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for case in (plain, longer):
            label = f"{_count(case):,} ids, {distinct:,} distinct:"
            findings.append(finding(f"{label} ids x width x 4", _count(case) * WIDTH * 4e-6, "MB"))
            for pool in POOLS:
                extra = fresh.submit(_extra_peak, address, transport, case, pool).result()
                name = f'{label} the worker\'s extra peak memory, `pool="{pool}"`'
                findings.append(finding(name, extra / 1e6, "MB"))
    return findings


def _extra_peak(address, transport, work, pool):
    """It runs in a new process, so that the buffers which a client keeps between steps count."""
    torch.set_num_threads(1)
    me = [os.getpid()]
    with ps.connect(address, transport=transport) as client:
        bag_step(client, work.share(0, work.batch), pool)(0)  # one example, to load the kernels
        step = bag_step(client, work, pool)
        probes.reset_peak(me)
        before = probes.resident(me)
        for _ in range(3):
            step(0)
        return probes.peak(me) - before


def _growth(client, work, longer):
    steps = {pool: [bag_step(client, each, pool) for each in (work, longer)] for pool in POOLS}
    rounds = {pool: [] for pool in POOLS}
    for _ in range(_ROUNDS):
        for pool, pair in steps.items():
            rounds[pool].append([timing.time_passes(s, work.seconds / 2)["ms"] for s in pair])
    findings = []
    for pool in POOLS:
        plain, long = np.median(rounds[pool], 0)
        label = f'`pool="{pool}"`:'
        findings += [
            finding(f"{label} a step of {_count(work):,} ids", plain, "ms"),
            finding(f"{label} with {_count(longer):,} ids", long / plain, "x", at_most=11),
        ]
    return findings, rounds
