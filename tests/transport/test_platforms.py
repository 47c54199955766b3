"""Programs and builds of Python that are not like ours."""

import ctypes
import errno
import json
import subprocess
import sys

import pytest

from ps.errors import InvalidError
from ps.transport.direct import memfd
from tests.shared import ROOT
from tests.transport.certificates import issue
from tests.transport.echo import exchange

UNUSUAL = """
import fcntl, json, os, signal, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
for module, starts in ((os, ("memfd_", "MFD_")), (fcntl, ("F_SEAL", "F_ADD_SEALS", "F_GET_SEALS"))):
    for name in [name for name in dir(module) if name.startswith(starts)]:
        delattr(module, name)

import pytest
from ps.errors import UnavailableError
from ps.tls import Tls
from ps.transport.direct import zero_copy_send
from ps.transport.network import Network
from ps.transport.server import Server
from tests.transport.echo import TOKEN, echo, exchange, noise

tls = Tls(**json.loads(sys.argv[1]))
plain = Server({TOKEN: echo}, host="127.0.0.1", direct=True)
secure = Server({TOKEN: echo}, host="127.0.0.1", direct=True, tls=tls)

def connect(kind):
    if kind == "tls":
        return Network(TOKEN, tls=tls).connect(secure.endpoint, 20)
    return Network(TOKEN, transport=kind).connect(plain.endpoint, 20)

for kind in ("shm", "tcp", "grpc", "tls"):
    for size in (10, 2 << 20):
        link = connect(kind)
        assert exchange(link)[1].tobytes() == noise(100).tobytes()
        link._wire.hang_up()  # as its alarm does
        with pytest.raises(UnavailableError):
            exchange(link, payload=link.scratch(size))
    link = connect(kind)
    with pytest.raises(UnavailableError):
        exchange(link, b"sleep 5", timeout=0.05)
    print(link.kind, flush=True)

link, send = connect("tcp"), zero_copy_send.send
zero_copy_send.send = lambda *given: (link._wire.hang_up(), send(*given))[1]
with pytest.raises(UnavailableError, match="Broken pipe"):
    link.send(b"", link.scratch(2 << 20), 20)
assert not signal.pthread_sigmask(signal.SIG_BLOCK, ()) and not signal.sigpending()
print("spliced")
"""


def test_neither_the_default_for_sigpipe_nor_conda_forges_python_gets_in_the_way(tmp_path):
    command = [sys.executable, "-Wignore", "-c", UNUSUAL, json.dumps(issue(tmp_path))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    expected = ["shm", "tcp", "grpc", "grpc", "spliced"]
    assert (done.returncode, done.stdout.split()) == (0, expected), done.stderr


def forbidden(*_):
    ctypes.set_errno(errno.EPERM)
    return -1


@pytest.mark.parametrize(
    ("create", "reason"), [(None, "C library lacks"), (forbidden, "Operation not permitted")]
)
def test_where_memory_cannot_be_shared_the_reason_is_given(
    serve, connect, monkeypatch, caplog, create, reason
):
    able = serve().endpoint
    with monkeypatch.context() as patch:
        patch.setattr(memfd, "_memfd_create", create)
        unable = serve().endpoint
        assert reason in caplog.text
        with pytest.raises(InvalidError, match=f"this process cannot share memory.*{reason}"):
            connect(able, "shm")
        link = connect(able)
        assert link.kind == "tcp" and exchange(link)[0] == b"head"
    with pytest.raises(InvalidError, match="the server offers no shared memory"):
        connect(unable, "shm")
