"""Resident memory as tables grow."""

import contextlib
import time

import numpy as np

import ps
from benchmarks.findings import finding
from benchmarks.ours import ADAGRAD
from benchmarks.studies import probes
from benchmarks.workload import SHARDS, WIDTH

_BATCH = 20_000


@contextlib.contextmanager
def _new_ids(transport, width, **table_options):
    """Yields a client, its shards' pids, and a function that pushes to a batch of unseen ids."""
    random, gradient = np.random.default_rng(0), np.ones((_BATCH, width), np.float32)

    def push():
        ids = random.integers(-(2**63), 2**63, _BATCH)
        client.push({"table": ps.GradientSlice(ids, gradient)})

    with (
        ps.launch(SHARDS, durability="checkpoint") as cluster,
        ps.connect(cluster.address, transport=transport) as client,
    ):
        client.create_table("table", width, optimizer=ADAGRAD, **table_options)
        yield client, probes.pids(client), push


def memory(quick, transport):
    findings = []
    for width, rows in ((1, 20_000_000), (WIDTH, 4_000_000)):
        findings += _grow(transport, width, rows // 20 if quick else rows)
    return {"findings": findings}


def _grow(transport, width, rows):
    """Memory beyond that of the empty shards. The last half of the growth passes every phase."""
    stored = 2 * 4 * width  # weights and Adagrad's state
    with _new_ids(transport, width) as (client, shards, push):
        empty, resident, peaks, longest = probes.resident(shards), [], [], 0.0
        for count in range(_BATCH, rows + 1, _BATCH):
            probes.reset_peak(shards)
            start = time.perf_counter()
            push()
            if count > _BATCH:  # the first push also loads this process's kernels
                longest = max(longest, time.perf_counter() - start)
            if count >= rows // 2:
                resident.append((probes.resident(shards) - empty) / count)
                peaks.append((probes.peak(shards) - empty) / count)
        pause = max(shard["longest_growth_seconds"] for shard in client.status()["shards"])
    label, sizes = f"Width {width}:", f"from {rows // 2:,} to {rows:,} rows"
    return [
        finding(
            f"{label} resident per row, most {sizes}", max(resident), "B", at_most=1.1 * stored + 48
        ),
        finding(f"{label} resident per row, least", min(resident), "B"),
        finding(
            f"{label} peak while growing, over the most resident",
            max(peaks) / max(resident),
            "x",
            at_most=2,
        ),
        finding(f"{label} longest pause to grow", 1e3 * pause, "ms"),
        finding(f"{label} longest push", 1e3 * longest, "ms"),
    ]


def stream(quick, transport):
    cap = 50_000 if quick else 1_000_000
    lines = {}
    for label, limit, ids in ((f"max_rows={cap:,}", cap, 20 * cap), ("no cap", None, 3 * cap)):
        with _new_ids(transport, WIDTH, max_rows=limit) as (_, shards, push):
            lines[label] = points = [(0, probes.resident(shards) / 1e6)]
            for count in range(_BATCH, ids + 1, _BATCH):
                push()
                points.append((count / 1e6, probes.resident(shards) / 1e6))
    capped = [megabytes for _, megabytes in next(iter(lines.values()))]
    early, late = max(capped[: len(capped) // 4]), max(capped)
    findings = [
        finding(
            f"Most resident in both shards over {5 * cap:,} new ids, capped at {cap:,}", early, "MB"
        ),
        finding(f"The same over {20 * cap:,}", late, "MB"),
    ]
    labels = {"x_label": "new ids pushed, millions", "y_label": "resident in 2 shards, MB"}
    return {"findings": findings, "chart": {**labels, "lines": lines}}
