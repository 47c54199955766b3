"""What a client hears when a frozen shard holds up a create, a save or a scaling."""

import logging
import re

import pytest

import ps
from tests.local import LocalCluster
from tests.simulator.cluster import Cluster
from tests.simulator.world import World
from tests.training import counter, ones

CALLS = {
    "create": (lambda c: counter(c, "new"), lambda status: "new" in status["parameters"]),
    "save": (lambda c: c.save("/saved"), lambda status: status["checkpoint"]["path"] == "/saved"),
    "scale": (lambda c: c.scale(4), lambda status: len(status["shards"]) == 4),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("timeout", [8.0, 20.0])
def test_the_error_names_the_shard_and_says_that_the_call_may_yet_take_effect(call, timeout):
    world, (make, took_effect) = World(0), CALLS[call]

    def story():
        cluster = Cluster(world, "run", 3, "/state")
        counter(cluster.connect("first"))
        client = cluster.connect("operator", timeout=timeout)
        cluster.current[1].paused_until = world.scheduler.now + 40
        with pytest.raises(
            ps.UnavailableError, match=r"waiting for shard 1 .* may still"
        ) as raised:
            make(client)
        assert not re.search("coordinator|shard [02]", str(raised.value))
        world.scheduler.sleep(60)
        assert took_effect(client.status())

    world.run(story)


def test_a_push_that_the_client_has_promised_to_finish_outlasts_further_failures():
    world = World(0)

    def story():
        cluster = Cluster(world, "run", 2, "/state")
        counter(cluster.connect("first"))
        client = cluster.connect("worker", timeout=3.0)
        client.push(ones([0]))
        client._session._sender._is_risky = lambda _: False
        me = world.scheduler.process
        world.network.cuts[me, None] = world.scheduler.now + 5
        with pytest.raises(ps.UnavailableError, match="Do not repeat"):
            client.push(ones([0]))
        world.scheduler.sleep(5)
        client.scale(1)  # From which it learns that no shard has the push.
        world.scheduler.kill(cluster.current[0])
        cluster.current[0].paused_until = world.scheduler.now + 20  # its successor
        client._session._caller.close()
        with pytest.raises(ps.UnavailableError, match="the one before is unfinished"):
            client.push(ones([0]))
        world.scheduler.sleep(30)
        client.push(ones([0]))
        assert client.pull("count", 0) == 3

    world.run(story)


def test_scalings_dropped_workers_and_restarts_are_logged_with_their_durations(caplog):
    caplog.set_level(logging.INFO, "ps")
    with LocalCluster(1, worker_timeout=0.3) as cluster:
        silent = cluster.connect(mode="sync", rank=1, workers=2)
        silent._session.membership._gone.set()  # Its heartbeat stops.
        with silent, cluster.connect(mode="sync", rank=0, workers=2) as client:
            client.push({})
            client.scale(2)
        cluster.stop_coordinator()
        cluster.start_coordinator()
    for line in (
        r"dropping ranks \[1\] after [\d.]+ s of silence",
        r"scaling from 1 to 2 shards took [\d.]+ s",
        r"the coordinator serves after restart 1, which took [\d.]+ s",
    ):
        assert re.search(line, caplog.text)
