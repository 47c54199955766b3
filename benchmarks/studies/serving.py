"""Model servers: a follower's freshness and cost, pulls beside Valkey, and mapped rows."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import ps
from benchmarks import jobs, timing
from benchmarks.findings import finding
from benchmarks.ours import TRANSPORTS, System, fill_table, filled_cluster, warm_log
from benchmarks.peers import install, valkey
from benchmarks.studies import probes
from benchmarks.workload import WIDTH, Workload, first_rows

_RATE = 20  # steps a second
_ROUNDS = 3


@contextlib.contextmanager
def _server(*words):
    """Yields a model server's process and its address."""
    command = [sys.executable, "-m", "ps", "serve", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, json.loads(process.stdout.readline())["address"]
        finally:
            process.kill()


class _PacedSteps:
    """W at a steady rate. Each push also has a new id, last, whose row can be waited for."""

    def __init__(self, client, work):
        self._client, self._work, self._shards = client, work, probes.pids(client)
        self._gradient = np.concatenate([work.gradient, work.gradient[:1]])
        self._next_id, self.delays = work.rows, []

    def step(self):
        self._next_id += 1
        ids = np.append(self._work.ids[self._next_id % len(self._work.ids)], self._next_id)
        System(self._client).step(ids, self._gradient)

    def run(self, seconds, reader=None):
        """Returns the shards' CPU milliseconds per step, and the steps' times."""
        before, began, waiting, times = probes.cpu_seconds(self._shards), time.monotonic(), {}, []
        for number in range(1, int(seconds * _RATE) + 1):
            start = time.monotonic()
            self.step()
            waiting[self._next_id] = time.monotonic()
            times.append(1e3 * (waiting[self._next_id] - start))
            while (left := began + number / _RATE - time.monotonic()) > 0:
                time.sleep(min(left, 0.005))
                self._look(reader, waiting)
        cpu = 1e3 * (probes.cpu_seconds(self._shards) - before) / len(times)
        while reader and waiting:
            self._look(reader, waiting)
        return cpu, times

    def idle(self, seconds):
        """Returns the CPU milliseconds that the shards take in a step's time with no requests."""
        before = probes.cpu_seconds(self._shards)
        time.sleep(seconds)
        return 1e3 * (probes.cpu_seconds(self._shards) - before) / (seconds * _RATE)

    def _look(self, reader, waiting):
        if reader and waiting:
            ids = np.array(list(waiting))
            for id_ in ids[reader.contains("table", ids)].tolist():
                self.delays.append(time.monotonic() - waiting.pop(id_))


def following(quick, transport):
    """Takes turns with no follower, a live one and a frozen one, at two levels of durability."""
    work, findings = Workload.generate(quick), []
    for durability, seconds in (("checkpoint", 10), ("log", 30)):
        seconds = 0.5 if quick else seconds
        runs = {"no": [], "a live": [], "a frozen": []}
        with filled_cluster(work, transport=transport, durability=durability) as (cluster, client):
            steps = _PacedSteps(client, work)
            if durability == "log":
                warm_log(client, steps.step, work.seconds)
            idle = steps.idle(seconds)
            for _ in range(_ROUNDS):
                while probes.total(client, "journal_bytes"):  # The last follower has left it.
                    steps.step()
                runs["no"].append(steps.run(seconds))
                with _server("--follow", cluster.address) as (process, address):
                    with ps.connect(address) as reader:
                        runs["a live"].append(steps.run(seconds, reader))
                    process.send_signal(signal.SIGSTOP)
                    runs["a frozen"].append(steps.run(seconds))
        cpu = {name: np.mean([run[0] for run in own]) for name, own in runs.items()}
        label = f'"{durability}":'
        findings += [
            finding(f"{label} from push to served, median", np.median(steps.delays), "s"),
            finding(f"{label} the same, p99", np.quantile(steps.delays, 0.99), "s", at_most=1),
            finding(f"{label} shards' CPU per step, with no follower", cpu["no"], "ms"),
            finding(f"{label} of which they take when idle", idle, "ms"),
            finding(f"{label} with a live one", cpu["a live"] / cpu["no"], "x", at_most=1.15),
            finding(f"{label} with a frozen one", cpu["a frozen"] / cpu["no"], "x"),
        ]
        for name, own in runs.items():
            median = np.median([ms for run in own for ms in run[1]])
            findings.append(finding(f"{label} median step with {name} follower", median, "ms"))
    return {"findings": findings}


def _our_pulls(data, path):
    work, times = Workload.load(data), {}
    for words, transports in (
        ((), TRANSPORTS),
        (("--dtype", "int8"), ["tcp"]),
        (("--mmap",), ["tcp"]),
    ):
        with _server(path, *words) as (_, address):
            for transport in transports:
                with ps.connect(address, transport=transport) as client:
                    label = " ".join(["Shardwell,", transport, *words])
                    times[label] = timing.pull_times(
                        lambda ids, client=client: client.pull("table", ids), work, "int8" in words
                    )
    return times


def serving(quick, transport):
    """Pulls of 256 of W's ids. The systems take turns, each in a process of its own."""
    work, server, times = Workload.generate(quick), valkey.find_server(), {}
    with tempfile.TemporaryDirectory() as folder:
        data, path = f"{folder}/work.npz", f"{folder}/saved"
        work.save(data)
        with filled_cluster(work) as (_, client):
            client.save(path)
        for _ in range(_ROUNDS):
            ours = jobs.run(f"{__name__}:_our_pulls", {"data": data, "path": path})
            arguments = {"data": data, "server": server}
            theirs = jobs.run(
                "benchmarks.peers.valkey:measure", arguments, python=install.ensure("redis")
            )
            for name, own in (ours | {f"MGET, {n}": own for n, own in theirs.items()}).items():
                times.setdefault(name, []).extend(own)
    findings = []
    for name, own in times.items():
        median, p99 = 1e3 * np.quantile(own, [0.5, 0.99])
        findings += [finding(f"{name}: median", median, "µs"), finding(f"{name}: p99", p99, "µs")]
    ratio = np.median(times["MGET, redis-py with hiredis"]) / np.median(times["Shardwell, tcp"])
    findings.append(finding("Median of redis-py over that of tcp", ratio, "x", at_least=2))
    return {"findings": findings}


def _mapped_pull(path, rows):
    load, process = ps.load, psutil.Process()  # The package and its kernels are not the table's.
    ids = np.random.default_rng(0).integers(0, rows, (2, 1000))
    before, start = process.memory_full_info().uss, time.perf_counter()
    saved = load(path, mmap=True)
    found, first = saved.pull("table", ids[0]), time.perf_counter() - start
    added, start = process.memory_full_info().uss - before, time.perf_counter()
    saved.pull("table", ids[1])
    later = time.perf_counter() - start
    assert np.array_equal(found, first_rows(ids[0]))
    return added, first, later


def mmap(quick, transport):
    """The private memory, mapped pages included, that 1,000 rows of a 2 GB table add."""
    rows = (2 * 10**9 if not quick else 10**7) // (4 * WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        with (
            ps.launch(2, durability="checkpoint") as cluster,
            ps.connect(cluster.address) as client,
        ):
            fill_table(client, "table", np.arange(rows), WIDTH)
            client.save(folder)
        added, first, later = jobs.run(
            f"{__name__}:_mapped_pull", {"path": folder, "rows": rows}, environment={}
        )
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    share = 100 * added / (4 * WIDTH * rows)
    return {
        "findings": [
            finding("Private memory added, of the table's weights", share, "%", at_most=15),
            finding(f"First pull, which verifies {size / 1e9:.1f} GB of files", first, "s"),
            finding("A later pull of 1,000 other rows", 1e3 * later, "ms"),
        ]
    }
