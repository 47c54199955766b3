"""A user's program, which runs under a released source tree or under this one.

Its working directory decides which `ps` and which `tests.local` it gets. The model and its
gradients always come from the release's `tests/training.py`.
"""

import hashlib
import itertools
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import ps

SYNC = {"mode": "sync", "rank": 0, "workers": 1}


def digest(training, client):
    found = training.everything(client)
    return {str(key): hashlib.sha256(value).hexdigest() for key, value in found.items()}


def train(training, connect, folder):
    """Leaves every kind of record in the log. Returns a client that is still in the group."""
    with connect() as client:
        training.create(client)
        training.train(client, range(3))
        client.assign("adam", training.IDS[:9], np.ones((9, 7)))
        client.save(f"{folder}/saved")
        client.scale(3)
        training.train(client, range(3, 6))
    client = connect(**SYNC)
    training.train(client, range(6, 9))
    return client


def copy_during_moves(training, folder):
    """Copies the state folder before each call to the shards. Only the release can run this."""
    from ps.server.fleet import Fleet

    from tests.local import LocalCluster

    send, numbers = Fleet.send, itertools.count()

    def copy_and_send(*arguments):
        shutil.copytree(f"{folder}/state", f"{folder}/moving-{next(numbers)}", copy_function=_copy)
        return send(*arguments)

    with LocalCluster(2, state_dir=f"{folder}/state") as cluster, cluster.connect() as client:
        training.create(client)
        training.train(client, range(6))
        with mock.patch.object(Fleet, "send", copy_and_send):
            client.scale(3)
            client.scale(1)
        training.train(client, range(6, 9))
        return digest(training, client)


def _copy(source, target):
    """Most of a log's file is space that was allocated ahead."""
    data = Path(source).read_bytes()
    is_log = Path(source).name.startswith("log-")
    Path(target).write_bytes(data.rstrip(b"\0") + bytes(4096) if is_log else data)


def obey(training):
    """Evaluates each line of the input, and prints its value or its error."""
    names = {"ps": ps, "training": training, "digest": digest}
    for line in sys.stdin:
        try:
            answer = {"value": eval(line, names)}
        except ps.Error as error:
            answer = {"error": str(error)}
        print(json.dumps(answer, default=repr), flush=True)


def main(release, action, folder, *arguments):
    training = SimpleNamespace(**runpy.run_path(f"{release}/tests/training.py"))
    if action == "obey":
        obey(training)
        return
    if action == "move":
        print(json.dumps(copy_during_moves(training, folder)))
        return
    if action == "work":
        address, token, transport = arguments
        options = {"token": token, "transport": transport}
        with train(training, lambda **more: ps.connect(address, **options, **more), folder) as c:
            print(json.dumps(digest(training, c)))
        return
    from tests.local import LocalCluster

    if action == "die":
        cluster = LocalCluster(2, state_dir=f"{folder}/state")
        print(json.dumps(digest(training, train(training, cluster.connect, folder))), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    with LocalCluster(3, state_dir=f"{folder}/state") as cluster, cluster.connect(**SYNC) as client:
        found = digest(training, client)
        training.train(client, range(9, 14))
        print(json.dumps([found, digest(training, client)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
