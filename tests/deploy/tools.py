"""Outside programs that tests call. `.ci/tools` installs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shared import ROOT

BIN = Path(sys.executable).parent
DEPLOY = ROOT / "deploy"


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name):
    folders = [ROOT / ".venv/tools/bin", BIN, *os.get_exec_path(), "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found or unavailable(f"{name} is not installed; run .ci/tools")


def require_namespaces():
    probe = subprocess.run(
        [tool("unshare"), "--net", "--pid", "--fork", "true"], capture_output=True
    )
    if probe.returncode:
        unavailable(f"cannot make namespaces here: {probe.stderr.decode().strip()}")


def call(*command, code=0, timeout=200, **options):
    """Runs it to its end, and requires that exit code."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == code, f"{words}\n{done.stdout}\n{done.stderr}"
    return done
