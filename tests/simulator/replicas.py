"""One seed of a replicated cluster: writers and readers under the faults of whole machines."""

import logging
from collections import Counter
from functools import partial

import numpy as np

import ps
from ps.protocol.copies import CopyId
from ps.storage.fs.paths import copy_of_folder
from tests.simulator.host_faults import HostFaults
from tests.simulator.hosts import STATE, HostedCluster, Machine
from tests.simulator.jobs import Script
from tests.simulator.scenario import Scenario
from tests.simulator.workloads import IDS, UNIT, Workload


class Tally(Workload):
    """Each push adds a unit to its worker's column of every row, so a row counts its pushes."""

    namespace = ""

    def __init__(self, world, faults):
        random = self._random = world.random
        workers = random.choice([1, 1, 2])
        super().__init__(world, workers, random.choice(["async", "async", "sync"]))
        self._faults, self._steps = faults, random.randint(3, 8)
        self._seen = np.zeros((len(IDS), workers))  # No later pull may see less.
        self._created = world.threading.Event()

    def processes(self, _):
        return [*(partial(self._push, rank) for rank in range(self.workers)), self._read]

    def check(self, client):
        self._pull(client, slice(None))
        steps = self._steps * (1 if self.mode == "sync" else self.workers)
        assert (step := client.state("tally")["step"]) == steps, (
            f"it is at step {step}, not {steps}"
        )

    def _connect(self, name, **options):
        return self._faults.cluster.connect(name, find=lambda: self._faults.cluster, **options)

    def _push(self, rank):
        client = self._connect(f"worker-{rank}", rank=rank, workers=self.workers, mode=self.mode)
        client.create_table("tally", self.workers, optimizer=ps.Sgd(1.0), init=ps.Zeros())
        self._created.set()
        values = np.zeros((len(IDS), self.workers))
        values[:, rank] = -UNIT * (self.workers if self.mode == "sync" else 1)
        for _ in range(self._steps):
            self._faults.allow()
            self._world.scheduler.sleep(self._random.choice([0.0, 0.0, 0.05, 0.3]))
            self.begun[rank] += 1
            client.push({"tally": ps.GradientSlice(IDS, values)})
            self.acknowledged[rank] += 1
            self._world.log(f"worker {rank} has pushed {self.begun[rank]} times")
            self._world.on_acknowledgement.set()
        client.close()

    def _read(self):
        """It pulls just after a push, from where that primary was which it last knew."""
        self._created.wait()
        client, pushed = self._connect("reader"), self._world.on_acknowledgement
        while min(self.acknowledged) < self._steps:
            pushed.wait()
            pushed.clear()
            start = self._random.randrange(len(IDS))
            self._pull(client, self._random.choice([slice(start, start + 1), slice(None)]))
        client.close()

    def _pull(self, client, rows):
        least = np.maximum(self._seen[rows], self.acknowledged)
        found = client.pull("tally", IDS[rows]) / UNIT
        assert (found >= least).all(), f"a pull is stale, or a push lost:\n{found}\nfor\n{least}"
        assert (found <= self.begun).all(), f"a push counts twice:\n{found}\nafter {self.begun}"
        self._seen[rows] = np.maximum(self._seen[rows], found)


