"""Shardwell on the workloads, through `ps.launch` and the public client."""

import contextlib
import time

import numpy as np

import ps
from benchmarks import timing
from benchmarks.reference import Reference
from benchmarks.workload import EPSILON, LR, SHARDS, Workload, first_rows

TRANSPORTS = ("shm", "tcp", "grpc")
TABLES = 26
_WARM_UP_STRETCH = 30  # The log's warm-up ends at the latest after this many times a timing.
ADAGRAD = ps.Adagrad(lr=LR, epsilon=EPSILON)


def fill_table(client, name, ids, width, optimizer=ADAGRAD):
    """Creates a table in which all of `ids` are present."""
    client.create_table(name, width, optimizer=optimizer)
    for part in np.array_split(ids, 1 + len(ids) * width // (4 << 20)):
        client.assign(name, part, first_rows(part, width))


@contextlib.contextmanager
def filled_cluster(work, shards=SHARDS, *, transport="auto", durability="checkpoint", **options):
    """A cluster that holds the workload's table, and a client of it."""
    with (
        ps.launch(shards, durability=durability, **options) as cluster,
        ps.connect(cluster.address, transport=transport) as client,
    ):
        fill_table(client, "table", np.arange(work.rows), work.gradient.shape[1])
        yield cluster, client


def warm_log(client, write, seconds):
    """Repeats `write()` until every shard has compacted its log twice, and so reuses its files."""

    def lengths():
        return np.array([shard["log_bytes"] for shard in client.status()["shards"]])

    before, end = lengths(), time.monotonic() + _WARM_UP_STRETCH * seconds
    compactions = np.zeros_like(before)
    while compactions.min() < 2 and time.monotonic() < end:
        write()
        after = lengths()
        compactions, before = compactions + (after < before), after


class System:
    """Like the peers, it makes two trips a step and overlaps nothing."""

    tensor = numpy = staticmethod(np.asarray)

    def __init__(self, client, table="table"):
        self._client, self._table = client, table

    def step(self, ids, gradient):
        rows = self._client.pull(self._table, ids)
        self._client.push({self._table: ps.GradientSlice(ids, gradient)})
        return rows

    def dense_step(self, gradient):
        value = self._client.pull("dense")
        self._client.push({"dense": gradient})
        return value


class ManyTables:
    """W with each id in table `id % TABLES`, so that the rows and the bytes are the same."""

    def __init__(self, client, work):
        names = [f"table{number}" for number in range(TABLES)]
        for number, name in enumerate(names):
            fill_table(client, name, np.arange(number, work.rows, TABLES), work.gradient.shape[1])
        order = np.argsort(work.ids % TABLES, kind="stable")
        work = work._replace(ids=np.take_along_axis(work.ids, order, 1))
        self.reference, self._batches = Reference(work), []
        for ids in work.ids:
            cuts = np.searchsorted(ids % TABLES, range(1, TABLES))
            parts = (np.split(array, cuts) for array in (ids, work.gradient))
            self._batches.append(list(zip(names, *parts, strict=True)))

    def step(self, client, k):
        batch = self._batches[k]
        rows = client.pull_many({name: ids for name, ids, _ in batch})
        client.push({name: ps.GradientSlice(ids, gradient) for name, ids, gradient in batch})
        return rows

    def check(self, client):
        return self.reference.check(lambda k: np.concatenate(list(self.step(client, k).values())))


def measure(data, durability):
    work = Workload.load(data)
    with contextlib.ExitStack() as stack:
        cluster, admin = stack.enter_context(filled_cluster(work, durability=durability))
        admin.create_parameter("dense", np.zeros_like(work.dense), optimizer=ps.Adam(lr=LR))
        clients = [
            stack.enter_context(ps.connect(cluster.address, transport=t)) for t in TRANSPORTS
        ]
        # All checks come first, as the reference cannot follow the timed steps.
        reference = Reference(work)
        errors = [timing.check_sparse(System(client), work, reference) for client in clients]
        tables = ManyTables(admin, work) if durability == "checkpoint" else None
        table_errors = [tables and tables.check(client) for client in clients]
        if durability == "log":
            step = timing.sparse_step(System(admin), work)
            warm_log(admin, lambda: timing.step_times(step, 0), work.seconds)
        results = {}
        for number, client in enumerate(clients):
            times = timing.time_sparse(System(client), work, errors[number])
            if tables:
                ms = timing.median_time(lambda k, c=client: tables.step(c, k), work.seconds)
                times["26 tables"] = {"ms": ms, "error": table_errors[number]}
            label = f"Shardwell, {TRANSPORTS[number]}" + (", log" if durability == "log" else "")
            results[label] = times | timing.measure_dense(System(client), work)
    return results
