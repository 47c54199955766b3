"""The commands that read and change a running cluster's rows, tables and parameters."""

import csv
import io
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ps
from ps.cli import operate
from ps.cluster import up_files
from tests.cluster.support import SHARDWELL, started
from tests.local import LocalCluster
from tests.train.support import shardwell

IDS = np.array([-(2**63), -7, 3, 2**63 - 1])
RULE = ps.Adam(0.1, beta2=0.9, rowwise=True, ema=ps.Ema(0.5, sparse=True))


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster, request, monkeypatch):
    """A client in a namespace of the test's own, which the environment names for the commands."""
    monkeypatch.setenv("SHARDWELL_ADDRESS", cluster.address)
    monkeypatch.setenv("SHARDWELL_NAMESPACE", request.node.originalname[:60])
    with cluster.connect() as client:
        client.create_table("t", 2, optimizer=RULE)
        client.create_parameter("w", np.ones(2), optimizer=ps.Sgd(1.0))
        step(client)
        yield client
        if names := client.parameters():
            client.drop(*names)


def step(client, name="t"):
    client.push({name: ps.GradientSlice(IDS, np.arange(8).reshape(4, 2) / 3)})


def output(*words):
    done = shardwell(*words)
    assert done.code == 0, done.err
    return done.out


def refusal(*words):
    done = shardwell(*words)
    (line,) = done.err.splitlines()
    assert done.code == 2 and not done.out
    return line


def test_scan_gives_exact_rows_from_a_cluster_and_a_checkpoint(client, tmp_path):
    client.save(tmp_path)
    state = client.state("t", IDS)
    for place in ([], ["--checkpoint", tmp_path]):
        assert sorted(map(int, output("scan", "t", *place).split())) == IDS.tolist()
        header, *lines = csv.reader(io.StringIO(output("scan", "t", "--state", *place)))
        lines.sort(key=lambda line: int(line[0]))
        assert header == ["id", "weights_0", "weights_1", "m_0", "m_1", "v"]
        assert [int(line[0]) for line in lines] == IDS.tolist()
        expected = np.column_stack([client.pull("t", IDS), state["m"], state["v"]])
        np.testing.assert_array_equal(np.array(lines)[:, 1:].astype(np.float32), expected)
        assert output("contains", "t", -7, 4, *place) == "-7 yes\n4 no\n"
    assert output("scan", "t", "--source", "ema").startswith("id,ema_0,ema_1\n")
    client.delete("t", IDS)
    assert output("scan", "t") == ""
    assert output("scan", "t", "--rows") == "id,weights_0,weights_1\n"


