"""The committed project, installed as a user would, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import ps
from tests.deploy.tools import call
from tests.shared import ROOT
from tests.test_public import commands
from tests.transport.certificates import issue

PINS = (ROOT / "constraints-dev.txt").read_text().splitlines()
(TORCH,) = (pin for pin in PINS if pin.startswith("torch=="))

WORKER = """
import ssl, sys, urllib.request
import numpy as np, ps

address, metrics, token = sys.argv[1:]
ids = np.arange(1000)
for transport in ("grpc", "auto"):
    with ps.connect(address, transport=transport) as client:
        client.create_table(transport, 8, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())
        client.push({transport: ps.GradientSlice(ids, np.ones((1000, 8), np.float32))})
        assert (client.pull(transport, ids) == -1).all()
context = ssl.create_default_context(cafile=ps.Tls.from_environment().ca)
request = urllib.request.Request(
    f"https://{metrics}/metrics", headers={"Authorization": f"Bearer {token}"}
)
assert b"shardwell_parameter_steps_total" in urllib.request.urlopen(request, context=context).read()
"""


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
    run("env/bin/pip", "install", "-q", requirement, TORCH)
    result = json.loads(run("env/bin/shardwell", "train", "--json").splitlines()[-1])
    assert result["auc"] > 0.7


def lowest(requirements):
    """Each at its lower bound, except PyTorch, of which every other build is gigabytes."""
    for requirement in map(Requirement, requirements):
        (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
        yield TORCH if requirement.name == "torch" else f"{requirement.name}=={bound}"


@pytest.mark.long
@pytest.mark.ray
@pytest.mark.timeout(2400)
def test_the_commands_work_with_every_dependency_at_its_lower_bound(tmp_path):
    """What those depend on in turn is the newest that they allow, as it would be for a user."""
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CI")}

    def run(*command, code=0):
        return call(*command, code=code, cwd=tmp_path, env=variables, timeout=900)

    def shardwell(*arguments):
        return json.loads(run("env/bin/shardwell", *arguments, "--json").stdout.splitlines()[-1])

    described = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = described["project"]
    needs = project["dependencies"] + project["optional-dependencies"]["train"]
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "-q", *lowest(needs + described["build-system"]["requires"]))
    run("env/bin/pip", "install", "-q", "--no-build-isolation", "--no-deps", ROOT)

    for path, _ in commands():
        assert "Usage" in run("env/bin/shardwell", *path.split()[1:], "--help").stdout
    for command in ("export", "scale"):
        assert "Missing" in run("env/bin/shardwell", command, code=2).stderr

    assert shardwell("train", "--out", "model")["auc"] > 0.7
    assert list(tmp_path.glob("model/**/*.png")) and list(tmp_path.glob("model/**/*tfevents*"))
    for kind in ("safetensors", "parquet"):
        shardwell("export", "model", kind, "--format", kind)

    variables |= ps.Tls(**issue(tmp_path / "certificates")).environment()
    (tmp_path / "cluster.yaml").write_text("shards: 2\nstate_dir: state")
    up = shardwell("up", "--config", "cluster.yaml")
    try:
        token = (tmp_path / "state/up.token").read_text()
        run("env/bin/python", "-c", WORKER, up["address"], up["metrics_address"], token)
        shardwell("scale", "--shards", 3, "--state-dir", "state")
        assert "3 of 3 shards" in run("env/bin/shardwell", "status", "--state-dir", "state").stdout
        shardwell("checkpoint", "save", "saved", "--state-dir", "state")
    finally:
        shardwell("down", "--no-save", "--state-dir", "state")
    for command in ("verify", "inspect"):
        run("env/bin/shardwell", "checkpoint", command, "saved")
    variables = {name: value for name, value in variables.items() if "SHARDWELL_TLS" not in name}
    check = "import ps; assert (ps.connect(transport='tcp').pull('auto', [7]) == -1).all()"
    run("env/bin/shardwell", "run", "--restore", "saved", "--", "env/bin/python", "-c", check)

    # These reach the corners of pyarrow, and compare numpy's bits with those of the kernels.
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    run("env/bin/pip", "install", "-q", "pytest", "pytest-timeout", "hypothesis")
    chosen = ["tests/train/data", "tests/client/test_bags.py", "-m", "not long and not ray"]
    run("env/bin/python", "-m", "pytest", "-q", *chosen)
