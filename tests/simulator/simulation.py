"""One seed: a workload under faults, then everything that is promised of its outcome."""

import calendar
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from tests.simulator.cluster import TIMEOUT, Cluster
from tests.simulator.faults import Faults
from tests.simulator.following import Following
from tests.simulator.jobs import Race, Script
from tests.simulator.replicas import Replicas
from tests.simulator.scenario import Scenario
from tests.simulator.workloads import Losses, Sums, Training
from tests.simulator.world import World

_PERIODIC, _KEPT = "/saves/periodic", 2


class Outcome(NamedTuple):
    history: str  # a digest of every event and its time
    events: Counter


def simulate(seed, verbose=False, replicas=False):
    """Raises if the product breaks a promise. The same seed always runs the same way.

    Odd seeds run jobs that change their models, and even ones a model that is only trained. In
    every third, a model server follows the cluster. With `replicas`, it runs on several hosts.
    """
    world = World(seed, verbose)
    if replicas:
        simulation = Replicas(world, scripted=seed % 10 == 9)
    else:
        simulation = (Changes if seed % 2 else Simulation)(world)
    try:
        simulation.world.run(simulation.run)
    except Exception as error:
        error.add_note(
            f"replay with: python -m tests.simulator{' --replicas' * replicas} --seed {seed}"
        )
        raise
    return Outcome(simulation.world.history.hexdigest(), simulation.events)


class Changes(Scenario):
    """Jobs in several namespaces edit their models, while the cluster is scaled."""

    def __init__(self, world):
        super().__init__(world)
        self.events = Counter()
        if self.random.random() < 0.5:  # No worker dies here, so every push does finish.
            world.drain_seconds = TIMEOUT

    def run(self):
        world, random = self.world, self.random
        durability = random.choices(["log", "fsync", "checkpoint"], [4, 5, 1])[0]
        cluster = self._launch("stormy", durability)
        faults = Faults(world, cluster, full_disks=random.random() < 0.15)
        namespaces = random.choice([[""], ["one"], ["", "one"], ["two", "one"]])
        jobs = [Script(world, namespace, faults.allow) for namespace in namespaces]
        if len(jobs) == 1 and random.random() < 0.8:
            jobs.append(Race(world, faults.allow))
        followed = random.choice(jobs) if world.is_followed else None
        if followed:
            followed.following = following = Following(world, cluster, followed.namespace)
        processes = [self._start("operator", lambda: self._scale(cluster, faults, jobs[0]))]
        for job in jobs:
            self.events[f"{type(job).__name__} {job.mode}"] += 1
            for number, function in enumerate(job.processes(cluster)):
                processes.append(self._start(f"worker {number} of {job.namespace!r}", function))
        self._await(processes)
        faults.stop()
        if followed:
            following.check(cluster.connect("comparer", namespace=followed.namespace))
            following.stop()
            followed.following = None
        if durability != "checkpoint" and random.random() < 0.5:
            cluster.kill_all()
            world.disk.lose_power("" if durability == "fsync" else "/saves", random)
            cluster = self._launch("resumed", durability)
            Faults(world, cluster, full_disks=False).allow(2)
            self.events["resumed"] += 1
        for job in jobs:
            job.check(cluster.connect(f"checker of {job.namespace}", namespace=job.namespace))
            job.check_saves()
            self.events += job.events
        self.events += faults.struck + world.network.faults + world.events

    def _launch(self, name, durability):
        settings = {"durability": durability, "worker_timeout": 500.0}
        return Cluster(self.world, name, self.random.randint(1, 3), "/state", **settings)

    def _scale(self, cluster, faults, job):
        client = cluster.connect("operator")
        for _ in range(self.random.choice([0, 1, 1, 2])):
            faults.await_next(self.random.random() * 1.5)
            faults.allow(2)
            job.insist(partial(client.scale, self.random.randint(1, 4)))
            self.events["scale"] += 1


