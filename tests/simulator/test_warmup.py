"""The warm-up on simulated time, where its schedule and its waits can be checked exactly."""

from functools import partial
from statistics import mean

import pytest

from ps.protocol.warmup import LONGEST_TURN
from tests import training
from tests.simulator.cluster import Cluster
from tests.simulator.faults import Faults
from tests.simulator.scenario import Scenario
from tests.simulator.world import World


class Job(Scenario):
    """Each push adds 1 to a row, so a pull tells how many pushes have been applied."""

    def __init__(self, world, workers, shards=1, **options):
        super().__init__(world)
        self.cluster = Cluster(world, "run", shards, "/state", durability="log")
        self.workers, self._options = workers, {"mode": "warmup", "workers": workers} | options
        self.client = self.cluster.connect("operator")
        training.counter(self.client)
        self.pushed = 0
        self.lateness = []  # Each push has the count that it read, and how many came meanwhile.

    def step(self, client, seconds):
        seen = client.pull("count", [1]).item()
        self.scheduler.sleep(seconds)
        client.push(training.ones([1]))
        self.lateness.append((seen, self.pushed - seen))
        self.pushed += 1

    def run(self, work):
        """Returns how long the workers took."""

        def worker(rank):
            client = self.cluster.connect(f"worker-{rank}", rank=rank, **self._options)
            work(client)
            client.close()

        began, ranks = self.scheduler.now, range(self.workers)
        self._await([self._start(f"worker {rank}", partial(worker, rank)) for rank in ranks])
        return self.scheduler.now - began

    def count(self):
        return self.client.pull("count", [1]).item()


def simulate(function, seed=0):
    world = World(seed)
    world.run(lambda: function(world))


def test_workers_come_in_with_the_root_of_the_step_count_and_share_the_work():
    def run(world):
        job, steps = Job(world, 4), {}

        def work(client):
            while job.pushed < 280:
                job.step(client, world.random.uniform(0.2, 0.4))
                steps[client.rank] = steps.get(client.rank, 0) + 1

        job.run(work)
        for first, last, late in ((0, 24, 0), (30, 95, 1), (105, 220, 2), (230, 275, 3)):
            found = mean(one for seen, one in job.lateness if first <= seen < last)
            assert found == pytest.approx(late, rel=0.1)
        assert max(steps.values()) - min(steps.values()) <= 5 and job.count() == job.pushed

    simulate(run)


def test_a_model_that_has_had_its_steps_needs_no_second_warm_up():
    def run(world):
        job = Job(world, 3)
        for _ in range(100):
            job.step(job.client, 0.0)
        assert job.run(lambda client: [job.step(client, 0.1) for _ in range(10)]) < 1.3

    simulate(run)


def test_turns_go_round_by_rank_whatever_the_order_of_arrival():
    def run(world):
        job, order = Job(world, 5), []

        def work(client):
            world.scheduler.sleep([0.0, 0.09, 0.05, 0.11, 0.07][client.rank])
            for _ in range(3):
                client.pull("count", [1])
                order.append(client.rank)
                world.scheduler.sleep(0.2)
                client.push_pull(training.ones([1]), {"count": [1]})

        job.run(work)
        assert order == [0, 1, 2, 3, 4] * 3

    simulate(run)


@pytest.mark.parametrize("age", [30, 110])  # At 110 steps the warm-up of three workers is over.
def test_the_steps_of_a_cool_down_come_last_and_are_fresh(age):
    def run(world):
        job, read = Job(world, 3), []
        for _ in range(age):
            job.step(job.client, 0.0)

        def work(client):
            client._session.warmup.expect(6, alone=2)
            rows = client.pull_many({"count": [1]})
            for _ in range(6):
                read.append(rows["count"].item())
                world.scheduler.sleep(0.1)
                rows = client.push_pull(training.ones([1]), {"count": [1]})

        seconds = job.run(work)
        assert read[:12] != list(range(age, age + 12))
        assert read[-4:] == list(range(age + 14, age + 18))
        assert seconds < 1.5  # Nobody keeps a turn after its last step.

    simulate(run)


def test_a_bounded_worker_waits_beyond_its_timeout_while_the_others_take_their_turns():
    def run(world):
        job = Job(world, 5, max_staleness=0, timeout=5.0)

        def work(client):
            client._session.warmup.expect(3, alone=0)
            for _ in range(3):
                job.step(client, 3.0)

        job.run(work)
        assert job.count() == 15

    simulate(run)


@pytest.mark.parametrize("fate", ["dies", "finishes", "is slow"])
def test_one_worker_holds_the_others_up_for_one_turn_at_most(fate):
    def run(world):
        job, ends = Job(world, 3), []

        def work(client):
            for step in range(6):
                if client.rank == 0 and step == 1:
                    client.pull("count", [1])
                    if fate == "dies":
                        world.scheduler.kill(world.scheduler.process)
                    return job.step(client, 30.0) if fate == "is slow" else None
                job.step(client, 0.1)
            return ends.append(world.scheduler.now)

        began = world.scheduler.now
        job.run(work)
        assert len(ends) == 2 and max(ends) - began < 13 * 0.1 + 0.4 + 0.2
        assert job.count() == 13 + (fate == "is slow")

    simulate(run)


def test_workers_that_meet_at_a_barrier_with_a_turn_in_hand_all_get_there():
    def run(world):
        job, arrived = Job(world, 15), []

        def work(client):
            arrived.append(client.pull("count", [1]))
            while len(arrived) < job.workers:
                world.scheduler.sleep(0.1)

        assert job.run(work) < 3.5  # They get in 1, 2, 4 and 8 at a time.

    simulate(run)


def test_workers_whose_steps_outlast_every_turn_leave_the_warm_up_and_say_so():
    def run(world):
        job = Job(world, 2)
        job.run(lambda client: [job.step(client, LONGEST_TURN + 1) for _ in range(6)])
        assert ["leaves the warm-up" in text for _, text in world.warnings] == [True, True]

    simulate(run)


@pytest.mark.parametrize("seed", range(20))
def test_every_push_counts_once_under_faults_and_scaling(seed):
    def run(world):
        job = Job(world, 3, world.random.randint(1, 2), max_staleness=[None, 2][seed % 2])
        faults = Faults(world, job.cluster, full_disks=False)

        def work(client):
            for step in range(8):
                faults.allow(1)
                client.push_pull(training.ones([1]), {"count": [1]})
                if (client.rank, step) == (0, 3):
                    client.scale(3)

        job.run(work)
        faults.stop()
        assert job.count() == 24

    simulate(run, seed)
