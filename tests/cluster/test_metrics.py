"""The Prometheus metrics, their HTTP server, and the dashboard and alerts that use them."""

import http.client
import json
import re
import socket
import ssl

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import ps
from ps.cluster.metrics import exposition
from ps.errors import LaunchError
from ps.node.exporter import REQUEST_BYTES, Exporter
from ps.serving import metrics as serving_metrics
from ps.transport.addresses import split_address
from tests.cluster.support import Adam
from tests.deploy.tools import DEPLOY, call, tool
from tests.local import LocalCluster
from tests.shared import ROOT

TOKEN = "hunter2"
UNTIDY = 'a"} 1\nshardwell_shard_up{shard="9\\'


def scrape(address, token, tls=None, path="/metrics", method="GET"):
    connection = http.client.HTTPConnection(address, timeout=30)
    if tls is not None:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
        connection = http.client.HTTPSConnection(address, timeout=30, context=context)
    connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
    with connection.getresponse() as reply:
        return reply.status, reply.read()


def samples(text):
    families = text_string_to_metric_families(text.decode())
    found = [sample for family in families for sample in family.samples]
    return {
        (each.name, *(each.labels[k] for k in sorted(each.labels))): each.value for each in found
    }


@pytest.fixture(scope="module")
def status(tmp_path_factory):
    with LocalCluster(2) as cluster, cluster.connect(mode="sync", rank=0, workers=1) as client:
        run = Adam(client)
        client.create_table(UNTIDY, 2, optimizer=ps.Sgd(lr=1.0))
        for _ in range(3):
            run.step()
        client.save(tmp_path_factory.mktemp("metrics") / "saved")
        with cluster.connect(namespace="exp1", mode="sync", workers=1) as other:
            other.create_table("items", 1, optimizer=ps.Sgd(lr=1.0))
            other.create_table("dropped", 1, optimizer=None)
            other.push({"items": ps.GradientSlice([1], [[1.0]])})
            other.save(tmp_path_factory.mktemp("metrics") / "saved")
            assert b"dropped" in exposition(other.status())
            other.drop("dropped")
            return other.status()


@pytest.fixture(scope="module")
def all_metrics(status):
    """Those of a cluster, and of a model server of either kind."""
    latency = status["shards"][1]["pull_seconds"]
    server = {"error": None, "parameters": {}, "pull_seconds": latency, "lag_seconds": 1}
    return exposition(status) + serving_metrics.exposition(server)


def test_the_numbers_are_the_status(status):
    found = samples(exposition(status))
    shard = status["shards"][1]
    assert found["shardwell_shard_rows", "1"] == shard["rows"] > 0
    assert found["shardwell_shard_pull_seconds", "0.99", "1"] == shard["pull_seconds"]["p99"] > 0
    assert found["shardwell_parameter_steps_total", "items"] == 3
    assert found["shardwell_parameter_rows", UNTIDY] == 0
    assert found["shardwell_group_workers", "sync"] == 1
    assert ("shardwell_shard_up", "9") not in found


def test_only_other_namespaces_have_a_label(status):
    text = exposition(status).decode()
    assert 'shardwell_parameter_steps_total{parameter="items"} 3.0' in text
    assert 'shardwell_parameter_steps_total{parameter="items",ps_namespace="exp1"} 1.0' in text
    assert 'shardwell_group_workers{mode="sync",ps_namespace="exp1"} 1.0' in text
    ages = {key[1:] for key in samples(text.encode()) if "checkpoint_age" in key[0]}
    assert ages == {(), ("exp1",)} and "dropped" not in text


def test_what_is_down_shows_as_down(status):
    down = {"index": 0, "state": "down", "restarts": 2}
    found = samples(exposition(status | {"shards": [down]}))
    assert (found["shardwell_shard_up", "0"], found["shardwell_shard_restarts_total", "0"]) == (
        0,
        2,
    )
    assert ("shardwell_shard_rows", "0") not in found
    assert samples(exposition(None)) == {("shardwell_coordinator_up",): 0}


def test_promtool_accepts_the_metrics(all_metrics):
    call(tool("promtool"), "check", "metrics", input=all_metrics.decode())


def test_the_docs_list_every_metric(all_metrics):
    exported = set(re.findall(r"^# TYPE (\w+)", all_metrics.decode(), re.MULTILINE))
    text = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`(shardwell_\w+)`", text)) == exported


