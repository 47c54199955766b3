"""Strikes the machines of a replicated cluster, and the processes on them."""

from collections import Counter

from tests.simulator.disk import Disk
from tests.simulator.hosts import STATE

_KINDS = {
    "crash": 6,
    "pause": 3,
    "power cut": 2,
    "lost disk": 3,
    "lost folder": 1,
    "cut off": 3,
    "one-way partition": 3,
    "partition": 2,
    "rejection": 2,
    "lost head": 1.5,
}
_SECONDS = [0.05, 0.5, 0.5, 3.0, 3.0, 3.0, 12.0]


class HostFaults:
    """Faults come at a step of some process, and often just after the last one."""

    def __init__(self, world, cluster, most):
        self._world, self._random, self._scheduler = world, world.random, world.scheduler
        self.struck = Counter()
        self._left, self._most = 0, most
        self._calm_at = 0.0
        self.damaged = set()  # These disks may have lost what a copy had acknowledged.
        self.on_launch = lambda cluster: None
        self._follow(cluster)

    @property
    def count(self):
        return sum(self.struck[kind] for kind in _KINDS)

    def allow(self, work=1):
        for _ in range(work):
            if self.count + self._left < self._most and self._random.random() < 0.4:
                self._left += 1

    def await_next(self, seconds):
        self._scheduler.sleep(seconds)

    def stop(self):
        """Returns once every fault has ended."""
        self._left = self._most = 0
        self._world.network.fault_rate = 0.0
        while (left := self._calm_at - self._scheduler.now) > 0:
            self._scheduler.sleep(left)

    def _follow(self, cluster):
        self.cluster, cluster.on_start = cluster, self._arm
        for process in cluster.processes():
            self._arm(process)

    def _arm(self, process):
        steps = self._random.expovariate(1 / self._random.choice([5, 20, 60]))

        def fuse(what):
            nonlocal steps
            steps -= bool(self._left)
            if steps < 0:
                self._arm(process)
                self._strike(process, what)

        process.fuse = fuse

    def _strike(self, process, what):
        (kind,) = self._random.choices([*_KINDS], [*_KINDS.values()])
        machine, seconds = process.machine, self._random.choice(_SECONDS)
        if machine not in self.cluster.machines or not self._is_fair(kind, process):
            return
        self._left -= 1
        for during in self._activities():
            self.struck[f"during {during}"] += 1
        self._world.log(f"{kind} for {seconds} s: {process} on {machine}, about to {what}")
        self.struck[kind] += 1
        machine.was_struck = True
        self._calm_at = max(self._calm_at, self._scheduler.now + seconds + 0.01)
        self.allow(2)
        getattr(self, "_" + kind.replace(" ", "_").replace("-", "_"))(process, machine, seconds)

    def _activities(self):
        state = self._state()
        records = [state.shard_record(i) for i in range(state.running_shards)] if state else []
        if any(record.has_state and not record.endpoint for record in records):
            yield "a failover"
        if any(len(record.members) < len(record.copies) for record in records):
            yield "a rebuild"
        if state and state.move and not state.move.edit:
            yield "a scaling"

    def _state(self):
        return self.cluster.latest and self.cluster.latest._state_file.state

    def _is_fair(self, kind, process):
        """A disk is lost only while every shard has a member on another, and the state three."""
        cluster, machine, state = self.cluster, process.machine, self._state()
        if kind in ("power cut", "lost head") and cluster.settings.durability == "checkpoint":
            return False  # A new launch restarts every copy, and these have no log.
        if not kind.startswith("lost"):
            return True
        if kind == "lost folder" and process not in cluster.indices:
            return False
        if kind != "lost folder" and (kind == "lost head") != (machine is cluster.head):
            return False
        if not state or not all(m.is_up and m.id for m in cluster.machines):
            return False
        ids, mirrors = {m.disk_id() for m in cluster.machines}, {*state.mirrors.disks}
        if kind != "lost folder" and (len(mirrors) < 3 or not mirrors <= ids):
            return False
        own = machine.disk_id()
        records = [state.shard_record(index) for index in range(state.running_shards)]
        return own and all(any(copy.disk != own for copy in r.members) for r in records)

    def _later(self, seconds, function):
        self._scheduler.start_process("fate", function, seconds)

    def _crash(self, process, machine, seconds):
        self._scheduler.kill(process)

    def _pause(self, process, machine, seconds):
        for one in machine.processes if self._random.random() < 0.5 else [process]:
            one.paused_until = self._scheduler.now + seconds

    def _power_cut(self, process, machine, seconds):
        if machine.is_up:
            self._switch_off(machine, seconds)
            machine.disk.lose_power(STATE, self._random)
            if self.cluster.settings.durability == "log":
                self.damaged.add(machine)

    def _lost_disk(self, process, machine, seconds):
        self._switch_off(machine, seconds)
        machine.disk = Disk()

    def _lost_folder(self, process, machine, seconds):
        self._scheduler.kill(process)
        index, number = self.cluster.indices[process]
        machine.disk.directories.pop(f"{STATE}/shard-{index:04}{f'.{number}' * bool(number)}", None)
        self.damaged.add(machine)

    def _lost_head(self, process, machine, seconds):
        """The operator launches on the others. The old head may only have been cut off."""
        old, others = self.cluster, [m for m in self.cluster.machines if m is not machine]
        if self._random.random() < 0.5:
            self._lost_disk(process, machine, seconds + 1)
        else:
            self._cut([machine], others, seconds + 1)
            self._later(seconds + 1.5, lambda: self._switch_off(machine, 0.0))
            self.struck["replaced head"] += 1
        self._calm_at = max(self._calm_at, self._scheduler.now + seconds + 2)
        left, most, self._left, self._most = self._left, self._most, 0, 0

        def launch():
            self._follow(old.succeeded_by(f"{old.settings.run}+", others))
            self.on_launch(self.cluster)
            self._left, self._most = left, most

        self._later(self._random.random(), launch)

    def _cut_off(self, process, machine, seconds):
        """Ray gives up a machine that stays silent, which then has to join afresh."""
        cluster, others = self.cluster, [m for m in self.cluster.machines if m is not machine]
        self._cut([machine], others, seconds)
        if seconds > 1 and self._random.random() < 0.3:
            self.struck["all others given up"] += machine is cluster.head
            for silent in others if machine is cluster.head else [machine]:
                self._later(seconds / 2, lambda m=silent, id_=silent.id: self._give_up(m, id_))
                self._later(seconds, lambda m=silent: m.id or self._rejoin(m))

    def _partition(self, process, machine, seconds):
        self._cut([machine], [self._other(machine)], seconds)

    def _one_way_partition(self, process, machine, seconds):
        others = [m for m in self.cluster.machines if m is not machine]
        others = others if self._random.random() < 0.5 else [self._other(machine)]
        outward = self._random.random() < 0.5
        for other in others:
            pair = (machine, other) if outward else (other, machine)
            self._world.network.silent[pair] = self._scheduler.now + seconds

    def _rejection(self, process, machine, seconds):
        """A firewall makes a live machine look dead to the others, but not to the workers."""
        for other in self.cluster.machines:
            if other is not machine:
                self._world.network.rejected[other, machine] = self._scheduler.now + seconds

    def _other(self, machine):
        return self._random.choice([m for m in self.cluster.machines if m is not machine] or [None])

    def _cut(self, some, others, seconds):
        for one in some:
            for other in others:
                for pair in ((one, other), (other, one)):
                    self._world.network.silent[pair] = self._scheduler.now + seconds

    def _switch_off(self, machine, seconds):
        if not machine.is_up:
            return
        machine.is_up = False
        for process in list(machine.processes):
            self._scheduler.kill(process)
        self._later(min(seconds, 2.0), lambda id_=machine.id: self._give_up(machine, id_))
        self._later(seconds + 0.005, lambda: self._boot(machine))

    def _give_up(self, machine, id_):
        if machine.id == id_:
            machine.id = None

    def _rejoin(self, machine):
        if machine.is_up:
            for process in list(machine.processes):
                self._scheduler.kill(process)
            self.cluster.join(machine)

    def _boot(self, machine):
        machine.is_up = True
        self.cluster.join(machine)
