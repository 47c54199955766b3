"""Pulls and the checks of pushes run on many threads at once, and each gets its own results."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps.kernels import wire
from ps.kernels.backend import Groups
from ps.kernels.cpu import backend as cpu
from ps.kernels.initial import initial_rows
from ps.optim import Sgd
from ps.optim.initializers import Uniform
from tests.kernels.backends import DEVICES, backend_for, filled, ints, normal

THREADS, ROWS = 6, 200


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def concurrent_calls(backend, table, seed):
    """Makes each call that may run beside others, and returns the bytes of the results."""
    rng, width = np.random.default_rng(seed), table.columns["w"]
    slots, values = rng.integers(0, ROWS, 120), normal(rng, 120, width)
    groups = Groups(np.arange(0, 121, 2), slots % 120, normal(rng, 120), mean=True)
    gathered, first, pooled = (np.empty((count, width), "f4") for count in (120, 50, 60))
    backend.gather([table], ints(120), slots, gathered.ravel())
    backend.gather_all(table, first.ravel())
    backend.pool(table, groups._replace(members=slots - 5), table.read("w", slots[:5]), pooled)
    # These widths are new to the process, so loops are compiled while others run.
    private = filled(backend, Sgd(), normal(rng, 9, 140 + seed % 5))
    results = [
        *(gathered, first, pooled, table.read("w", slots), private.read("w", slice(0, 9))),
        *backend.dedup(slots, values, True),
        backend.sum_groups(values, groups),
        backend.square_sums(values),
        initial_rows(Uniform(0, 1 + seed % 3), 7, slots, width, "bfloat16"),
        wire.decode(wire.encode(values.ravel(), wire.BFLOAT16), wire.BFLOAT16),
    ]
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("device", [*DEVICES, "cpu with a pool"])
@pytest.mark.usefixtures("eager_switching")
def test_concurrent_calls_give_what_they_give_alone(device, monkeypatch):
    monkeypatch.setattr(cpu, "_VALUES_A_THREAD", 64)
    backend = cpu.CpuBackend(3) if device == "cpu with a pool" else backend_for(device)
    table = filled(backend, Sgd(), normal(np.random.default_rng(0), ROWS, 19), "bfloat16")
    start, seeds = threading.Barrier(THREADS), np.arange(5 * THREADS).reshape(THREADS, -1).tolist()

    def work(own):
        return [concurrent_calls(backend, table, seed) for seed in own]

    with ThreadPoolExecutor(THREADS, initializer=start.wait) as pool:
        together = list(pool.map(work, seeds))
    assert together == list(map(work, seeds))


def test_a_call_does_not_wait_for_a_pool_that_is_busy(monkeypatch):
    monkeypatch.setattr(cpu, "_VALUES_A_THREAD", 64)
    backend, weights = cpu.CpuBackend(2), normal(np.random.default_rng(0), ROWS, 19)
    table, out, done = filled(backend, Sgd(), weights), np.empty_like(weights), threading.Event()
    blocker = backend._pool.submit(done.wait, 20)
    backend.gather_all(table, out.ravel())
    done.set()
    assert blocker.result() and (out == weights).all()
