"""What `vmsplice` and the pinning of shards each gain, measured on against off.

The product has no switch for them. So these studies run the shards in processes of their own,
without Ray, and replace a part of the product in every process to turn one off. The two settings
have separate connections to the same shards, and take turns on them.
"""

import contextlib
import math
import multiprocessing
import secrets
import tempfile
from unittest import mock

import numpy as np
import torch

import ps
from benchmarks import timing
from benchmarks.bag_workload import BATCHES, Bags
from benchmarks.findings import finding
from benchmarks.our_bags import POOLS, bag_step
from benchmarks.ours import System, fill_table
from benchmarks.workload import LR, SHARDS, WIDTH, Workload
from ps.coordinator.provisioner import Host
from ps.node import machine
from ps.node.coordinator import CoordinatorNode
from ps.node.readiness import wait_ready
from ps.node.shard import ShardNode
from ps.settings import Settings
from ps.transport import buffers

_ROUNDS, _TURN_SECONDS = 7, 0.1
_TURNS = (True, False, False, True) * 2  # In this order a steady drift favours neither setting.
_OFF = {
    "vmsplice": mock.patch.object(buffers, "ZERO_COPY_BYTES", math.inf),
    "pinning": mock.patch.object(machine, "pin_thread", lambda _: None),
}


def vmsplice(quick, transport):
    """Only the TCP transport uses it."""
    return _compare("vmsplice", ["W", "M", "dense"], transport, quick)


def pinning(quick, transport):
    """Shards are pinned only on a machine with no more cores than shards; see `taskset`."""
    return _compare("pinning", ["W", "M", "H", "small"], transport, quick)


def _compare(feature, workloads, transport, quick):
    torch.set_num_threads(1)
    findings, rounds = [], {}
    with contextlib.closing(_Cluster(transport)) as cluster:
        for name, make_step in _cases(cluster, workloads, quick):
            rounds[name] = [
                _round(cluster, feature, make_step, quick) for _ in range(1 if quick else _ROUNDS)
            ]
            on, off = np.transpose(rounds[name])
            findings += [
                finding(f"{name}: a step with {feature}", np.median(on), "ms"),
                finding(f"{name}: without it over with it, median", np.median(off / on), "x"),
                finding(f"{name}: the same, lowest round", min(off / on), "x"),
                finding(f"{name}: the same, highest round", max(off / on), "x"),
            ]
    return {"findings": findings, "rounds": rounds}


def _round(cluster, feature, make_step, quick):
    """Returns the median milliseconds of a step with the feature, and without it."""
    times = {True: [], False: []}
    with cluster.connect() as first, cluster.connect() as second:
        clients, steps = {True: first, False: second}, {}
        for on in _TURNS:
            with contextlib.nullcontext() if on else cluster.without(feature):
                warm_up = 1 if on in steps else 8
                steps[on] = steps.get(on) or make_step(clients[on])
                seconds = 0 if quick else _TURN_SECONDS
                times[on].extend(timing.step_times(steps[on], seconds, warm_up=warm_up))
    return [float(np.median(each)) for each in times.values()]


def _cases(cluster, workloads, quick):
    """Creates each workload's parameters, and yields its name and a maker of its step."""
    work = Workload.generate(quick)
    with cluster.connect() as admin:
        fill_table(admin, "table", np.arange(work.rows), WIDTH)
        admin.create_parameter("dense", np.zeros_like(work.dense), optimizer=ps.Adam(lr=LR))
        for name in workloads:
            if name == "dense":
                yield name, lambda client: lambda _: System(client).dense_step(work.dense)
            elif name in ("W", "small"):
                sparse = work if name == "W" else work.small()
                yield name, lambda client, w=sparse: timing.sparse_step(System(client), w)
            else:
                yield from _bag_cases(admin, Bags.generate(name, quick))


def _bag_cases(admin, work):
    def make_step(client, pool):
        step = bag_step(client, work, pool)
        return lambda k: step(k % BATCHES)

    for name in work.tables:
        fill_table(admin, name, np.arange(work.rows), WIDTH)
    for pool in POOLS:
        yield f'{work.name}, `pool="{pool}"`', lambda client, p=pool: make_step(client, p)


class _Cluster:
    """A coordinator in this process, and shards in child processes that obey `without`."""

    def __init__(self, transport):
        self._transport, self._pipes = transport, {}
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._settings = settings = Settings(
            state_dir=self._folder.name,
            token=secrets.token_hex(32),
            run=secrets.token_hex(16),
            durability="checkpoint",
        )
        self._coordinator = CoordinatorNode(settings, SHARDS, self)
        wait_ready(self._coordinator.address, token=settings.token, timeout=120)

    def hosts(self):
        return [Host("local", "127.0.0.1", "localhost")]

    def start(self, copy, coordinator_address, _):
        """The coordinator calls this for each shard that it needs."""
        index = copy.shard
        if index not in self._pipes:
            spawn = multiprocessing.get_context("spawn")
            self._pipes[index], far = spawn.Pipe()
            arguments = (far, self._settings, index, coordinator_address)
            spawn.Process(target=_run_shard, args=arguments, daemon=True).start()
        return "local"

    def connect(self):
        address, token = self._coordinator.address, self._settings.token
        return ps.connect(address, token=token, transport=self._transport)

    @contextlib.contextmanager
    def without(self, feature):
        """Turns the feature off in the worker and in every shard."""
        self._tell(feature)
        with _OFF[feature]:
            yield
        self._tell(None)

    def close(self):
        self._coordinator.close()
        for pipe in self._pipes.values():
            pipe.close()
        self._folder.cleanup()

    def _tell(self, feature):
        for pipe in self._pipes.values():
            pipe.send(feature)
            pipe.recv()


def _run_shard(pipe, settings, index, coordinator_address):
    """Serves until the pipe closes. Each message names the feature to turn off, or is None."""
    node = ShardNode(settings, index, coordinator_address, neighbours=SHARDS, place=index)
    with contextlib.suppress(EOFError):
        while True:
            feature = pipe.recv()
            mock.patch.stopall()
            if feature:
                _OFF[feature].start()
            pipe.send(None)
    node.close(save=False)