class Simulation(Scenario):
    """Workers train one model, while it is saved and scaled."""

    def __init__(self, world):
        super().__init__(world)
        self.workload = self.random.choice([Sums, Sums, Sums, Training, Training, Losses])(world)
        self.events = Counter([f"{type(self.workload).__name__} {self.workload.mode}"])
        self._faults = None
        self._saves = []  # each with the pushes that it must hold, and those that it may
        self._progress = []  # the pushes that had been acknowledged at each time
        self._names = set()
        self._workers, self._stalled = [], set()
        self._listeners = {}  # see `Losses.check_losses`
        self._pushed = [world.threading.Event() for _ in range(self.workload.workers)]
        self._calm = world.threading.Event()

    def run(self):
        workload, random = self.workload, self.random
        shards = random.randint(1, 3)
        if isinstance(workload, Training):
            calm = self._launch(
                "calm", 1 if workload.rescales else shards, "/calm", durability="checkpoint"
            )
            self._await(self._start_workers(calm))
            calm.kill_all()
            workload.restart()
        durability = random.choices(["log", "fsync", "checkpoint"], [4, 5, 1])[0]
        settings = {"durability": "checkpoint" if workload.lossy else durability}
        if workload.lossy:
            settings["snapshot_every"] = random.choice([0.05, 1.0, 300.0])
        if random.random() < 0.2:
            every = random.choice([0.1, 1.0])
            settings.update(checkpoint_dir=_PERIODIC, checkpoint_every=every, checkpoint_keep=_KEPT)
        cluster = self._launch("stormy", shards, "/state", **settings)
        self.world.log(f"{settings} { {k: v for k, v in vars(workload).items() if k[0] != '_'} }")
        following = Following(self.world, cluster) if self.world.is_followed else None
        self._storm(cluster)
        if workload.lossy:
            self._check_losses(cluster)
        else:
            self._check_live(cluster)
        if following:
            following.calm()
            following.check(cluster.connect("comparer"))
            cluster.kill_all()
            following.check_alone()
        if not workload.lossy:
            self._check_files(cluster)
        self.events += workload.events + self.world.events

    def _storm(self, cluster):
        workload, random = self.workload, self.random
        full_disks = not workload.lossy and random.random() < 0.15
        self._faults = faults = Faults(self.world, cluster, full_disks, workload.lossy)
        if not self.world.network.fault_rate:  # Lost messages can silence a live worker.
            self.world.on_record = self._check_drop
        self._workers = workers = self._start_workers(cluster)
        for rank, worker in enumerate(workers):
            steps = random.randint(10, 30 + 20 * workload.steps[rank])
            if rank in workload.mortal:
                faults.doom(worker, steps)
            elif random.random() < 0.15:
                faults.stall(worker, steps)
                self._stalled.add(worker)
        operator = self._start("operator", lambda: self._operate(cluster))
        self._await([operator, *([] if workload.lossy else workers)])
        if workload.lossy:
            for pushed in self._pushed:
                pushed.wait()
        faults.stop()
        self.events += faults.struck + self.world.network.faults

    def _check_drop(self, record):
        """Whatever befalls the servers, the leader drops only workers that really were silent."""
        if record.msg.startswith("dropping ranks"):
            self.events["dropped worker"] += 1
            for worker in (self._workers[rank] for rank in record.args[0]):
                if worker.alive and worker not in self._stalled and not worker.closing:
                    self.world.fail(AssertionError(f"the live {worker} was dropped"))

    def _check_losses(self, cluster):
        client = cluster.connect("checker")
        self.scheduler.sleep(13.0)  # The longest fault ends.
        self._save(client)
        self._calm.set()
        self._await(self._workers)
        self.workload.check_losses(client, self._listeners)

    def _check_files(self, cluster):
        workload, random, durability = self.workload, self.random, cluster.settings.durability
        cluster.kill_all()
        self.world.disk.lose_power("/saves", random)
        if durability == "fsync":
            self.world.disk.lose_power("", random)
        if periodic := self._periodic_saves():
            path, low = random.choice(periodic)
            self._check_launch("periodic", "/other", low, workload.begun, restore=path)
        elif durability != "checkpoint" and random.random() < 0.5:
            self._check_launch("resumed", "/state", workload.acknowledged, workload.begun)
        elif self._saves:
            path, low, high = random.choice(self._saves)
            self._check_launch("restored", "/other", low, high, restore=path)

    def _periodic_saves(self):
        """Those that have the whole model, each with the pushes that it must hold."""
        folder, saves = self.world.open_folder(_PERIODIC), []
        for name in folder.names():
            if folder.child(name).exists(MANIFEST):
                checkpoint = Checkpoint.open(f"{_PERIODIC}/{name}", opener=self.world.open_folder)
                begun = calendar.timegm(time.strptime(name[:24], "periodic-%Y%m%d-%H%M%S"))
                earlier = [pushes for when, pushes in self._progress if when < begun]
                if checkpoint.manifest.state.parameters.keys() == self._names:
                    saves.append((checkpoint.path, max(earlier, default=[0] * len(self._workers))))
        return saves

    def _launch(self, name, shards, state_dir, **settings):
        self.world.log(f"launching {name!r} with {shards} shards")
        timeout = self.workload.worker_timeout
        return Cluster(self.world, name, shards, state_dir, worker_timeout=timeout, **settings)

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
            if self._faults:
                self._progress.append((self.scheduler.now, list(workload.acknowledged)))
        self._pushed[rank].set()
        if workload.lossy and self.random.random() < 0.8:
            self._listeners[rank] = self.scheduler.process
            self._calm.wait()
        self.scheduler.process.closing = True
        client.close()

    def _operate(self, cluster):
        """Saves, scales and edits while the workers push."""
        workload, random = self.workload, self.random
        client = cluster.connect("operator")
        workload.insist(lambda: workload.create(client))
        for _ in range(random.randint(0, 4)):
            self._faults.await_next(random.random() * 0.15)  # to act while a fault lasts
            self._faults.allow(3)
            if random.random() < 0.15:  # An edit of the catalog must not disturb the other names.
                workload.insist(lambda: client.create_table("passing", 1, optimizer=None))
                workload.insist(lambda: client.drop("passing"))
                workload.insist(client.erase)
            elif workload.rescales and random.random() < 0.5:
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
        self._names, values = client.parameters().keys(), workload.read(client)
        workload.check(values, workload.acknowledged, workload.begun)
        for name, _ in workload.WANTED:
            for store in cluster.stores(name):
                workload.check_step(values, name, store.step, workload.acknowledged, workload.begun)

    def _check_launch(self, name, state_dir, low, high, **settings):
        cluster = self._launch(name, self.random.randint(1, 3), state_dir, **settings)
        Faults(self.world, cluster, full_disks=False).allow(3)
        self.workload.check(self.workload.read(cluster.connect(name)), low, high)
        self.events[name] += 1
