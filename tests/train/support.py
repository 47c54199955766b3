"""Running the commands, in this process without Ray or as a user would."""

import csv
import io
import json
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from unittest import mock

import numpy as np
import psutil

import ps
from ps.cli import main
from tests.local import LocalCluster


@dataclass
class Outcome:
    """What one run of a command left: its exit code and its output."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out.splitlines()[-1])


def shardwell(*words):
    """Real workers and sockets, with the shards in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(ps, "launch", LocalCluster),
        mock.patch.object(sys, "argv", ["shardwell", *map(str, words)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            return Outcome(end.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


@contextmanager
def started(*words, **options):
    """The real command. Everything that it starts must be gone soon after it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen([sys.executable, "-m", "ps", *map(str, words)], **pipes, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def outcome(process):
    out, err = process.communicate(timeout=240)
    return Outcome(process.returncode, out, err)


def command(*words):
    with started(*words) as process:
        return outcome(process)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 200
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_gone(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(gone, processes)))


def progress_of(folder):
    return json.loads((folder / "model.json").read_text())["progress"]


def write_shop(path, rows, seed=0, columns="click,buy,weight,user,item,shop,price"):
    """Writes a log in which the user decides `click`, and the item `buy`."""
    random = np.random.default_rng(seed)
    user, item = random.integers(40, size=(2, rows))
    cells = {
        "click": (random.random(rows) < np.where(user % 2, 0.85, 0.15)).astype(int),
        "buy": (random.random(rows) < np.where(item % 4, 0.05, 0.7)).astype(int),
        "weight": random.choice([0, 0.5, 1, 4], rows),
        "user": [f"u{each}" for each in user],
        "item": [f"i{each}" for each in item],
        "shop": [f"s{each % 3}" for each in item],
        "area": [f"a{each % 5}" for each in user],
        "price": random.integers(100, size=rows),
        "age": random.integers(18, 80, size=rows),
    }
    lines = zip(*([name, *cells[name]] for name in columns.split(",")), strict=True)
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return cells


def scores_in(text):
    """Returns the columns that `predict` has written, by their names."""
    names, *rows = csv.reader(io.StringIO(text))
    return dict(zip(names, np.array(rows, float).T, strict=True))
