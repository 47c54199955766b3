"""Runs each release's own source, from git, against this one."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ps
from tests import training
from tests.cluster.support import started
from tests.local import LocalCluster
from tests.released.program import digest
from tests.scans import scanned
from tests.serving.support import catch_up, follow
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


def test_a_scaling_that_a_release_left_at_any_step_is_finished(release, tmp_path):
    model = run(release, release, "move", tmp_path)
    theirs = SimpleNamespace(**runpy.run_path(f"{release}/tests/training.py"))
    phases = set()
    for folder in tmp_path.glob("moving-*"):
        move = json.loads((folder / "cluster.json").read_text())["data"]["move"]
        phases.add(move["phase"])
        shards = move["target"]["shards"]
        with LocalCluster(shards, state_dir=folder) as cluster, cluster.connect() as client:
            assert len(client.status()["shards"]) == shards
            theirs.train(client, range(6, 9))
            assert digest(theirs, client) == model
    assert phases == {"start", "freeze", "copy", "commit"}


def test_a_released_worker_trains_against_these_servers(release, killed, tmp_path, transport):
    with LocalCluster(2) as cluster:
        arguments = tmp_path, cluster.address, cluster.token, transport
        assert run(release, release, "work", *arguments) == killed[1]


@pytest.fixture(scope="module")
def ask(release):
    """Evaluates an expression in a process of the release, which keeps its variables."""
    command = sys.executable, PROGRAM, release, "obey", release
    with started(*command, cwd=release, env=os.environ | {"PYTHONPATH": str(release)}) as process:

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            if "error" in answer:
                raise ps.Error(answer["error"])
            return answer["value"]

        yield evaluate


def connect(ask, variable, cluster, **options):
    ask(f"({variable} := ps.connect({cluster.address!r}, token={cluster.token!r}, **{options}))")


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_released_worker_trains_on_through_edits(ask, tmp_path, transport, mode):
    with (
        LocalCluster(2) as cluster,
        cluster.connect() as operator,
        cluster.connect(namespace="new", mode=mode, workers=1) as new,
    ):
        connect(ask, "old", cluster, transport=transport, mode=mode, workers=1)
        ask("training.create(old), training.counter(old)")
        training.create(new)
        training.counter(new)
        edits = [
            lambda client: client.save(tmp_path / client.namespace),
            lambda client: client.alter("each", optimizer=ps.Adagrad(0.5, rowwise=True)),
            lambda client: client.restore(tmp_path / client.namespace, names=["adam", "storm"]),
            lambda client: client.drop("count"),
            lambda client: client.alter("adam", optimizer=ps.AdamW(0.1, ema=ps.Ema(0.7))),
            lambda client: client.alter("split", optimizer=ps.Adam(0.1, ema=ps.Ema(0.5))),
            lambda client: client.delete("half", training.IDS[::2]),
            lambda client: client.scale(3),
        ]
        for number, edit in enumerate([*edits, lambda _: None]):
            step = 2 * number  # The gradients of odd steps have bags, which the release lacks.
            ask(f"training.train(old, [{step}])")
            training.train(new, [step])
            edit(operator)
            edit(new)
        assert digest(training, operator) == digest(training, new)
        assert ask("old.pull('adam', [1, 2]).tolist()") == new.pull("adam", [1, 2]).tolist()
        ask("old.close()")


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_released_worker_never_writes_into_a_table_that_was_created_anew(ask, transport, mode):
    with LocalCluster(2) as cluster, cluster.connect() as operator:
        connect(ask, "old", cluster, transport=transport, mode=mode, workers=1)
        ask("training.counter(old), training.counter(old, 'other')")
        ask("old.push(training.ones(range(50)))")
        operator.drop("count")
        training.counter(operator)
        for disturb in (lambda: None, lambda: operator.scale(3), lambda: cluster.restart(0)):
            disturb()
            for call in (
                "push(training.ones(range(50)))",
                "assign('count', [1], [[1]])",
                "pull('count', [1])",
            ):
                with pytest.raises(ps.Error, match="'count'"):
                    ask(f"old.{call}")
            ask("old.push(training.ones([1], 'other'))")
        connect(ask, "later", cluster, transport=transport)
        ask("training.counter(later), later.push(training.ones([7]))")
        assert (scanned(operator, "count"), scanned(operator, "other")) == ({7: [1]}, {1: [3]})
        ask("old.close(), later.close()")


def test_a_release_reads_a_checkpoint_unless_it_uses_something_new(ask, tmp_path):
    with LocalCluster(2) as cluster, cluster.connect(namespace="any") as client:
        training.create(client)
        training.train(client, range(3))
        client.save(tmp_path / "full")
        client.delete("adam", training.IDS[::2])
        client.alter("adam", optimizer=ps.Adam(0.5, ema=ps.Ema(0.7)), max_rows=1000)
        training.train(client, [3])
        client.save(tmp_path / "plain", base=tmp_path / "full", names=["adam", "lars"])
        for source in ("weights", "ema"):
            call = f"pull('adam', training.IDS, source={source!r}).tolist()"
            expected = client.pull("adam", training.IDS, source=source).tolist()
            assert ask(f"ps.load({str(tmp_path / 'plain')!r}).{call}") == expected
        client.alter("adam", reset_state=True)
        client.save(tmp_path / "new")
    with pytest.raises(ps.Error, match="format version 2, newer than"):
        ask(f"ps.load({str(tmp_path / 'new')!r})")


PICKLER = """
import sys, torch, ps.torch
shared = ps.torch.Embedding("t", 2, init=ps.Constant(1.0))
tables = ps.torch.EmbeddingBagCollection({"b": ps.torch.EmbeddingBag("u", 2), "a": shared})
torch.save((tables, tables.state_dict()), sys.argv[1])
"""


def test_a_model_that_a_release_pickled_trains_here(release, tmp_path):
    import torch

    import ps.torch

    environment = os.environ | {"PYTHONPATH": str(release)}
    command = [sys.executable, "-c", PICKLER, tmp_path / "model.pt"]
    subprocess.run(command, cwd=release, env=environment, check=True)
    tables, state = torch.load(tmp_path / "model.pt", weights_only=False)
    tables.load_state_dict(state)
    with LocalCluster(1) as cluster, cluster.connect() as client:
        optimizer = ps.torch.Optimizer(client, tables, ps.Sgd(0.25))
        tables({"a": torch.tensor([7])})["a"].sum().backward()
        optimizer.step()
        assert client.pull("t", [7]).tolist() == [[0.75, 0.75]]


def test_a_released_worker_reads_from_a_model_server_and_with_a_read_token(ask, transport):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        training.counter(client)
        with follow(cluster) as server:
            connect(ask, "old", server, transport=transport)
            for step in (1, 2):
                client.push(training.ones([7]))
                training.counter(client, f"new{step}")  # The server gets another catalog.
                catch_up(server)
                assert ask("old.pull('count', [7, 8]).tolist()") == [[step], [0]]
        ask(f"(old := ps.connect({cluster.address!r}, token={cluster.read_token!r}))")
        assert ask("old.pull('count', [7]).tolist()") == [[2]]
        with pytest.raises(ps.Error, match="read token"):
            ask("old.push(training.ones([7]))")
