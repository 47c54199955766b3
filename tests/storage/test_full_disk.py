"""The log, saves and exports on a real file system that is full."""

import shutil
import subprocess
import sys

import pytest

from tests.shared import ROOT

MOUNT = 'mount -t tmpfs -o size=2m small "$0" && exec "$@"'


def test_a_really_full_disk_refuses_and_harms_nothing(tmp_path):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("a private tmpfs cannot be mounted here")
    command = [*mounted, sys.executable, "-m", "tests.storage.full_disk", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
