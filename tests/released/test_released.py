"""Runs each release's own source, from git, against this one."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.local import LocalCluster
from tests.shared import ROOT

RELEASES = ["daf3e14"]
PROGRAM = Path(__file__).with_name("program.py")

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]  # A release compiles its kernels anew.


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    tree = tmp_path_factory.mktemp(request.param)
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {request.param}")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return tree


def run(source, release, *arguments, status=0):
    done = subprocess.run(
        [sys.executable, PROGRAM, release, *arguments],
        cwd=source,
        env=os.environ | {"PYTHONPATH": str(source)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def killed(release, tmp_path_factory):
    """The folder that the release left at a `kill -9`, and the model as it stood then."""
    folder = tmp_path_factory.mktemp("killed")
    return folder, run(release, release, "die", folder, status=-signal.SIGKILL)


def test_what_a_release_left_at_a_kill_resumes_bit_for_bit(release, killed, tmp_path):
    folder, model = killed
    theirs, ours = (
        run(source, release, "resume", shutil.copytree(folder, tmp_path / name))
        for name, source in (("theirs", release), ("ours", ROOT))
    )
    assert ours[0] == model != ours[1]
    assert ours == theirs


def test_a_released_worker_trains_against_these_servers(release, killed, tmp_path, transport):
    with LocalCluster(2) as cluster:
        arguments = tmp_path, cluster.address, cluster.token, transport
        assert run(release, release, "work", *arguments) == killed[1]
