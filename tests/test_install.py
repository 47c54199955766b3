"""The committed project, installed as a user would, away from the checkout."""

import json
import subprocess
import sys

import pytest

from tests.shared import ROOT


@pytest.mark.long
@pytest.mark.ray
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_trainer_runs_from_a_clean_install(tmp_path, source):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    requirement = f"shardwell[train] @ git+file://localhost{ROOT}"  # older pips insist on a host
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        requirement = f"{next(tmp_path.glob('*.whl'))}[train]"
    run(sys.executable, "-m", "venv", "env")
    pins = (ROOT / "constraints-dev.txt").read_text().splitlines()
    run("env/bin/pip", "install", "-q", requirement, *(p for p in pins if p.startswith("torch==")))
    result = json.loads(run("env/bin/shardwell", "train", "--json").splitlines()[-1])
    assert result["auc"] > 0.7
