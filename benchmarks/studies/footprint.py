"""Resident memory as tables grow, and how long growing holds up a push."""

import contextlib
import time

import numpy as np

import ps
from benchmarks.findings import finding
from benchmarks.ours import ADAGRAD
from benchmarks.studies import probes
from benchmarks.workload import SHARDS, WIDTH
from ps.kernels.index.sizing import BYTES_PER_ROW

_BATCH = 20_000


@contextlib.contextmanager
def _new_ids(transport, width, shards=SHARDS, **table_options):
    """Yields a client, its shards' pids, and a function that pushes to a batch of unseen ids."""
    random, gradient = np.random.default_rng(0), np.ones((_BATCH, width), np.float32)

    def push():
        ids = random.integers(-(2**63), 2**63, _BATCH)
        client.push({"table": ps.GradientSlice(ids, gradient)})

    with (
        ps.launch(shards, durability="checkpoint") as cluster,
        ps.connect(cluster.address, transport=transport) as client,
    ):
        client.create_table("table", width, optimizer=ADAGRAD, **table_options)
        yield client, probes.pids(client), push


def memory(quick, transport):
    """Resident bytes per row, for narrow and for wide rows."""
    findings = []
    for width, rows in ((1, 20_000_000), (WIDTH, 4_000_000)):
        findings += _grow(transport, width, rows // 20 if quick else rows)
    return {"findings": findings}


def _grow(transport, width, rows):
    """Measures the memory beyond that of the empty shards.

    The last half of the growth doubles the rows, so it sees the index both full and just grown.
    """
    stored = 2 * 4 * width  # A row has its weights and Adagrad's state.
    allowed = 1.1 * stored + BYTES_PER_ROW
    with _new_ids(transport, width) as (client, shards, push):
        empty, resident, peaks, longest = probes.resident(shards), [], [], 0.0
        for count in range(_BATCH, rows + 1, _BATCH):
            probes.reset_peak(shards)
            start = time.perf_counter()
            push()
            if count > _BATCH:  # The first push also loads this process's kernels.
                longest = max(longest, time.perf_counter() - start)
            if count >= rows // 2:
                resident.append((probes.resident(shards) - empty) / count)
                peaks.append((probes.peak(shards) - empty) / count)
        reserving = max(shard["longest_growth_seconds"] for shard in client.status()["shards"])
    label, sizes = f"Width {width}:", f"from {rows // 2:,} to {rows:,} rows"
    return [
        finding(f"{label} resident per row, most {sizes}", max(resident), "B", at_most=allowed),
        finding(f"{label} resident per row, least", min(resident), "B"),
        finding(
            f"{label} peak while growing, over the most resident",
            max(peaks) / max(resident),
            "x",
            at_most=2,
        ),
        finding(f"{label} longest pause to reserve memory", 1e3 * reserving, "ms"),
        finding(f"{label} longest push", 1e3 * longest, "ms"),
    ]


def pause(quick, transport):
    """The longest push while one table on one shard grows from nothing to 30 million rows.

    A push's time includes all that growing costs: mapping memory, moving the index's entries, page
    faults, and giving the old memory back.
    """
    rows, findings = 200_000 if quick else 30_000_000, []
    for width in (1, 16):
        with _new_ids(transport, width, shards=1) as (client, _, push):
            push()  # The first push also loads kernels.
            times = []
            for _ in range(_BATCH, rows, _BATCH):
                start = time.perf_counter()
                push()
                times.append(1e3 * (time.perf_counter() - start))
            reserving = 1e3 * probes.total(client, "longest_growth_seconds")
        label = f"Width {width}:"
        findings += [
            finding(f"{label} median push of {_BATCH:,} new ids", np.median(times), "ms"),
            finding(f"{label} longest push up to {rows:,} rows", max(times), "ms", at_most=50),
            finding(f"{label} longest pause to reserve memory", reserving, "ms"),
        ]
    return {"findings": findings}


def stream(quick, transport):
    """Resident memory under endless new ids, with and without a cap on the rows."""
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
