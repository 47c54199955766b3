"""What it costs to read a whole table, to delete rows, and to edit the catalog during training."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import ps
from benchmarks.findings import finding
from benchmarks.ours import fill_table, warm_log
from benchmarks.reference import WrongAnswerError
from benchmarks.workload import BATCHES, EPSILON, LR, SHARDS, WIDTH, Workload, first_rows

_ROWS = 4_000_000  # These have 1 GB of weights, and as much again of Adagrad's state.
_DELETE_ROWS = 1_000_000
_SCANS, _EDITS = 5, 3
_PAIRS = {1_000: 300, 100_000: 40}  # How many deletes and pushes are timed, by their number of ids.
_WARM_UP_PAIRS = 4
_SHRINK = 100  # A quick run is this many times smaller.


def scan(quick, transport):
    """It always measures shm and tcp. The checkpoint is read as the system has it after saving."""
    rows = _ROWS // _SHRINK if quick else _ROWS
    with (
        tempfile.TemporaryDirectory() as folder,
        ps.launch(SHARDS, durability="checkpoint") as cluster,
        ps.connect(cluster.address, transport="shm") as shm,
        ps.connect(cluster.address, transport="tcp") as tcp,
    ):
        fill_table(shm, "table", np.arange(rows), WIDTH)
        shm.save(path := Path(folder, "saved"))
        # The checkpoint is opened on the clock, so that nothing is read ahead or kept.
        sources = {"shm": lambda: shm, "tcp": lambda: tcp, "`ps.load`": lambda: ps.load(path)}
        for source in sources.values():
            _check_scan(source(), rows)
        speeds = {(label, state): [] for label in sources for state in (False, True)}
        for _ in range(1 if quick else _SCANS):
            for (label, state), found in speeds.items():
                found.append(_scan_speed(sources[label], state))
    findings = [finding("Weights of the table", rows * WIDTH * 4e-6, "MB")]
    rounds = {}
    for (label, state), found in speeds.items():
        name = f"Scan, {label}, " + ("rows and state" if state else "rows")
        target = None if state or label == "`ps.load`" else 500
        findings.append(finding(f"{name}, median", np.median(found), "MB/s", at_least=target))
        findings.append(finding(f"{name}, slowest", min(found), "MB/s"))
        rounds[name] = found
    return {"findings": findings, "rounds": rounds}


def _check_scan(source, count):
    seen = []
    for ids, rows in source.scan("table"):
        if not np.array_equal(rows, first_rows(ids)):
            raise WrongAnswerError("a scan gave other rows than those that are stored")
        seen.append(ids.copy())
    if not np.array_equal(np.sort(np.concatenate(seen)), np.arange(count)):
        raise WrongAnswerError("a scan did not give every id exactly once")


def _scan_speed(source, state):
    """Returns the MB/s of rows and state. The ids are not counted."""
    size, start = 0, time.perf_counter()
    for _, rows, *columns in source().scan("table", state=state):
        size += rows.nbytes + sum(one.nbytes for each in columns for one in each.values())
    return size / 1e6 / (time.perf_counter() - start)


def delete(quick, transport):
    shrink, findings, rounds = _SHRINK if quick else 1, [], {}
    rows = _DELETE_ROWS // shrink
    for width in (WIDTH, 16):
        with (
            ps.launch(SHARDS) as cluster,
            ps.connect(cluster.address, transport=transport) as client,
        ):
            fill_table(client, "table", np.arange(rows), width)
            ids = np.arange(rows // 10)
            write = partial(client.assign, "table", ids, first_rows(ids, width))
            warm_log(client, write, 0.02 if quick else 1.5)
            for count, pairs in _PAIRS.items():
                times = _pairs(client, rows, width, count // shrink, 4 if quick else pairs)
                label = f"{count // shrink:,} ids of width {width}:"
                rounds[label] = times
                for call, found in times.items():
                    quartiles = np.percentile(found, [25, 50, 75])
                    names = "lower quartile", "median", "upper quartile"
                    for name, value in zip(names, quartiles, strict=True):
                        findings.append(finding(f"{label} {call}, {name}", value, "ms"))
                ratio = np.median(times["delete"]) / np.median(times["push"])
                findings.append(finding(f"{label} delete over push", ratio, "x", at_most=1))
    return {"findings": findings, "rounds": rounds}


def _pairs(client, rows, width, count, pairs):
    """Times both calls on many sets of distinct ids. They take turns at going first.

    Before either call the rows are assigned and found to be present, so that both meet them equally
    warm. No pull comes before the push, so it has no routing to reuse. Each call draws its own
    ids, because rows that have just been deleted and put back lie side by side.
    """
    random = np.random.default_rng(0)
    gradient = random.standard_normal((count, width), np.float32)
    calls = {
        "push": lambda ids: client.push({"table": ps.GradientSlice(ids, gradient)}),
        "delete": lambda ids: client.delete("table", ids),
    }
    times = {name: [] for name in calls}
    for pair in range(_WARM_UP_PAIRS + pairs):
        for name in sorted(calls, reverse=bool(pair % 2)):
            ids = random.choice(rows, count, replace=False)
            put_back = partial(client.assign, "table", ids, first_rows(ids, width))
            put_back()
            if not client.contains("table", ids).all():
                raise WrongAnswerError("rows that were assigned are missing")
            start = time.perf_counter()
            calls[name](ids)
            times[name].append(1e3 * (time.perf_counter() - start))
            if name == "delete":
                if client.contains("table", ids).any():
                    raise WrongAnswerError("rows that were deleted are still there")
                put_back()
    return {name: found[_WARM_UP_PAIRS:] for name, found in times.items()}


def edits(quick, transport):
    """The worker pushes W's batches to the table, or during its drop to a small one beside it."""
    work = Workload.generate(quick, rows=_ROWS)
    pauses, lengths = {}, {}
    with (
        tempfile.TemporaryDirectory() as folder,
        ps.launch(SHARDS) as cluster,
        ps.connect(cluster.address, timeout=300) as operator,
        ThreadPoolExecutor(1) as background,
    ):
        fill_table(operator, "table", np.arange(work.rows), WIDTH)
        fill_table(operator, "other", np.unique(work.ids), WIDTH)
        operator.save(path := Path(folder, "saved"), names=["table"])
        slower = ps.Adagrad(lr=LR / 2, epsilon=EPSILON)
        calls = {
            "No edit": ("table", partial(time.sleep, work.seconds)),
            "Alter of the rate": ("table", partial(operator.alter, "table", optimizer=slower)),
            "Restore": ("table", partial(operator.restore, path)),
            "Drop": ("other", partial(operator.drop, "table")),
        }
        for repeat in range(1 if quick else _EDITS):
            if repeat:
                operator.restore(path)
            with ps.connect(cluster.address, transport=transport, timeout=300) as worker:
                for label, (name, call) in calls.items():
                    pause, length = _during(worker, name, work, background, call)
                    pauses.setdefault(label, []).append(pause)
                    lengths.setdefault(label, []).append(length)
    findings = [finding("Weights of the table, without its state", work.rows * WIDTH * 4e-6, "MB")]
    for label, found in pauses.items():
        findings += [
            finding(f"{label}: a worker's longest push, median run", np.median(found), "ms"),
            finding(f"{label}: a worker's longest push, worst run", max(found), "ms"),
            finding(f"{label}: time in all, median", np.median(lengths[label]), "ms"),
        ]
    return {"findings": findings, "rounds": {"pauses": pauses, "lengths": lengths}}


def _during(worker, name, work, background, call):
    """Returns the milliseconds of the longest push during `call` or just after, and of `call`."""

    def push(k):
        return _timed(worker.push, {name: ps.GradientSlice(work.ids[k % BATCHES], work.gradient)})

    for k in range(BATCHES):
        push(k)
    running, times = background.submit(_timed, call), []
    while not running.done():
        times.append(push(len(times)))
    times += [push(k) for k in range(BATCHES)]  # These meet the new catalog, and any clearing up.
    return max(times), running.result()


def _timed(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return 1e3 * (time.perf_counter() - start)