def test_scan_survives_a_closed_pipe_and_delete_reads_one(client, monkeypatch):
    client.assign("t", np.arange(100_000), np.zeros((100_000, 2)))
    with started(*SHARDWELL, "scan", "t", stderr=subprocess.PIPE) as scan:
        first = scan.stdout.readline()
        scan.stdout.close()
        assert (scan.wait(60), scan.stderr.read()) == (0, "")
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(first)
    with open(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert shardwell("delete", "t", "--file", "-", "--json").json["deleted"] == 1
    assert not client.contains("t", int(first))


def test_delete_checks_every_id_first_and_erase_names_what_is_left(client, cluster, tmp_path):
    (tmp_path / "ids").write_text("3\n1.23E+15\n")
    assert "line 2" in refusal("delete", "t", "--file", tmp_path / "ids")
    assert "'--erse' is not an id" in refusal("delete", "t", 3, "--erse")
    assert client.contains("t", IDS).all()
    assert "1 of 2 ids had rows" in output("delete", "t", -7, 4, -7)
    saved = client.save(Path(cluster.settings.state_dir, "earlier"))["path"]
    text = output("delete", "t", 3, "--erase")
    assert f"  {saved}\n" in text and "elsewhere keep" in text
    assert client.contains("t", IDS).tolist() == [True, False, False, True]
    assert shardwell("erase", "--json").json == {"checkpoints": [saved]}


def test_alter_changes_what_it_is_told_to_and_no_more(client):
    def declared(*words):
        output("alter", "t", *words)
        return client.parameters()["t"]

    assert output("alter", "t", "--lr", 0.5) == "t: lr 0.1 -> 0.5\n"
    client.create_table("t", 2, optimizer=replace(RULE, lr=0.5))  # Any difference would raise.
    capped = declared("--max-rows", 99, "--max-age", 9, "--evict", "lfu", "--min-count", 2)
    assert [capped[k] for k in ("max_rows", "max_age", "evict", "min_count")] == [99, 9, "lfu", 2]
    assert declared("--max-rows", "none") == capped | {"max_rows": None}
    state = client.state("t", IDS)["m"]
    assert declared("--freeze")["optimizer"] is None
    assert "is frozen" in refusal("alter", "t", "--lr", 1)
    assert declared("--optimizer", json.dumps(capped["optimizer"]))["max_age"] == 9
    np.testing.assert_array_equal(client.state("t", IDS)["m"], state)
    other = "--optimizer", "rowwise-adagrad", "--lr", 0.25
    assert "add --reset-state" in refusal("alter", "t", *other)
    rule = declared(*other, "--reset-state")["optimizer"]
    assert (rule["type"], rule["lr"], rule["rowwise"]) == ("Adagrad", 0.25, True)
    done = shardwell("alter", "w", "--optimizer", "Ftrl", "--lr", 1, "--reset-state")
    assert done.code == 0 and done.err.startswith("shardwell: warning: the Ftrl of 'w'")


def test_save_restore_and_drop_by_name(client, tmp_path):
    rows = client.pull("t", IDS)
    output("checkpoint", "save", tmp_path / "one", "--names", "t")
    assert list(ps.load(tmp_path / "one").parameters()) == ["t"]
    output("checkpoint", "save", tmp_path / "all", "--names", "t, w")
    step(client)
    later = client.pull("t", IDS)
    done = shardwell("restore", tmp_path / "all", "--names", "t", "--rename", "t=u", "--json")
    assert done.json == {"restored": ["u"], "kept": ["t", "w"]}
    np.testing.assert_array_equal([client.pull(name, IDS) for name in "ut"], [rows, later])
    assert "--rename OLD=NEW" in refusal("restore", tmp_path / "one", "--rename", "t=w")
    assert "Left as they were: u." in output("restore", tmp_path / "all")
    np.testing.assert_array_equal(client.pull("t", IDS), rows)
    assert "'typo'" in refusal("drop", "u", "typo")
    assert "'u'" in refusal("drop", "u", "--namespace", "default")
    assert output("drop", "u", "w") == "Dropped u, w.\n"
    assert list(client.parameters()) == ["t"]


def test_inspecting_shows_the_namespace_and_what_builds_on_the_base(client, tmp_path):
    folder = tmp_path / f"namespace-{client.namespace}"
    client.restore(client.save(tmp_path / "first")["path"], names=["t"], rename={"t": "u"})
    client.save(folder / "base")
    client.alter("u", optimizer=None, reset_state=True)
    client.save(folder / "more", base=folder / "base")
    data = shardwell("checkpoint", "inspect", folder / "more", "--json").json
    assert data["namespace"] == client.namespace
    assert {name: one["spec"] for name, one in data["parameters"].items()} == client.parameters()
    assert [data["parameters"][name]["whole"] for name in "tuw"] == [False, True, True]
    text = output("checkpoint", "inspect", folder / "more")
    assert f"namespace {client.namespace}\n" in text and "base, but all the rows of u\n" in text
    assert "is whole" in output("checkpoint", "verify", folder / "more")
    listed = [line.split()[:2] for line in output("checkpoint", "list", tmp_path).splitlines()]
    assert listed[1::2] == [["first", client.namespace], [f"{folder.name}/more", client.namespace]]


def test_status_shows_every_namespace(client, cluster):
    with cluster.connect(namespace="other", mode="sync", workers=1) as other:
        other.create_parameter("theirs", [1.0], optimizer=ps.Sgd(1.0))
        other.push({"theirs": [1.0]})
        sections = output("status").split("\nnamespace ")[1:]
        assert shardwell("status", "--json").json["namespace"] == client.namespace
        other.drop("theirs")
    assert [text.split()[0] for text in sections] == ["default", "other", client.namespace]
    assert "1 of 1 workers" in sections[1] and "\ntheirs " in sections[1]
    assert "\nt " in sections[2] and "workers" not in sections[2]


def test_down_saves_every_namespace(client, cluster, tmp_path, monkeypatch):
    found = SimpleNamespace(address=cluster.address, tls=None, checkpoints=str(tmp_path))
    monkeypatch.setattr(up_files, "read", lambda _: found)
    monkeypatch.setattr(up_files, "token", lambda _: cluster.token)
    monkeypatch.setattr(operate, "_stop", lambda _: None)
    words = "--namespace", "default", "--path", tmp_path / "last", "--json"
    done = shardwell("down", "--state-dir", tmp_path, *words).json
    assert done["checkpoint"] == done["checkpoints"]["default"] == str(tmp_path / "last")
    own = Path(done["checkpoints"][client.namespace])
    assert own.parent == tmp_path / f"namespace-{client.namespace}"
    assert ps.load(own).parameters() == client.parameters()


def test_bad_arguments_get_one_line_and_change_nothing(client, tmp_path):
    before = client.parameters()
    for line, words in {
        "delete t": "no ids",
        f"delete t 3 --file {tmp_path}": "not both",
        f"delete t --file {tmp_path}/absent": "cannot read",
        "delete w 0": "is for tables",
        "scan typo": "'typo'",
        "scan t --namespace a/b": "a namespace has",
        f"scan t --checkpoint {tmp_path} --namespace a": "do not go with --checkpoint",
        "alter t": "say what to change",
        "alter typo --lr 1": "'typo'",
        "alter t --lr nan": "lr",
        "alter t --freeze --lr 1": "takes no --optimizer or --lr",
        "alter t --optimizer adamw": "needs --lr",
        "alter t --optimizer lion --lr 1": "adamw",
        "alter t --optimizer {type:Adam}": "not valid JSON",
        'alter t --optimizer {"type":"Adam","rate":1}': "no argument 'rate'",
        "alter t --max-rows 1e6": "a whole number or none",
        "alter t --max-rows 0 --lr 1": "max_rows",
        "alter w --max-rows 5": "cannot be altered",
        f"restore {tmp_path} --rename t": "OLD=NEW",
        f"restore {tmp_path} --rename t=a --rename t=b": "two new names",
        f"restore {tmp_path} --names=": "names is empty",
        f"restore {tmp_path}": "no checkpoint",
    }.items():
        assert words in refusal(*line.split()), line
    assert client.parameters() == before and client.contains("t", IDS).all()
