"""Strikes processes, each at one of its steps on the disk or the network."""

from collections import Counter
from posixpath import dirname

from ps.storage.fs.paths import shard_folder

_WRITES = ("create", "write", "truncate", "allocate", "sync", "rename", "remove")


class Faults:
    def __init__(self, world, cluster, full_disks, lossy=False):
        self._world, self._cluster, self._random = world, cluster, world.random
        self._scheduler = world.scheduler
        self.struck = Counter()
        self._news = world.threading.Event()
        self._left = self._random.choice([0, 0, 0, 1, 3])
        self._rate = self._random.choice([0.1, 0.3, 0.6])
        durability = cluster.settings.durability
        kinds = ["pause", "isolate"]
        if full_disks:  # and no restarts, since a shard cannot start until there is room
            kinds += ["full disk"] * 6
        elif lossy or durability != "checkpoint":  # which is allowed to lose pushes with a shard
            kinds += ["crash", "crash", "crash", "zombie", "zombie", "sleeping zombie"]
            kinds += ["power cut", "power cut", "blackout"] * (durability == "fsync")
        self._full_until = {}  # by folder
        world.disk.is_full = lambda path: (
            self._full_until.get(dirname(path), 0) > world.scheduler.now
        )
        self._shard_kinds = kinds
        self._steps = self._random.choice([15, 40, 100])
        world.network.fault_rate = self._random.choice([0.0, 0.01, 0.03, 0.1])
        cluster.on_start = self._arm
        for process in cluster.processes():
            self._arm(process)

    def allow(self, work):
        """Faults are earned by work begun, so that they spread over the run, and it ends."""
        self._left += sum(self._random.random() < self._rate for _ in range(work))

    def await_next(self, seconds):
        self._news.clear()
        self._news.wait(seconds)

    def doom(self, process, steps):
        """A worker, which nobody restarts."""
        self._light(process, steps, lambda what: self._strike("worker's death", process, what))

    def stall(self, process, steps):
        """A worker, which stands still for a while with all its threads."""
        self._light(process, steps, lambda what: self._strike("worker's pause", process, what))

    def stop(self):
        self._left, self._full_until, self._world.network.fault_rate = 0, {}, 0.0

    def _arm(self, process):
        """Often early, for a fault during recovery, but otherwise at any step alike."""
        mean = self._random.choice([10, self._steps, self._steps, self._steps])
        kinds = (
            self._shard_kinds if process in self._cluster.indices else ["crash", "crash", "pause"]
        )

        def strike(what):
            if self._left:
                self._left -= 1
                self._strike(self._random.choice(kinds), process, what)
            if process.alive:
                self._arm(process)

        steps = int(self._random.expovariate(1 / mean))
        self._light(process, steps, strike, self._random.choice(["", _WRITES]))

    def _light(self, process, steps, strike, verbs=""):
        def fuse(what):
            nonlocal steps
            steps -= what.startswith(verbs)
            if steps < 0:
                process.fuse = None
                strike(what)

        process.fuse = fuse

    def _strike(self, kind, process, what):
        world, cluster, scheduler = self._world, self._cluster, self._scheduler
        index = cluster.indices.get(process)
        if kind == "full disk" and process not in cluster.recovered:
            return
        world.log(f"{kind}: {process}, about to {what}")
        self._news.set()
        self.struck[kind] += 1
        self.struck[f"at {what.rpartition(' /')[0] or what.partition(' ')[0]}"] += 1
        until = scheduler.now + self._random.choice([0.05, 0.5, 3.0, 12.0])
        if kind in ("crash", "worker's death"):
            scheduler.kill(process)
        elif kind in ("pause", "worker's pause", "sleeping zombie"):
            process.paused_until = until
        elif kind == "isolate":
            world.network.cuts[process, None] = until
        elif kind == "zombie":  # workers still reach it, but it cannot hear that it was replaced
            world.network.cuts[process, cluster.coordinator] = until
        elif kind == "full disk":
            self._full_until[self._folder(index)] = until
            process.on_death.append(self._full_until.clear)  # scaling may bring its index back
        else:
            self._cut_power(index if kind == "power cut" else None)
        if kind.endswith("zombie") and cluster.current.get(index) is process:
            cluster.replace(index, 0.0)

    def _cut_power(self, index):
        """Of one shard's host, or with None of every host."""
        cluster = self._cluster
        for process in cluster.processes():
            if index is None or cluster.indices.get(process) == index:
                self._scheduler.kill(process)
        self._world.disk.lose_power("" if index is None else self._folder(index), self._random)

    def _folder(self, index):
        return f"{self._cluster.settings.state_dir}/{shard_folder(index)}"
