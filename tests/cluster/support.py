"""Helpers for the tests that start, watch and kill a cluster's real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import numpy as np
import psutil

import ps
from tests.deploy.tools import call

SHARDWELL = [sys.executable, "-m", "ps"]
IDS = np.arange(-300, 300) * 7919


def shardwell(*arguments, **options):
    return call(*SHARDWELL, *arguments, **options)


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1])


def wait_until(condition, seconds=90, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
    return value


def family(pid=None):
    return psutil.Process(pid).children(recursive=True)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.contextmanager
def started(*command, **options):
    """Starts a process whose lines can be read. It does not outlive the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def in_thread(function, *arguments):
    """Runs the function in a daemon thread, so that a failed test does not wait for it."""
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def kill_coordinator(cluster):
    def find():
        processes = alive(family(cluster._supervisor.process.pid))
        return [each for each in processes if each.name().startswith("ray::Coordinat")]

    wait_until(find)[0].kill()


def kill_shard(client, index):
    def serving():
        shard = client.status()["shards"][index]
        pid = shard["state"] == "serving" and shard["pid"]
        return pid and psutil.pid_exists(pid) and pid

    os.kill(wait_until(serving), signal.SIGKILL)


class Adam:
    """A run in which each gradient depends on the rows pulled, so that any slip grows."""

    def __init__(self, client):
        self.client = client
        self.steps = 0
        self._random = np.random.default_rng(0)
        client.create_table("items", 16, optimizer=ps.Adam(lr=0.01), seed=1)
        client.create_parameter("w", np.ones((40, 16), np.float32), optimizer=ps.Adam(lr=0.01))

    def step(self):
        ids = self._random.choice(IDS, 200)
        pulled = self.client.pull_many({"items": ids, "w": None})
        noise = self._random.standard_normal((200, 16), np.float32)
        rows = ps.GradientSlice(ids, pulled["items"] * pulled["w"][0] + noise)
        self.client.push({"items": rows, "w": pulled["w"] + pulled["items"][:40]})
        self.steps += 1

    def run_during(self, future):
        while not future.done():
            self.step()
            time.sleep(0.002)  # This bounds the length of the undisturbed run.
        future.result()
        self.step()

    def bits(self):
        found = {}
        for name, ids in (("items", IDS), ("w", None)):
            state = self.client.state(name, ids) | {"weights": self.client.pull(name, ids)}
            found |= {(name, key): np.asarray(value).tobytes() for key, value in state.items()}
        return found


def undisturbed(steps):
    from tests.local import LocalCluster

    with LocalCluster(1) as cluster, cluster.connect() as client:
        run = Adam(client)
        for _ in range(steps):
            run.step()
        return run.bits()
