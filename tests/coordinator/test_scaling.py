"""Changing the number of shards of a running cluster."""

import numpy as np
import pytest

import ps
from ps.protocol.caller import Caller
from ps.protocol.v1.ps_pb2 import Push, Request
from tests import training
from tests.local import LocalCluster
from tests.training import counter, ones


@pytest.mark.parametrize("durability", ["checkpoint", "log"])
def test_scaling_changes_no_bit(undisturbed, transport, durability):
    with LocalCluster(2, durability=durability) as cluster, cluster.connect() as operator:
        client = cluster.connect(transport=transport)
        training.create(client)
        for part, shards in enumerate([4, 3, 1, 2]):
            training.train(client, range(3 * part, 3 * part + 3))
            operator.scale(shards)
            assert sorted(cluster.shards) == list(range(shards))
        if durability == "log":
            cluster.restart(1)
        assert not training.differences(training.everything(client), undisturbed)
        client.close()


@pytest.mark.parametrize("reached", [(), (0,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("step", [6, 7])  # A split parameter's gradient is dense, then sparse.
def test_a_push_that_a_move_cuts_in_two(undisturbed, monkeypatch, reached, step):
    """Only some shards get the push, none of their replies arrives, and the cluster is scaled."""
    with LocalCluster(3) as cluster, cluster.connect() as operator, cluster.connect() as client:
        training.create(client)
        training.train(client, range(step))
        caller = client._session._caller

        def interrupted(view, messages, patience, deadline, outcome):
            if Request.FromString(messages[0].body).push.action == Push.CHECK:
                return Caller.attempt(caller, view, messages, patience, deadline, outcome)
            monkeypatch.undo()
            caller.attempt(view, {s: messages[s] for s in reached}, patience, deadline, outcome)
            outcome.answers.clear()
            outcome.unsure.update(messages)
            operator.scale(2)
            operator.scale(4)
            return True

        monkeypatch.setattr(caller, "attempt", interrupted)
        training.train(client, range(step, 12))
        assert len(client.status()["shards"]) == 4
        assert not training.differences(training.everything(client), undisturbed)


def test_only_the_rows_that_must_move_do():
    with LocalCluster(3) as cluster, cluster.connect() as client:
        counter(client, dim=64)
        client.push(ones(np.arange(40_000), dim=64))
        before = client.status()
        client.scale(4)
        after = client.status()
        sent = sum(s["bytes_out"] for s in after["shards"]) - sum(
            s["bytes_out"] for s in before["shards"]
        )
        assert sent == pytest.approx(10_000 * (256 + 16), rel=0.05)
        assert after["skew"] < 1.05 and after["parameters"]["count"]["rows"] == 40_000


def test_a_move_that_does_not_fit_is_abandoned():
    with LocalCluster(3, memory_limit=250_000) as cluster, cluster.connect() as client:
        counter(client)
        ids = np.arange(12_000)
        client.push(ones(ids))
        with pytest.raises(ps.LimitError, match="memory_limit"):
            client.scale(1)
        client.push(ones(ids))
        status = client.status()
        assert (len(status["shards"]), status["parameters"]["count"]["rows"]) == (3, 12_000)
        assert (client.pull("count", ids) == 2).all()


def test_the_budget_covers_parameters_that_move():
    with LocalCluster(2, memory_limit=3_000_000) as cluster, cluster.connect() as client:
        client.create_parameter("w", np.ones(1_000_000), optimizer=None)
        with pytest.raises(ps.LimitError, match="moved rows of 'w'"):
            client.scale(1)
        assert (client.pull("w") == 1).all()


def test_shards_that_cannot_start_leave_the_cluster_as_it_was():
    with LocalCluster(2, device=["cpu", "cpu", "no such device"]) as cluster:
        with cluster.connect() as client:
            counter(client)
            with pytest.raises(ps.Error, match=r"shard 2.*no such device"):
                client.scale(3)
            client.push(ones([1]))
            assert client.pull("count", 1).item() == 1
        assert sorted(cluster.shards) == [0, 1]
