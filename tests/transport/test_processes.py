"""Servers in other processes: killed, frozen, and beside forks."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from ps.errors import UnavailableError
from tests.transport.echo import KINDS, TOKEN, echo_process, eventually, exchange, noise

FORKS = """
import json, os, signal, sys, threading
import numpy as np
from ps.errors import InvalidError
from ps.protocol.transport import Endpoint
from ps.transport.network import Network
from ps.transport.server import Server

endpoint, token = Endpoint(*json.loads(sys.argv[1])), os.environ["TOKEN"]
own = Server({token: lambda h, p, a: (h, p)}, host="127.0.0.1", direct=True)

def connect_all():
    return [
        Network(token, transport=kind).connect(where, 20)
        for kind in ("grpc", "tcp", "shm") for where in (endpoint, own.endpoint)
    ]

def use(links):
    for link in links:
        link.send(b"head", np.arange(200, dtype=np.uint8), 20)
        header, payload = link.receive(20)
        assert header == b"head" and payload.tolist() == list(range(200))

def keep_busy():
    while not done.is_set():
        use(busy)

idle, busy, done = connect_all(), connect_all(), threading.Event()
thread = threading.Thread(target=keep_busy)
thread.start()
for _ in range(5):
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            use(idle)
            os._exit(3)
        except InvalidError as error:
            assert "fork" in str(error)
        for link in idle + busy:
            link.close()
        use(connect_all())
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    use(idle)
done.set()
thread.join()
"""


def test_forks_disturb_nobody_and_children_can_connect():
    """The script also ends with its server and links open, which must not keep it alive."""
    with echo_process() as (_, endpoint):
        command = [sys.executable, "-Wignore", "-c", FORKS, json.dumps(endpoint)]
        environment = os.environ | {"TOKEN": TOKEN}
        environment.pop("GRPC_ENABLE_FORK_SUPPORT", None)
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=90
        )
    assert (result.stdout.split(), result.stderr, result.returncode) == (["0"] * 5, "", 0)


def test_a_frozen_server_times_out_and_a_killed_one_fails(connect):
    with echo_process() as (process, endpoint):
        frozen, killed = ([connect(endpoint, kind) for kind in KINDS] for _ in range(2))
        replies = [exchange(link, payload=noise(300_000))[1] for link in killed]
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        for link in frozen:
            with pytest.raises(UnavailableError, match="did not answer"):
                exchange(link, payload=np.zeros(40 << 20, np.uint8), timeout=0.2)
            with pytest.raises(UnavailableError, match="did not answer"):
                connect(endpoint, link.kind, timeout=0.1)
        process.kill()
        process.wait()
        assert all(np.array_equal(reply, noise(300_000)) for reply in replies)
        for link in killed:
            with pytest.raises(UnavailableError, match="lost the connection"):
                exchange(link)
        assert endpoint.local not in Path("/proc/net/unix").read_text()


def test_a_server_keeps_nothing_of_clients_that_have_gone(connect):
    with echo_process() as (process, endpoint):
        server = psutil.Process(process.pid)
        files = server.num_fds()
        for kind in KINDS * 5:
            link = connect(endpoint, kind)
            for size in (10, 100_000, 1_000_000):
                exchange(link, payload=noise(size))
            if kind == "shm":
                assert "memfd:shardwell" in Path(f"/proc/{process.pid}/maps").read_text()
            link.close()
        eventually(lambda: server.num_fds() <= files)
        eventually(lambda: "memfd:shardwell" not in Path(f"/proc/{process.pid}/maps").read_text())
