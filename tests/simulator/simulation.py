"""One seed: a workload under faults, then everything that is promised of its outcome."""

from collections import Counter
from functools import partial
from typing import NamedTuple

from tests.simulator.cluster import Cluster
from tests.simulator.faults import Faults
from tests.simulator.workloads import Sums, Training
from tests.simulator.world import World


class Outcome(NamedTuple):
    history: str  # a digest of every event and its time
    events: Counter


def simulate(seed, verbose=False):
    """Raises if the product breaks a promise. The same seed always runs the same way."""
    simulation = Simulation(World(seed, verbose))
    try:
        simulation.world.run(simulation.run)
    except Exception as error:
        error.add_note(f"replay with: python -m tests.simulator --seed {seed}")
        raise
    return Outcome(simulation.world.history.hexdigest(), simulation.events)


class Simulation:
    def __init__(self, world):
        self.world, self.scheduler, self.random = world, world.scheduler, world.random
        self.workload = self.random.choice([Sums, Sums, Training])(world)
        self.events = Counter([f"{type(self.workload).__name__} {self.workload.mode}"])
        self._faults = None
        self._saves = []  # each with the pushes that it must hold, and those that it may

    def run(self):
        workload, random = self.workload, self.random
        if isinstance(workload, Training):
            calm = self._launch("calm", 1, "/calm", durability="checkpoint")
            self._await(self._start_workers(calm))
            calm.kill_all()
            workload.restart()
        durability = random.choices(["log", "fsync", "checkpoint"], [4, 5, 1])[0]
        cluster = self._launch("stormy", random.randint(1, 3), "/state", durability=durability)
        self.world.log(
            f"{durability=} { {k: v for k, v in vars(workload).items() if k[0] != '_'} }"
        )
        self._faults = faults = Faults(self.world, cluster, full_disks=random.random() < 0.15)
        workers = self._start_workers(cluster)
        for rank in workload.mortal:
            faults.doom(workers[rank], random.randint(10, 30 + 20 * workload.steps[rank]))
        operator = self._start("operator", lambda: self._operate(cluster))
        self._await([*workers, operator])
        faults.stop()
        self.events += (
            faults.struck + self.world.network.faults + Counter(refusal=workload.refusals)
        )
        self._check_live(cluster)
        cluster.kill_all()
        self.world.disk.lose_power("/saves", random)
        if durability == "fsync":
            self.world.disk.lose_power("", random)
        if durability != "checkpoint" and random.random() < 0.5:
            self._check_launch("resumed", "/state", workload.acknowledged, workload.begun)
        elif self._saves:
            path, low, high = random.choice(self._saves)
            self._check_launch("restored", "/other", low, high, restore=path)

    def _launch(self, name, shards, state_dir, **settings):
        self.world.log(f"launching {name!r} with {shards} shards")
        timeout = self.workload.worker_timeout
        return Cluster(self.world, name, shards, state_dir, worker_timeout=timeout, **settings)

    def _start(self, name, function):
        def run():
            function()
            self.scheduler.kill(self.scheduler.process)

        return self.scheduler.start_process(name, run)

    def _await(self, processes):
        for process in processes:
            if process.alive:
                ended = self.world.threading.Event()
                process.on_death.append(ended.set)
                ended.wait()

    def _start_workers(self, cluster):
        ranks = range(self.workload.workers)
        return [self._start(f"worker {r}", lambda r=r: self._work(cluster, r)) for r in ranks]

    def _work(self, cluster, rank):
        workload = self.workload
        options = {key: getattr(workload, key) for key in ("mode", "workers", "max_staleness")}
        client = cluster.connect(f"worker-{rank}", rank=rank, **options)
        workload.insist(lambda: workload.create(client))
        for step in range(workload.steps[rank]):
            self.scheduler.sleep(self.random.choice([0.0, 0.0, 0.03]))
            if self._faults:
                self._faults.allow(1)
            workload.step(client, rank, step)
            self.world.log(f"worker {rank} has pushed {step + 1} times")
        client.close()

    def _operate(self, cluster):
        """Saves and scales while the workers push."""
        workload, random = self.workload, self.random
        client = cluster.connect("operator")
        workload.insist(lambda: workload.create(client))
        for _ in range(random.randint(0, 4)):
            self._faults.await_next(random.random() * 0.15)  # to act while a fault lasts
            self._faults.allow(3)
            if random.random() < 0.5:
                shards = random.randint(1, 4)
                self.world.log(f"scaling to {shards}")
                workload.insist(partial(client.scale, shards))
                self.events["scale"] += 1
            else:
                self._save(client)
        client.close()

    def _save(self, client):
        path, low = f"/saves/{len(self._saves)}", list(self.workload.acknowledged)
        base = self._saves[-1][0] if self._saves and self.random.random() < 0.7 else None
        self.world.log(f"saving {path} on {base}")
        self.workload.insist(lambda: client.save(path, base=base))
        self._saves.append((path, low, list(self.workload.begun)))
        self.events["increment" if base else "save"] += 1

    def _check_live(self, cluster):
        workload, client = self.workload, cluster.connect("checker")
        self._save(client)  # which also finishes a round whose last workers died
        values = workload.read(client)
        workload.check(values, workload.acknowledged, workload.begun)
        for name, _ in workload.WANTED:
            for store in cluster.stores(name):
                workload.check_step(values, name, store.step, workload.acknowledged, workload.begun)

    def _check_launch(self, name, state_dir, low, high, **settings):
        cluster = self._launch(name, self.random.randint(1, 3), state_dir, **settings)
        Faults(self.world, cluster, full_disks=False).allow(3)
        self.workload.check(self.workload.read(cluster.connect(name)), low, high)
        self.events[name] += 1