class Replicas(Scenario):
    """Most seeds count pushes. Every tenth runs a script, which has every other kind of write."""

    def __init__(self, world, scripted):
        super().__init__(world)
        self.events, self._scripted = Counter(), scripted
        world.scheduler.yield_rate = self.random.choice([0.02, 0.02, 0.1, 0.3])
        world.log_level = logging.INFO
        self._ended = world.threading.Event()

    def run(self):
        world, random = self.world, self.random
        self._machines = [Machine(world, f"host{n}") for n in range(random.choice([3, 3, 3, 4]))]
        world.private_disks = lambda: [m.disk for m in self._machines if not m.was_struck]
        replicas = random.choice([2, 2, 3])
        settings = {
            "replicas": replicas,
            "min_replicas": random.choice([1, 1, 1, 2]),
            "durability": random.choices(["log", "fsync", "checkpoint"], [4, 4, 2])[0],
            "worker_timeout": 500.0,
        }
        world.log(settings)
        cluster = HostedCluster(world, "run", random.choice([1, 1, 2]), self._machines, **settings)
        self._faults = faults = HostFaults(world, cluster, random.choice([1, 2, 3, 6]))
        self._is_noisy = random.random() < 0.25
        world.network.fault_rate = random.choice([0.01, 0.03]) * self._is_noisy
        self._job = Script(world, "", faults.allow) if self._scripted else Tally(world, faults)
        self.events[f"{type(self._job).__name__} {self._job.mode}"] += 1
        world.on_record = self._check_record
        self.scheduler.start_process("storm", partial(self._unless_damaged, self._storm))
        while not self._ended.wait(2.0):
            self._check_members_have_disks()
        self._count_events()

    def _count_events(self):
        world = self.world
        self.events += self._faults.struck + world.network.faults + world.events + self._job.events

    def _start(self, name, function):
        return super()._start(name, partial(self._unless_damaged, function))

    def _unless_damaged(self, function):
        try:
            function()
        except ps.StorageError:
            self._check_members_have_disks()
            self.scheduler.sleep(0.0)  # The run ends here if that has found the cause.
            raise

    def _storm(self):
        faults, job = self._faults, self._job
        if self.random.random() < 0.8:  # Otherwise faults strike while the first backups are made.
            self._await_strength(faults.cluster.connect("waiter"))
        functions = [*job.processes(_Current(faults)), self._operate]
        self._await([self._start(f"user {n}", one) for n, one in enumerate(functions)])
        faults.stop()
        if self.random.random() < 0.1:
            self._relaunch()
        client = faults.cluster.connect("checker")
        job.check(client)
        if faults.count < 2 or self.random.random() < 0.3:
            self._await_strength(client)
            self._check_copies(client)
        self._ended.set()

    def _operate(self):
        random, faults = self.random, self._faults
        calls = random.choice([[], [], [], ["scale"], ["scale"], ["drain"], ["drain", "scale"]])
        client = calls and _Current(faults).connect("operator")
        for call in calls:
            self.scheduler.sleep(random.random() * 0.5)
            faults.allow(2)
            try:
                if call == "scale":
                    client.scale(random.randint(1, 3))
                else:
                    node = random.choice(self._machines).name
                    client.drain(node)
                    client.drain(node, undo=True)
                self.events[call] += 1
            except (ps.NotFoundError, ps.ConflictError, ps.LaunchError):
                assert faults.count  # The node is away, or too many others are.
            except ps.StorageError:
                self._check_members_have_disks()
                self.scheduler.sleep(0.0)  # The run ends here if that has found the cause.
                if not (call == "scale" and faults.damaged):
                    raise  # Otherwise a new shard has lost its files before it had a backup.

    def _relaunch(self):
        """Every process ends at once, and the next launch has another number of copies."""
        faults = self._faults
        if faults.cluster.settings.durability != "checkpoint":
            machines = self.random.sample(self._machines, len(self._machines))
            changes = {"replicas": self.random.randint(1, 3), "min_replicas": 1}
            faults.cluster.kill_all()
            faults.cluster = faults.cluster.succeeded_by("again", machines, **changes)
            self.events["relaunch"] += 1

    def _await_strength(self, client):
        while True:
            client._directory.load(client._session.deadline())
            cluster = self._faults.cluster
            if client._directory.ready:
                state, wanted = cluster.latest._state_file.state, cluster.settings.replicas
                wanted = min(wanted, sum(m.id not in state.drained for m in cluster.machines))
                records = [state.shard_record(index) for index in range(state.layout.shards)]
                alive = all(one and not one.finished for some in cluster.members() for one in some)
                if alive and all(len(r.copies) == len(r.members) >= wanted for r in records):
                    return
            self.scheduler.sleep(0.25)

    def _check_copies(self, client):
        cluster = self._faults.cluster
        for _ in range(40):  # The last record may be under way, if an answer to it was lost.
            if all(len({_position(one) for one in some}) == 1 for some in cluster.members()):
                break
            self.scheduler.sleep(0.25)
            self._await_strength(client)
        state = cluster.latest._state_file.state
        for index, members in enumerate(cluster.members()):
            if all(member.replica.intact for member in members):
                first, *others = map(_contents, members)
                assert all(other == first for other in others), f"shard {index}'s copies differ"
                self.events["equal copies"] += bool(others)
            disks = [copy.disk for copy in state.shard_record(index).members]
            assert len({*disks}) == len(disks), f"shard {index} has two copies on one host"

    def _check_record(self, record):
        """A copy that has lost writes may lead only if more has failed than one copy can cover."""
        if record.msg.startswith("shard %d is back"):
            self.events["failover"] += 1
        elif record.msg.startswith("%s has caught up"):
            self.events["caught up"] += 1
        elif record.msg.startswith("%s leads") and not record.args[-1]:
            lossy = self._faults.cluster.settings.durability == "checkpoint"
            if lossy or self.scheduler.process.machine in self._faults.damaged:
                self._give_up("no intact copy")

    def _check_members_have_disks(self):
        cluster = self._faults.cluster
        if not (cluster.latest and self._faults.count):
            return
        state = cluster.latest._state_file.state
        folders = {
            copy_of_folder(path.removeprefix(f"{STATE}/"))
            for machine in self._machines
            for path, directory in machine.disk.directories.items()
            if any(name.startswith("head-") for name in directory.files)
        }
        for index in range(state.running_shards):
            record = state.shard_record(index)
            ids = [CopyId(index, copy.number) for copy in record.members]
            lost = folders.isdisjoint(ids)
            failures = [cluster.latest._registry.failure(id_) for id_ in ids if id_ in folders]
            damaged = self._faults.damaged and all(
                "damaged" in (one or "") or "missing" in (one or "") for one in failures
            )
            if record.has_state and (lost or damaged):
                self._give_up("all copies lost")

    def _give_up(self, reason):
        """The promises end here. That takes several faults, or one while there is no backup yet."""
        faults = self._faults
        count = faults.count + self.events["relaunch"]
        if faults.cluster.settings.durability == "checkpoint":  # The copies restart without a log.
            count += faults.struck["all others given up"]
        if count < 2 and not (self._is_noisy or faults.struck["during a rebuild"]):
            self.world.fail(AssertionError(f"a single fault has left {reason}"))
        self.world.log(f"the run ends with {reason}")
        self.events[reason] += 1
        self._count_events()
        self.world.end()


class _Current:
    """Connects to whichever launch is the latest."""

    def __init__(self, faults):
        self._faults = faults

    def connect(self, name, **options):
        return self._faults.cluster.connect(name, find=lambda: self._faults.cluster, **options)


def _contents(shard):
    found = {}
    for name, store in shard._parameters.stores.items():
        slots = np.arange(len(store))
        if store.spec.is_table:
            own = shard._context.layout.owners_of(store.index.ids.copy()) == shard._context.shard
            slots = slots[own][np.argsort(store.index.ids[own])]
            found[name, "ids"] = store.index.ids[slots].tobytes(), store.index.tags[slots].tobytes()
        found[name] = (
            store.progress,
            [store.rows.read(c, slots).tobytes() for c in store.rows.columns],
        )
    return found, shard._state.history.to_json(), _position(shard)


def _position(shard):
    return shard._state.lineage.position
