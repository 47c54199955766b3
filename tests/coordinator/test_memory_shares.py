"""The default `memory_limit` follows the shards that are on each machine."""

from types import SimpleNamespace

import pytest

import ps
from ps.coordinator.memory import share_of
from ps.coordinator.state import ClusterState
from ps.layout import Layout
from ps.node import machine
from ps.protocol.control import MemoryShare, ProcessFacts
from ps.shard import registration
from ps.shard.budget import MemoryBudget
from ps.shard.service import Shard
from ps.tables.parameter_store import ParameterStore
from tests.cluster.support import wait_until
from tests.local import LocalCluster
from tests.training import counter, ones

MEMORY = 600_000
MOST = range(10_000)  # At 46 bytes a row, these take three quarters of a machine.


@pytest.fixture
def host(monkeypatch):
    """Shards start on the machine that has this object's `name`."""
    host = SimpleNamespace(name="a")
    monkeypatch.setattr(machine, "memory_pools", lambda: {host.name: MEMORY})
    return host


@pytest.fixture
def frequent_reports(monkeypatch):
    monkeypatch.setattr(registration, "REPORT_SECONDS", 0.05)


@pytest.fixture
def no_reports(monkeypatch):
    """Once a shard serves, only a move can change its limit."""
    monkeypatch.setattr(registration, "REPORT_SECONDS", 1000)


def limits(client):
    return [shard.get("memory_limit") for shard in client.status()["shards"]]


def test_scaling_divides_the_machine_anew(host, no_reports):
    with LocalCluster(3) as cluster, cluster.connect() as client:
        counter(client)
        client.create_parameter("w", [0.0] * 1000, optimizer=ps.Sgd(1.0))
        client.push(ones(MOST))
        for shards in (1, 4, 2):
            client.scale(shards)
            assert limits(client) == [MEMORY // shards] * shards
        assert (client.pull("count", MOST) == 1).all()


def test_a_full_shard_may_take_its_new_part_of_a_parameter(host, no_reports, monkeypatch):
    monkeypatch.setenv("SHARDWELL_SPLIT_BYTES", "0")
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.create_parameter("w", [0.0] * 1000, optimizer=ps.Sgd(1.0))
        client.push(ones(MOST))
        client.scale(3)  # Each old shard holds more than a third of the machine.
        assert limits(client) == [MEMORY // 3] * 3


def test_an_abandoned_move_gives_the_old_limits_back(host, no_reports):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        host.name = "b"
        client.scale(3)
        assert limits(client) == [MEMORY // 2, MEMORY // 2, MEMORY]
        counter(client)
        client.push(ones(range(16_000)))
        with pytest.raises(ps.LimitError, match="memory_limit is 600,000"):
            client.scale(1)
        assert limits(client) == [MEMORY // 2, MEMORY // 2, MEMORY]


def test_limits_follow_a_shard_to_another_host(host, frequent_reports):
    with LocalCluster(1) as cluster, cluster.connect() as client:
        host.name = "b"
        client.scale(2)
        counter(client)
        many = range(20_000)
        client.push(ones(many))
        host.name = "a"
        cluster.restart(1)
        wait_until(lambda: limits(client) == [MEMORY // 2] * 2, 30)
        # Both are now above their limits, and the second has recovered in spite of that.
        client.push(ones(many))
        with pytest.raises(ps.LimitError, match="memory_limit is 300,000"):
            client.push(ones(range(20_000, 20_100)))
        assert (client.pull("count", many) == 2).all()
        host.name = "c"
        cluster.restart(0)
        wait_until(lambda: limits(client) == [MEMORY] * 2, 30)


@pytest.mark.parametrize(("launched", "scaled"), [(1, 2), (2, 1)])
def test_a_restarted_shard_has_its_share_from_the_start(
    host, no_reports, monkeypatch, launched, scaled
):
    with LocalCluster(launched) as cluster, cluster.connect() as client:
        client.scale(scaled)
        monkeypatch.setattr(Shard, "note_report", lambda *_: None)
        cluster.restart(0)
        wait_until(lambda: None not in limits(client))
        assert limits(client) == [MEMORY // scaled] * scaled


def test_a_move_needs_no_reports_to_a_new_coordinator(host, no_reports):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        counter(client)
        client.push(ones(MOST))
        cluster.stop_coordinator()
        cluster.start_coordinator()
        client.scale(1)
        assert limits(client) == [MEMORY]


def test_a_given_limit_stays(host):
    with LocalCluster(1, memory_limit=123_456) as cluster, cluster.connect() as client:
        client.scale(2)
        assert limits(client) == [123_456] * 2


def test_containers_share_their_machine_and_each_has_its_own_limit():
    pools = [{"a": 90, "a/1": 20}, {"a": 90, "a/2": 80}, {"a": 90, "a/1": 20}, {"b": 50}]
    facts = {index: ProcessFacts(memory_pools=each) for index, each in enumerate(pools)}
    state = ClusterState("cluster", Layout.even(4))
    assert [share_of(index, state, facts).limit for index in facts] == [10, 30, 10, 50]


def test_neither_partial_knowledge_nor_a_late_answer_raises_a_limit():
    model = ParameterStore(context=None, memory_limit=45)
    budget = MemoryBudget(model)
    budget.accept(
        share_of(
            0, ClusterState("cluster", Layout.even(2)), {0: ProcessFacts(memory_pools={"a": 90})}
        )
    )
    assert model.memory_limit == 45
    budget.accept(MemoryShare(30, True, stage=4))
    budget.accept(MemoryShare(90, True, stage=3))
    assert model.memory_limit == 30
