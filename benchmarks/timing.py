"""The one clock and the one procedure by which every system is measured."""

import itertools
import math
import time

import numpy as np

from benchmarks import bag_workload
from benchmarks.reference import Reference, check_dense
from benchmarks.workload import BATCHES, SMALL_IDS, first_rows

_DENSE_WARM_UP = 8


def step_times(step, seconds, *, warm_up=BATCHES, before=None):
    """Milliseconds per `step(k)`, for the batches in turn. `before(k)` runs off the clock."""
    times, end = [], np.inf
    while len(times) < warm_up + 5 or time.perf_counter() < end:
        if len(times) == warm_up:
            end = time.perf_counter() + seconds
        k = len(times) % BATCHES
        if before:
            before(k)
        start = time.perf_counter()
        step(k)
        times.append(1e3 * (time.perf_counter() - start))
    return np.array(times[warm_up:])


def median_time(step, seconds, **options):
    return float(np.median(step_times(step, seconds, **options)))


def pull_times(pull, work, rounded=False):
    """Milliseconds per `pull(ids)` of a small batch of the first rows, once those are checked.

    The batches are many, so that their rare ids are not all in the processor's cache.
    """
    batches = work.ids.reshape(-1)[: work.ids.size // SMALL_IDS * SMALL_IDS].reshape(-1, SMALL_IDS)
    for ids in batches:
        np.testing.assert_allclose(pull(ids), first_rows(ids), rtol=1e-6 if rounded else 0)
    stream = itertools.cycle(list(batches))
    return step_times(lambda _: pull(next(stream)), work.seconds).tolist()


def time_passes(step, seconds, *, agree=float):
    """The median and mean `step(k)` over whole passes through the batches of a workload of bags.

    One pass warms up, and shows how many fill `seconds`. Ranks that step together settle that
    number once, through `agree`, so that nothing comes between their steps.
    """
    return time_in_turns({None: step}, seconds, agree=agree)[None]


def time_in_turns(steps, seconds, *, agree=float):
    """`time_passes` for several steps, which take turns so that all meet the same compactions."""

    def one_pass(step):
        times = []
        for k in range(bag_workload.BATCHES):
            start = time.perf_counter()
            step(k)
            times.append(1e3 * (time.perf_counter() - start))
        return times

    pass_ms = bag_workload.BATCHES * np.median([one_pass(step) for step in steps.values()])
    timed = {name: [] for name in steps}
    for _ in range(math.ceil(agree(1e3 * seconds / pass_ms))):
        for name, step in steps.items():
            timed[name] += one_pass(step)
    return {
        name: {"ms": float(np.median(times)), "mean": float(np.mean(times)), "steps": len(times)}
        for name, times in timed.items()
    }


def sparse_step(system, work):
    """`system.tensor` converts the inputs beforehand; `system.step` pulls and then pushes."""
    batches, gradient = [system.tensor(ids) for ids in work.ids], system.tensor(work.gradient)
    return lambda k: system.step(batches[k], gradient)


def check_sparse(system, work, reference=None):
    step = sparse_step(system, work)
    return (reference or Reference(work)).check(lambda k: system.numpy(step(k)))


def time_sparse(system, work, error):
    return {
        "W": {"ms": median_time(sparse_step(system, work), work.seconds), "error": error},
        "small": {"ms": median_time(sparse_step(system, work.small()), work.seconds / 2)},
    }


def measure_sparse(system, work):
    return time_sparse(system, work, check_sparse(system, work))


def measure_dense(system, work):
    gradient = system.tensor(work.dense)
    error = check_dense(lambda: system.numpy(system.dense_step(gradient)), work.dense)
    ms = median_time(lambda _: system.dense_step(gradient), work.seconds, warm_up=_DENSE_WARM_UP)
    return {"dense": {"ms": ms, "error": error}}


def measure_kernel(rule, work, lookup, update):
    """Times `update(k)`, each after its `lookup(k)` as in training. `lookup` returns the rows."""

    def step(k):
        rows = np.array(lookup(k))
        update(k)
        return rows

    error = Reference(work, rule).check(step)
    return {rule: {"ms": median_time(update, work.seconds, before=lookup), "error": error}}


def measure_dense_kernel(work, read, update):
    def step():
        value = np.array(read())
        update()
        return value

    error = check_dense(step, work.dense)
    ms = median_time(lambda _: update(), work.seconds / 2, warm_up=_DENSE_WARM_UP)
    return {"dense adam": {"ms": ms, "error": error}}
