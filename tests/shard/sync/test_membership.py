"""Who belongs to a group. Simulated time makes pauses and silences exact, and quick."""

import pytest

import ps
from tests.simulator.cluster import Cluster
from tests.simulator.world import World
from tests.training import counter, ones

GROUPS = [pytest.param({"mode": "sync"}, id="sync"), pytest.param({"max_staleness": 9}, id="stale")]


class Story:
    def __init__(self):
        self.world = World(0)
        self.scheduler, self.sleep = self.world.scheduler, self.world.scheduler.sleep
        self.logged = []
        self.world.on_record = lambda record: self.logged.append(record.getMessage())

    def launch(self, worker_timeout=30.0):
        self.cluster = Cluster(self.world, "run", 2, "/state", worker_timeout=worker_timeout)
        self.operator = self.cluster.connect("operator")
        counter(self.operator)

    def worker(self, name, work, **options):
        def run():
            work(self.cluster.connect(name, **options))

        return self.scheduler.start_process(name, run)

    def lose_host(self, shard):
        """The old process refuses no connection, and answers none."""
        self.world.network.cuts[self.cluster.current[shard], None] = float("inf")
        self.cluster.replace(shard, 0.0)

    def drops(self):
        return [line for line in self.logged if "dropping" in line]

    def weight(self):
        return self.operator.pull("count", 0).item()


@pytest.mark.parametrize("seconds", [29.5, 31, 100])
@pytest.mark.parametrize("trouble", ["paused", "cut off"])
def test_the_leaders_own_absence_is_not_its_workers_silence(seconds, trouble):
    story = Story()

    def work(client):
        story.sleep(client.rank * (seconds + 30))  # Rank 1 computes for a long time.
        client.push(ones([0]))

    def tell():
        story.launch()
        for rank in range(2):
            story.worker(f"worker {rank}", work, mode="sync", rank=rank, workers=2)
        story.sleep(3)
        leader, until = story.cluster.current[0], story.scheduler.now + seconds
        if trouble == "paused":
            leader.paused_until = until
        else:
            story.world.network.cuts[leader, None] = until
        story.sleep(seconds + 40)
        assert (story.operator.state("count")["step"], story.weight()) == (1, 1)
        assert story.drops() == []

    story.world.run(tell)


def test_a_computing_worker_finds_the_successor_of_a_leader_that_fell_silent():
    story = Story()

    def tell():
        story.launch()
        story.worker("quick", lambda c: c.push(ones([0])), mode="sync", rank=0, workers=2)
        story.worker("computing", lambda _: story.sleep(99), mode="sync", rank=1, workers=2)
        story.sleep(3)
        story.lose_host(0)
        story.sleep(60)
        assert story.drops() == []

    story.world.run(tell)


@pytest.mark.parametrize("dies", [False, True], ids=["live", "dead"])
def test_a_worker_has_time_to_find_a_new_leader_once_the_coordinator_is_back(dies):
    story = Story()

    def tell():
        story.launch()
        story.worker("quick", lambda c: c.push(ones([0])), mode="sync", rank=0, workers=2)
        slow = story.worker("slow", lambda _: story.sleep(999), mode="sync", rank=1, workers=2)
        story.sleep(3)
        coordinator = story.cluster.coordinator
        story.world.network.cuts[coordinator, slow] = story.scheduler.now + 16
        story.lose_host(0)
        story.sleep(15)  # Only the quick worker has found the new leader by now.
        coordinator.paused_until = story.scheduler.now + 60
        if dies:
            story.scheduler.kill(slow)
        story.sleep(80)
        assert story.drops() == []
        story.sleep(20)
        assert len(story.drops()) == dies

    story.world.run(tell)


def test_two_lost_heartbeats_do_not_silence_a_worker():
    story = Story()

    def tell():
        story.launch(worker_timeout=10.0)
        story.worker("waiting", lambda c: c.push(ones([0])), mode="sync", rank=0, workers=2)
        slow = story.worker("computing", lambda _: story.sleep(99), mode="sync", rank=1, workers=2)
        story.sleep(3.5)
        for _ in range(2):  # It beats every 2 s.
            story.world.network.cuts[story.cluster.current[0], slow] = story.scheduler.now + 1
            story.sleep(6)
        story.sleep(20)
        assert story.drops() == []

    story.world.run(tell)


