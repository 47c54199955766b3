"""MGET of a table's rows from Valkey or Redis, decoded into one array."""

import os
import shutil
import socket
import subprocess
import time

import numpy as np

from benchmarks import timing
from benchmarks.jobs import JobError
from benchmarks.workload import WIDTH, Workload, first_rows

_PORT = 6399


def find_server():
    names = os.environ.get("VALKEY_SERVER"), "valkey-server", "redis-server"
    if found := next(filter(None, (name and shutil.which(name) for name in names)), None):
        return found
    raise JobError("valkey-server or redis-server is needed; give its path in VALKEY_SERVER")


def _keys(ids):
    return ids.view("V8").tolist()


def _library(client):
    def pull(ids):
        return np.frombuffer(b"".join(client.mget(_keys(ids))), np.float32).reshape(-1, WIDTH)

    return pull


def _by_hand(count):
    """The least that any client can do. It works only if every row is there."""
    connection = socket.create_connection(("127.0.0.1", _PORT))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    head, keys = b"*%d\r\n$4\r\nMGET\r\n" % (count + 1), np.zeros(count, "S4,<i8,S2")
    keys["f0"], keys["f2"] = b"$8\r\n", b"\r\n"
    row = np.dtype(f"S{len(f'${4 * WIDTH}') + 2},({WIDTH},)<f4,S2")
    start = len(b"*%d\r\n" % count)
    reply = bytearray(start + count * row.itemsize)

    def pull(ids):
        keys["f1"] = ids
        connection.sendall(head + keys.tobytes())
        assert connection.recv_into(reply, len(reply), socket.MSG_WAITALL) == len(reply)
        return np.frombuffer(reply, row, offset=start)["f1"].copy()

    return pull


def measure(data, server):
    """Each system's times in milliseconds. The server ends with the job."""
    import redis

    work = Workload.load(data)
    subprocess.Popen([server, "--port", str(_PORT), "--bind", "127.0.0.1", "--save", ""])
    time.sleep(1.0)
    client = redis.Redis("127.0.0.1", _PORT)
    assert redis.utils.HIREDIS_AVAILABLE
    for ids in np.array_split(np.arange(work.rows), 200):
        client.mset(dict(zip(_keys(ids), map(bytes, first_rows(ids)), strict=True)))
    pulls = {"redis-py with hiredis": _library(client), "a client by hand": _by_hand(256)}
    return {name: timing.pull_times(pull, work) for name, pull in pulls.items()}
