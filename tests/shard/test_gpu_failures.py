"""A shard whose GPU fails, on the emulator. The test does what Ray does when a process ends."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ps
from ps.kernels.cuda.source import update_source
from ps.shard import registration
from tests.cluster.support import wait_until
from tests.kernels.emulator import emulated_gpu
from tests.local import LocalCluster
from tests.training import counter, ones

IDS = range(50)


@pytest.fixture(autouse=True)
def frequent_reports(monkeypatch):
    monkeypatch.setattr(registration, "REPORT_SECONDS", 0.05)


@contextlib.contextmanager
def serving():
    with (
        emulated_gpu() as card,
        LocalCluster(1, device="cuda") as cluster,
        cluster.connect(timeout=60) as client,
    ):
        counter(client)
        client.push(ones(IDS))
        yield card, cluster, client


def restart_once_it_ends(card, cluster):
    wait_until(lambda: cluster.ended == [0], 30)
    cluster.stop(0)
    card.new_process()
    cluster.start(0)


CALLS = {  # The kernel that crashes, a call that launches it, and what the rows hold afterwards.
    "pull": ("read_rows", lambda client, _: client.pull("count", IDS), 1),
    "push": ("update", lambda client, _: client.push(ones(IDS)), 2),
    "save": ("read_rows", lambda client, path: client.save(path), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sticky_error_ends_the_process_and_the_call_waits_for_the_next(name, tmp_path):
    crashing, call, expected = CALLS[name]
    with serving() as (card, cluster, client), ThreadPoolExecutor(1) as thread:
        card.crash = lambda kernel: 700 if kernel == crashing else 0
        outcome = thread.submit(call, client, tmp_path)
        restart_once_it_ends(card, cluster)
        outcome.result()
        assert (client.pull("count", IDS) == expected).all()


def test_a_sticky_error_in_a_snapshot_ends_the_process():
    with (
        emulated_gpu() as card,
        LocalCluster(1, device="cuda", durability="checkpoint", snapshot_every=0.01) as cluster,
        cluster.connect() as client,
    ):
        counter(client)
        card.crash = lambda _: 719 * (threading.current_thread().name == "shardwell-snapshots")
        client.push(ones(IDS))
        wait_until(lambda: cluster.ended == [0], 30)


def test_a_sticky_error_in_a_recovery_is_reported_and_ends_the_process(monkeypatch):
    def crash_after_the_self_test(_):
        card.crash = lambda kernel: 719 if kernel == "update" else 0

    with serving() as (card, cluster, client):
        with monkeypatch.context() as patch:
            patch.setattr("ps.kernels.cuda.selftest.check_kernels", crash_after_the_self_test)
            cluster.restart(0)
            wait_until(lambda: cluster.ended == [0], 30)
        with pytest.raises(ps.DeviceError, match=r"shard 0 cannot serve.*status 719"):
            client.pull("count", IDS)
        restart_once_it_ends(card, cluster)
        wait_until(lambda: client.status()["shards"][0]["state"] == "serving")
        assert (client.pull("count", IDS) == 1).all()


def test_a_kernel_that_crashes_in_the_self_test_fails_the_launch():
    with emulated_gpu() as card, pytest.raises(ps.DeviceError, match=r"shard 0.*status 715"):
        card.crash = lambda kernel: 715
        LocalCluster(1, device="cuda")


def test_a_shard_with_one_wrong_kernel_refuses_to_serve():
    adam = update_source(ps.Adam().step(1, sparse=True, ndim=2).rule)

    def miscompile(source):
        return source.replace("sqrtf(", "1.000001f * sqrtf(") if source == adam else source

    with (
        emulated_gpu(miscompile=miscompile),
        pytest.raises(ps.DeviceError, match=r"shard 0.*self-test.*rule adam"),
    ):
        LocalCluster(1, device="cuda")