def test_a_worker_whose_joining_got_no_answer_asks_again_before_it_is_dropped():
    story = Story()

    def tell():
        story.launch(worker_timeout=3.0)
        story.worker("waiting", lambda c: c.push(ones([0])), mode="sync", rank=0, workers=2)
        story.sleep(0.3)
        late = story.worker("late", lambda _: story.sleep(99), mode="sync", rank=1, workers=2)
        leader = story.cluster.current[0]

        def lose_the_answer(what):
            if what == "reply to late":
                leader.fuse = None
                story.world.network.cuts[leader, late] = story.scheduler.now + 0.1

        leader.fuse = lose_the_answer
        story.sleep(20)
        assert leader.fuse is None
        assert story.drops() == []

    story.world.run(tell)


def test_calls_with_a_short_timeout_find_the_successor_of_a_shard_that_fell_silent():
    story = Story()

    def tell():
        story.launch()
        client = story.cluster.connect("hasty", timeout=2.0)
        client.pull("count", range(8))
        story.lose_host(0)
        with pytest.raises(ps.UnavailableError, match="shard 0"):
            client.pull("count", range(8))
        assert not client.pull("count", range(8)).any()

    story.world.run(tell)


def test_a_dead_worker_is_still_dropped_after_the_leaders_pause():
    story = Story()

    def tell():
        story.launch()
        story.worker("live", lambda c: c.push(ones([0])), mode="sync", rank=0, workers=2)
        dead = story.worker("dead", lambda _: None, mode="sync", rank=1, workers=2)
        story.sleep(3)
        story.scheduler.kill(dead)
        story.cluster.current[0].paused_until = story.scheduler.now + 40
        story.sleep(50)
        assert story.weight() == 1

    story.world.run(tell)


@pytest.mark.parametrize("group", GROUPS)
def test_a_second_live_worker_cannot_push_under_a_rank(group):
    story, options = Story(), {"rank": 0, "workers": 1, **group}

    def tell():
        story.launch()
        reader = story.cluster.connect("reader", **options)  # It only pulls, and so claims nothing.
        first, second = (story.cluster.connect(name, **options) for name in ("first", "second"))
        first.push(ones([0]))
        for _ in range(2):
            with pytest.raises(ps.ConflictError, match="another live client is pushing as rank 0"):
                second.push(ones([0]))
            story.sleep(60)
        first.push(ones([0]))
        assert reader.pull("count", 0) == 2
        first.close()
        second.push(ones([0]))
        assert story.weight() == 3

    story.world.run(tell)


def test_a_worker_that_makes_no_claim_is_refused_in_the_round():
    story, options = Story(), {"mode": "sync", "rank": 0, "workers": 1}

    def tell():
        story.launch()
        first, released = (story.cluster.connect(name, **options) for name in ("first", "old"))
        released._session.membership._claimed = True
        first.push(ones([0]))
        with pytest.raises(ps.ConflictError, match="rank 0"):
            released.push(ones([0]))
        assert story.weight() == 1

    story.world.run(tell)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("fate", ["killed", "paused"])
def test_a_restarted_worker_gets_its_rank_long_before_the_timeout(group, fate):
    story, options, refusals = Story(), {"rank": 0, "workers": 1, **group}, []

    def work(client):
        client.push(ones([0]))
        story.sleep(10)
        with pytest.raises(ps.ConflictError) as raised:
            client.push(ones([1]))
        refusals.append(raised.value)

    def tell():
        story.launch()
        old = story.worker("old", work, **options)
        story.sleep(3)
        started = story.scheduler.now
        if fate == "killed":
            story.scheduler.kill(old)
        else:
            old.paused_until = started + 15
        story.cluster.connect("new", **options).push(ones([0]))
        assert story.scheduler.now - started < 7
        story.sleep(30)
        assert (story.weight(), len(refusals)) == (2, fate == "paused")

    story.world.run(tell)


def test_a_new_job_replaces_a_group_that_died_long_ago():
    story = Story()

    def tell():
        story.launch()
        dead = story.worker("dead", lambda c: c.push(ones([0])), mode="sync", rank=0, workers=1)
        story.sleep(3)
        story.scheduler.kill(dead)
        story.sleep(600)
        for rank in range(2):
            story.worker(
                f"new {rank}", lambda c: c.push(ones([0])), mode="sync", rank=rank, workers=2
            )
            story.sleep(12)
        assert (story.operator.state("count")["step"], story.weight()) == (2, 2)

    story.world.run(tell)


def test_a_dead_group_is_replaced_under_a_tiny_timeout_too():
    story, options = Story(), {"mode": "sync", "rank": 0, "workers": 1}

    def tell():
        story.launch(worker_timeout=0.2)
        dead = story.worker("dead", lambda c: c.push(ones([0])), **options)
        story.sleep(3)
        story.scheduler.kill(dead)
        story.sleep(3)
        story.cluster.connect("new", **options).push(ones([0]))
        assert story.scheduler.now < 10

    story.world.run(tell)
