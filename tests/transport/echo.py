"""An echo server. Run as a program, it prints its endpoint and serves until its input closes."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import numpy as np

from ps.protocol.transport import Endpoint
from ps.transport.server import Server
from tests.shared import ROOT

TOKEN = "correct-horse-battery-staple"
KINDS = ("grpc", "tcp", "shm")


WAKE = threading.Event()  # ends the sleeps that tests have abandoned


def echo(header, payload, allocate):
    if header.startswith(b"sleep "):
        WAKE.wait(float(header[6:]))
    reply = allocate(len(payload))
    assert payload.ctypes.data % 64 == 0 or not len(payload)
    assert not np.may_share_memory(reply, payload)
    reply[:] = payload
    return header, reply


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def exchange(link, header=b"head", payload=None, timeout=20.0):
    link.send(header, noise(100) if payload is None else payload, timeout)
    return link.receive(timeout)


def eventually(condition, seconds=10.0):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


@contextlib.contextmanager
def echo_process():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, **pipes) as process:
        try:
            yield process, Endpoint(*json.loads(process.stdout.readline()))
        finally:
            process.kill()


if __name__ == "__main__":
    server = Server({TOKEN: echo}, host="127.0.0.1", direct=True)
    print(json.dumps(server.endpoint), flush=True)
    sys.stdin.read()
