"""What the status, its command and the metrics say when shards are silent or rows are bad."""

import contextlib
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import ps
from ps.cli import app, common
from ps.cluster.metrics import exposition
from ps.shard.control import ControlHandler
from tests.cluster.test_metrics import samples
from tests.local import LocalCluster

ROWS = 600


@pytest.fixture(scope="module")
def statuses():
    """The status of a healthy cluster, and then with all but its last shard stuck.

    Shard N reports N bad rows.
    """
    report = ControlHandler._status

    def index_of(shard):
        return shard._state.parameters.context.shard

    def with_bad_rows(shard):
        status, count = report(shard), index_of(shard)
        status.stores["t"] = status.stores["t"]._replace(nonfinite_rows=count)
        status.figures["nonfinite_rows"] = count
        return status

    with LocalCluster(4) as cluster, cluster.connect() as client, contextlib.ExitStack() as stack:
        client.create_table("t", 1, optimizer=ps.Sgd(lr=1.0))
        client.push({"t": ps.GradientSlice(np.arange(ROWS), np.ones((ROWS, 1), np.float32))})
        for shard in range(4):  # They are placed one on each shard.
            client.create_parameter(f"w{shard}", np.zeros((5, 2)), optimizer=ps.Sgd(lr=1.0))
        shards = []
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(
            ControlHandler, "_status", lambda shard: shards.append(shard) or with_bad_rows(shard)
        )
        whole = client.status()
        for shard in [shard for shard in shards if index_of(shard) < 3]:
            stack.enter_context(shard._writer.lock)
        with cluster.connect(timeout=2) as impatient:  # It has less time than a probe may take.
            return SimpleNamespace(whole=whole, stuck=impatient.status())


def show(monkeypatch, updates, *flags):
    client = SimpleNamespace(status=iter(updates).__next__)
    monkeypatch.setattr(common, "connect", lambda *_, **__: contextlib.nullcontext(client))
    return CliRunner().invoke(app, ["status", *flags])


def test_silent_shards_are_down_and_their_sums_are_marked(statuses):
    whole, stuck = statuses.whole, statuses.stuck
    assert [shard["state"] for shard in stuck["shards"]] == ["down"] * 3 + ["serving"]
    assert not whole["partial"] and not any(p["partial"] for p in whole["parameters"].values())
    partial = [name for name, each in stuck["parameters"].items() if each["partial"]]
    assert stuck["partial"] and partial == ["t", "w0", "w1", "w2"]
    assert stuck["parameters"]["t"]["rows"] == stuck["shards"][3]["rows"] < ROWS


def test_the_metrics_leave_out_what_is_partial(statuses):
    whole, stuck = (samples(exposition(each)) for each in (statuses.whole, statuses.stuck))
    assert whole["shardwell_parameter_rows", "t"] == ROWS and ("shardwell_skew_ratio",) in whole
    about_t = {key[0]: value for key, value in stuck.items() if key[1:] == ("t",)}
    assert about_t == {"shardwell_parameter_partial": 1} and ("shardwell_skew_ratio",) not in stuck
    assert stuck["shardwell_parameter_rows", "w3"] == whole["shardwell_parameter_rows", "w3"]


def test_the_command_marks_what_is_partial(statuses, monkeypatch):
    assert ">=" not in show(monkeypatch, [statuses.whole]).stdout
    text, rows = show(monkeypatch, [statuses.stuck]).stdout, statuses.stuck["shards"][3]["rows"]
    assert re.search(rf"^t .* >=1 +>={rows} +>=\d", text, re.M) and "skew" not in text
    assert re.search(r"^w3 [^>]*$", text, re.M) and "only the shards that answered" in text


def test_the_command_reads_an_older_coordinators_status(statuses, monkeypatch):
    def older(data):
        newer = "partial", "nonfinite_rows", "namespace", "namespaces"
        newer += "replicas", "min_replicas", "mirrors", "hosts", "copies", "short", "shares_host"
        return {key: value for key, value in data.items() if key not in newer}

    text = show(monkeypatch, [json.loads(json.dumps(statuses.stuck), object_hook=older)]).stdout
    assert re.search(r"^t .*>=", text, re.M) and "warning" not in text


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_with_check_it_fails_after_printing(statuses, monkeypatch, flags):
    assert show(monkeypatch, [statuses.stuck], *flags).exit_code == 0
    assert show(monkeypatch, [statuses.whole], "--check", *flags).exit_code == 0
    watch = ["--watch", "--interval", "0.1"]
    for updates, more in ([statuses.stuck], []), ([statuses.whole, statuses.stuck], watch):
        result = show(monkeypatch, updates, "--check", *flags, *more)
        assert isinstance(result.exception, ps.UnavailableError) and "down" in result.stdout
        assert str(result.exception) == "shard 0 is down, shard 1 is down, shard 2 is down"


def test_copies_and_hosts_show_everywhere(statuses, monkeypatch):
    """Shard 0 is given a backup that is catching up, and shard 1 a level one on its own host."""
    status = json.loads(json.dumps(statuses.whole))
    assert "role" not in show(monkeypatch, [status]).stdout
    (host,), (first, second, *_) = status["hosts"], status["shards"]
    backup = first["replicas"][0] | {"copy": 3, "role": "backup"}
    first["replicas"].append(backup | {"state": "catching up", "lag": 1200})
    second["replicas"].append(backup)
    status |= {
        "replicas": 2,
        "min_replicas": 2,
        "mirrors": {"wanted": 3, "current": 2},
        "hosts": [host, host | {"id": "other", "address": "10.0.0.2", "drained": True}],
        "shards": [first | {"short": True, "failovers": 4}, second | {"shares_host": True}],
    }
    result = show(monkeypatch, [status], "--check")
    assert str(result.exception) == "shard 0 has 1 of 2 copies, and refuses writes"
    assert re.search(r"^0 +3 +backup +catching up .* 1,200$", result.stdout, re.M)
    assert re.search(r"^10.0.0.2 .* drained", result.stdout, re.M)
    assert "copies of shard 1 share a host" in result.stdout
    assert "2 of 3 disks have the latest catalog" in result.stdout
    expected = {
        ("copy_lag_records", "3", "0"): 1200,
        ("copy_up", "3", "0"): 0,
        ("copy_up", "3", "1"): 1,
        ("copy_primary", "0", "0"): 1,
        ("copy_primary", "3", "0"): 0,
        ("shard_short", "0"): 1,
        ("shard_shares_host", "1"): 1,
        ("shard_failovers_total", "0"): 4,
        ("host_drained", "10.0.0.2", "other"): 1,
        ("mirrors_current",): 2,
    }
    found = samples(exposition(status))
    assert {key: found[f"shardwell_{key[0]}", *key[1:]] for key in expected} == expected


def test_rows_that_are_not_finite_show_everywhere(statuses, monkeypatch):
    status = statuses.whole
    assert [each["nonfinite_rows"] for each in status["parameters"].values()] == [6, 0, 0, 0, 0]
    found = samples(exposition(status))
    assert found["shardwell_parameter_nonfinite_rows", "t"] == 6
    assert [found["shardwell_shard_nonfinite_rows", str(n)] for n in range(4)] == [0, 1, 2, 3]
    text = show(monkeypatch, [status]).stdout
    assert "NaN or infinite weights: 6 in 't' (1 on shard 1, 2 on shard 2, 3 on shard 3)" in text