def test_every_query_of_the_dashboard_and_the_alerts_is_valid(all_metrics, tmp_path):
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    alerts = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [rule["expr"] for rule in alerts["groups"][0]["rules"]]
    exported = {key[0] for key in samples(all_metrics)}
    for query in [*queries, dashboard["templating"]["list"][1]["query"]]:
        named = set(re.findall(r"shardwell_\w+|^up\b", query))
        assert named and named <= exported | {"up"}, query
    expanded = [query.replace("$__rate_interval", "1m") for query in queries]
    rules = [{"record": f"query{i}", "expr": query} for i, query in enumerate(expanded)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    call(tool("promtool"), "check", "rules", tmp_path / "rules.yaml")


def test_an_alert_fires_when_the_whole_cluster_is_gone(tmp_path):
    """Its metrics go with it, and leave only Prometheus's own `up`."""
    job, _ = yaml.safe_load((DEPLOY / "monitoring/prometheus.yaml").read_text())["scrape_configs"]
    firing = {"expr": 'count(ALERTS{alertstate="firing"})'}
    case = {
        "interval": "1m",
        "input_series": [{"series": f'up{{job="{job["job_name"]}"}}', "values": "1x5 0x5"}],
        "promql_expr_test": [
            firing | {"eval_time": "4m", "exp_samples": []},
            firing | {"eval_time": "9m", "exp_samples": [{"labels": "{}", "value": 1}]},
        ],
    }
    rules = [str(DEPLOY / "monitoring/alerts.yaml")]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": rules, "tests": [case]}))
    call(tool("promtool"), "test", "rules", tmp_path / "test.yaml")


def test_the_alerts_for_copies_fire_only_for_what_is_wrong(tmp_path):
    """Shard 0 has one copy where two are needed, and shard 1 has two on one of two hosts."""
    values = {
        "min_replicas{": 2,
        'host_up{host="a",': 1,
        'host_up{host="b",': 1,
        **{
            f'shard_{name}{{shard="{shard}",': value
            for shard, row in enumerate([(1, 1, 1, 0), (1, 2, 0, 1)])
            for name, value in zip(("up", "copies", "short", "shares_host"), row, strict=True)
        },
    }
    series = [
        {"series": f'shardwell_{start}job="shardwell",instance="one"}}', "values": f"{value}x20"}
        for start, value in values.items()
    ]
    firing = [("ShortOfCopies", 0), ("TooFewCopiesToWrite", 0), ("CopiesShareHost", 1)]
    check = {
        "expr": 'count by (alertname, shard) (ALERTS{alertstate="firing"})',
        "eval_time": "19m",
        "exp_samples": [
            {"labels": f'{{alertname="Shardwell{name}",shard="{shard}"}}', "value": 1}
            for name, shard in firing
        ],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    rules = [str(DEPLOY / "monitoring/alerts.yaml")]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": rules, "tests": [case]}))
    call(tool("promtool"), "test", "rules", tmp_path / "test.yaml")


@pytest.fixture(scope="module")
def exporter():
    return Exporter(lambda: exposition(None), "127.0.0.1", 0, [TOKEN], None)


def test_the_port_needs_the_token(exporter):
    assert scrape(exporter.address, TOKEN) == (200, exposition(None))
    for token in (None, "hunter", "hunter22", "é"):
        code, body = scrape(exporter.address, token)
        assert code == 401 and b"shardwell_" not in body
    assert scrape(exporter.address, TOKEN, path="/")[0] == 404
    assert scrape(exporter.address, TOKEN, method="POST")[0] == 405
    assert scrape(exporter.address, "x" * REQUEST_BYTES)[0] == 431


@given(st.binary(max_size=200))
def test_malformed_and_stalled_callers_hold_up_nobody(exporter, noise):
    address = split_address(exporter.address)
    with socket.create_connection(address) as stalled, socket.create_connection(address) as noisy:
        stalled.sendall(b"GET /met")
        noisy.sendall(noise + b"\r\n\r\n")
        assert noisy.recv(100).split()[1] in (b"400", b"401")
        assert scrape(exporter.address, TOKEN)[0] == 200


def test_it_follows_tls(tls):
    address = Exporter(lambda: exposition(None), "127.0.0.1", 0, [TOKEN], tls).address
    assert scrape(address, TOKEN, tls)[0] == 200
    for lesser in (None, ps.Tls(ca=tls.ca)):
        with pytest.raises((OSError, http.client.HTTPException)):
            scrape(address, TOKEN, lesser)


def test_a_taken_port_is_named(exporter):
    port = split_address(exporter.address)[1]
    with pytest.raises(LaunchError, match=f"port {port}; choose another metrics_port"):
        Exporter(lambda: exposition(None), "127.0.0.1", port, [TOKEN], None)
