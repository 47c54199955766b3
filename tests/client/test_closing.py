"""Futures that are still queued when their client closes."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import ps
from ps.client.call_queue import CallQueue
from tests.local import LocalCluster
from tests.transport.echo import eventually

STEP = {"t": ps.GradientSlice([1, 2, 3], -np.ones((3, 1), np.float32))}

EXITING = """
import threading
from ps.client.call_queue import CallQueue
from ps.errors import UnavailableError

def call():
    threading.main_thread().join()
    print("tried")
    raise UnavailableError("gave up")

turns = CallQueue()
futures = [turns.submit(call) for _ in range(5)]
"""


@pytest.mark.filterwarnings("ignore::ps.LostPushWarning")
def test_with_the_cluster_gone_only_one_of_them_waits_out_the_timeout():
    with LocalCluster(1) as cluster:
        client = cluster.connect(timeout=2)
        client.create_table("t", 1, optimizer=ps.Sgd(lr=1.0))
    first = client.pull_async({"t": [1]})
    queued = [client.push_async(STEP) for _ in range(6)] + [client.pull_async({"t": [1]})]
    client.close()
    assert "not sent" not in str(first.exception(0))
    for future in queued:
        with pytest.raises(ps.UnavailableError, match=r"this call was not sent.*closing.*shard 0"):
            future.result(0)


def test_the_same_goes_for_a_program_that_just_ends():
    done = subprocess.run([sys.executable, "-c", EXITING], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["tried"]), done.stderr


@pytest.mark.parametrize(
    ("closing", "failure"), [(True, ps.InvalidError), (False, ps.UnavailableError)]
)
def test_otherwise_a_failure_stops_no_later_call(closing, failure):
    turns, go = CallQueue(), threading.Event()

    def fail():
        go.wait(30)
        raise failure("no")

    first, second = turns.submit(fail), turns.submit(lambda: "sent")
    if closing:
        threading.Thread(target=turns.close, args=[lambda: None]).start()
        eventually(lambda: turns._closed)
    with pytest.raises(TimeoutError):
        second.result(0.01)
    go.set()
    assert isinstance(first.exception(), failure) and second.result() == "sent"
