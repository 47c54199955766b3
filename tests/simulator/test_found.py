"""What the simulator has found. Seeds drift as the product changes, so each is staged directly."""

from types import SimpleNamespace

import pytest

import ps
from ps.errors import UnavailableError
from ps.layout import Layout
from ps.protocol.caller import Caller
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message
from ps.protocol.moves import ExportBatch
from ps.protocol.peer import Peer
from tests.simulator.cluster import Cluster
from tests.simulator.world import World


def test_a_late_request_for_moving_rows_gets_no_answer_that_looks_like_rows():
    world = World(0)

    def story():
        client = Cluster(world, "run", 1, "/state").connect("operator")
        client.scale(2)
        view = client._directory.view
        late = ExportBatch(version=1, attempt=1, to=1, number=0, final=True).encode("run")
        source = Peer(world.network, view.shards[0].endpoint, "the source")
        with pytest.raises(UnavailableError, match="the move is over"):
            source.attempt(Message(view.headers[0] + late.body), 1.0)

    world.run(story)


def test_a_push_that_a_replaced_shard_had_logged_is_not_repeated_after_scaling():
    world = World(0)
    scheduler = world.scheduler

    def story():
        cluster = Cluster(world, "run", 1, "/state")
        worker, operator = cluster.connect("worker"), cluster.connect("operator")
        worker.create_table("t", 1, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())
        scheduler.sleep(2.0)  # for any snapshot to end
        zombie, logged = cluster.current[0], []

        def fall_asleep_before_the_owner_check(what):
            if what.startswith("write more /state/shard-0000/log-"):
                logged.append(what)
            elif logged:
                zombie.fuse, zombie.paused_until = None, scheduler.now + 3.0
                cluster.replace(0, 0.0)
                scheduler.start_process("operator", lambda: operator.scale(2), 0.5)

        zombie.fuse = fall_asleep_before_the_owner_check
        worker.push({"t": ps.GradientSlice([7], [[1.0]])})
        assert len(cluster.current) == 2
        assert worker.pull("t", 7) == -1

    world.run(story)


def test_lost_messages_in_a_long_wait_do_not_add_up_to_a_long_timeout():
    timeouts = []

    class Patchy(Caller):
        """Loses every other request to a shard that keeps saying WAIT."""

        def attempt(self, view, messages, patience, deadline, outcome):
            timeouts.append(patience)
            lost = len(timeouts) % 2
            clock.now += patience if lost else 1
            if len(timeouts) == 20:
                outcome.answers[0] = None
            return lost

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=lambda _: None)
    directory = SimpleNamespace(view=SimpleNamespace(layout=Layout.even(1)), refresh=lambda _: None)
    Patchy(None, directory).exchange(1, {0: None}, Deadline(clock, 1e6))
    assert max(timeouts) == 2 * min(timeouts)
