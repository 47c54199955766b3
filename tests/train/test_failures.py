"""The real command, stopped in the middle of training."""

import os
import signal

import pytest

from tests.local import LocalCluster
from tests.train.support import assert_gone, outcome, started, wait_until


def endless(logs, tmp_path, *words):
    (tmp_path / "tmp").mkdir()
    words += "--epochs", 10**6, "--out", tmp_path / "out"
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")} if "--address" in words else None
    return started("train", logs / "train.csv", *words, env=environment, start_new_session=True)


@pytest.mark.ray
def test_ctrl_c_leaves_a_model_and_no_process(logs, tmp_path):
    with endless(logs, tmp_path) as process:
        wait_until((tmp_path / "out/model.json").exists, process)
        family = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole group too.
        done = outcome(process)
    assert done.code == 130 and "--resume" in done.err and "Traceback" not in done.err
    assert_gone(family)


@pytest.mark.parametrize(
    ("victim", "code", "message"),
    [("worker", 1, "worker 1 was killed"), ("parent", 143, "Interrupted")],
)
def test_a_signal_is_reported_and_cleaned_up_after(logs, tmp_path, victim, code, message):
    with LocalCluster() as cluster:
        words = "--address", cluster.address, "--workers", 2, "--mode", "sync"
        with endless(logs, tmp_path, *words) as process:
            wait_until((tmp_path / "out/model.json").exists, process)
            workers = sorted(process.children(), key=lambda worker: worker.cmdline()[-2])
            workers[1].kill() if victim == "worker" else process.terminate()
            done = outcome(process)
    assert done.code == code and message in done.err and "Traceback" not in done.err
    assert_gone(workers)
    assert not [*(tmp_path / "tmp").glob("shardwell-train-*")]
