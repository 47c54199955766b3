"""One side of `benchmarks.against`. It reads cases from its input, and prints each turn's time."""

import contextlib
import json
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np

import ps
from benchmarks import ours, timing
from benchmarks.bag_workload import Bags
from benchmarks.studies.scale import Workers
from benchmarks.workload import LR, SHARDS, WIDTH, Workload


def _set_up(stack, cluster, name, transport, options):
    """Returns a function that gives the milliseconds of a step in one turn."""
    client = stack.enter_context(ps.connect(cluster.address, transport=transport))
    held, seconds = client.status()["parameters"], options.seconds
    if name in ("M", "H"):
        from benchmarks.our_bags import bag_step  # PyTorch is slow to load.

        bags = Bags.generate(name, options.quick)
        for table in set(bags.tables) - held.keys():
            ours.fill_table(client, table, np.arange(bags.rows), WIDTH)
        step = bag_step(client, bags, "worker")
        return lambda: timing.time_passes(step, seconds)["ms"]
    work, system = Workload.generate(options.quick), ours.System(client)
    if name == "dense":
        client.create_parameter("dense", np.zeros_like(work.dense), optimizer=ps.Adam(lr=LR))
        return lambda: timing.median_time(
            lambda _: system.dense_step(work.dense), seconds, warm_up=2
        )
    if "table" not in held:
        ours.fill_table(client, "table", np.arange(work.rows), WIDTH)
    if options.workers > 1:
        pool = stack.enter_context(Workers(cluster.address, options.quick, transport))
        return lambda: 1e3 / pool.run(client, options.workers, seconds, name == "small")["rate"]
    step = timing.sparse_step(system, work.small() if name == "small" else work)
    return partial(timing.median_time, step, seconds, warm_up=8)


def main(options):
    with (
        ps.launch(SHARDS, durability=options.durability) as cluster,
        contextlib.ExitStack() as stack,
    ):
        latest = turn = None
        for case in map(json.loads, sys.stdin):
            if case != latest:
                stack.close()
                latest, turn = case, _set_up(stack, cluster, *case, options)
            print(turn(), flush=True)


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
