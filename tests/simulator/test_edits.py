"""An edit of the catalog that meets a push which has reached only one of two shards."""

import numpy as np
import pytest

import ps
from tests.simulator.cluster import Cluster
from tests.simulator.world import World

IDS = np.arange(24)
NAMES = ("edited", "other")


def edit_during_a_push(edit, cut_seconds):
    """Returns the rates that the rows of each table were pushed at, and the worker's warnings."""
    world, found = World(0), {}
    world.drain_seconds, scheduler = 2.0, world.scheduler

    def story():
        cluster = Cluster(world, "run", 2, "/state")
        worker, operator = cluster.connect("worker"), cluster.connect("operator")
        for name in NAMES:
            worker.create_table(name, 1, optimizer=ps.Sgd(1.0), init=ps.Zeros())
        operator.save("/saves/empty")
        gradients = {name: ps.GradientSlice(IDS, np.ones((len(IDS), 1))) for name in NAMES}
        worker.push(gradients, lr=dict.fromkeys(NAMES, 0.0))  # The next push then needs no check.
        done = world.threading.Event()
        process = scheduler.start_process("worker", lambda: (worker.push(gradients), done.set()))
        world.network.cuts[process, cluster.current[1]] = scheduler.now + cut_seconds
        scheduler.sleep(0.2)
        assert {*operator.pull("edited", IDS).flat} == {0, -1}
        edit(operator)
        done.wait()
        found.update({name: {*(-operator.pull(name, IDS)).flat} for name in NAMES})
        assert operator.state("other")["step"] == 2

    world.run(story)
    return found, [message for _, message in world.warnings]


def replace_table(client):
    client.drop("edited")
    client.create_table("edited", 1, optimizer=ps.Sgd(1.0), init=ps.Zeros())


@pytest.mark.parametrize(
    ("edit", "rates", "warning"),
    [
        (lambda client: client.alter("edited", optimizer=ps.Sgd(2.0)), {1, 2}, None),
        (lambda client: client.alter("edited", optimizer=None), {0, 1}, "lacks part of it"),
        (lambda client: client.restore("/saves/empty", names=["edited"]), {0}, None),
        (replace_table, {0}, None),
    ],
    ids=["alter", "freeze", "restore", "drop"],
)
def test_a_push_that_outlasts_the_drain_is_finished_as_far_as_it_can_be(edit, rates, warning):
    found, warnings = edit_during_a_push(edit, 30.0)
    assert found == {"edited": rates, "other": {1}}
    assert [warning in message for message in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("optimizer", [ps.Sgd(2.0), None])
def test_an_alter_waits_for_the_rest_of_a_push(optimizer, monkeypatch):
    monkeypatch.setattr("ps.protocol.retry.PATIENCE", 0.5)
    edited = edit_during_a_push(lambda client: client.alter("edited", optimizer=optimizer), 0.4)
    assert edited == ({"edited": {1}, "other": {1}}, [])
