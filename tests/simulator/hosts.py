"""A cluster on several machines, each with its own disk and clock, as Ray would run it there."""

import itertools
import json
import re
from dataclasses import replace

from ps.coordinator.keeper import Keeper
from ps.coordinator.provisioner import Host
from ps.errors import LaunchError, StorageError, UnavailableError
from ps.protocol.copies import CLOCK_DRIFT
from ps.protocol.transport import Endpoint
from tests.simulator.cluster import Cluster
from tests.simulator.disk import Disk

STATE = "/state"


class Machine:
    """Also its own `Clock`, which runs as fast or slow as the product allows."""

    def __init__(self, world, name):
        self._world, self._scheduler, self.name = world, world.scheduler, name
        self._rate = world.random.choice([1.0, CLOCK_DRIFT**0.49, CLOCK_DRIFT**-0.49])
        self._offset = world.random.random() * 1000
        self.disk = Disk()
        self.id = f"{name} 0"  # Ray's name for it, or None once Ray has given it up.
        self.is_up = True
        self.was_struck = False
        self.processes = []

    def __repr__(self):
        return self.name

    def monotonic(self):
        return self._offset + self._rate * self._scheduler.now

    def sleep(self, seconds):
        self._scheduler.sleep(seconds / self._rate)

    def open_folder(self, path):
        """Only the state folder is its own."""
        if f"{path}/".startswith(f"{STATE}/"):
            return self.disk.folder(path, self._world.disk_step)
        return self._world.open_folder(path)

    def disk_id(self):
        label = self.disk.directories[STATE].files.get("disk.json")
        return label and json.loads(label.data)["data"]["id"]

    def adopt(self, process):
        process.machine = self
        self.processes = [*(other for other in self.processes if other.alive), process]
        return process


class HostedCluster(Cluster):
    """One launch. Its coordinator runs on the first of the machines."""

    def __init__(self, world, name, shards, machines, **settings):
        self.machines, self.head = list(machines), machines[0]
        self.refusals = []
        self._keepers = {}  # by the hosts' ids
        self._places = {}  # each copy's machine, with the id that this had
        settings = {"keepers": True, **settings}
        super().__init__(world, name, shards, STATE, address=f"{self.head}:1", **settings)
        for machine in machines:
            self.join(machine)

    def hosts(self):
        return [
            Host(m.id, m.name, m.name, keeper=self._keepers.get(m.id))
            for m in self.machines
            if m.id
        ]

    def start(self, copy, coordinator_address, hosts):
        self.scheduler.step(f"start {copy}")
        machine, id_ = self._places.get(copy, (None, None))
        if machine is None or machine.id != id_:
            allowed = [machine for machine in self.machines if machine.id in hosts]
            if not allowed:
                raise LaunchError("none of those hosts is alive")
            machine = min(allowed, key=lambda m: sum(p[1] == m.id for p in self._places.values()))
            self._places[copy] = machine, machine.id
            self.replace(copy, 0.0)
        return machine.id

    def stop(self, copy):
        """A process that cannot be reached lives on."""
        self.scheduler.step(f"stop {copy}")
        self._places.pop(copy, None)
        process = self.current.pop(copy, None)
        if process and not self.world.network.is_cut(self.coordinator, process):
            self.scheduler.kill(process)

    def replace(self, copy, delay):
        machine, id_ = self._places[copy]
        if machine.is_up and machine.id == id_:
            super().replace(copy, delay)

    def join(self, machine):
        """Ray takes a machine on under a new id, and gives it a keeper."""
        if machine not in self.machines:
            self.machines.append(machine)
        machine.id = f"{machine} {self.settings.run} {next(self._numbers)}"
        if self.settings.keepers:
            self._start_keeper(machine, machine.id, 0.0)
        if machine is self.head and not self.coordinator.alive:
            self._start_coordinator(0.0)

    def succeeded_by(self, name, machines, **changes):
        """Launches again on these machines, whose earlier processes end. Others may live on."""
        self.hosts = self.hosts().copy  # Its Ray is slow to give the machines up.
        self.machines = [machine for machine in self.machines if machine not in machines]
        for machine in machines:
            machine.id = None
            for process in list(machine.processes):
                if process in self._own:
                    self.scheduler.kill(process)
        settings = vars(replace(self.settings, **changes))
        settings = {k: v for k, v in settings.items() if k not in ("state_dir", "token", "run")}
        return HostedCluster(self.world, name, None, machines, **settings)

    def members(self):
        """Looks behind the protocol, for the incarnations of each shard's members."""
        state = self.latest._state_file.state
        return [
            [self._shards.get((index, copy.epoch)) for copy in state.shard_record(index).members]
            for index in range(state.layout.shards)
        ]

    def _launch(self, name, function, delay, copy=None):
        machine = self.head if copy is None else self._places[copy][0]
        return machine.adopt(super()._launch(name, function, delay, copy))

    def _start_coordinator(self, delay):
        if self.head.is_up and self.head in self.machines:
            super()._start_coordinator(delay)

    def _host_coordinator(self):
        """The operator repeats a launch that is refused because too many hosts are away."""
        try:
            super()._host_coordinator()
        except (StorageError, UnavailableError) as error:
            assert re.search(
                "not among this launch's|cannot tell|answer|connection|listens", str(error)
            )
            self.refusals.append(str(error))
            self.scheduler.kill(self.scheduler.process)

    def _surroundings(self):
        machine = self.scheduler.process.machine
        return {"transport": self.world.network, "clock": machine, "opener": machine.open_folder}

    def _host_name(self):
        return self.scheduler.process.machine.name

    def _start_keeper(self, machine, id_, delay):
        def host():
            keeper = Keeper(self.settings.run, machine.open_folder(STATE))
            ports = (f"{machine}:{port}" for port in itertools.count(100))
            address = next(port for port in ports if not self.world.network.listening(port))
            self.world.network.listen(address, keeper.handle)
            self._keepers[id_] = Endpoint(address)

        def restart():
            if self._running and machine.is_up and machine.id == id_:
                self._start_keeper(machine, id_, self._downtime())

        process = machine.adopt(super()._launch(f"keeper of {machine}", host, delay))
        process.on_death.append(restart)
        self.on_start(process)
