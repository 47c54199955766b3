"""`ps.launch` with a private Ray."""

import contextlib
import importlib.metadata
import ipaddress
import mmap
import os
import re
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

import ps
from ps.cluster import discovery, runtime
from ps.cluster.launcher import resolve_config
from ps.errors import DeviceError, Error, LaunchError
from ps.transport.security.tokens import find_token
from tests.cluster.support import (
    Adam,
    alive,
    family,
    started,
    undisturbed,
    wait_until,
)
from tests.deploy.tools import call, require_namespaces, tool
from tests.shared import ROOT

pytestmark = pytest.mark.ray

SCRIPT = """
import json, os, signal, sys, time
import ps

signal.signal(signal.SIGINT, signal.default_int_handler)
cluster = ps.launch(1)
if os.fork() == 0:
    sys.exit()  # runs the exit handlers, which must leave the parent's cluster alone
os.wait()
ps.connect(cluster.address).status()
if (child := os.fork()) == 0:
    sys.stdin.read()  # like a DataLoader's worker, it holds the parent's descriptors
    os._exit(0)
print(cluster.address, child, *cluster._supervisor.config.own_folders(), flush=True)
time.sleep(200)
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture
def leaves_nothing():
    before = set(family())
    yield
    assert set(alive(family())) <= before


@pytest.mark.long
def test_more_shards_than_cores_on_loopback_only(leaves_nothing, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.top_pad=262144")
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        cluster = ps.launch(3, device=["cpu", "numpy", "cpu"], metrics_port=0)
    finally:
        os.sched_setaffinity(0, cores)
    with cluster, ps.connect(cluster.address) as client:
        Adam(client).step()
        shards = client.status()["shards"]
        assert [shard["device"] for shard in shards] == ["cpu", "numpy", "cpu"]
        assert len({shard["pid"] for shard in shards if shard["rows"]}) == 3
        shard = psutil.Process(shards[0]["pid"])
        assert shard.nice() == psutil.Process().nice()
        assert shard.environ()["GLIBC_TUNABLES"] == environment["GLIBC_TUNABLES"]
        processes = family(cluster._supervisor.process.pid)
        (raylet,) = (" ".join(each.cmdline()) for each in processes if each.name() == "raylet")
        assert re.search(r"--gcs-address=(\S+)", raylet)[1] not in discovery.local_heads()
        sockets = [each for process in processes for each in process.net_connections()]
        assert sockets and all(is_loopback(each.laddr.ip) for each in sockets)
        folders = [Path(folder) for folder in cluster._supervisor.config.own_folders()]
        logs = [file for folder in folders for file in folder.glob("**/logs/*") if file.is_file()]
        public = [repr(cluster), *(" ".join(each.cmdline()) for each in processes)]
        public += [file.read_text(errors="replace") for file in logs]
        assert logs and not any(cluster.token in text for text in public)
        assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == (environment, handler)
    cluster.shutdown()
    assert not alive(processes)
    assert not any(folder.exists() for folder in folders)
    assert find_token(cluster.address) is None


def test_it_contacts_no_other_address(tmp_path):
    """It runs in a namespace with only loopback, so that even a failure sends nothing."""
    require_namespaces()
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    script = (
        "import ps, sys, time\n"
        "with ps.launch(1, metrics_port=0) as cluster, ps.connect(cluster.address) as client:\n"
        "    client.status(); time.sleep(2)\n"
        "assert 'ray' not in sys.modules"
    )
    strace = [tool("strace"), "-f", "-qq", "--seccomp-bpf", "-o", trace]
    calls = ["-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"]
    isolated = ["unshare", "--net", "bash", "-c", '"$0" link set lo up && exec "$@"', tool("ip")]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # This path is too long for Ray's sockets.
    variables |= {"HOME": str(home), "TMPDIR": str(home)}
    call(*isolated, *strace, *calls, sys.executable, "-c", script, env=variables)
    text = trace.read_text(errors="replace")
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text)
    assert len(addresses) > 10
    assert [address for address in addresses if not is_loopback(address)] == []
    assert "htons(53)" not in text
    assert list(home.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["crash", "ctrl-c"])
def test_the_end_of_the_script_leaves_nothing(number):
    with started(sys.executable, "-c", SCRIPT) as script:
        address, child, *folders = script.stdout.readline().split()
        processes = [each for each in family(script.pid) if each.pid != int(child)]
        assert len(processes) > 4 and all(map(os.path.isdir, folders))
        script.send_signal(number)
        wait_until(lambda: not alive(processes))
        assert not any(map(os.path.exists, folders))
        assert find_token(address) is None


def test_a_crash_while_launching_leaves_nothing():
    def raylet_folder():  # A new process has its name before it has its command line.
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in family(script.pid):
                if each.name() == "raylet":
                    return re.search(r"--temp_dir=(\S+)", " ".join(each.cmdline()))
        return None

    with started(sys.executable, "-c", SCRIPT) as script:
        scratch = wait_until(raylet_folder)[1]
        processes = family(script.pid)
        script.kill()
        wait_until(lambda: not alive(processes))
    assert not os.path.exists(scratch)


def test_a_killed_supervisor_takes_along_even_a_ray_that_lacks_a_setting(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'ps.cluster.supervisor' in sys.orig_argv:\n"
        "    from ps.cluster import discovery, runtime\n"
        "    runtime._PRIVATE['dropped_by_a_later_ray'] = 1\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with ps.launch(1) as cluster:
        processes = family(cluster._supervisor.process.pid)
        (raylet,) = (each for each in processes if each.name() == "raylet")
        assert raylet.environ()["RAY_dropped_by_a_later_ray"] == "1"
        cluster._supervisor.process.kill()
        wait_until(lambda: not alive(processes), 30)
    assert not any(map(os.path.exists, cluster._supervisor.config.own_folders()))
    assert find_token(cluster.address) is None


def test_a_state_folder_resumes_and_serves_one_cluster_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"state_dir": "state", "durability": "fsync"}
    with ps.launch(2, **options) as first, ps.connect(first.address) as client:
        run = Adam(client)
        run.step()
        with pytest.raises(Error, match=re.escape(str(tmp_path / "state"))):
            ps.launch(1, state_dir="state", durability="checkpoint")
        run.step()
        processes = family(first._supervisor.process.pid)
        # All are suspended first, so that none notices another's end.
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                end(process)
    with ps.launch(3, state_dir="state") as second, ps.connect(second.address) as run.client:
        status = run.client.status()
        assert (len(status["shards"]), status["durability"]) == (3, "fsync")
        run.step()
        assert run.bits() == undisturbed(3)


@pytest.mark.long
def test_a_restore_that_fails_keeps_its_options_for_the_next_try(tmp_path):
    saved = shutil.copytree(ROOT / "tests/fixtures/v1/full", tmp_path / "saved")
    for chunk in saved.glob("chunk-*"):
        chunk.write_bytes(bytes(chunk.stat().st_size))
    with pytest.raises(Error, match="chunk-"):
        ps.launch(2, state_dir=tmp_path / "state", restore=saved, durability="fsync")
    config = resolve_config({"state_dir": tmp_path / "state"})
    assert (config.shards, config.settings.durability) == (2, "fsync")


def test_the_installed_ray_reads_every_variable_that_we_set():
    """Ray ignores one that it does not know, so nothing else would tell."""
    raylet = importlib.metadata.distribution("ray").locate_file("ray/core/src/ray/raylet/raylet")
    with open(raylet, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as program:
        assert [name for name in runtime._PRIVATE if program.find(f"RAY_{name}".encode()) < 0] == []


def test_a_taken_port_is_named(leaves_nothing):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(Error, match=str(port)):
            ps.launch(1, port=port)


def test_shards_that_do_not_fit_say_what_is_missing(leaves_nothing):
    with pytest.raises(LaunchError, match=r"room for 0 of 2 new shards.*needs 4096 CPU.*127.0.0.1"):
        ps.launch(2, cpus_per_shard=4096)


def test_a_missing_gpu_is_no_fall_back_to_the_cpu(leaves_nothing, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError, match="needs a GPU"):
        ps.launch(1, device="cuda")


def test_a_dead_ray_address_is_named(leaves_nothing):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(LaunchError, match=f"no Ray head answers at {address}"):
            ps.launch(1, ray_address=address)
