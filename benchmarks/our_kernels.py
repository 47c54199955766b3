"""Shardwell's updates, in one process on one thread.

"Shardwell" does the work that the peers' kernels do: the client's dedup and merge, and the shard's
index and update. "Shardwell, whole push" is the public call, with both sides' checks of every
value and the message between them. Neither reuses the routing of the pull before it.
"""

import time

import numpy as np

import ps
from benchmarks import timing
from benchmarks.findings import finding
from benchmarks.ours import ADAGRAD, fill_table
from benchmarks.workload import EPSILON, L1, L2, LR, WIDTH, Workload
from ps.arrays import aligned_bytes
from ps.client.routing import Router
from ps.tables.batch import Batch, BatchPlan
from ps.tables.prepare import Prepared
from ps.tables.update import apply_gradients
from tests.local import LocalCluster

OPTIMIZERS = {
    "adagrad": ADAGRAD,
    "rowwise": ps.Adagrad(lr=LR, epsilon=EPSILON, rowwise=True),
    "ftrl": ps.Ftrl(lr=LR, beta=0, l1=L1, l2=L2),
    "adam": ps.Adam(lr=LR, correct_epsilon=False),  # as in SparseAdam
}
_STAGES = ("Finding duplicates", "Merging gradients", "Index lookup", "Tagging and updating rows")


def _model(cluster):
    return cluster.shards[0]._registration.shard._parameters


def _apply(model, batch):
    apply_gradients(model, [Prepared(batch, model.find(batch), True)])


def _bare_update(model, client, work, lap=lambda: None):
    """`lap` is called after each of `_STAGES`."""
    router, held = Router(), BatchPlan([model.stores["table"]], [])
    plan = router.plan(client._directory.view, ("table",), (), "push")
    merged = aligned_bytes(work.gradient.nbytes).view(np.float32)  # as a transport's is
    sources = [(work.gradient.reshape(-1), None)]

    def update(k):
        route = router.route(plan, [work.ids[k]])
        lap()
        route.merge(sources, plan.limits, {0: merged})
        lap()
        batch = Batch(held, np.array(route.sent[0]), route.ids[0], route.sizes[0], merged)
        found = model.find(batch)
        lap()
        apply_gradients(model, [Prepared(batch, found, True)])
        lap()

    return update


def _sparse(rule, work, bare):
    with (
        LocalCluster(1, durability="checkpoint", threads=1) as cluster,
        cluster.connect() as reader,
        cluster.connect() as writer,
    ):
        fill_table(writer, "table", np.arange(work.rows), WIDTH, OPTIMIZERS[rule])

        def push(k):
            writer.push({"table": ps.GradientSlice(work.ids[k], work.gradient)})

        update = _bare_update(_model(cluster), writer, work) if bare else push
        return timing.measure_kernel(
            rule, work, lambda k: reader.pull("table", work.ids[k]), update
        )


def _dense(work, bare):
    with (
        LocalCluster(1, durability="checkpoint", threads=1) as cluster,
        cluster.connect() as client,
    ):
        client.create_parameter("dense", np.zeros_like(work.dense), optimizer=ps.Adam(lr=LR))
        model = _model(cluster)
        batch = Batch.of([], [(model.stores["dense"], work.dense)])

        def update():
            return _apply(model, batch) if bare else client.push({"dense": work.dense})

        return timing.measure_dense_kernel(work, lambda: client.pull("dense"), update)


def measure(data):
    work = Workload.load(data)
    work = work._replace(seconds=work.seconds / 2)  # still hundreds of steps
    results = {}
    for label, bare in (("Shardwell", True), ("Shardwell, whole push", False)):
        results[label] = _dense(work, bare)
        for rule in OPTIMIZERS:
            results[label] |= _sparse(rule, work, bare)
    return results


def stages(quick, transport):
    work, laps = Workload.generate(quick), []

    def lap():
        laps.append(time.perf_counter())

    with (
        LocalCluster(1, durability="checkpoint", threads=1) as cluster,
        cluster.connect() as client,
    ):
        fill_table(client, "table", np.arange(work.rows), WIDTH, OPTIMIZERS["rowwise"])

        def before(k):
            client.pull("table", work.ids[k])
            lap()

        update = _bare_update(_model(cluster), client, work, lap)
        timing.step_times(update, work.seconds, before=before)
    medians = np.median(np.diff(np.reshape(laps, (-1, 1 + len(_STAGES)))), 0)
    return {"findings": [finding(s, 1e3 * t, "ms") for s, t in zip(_STAGES, medians, strict=True)]}
