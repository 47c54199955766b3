"""The real coordinator, shards and clients, hosted as `ps.node` and Ray would host them."""

import itertools

from ps.client.client import Client
from ps.client.session import ClientOptions, Session
from ps.coordinator.provisioner import Host
from ps.coordinator.service import Coordinator
from ps.errors import Error
from ps.kernels.devices import open_backend
from ps.protocol.control import ProcessFacts
from ps.protocol.copies import CopyId
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint
from ps.settings import Settings
from ps.shard.registration import Registration
from ps.shard.service import Shard

TIMEOUT = 1000.0  # faults end long before, so a call that gives up has found a bug


class Cluster:
    """Also the coordinator's `Provisioner`. A process that dies is restarted after a while."""

    def __init__(self, world, name, shards, state_dir, address=None, **settings):
        self.world, self.scheduler = world, world.scheduler
        self.address = address or f"{name}:0"
        self.settings = Settings(state_dir=state_dir, token="", run=name, **settings)
        self.coordinator = self.latest = None
        self.current = {}  # each shard's process
        self.indices = {}  # of every shard process that there has been
        self.recovered = set()
        self._shards = {}  # by index and epoch
        self._own = {}  # an ordered set of all its processes
        self.on_start = lambda process: None
        self._count, self._running = shards, True
        self._numbers = itertools.count(1)
        self._start_coordinator(0.0)

    def connect(self, name, find=None, **options):
        """`find` returns the cluster, where a later launch may take this one's place."""
        scheduler = self.scheduler
        while True:
            try:
                terms = ClientOptions(**{"timeout": TIMEOUT, **options})
                address = (find() if find else self).address
                session = Session(address, name, terms, self.world.network, scheduler)
                break
            except Error as error:  # connecting is impatient by design
                self.world.log(f"{name} cannot connect: {error}")
                scheduler.sleep(1.0)
        if session.membership:
            scheduler.spawn(scheduler.process, session.membership.keep_beating)
        return Client(session)

    def hosts(self):
        return [Host("host", "host", "host")]

    def start(self, copy, coordinator_address, hosts):
        self.scheduler.step(f"start {copy}")
        if copy.shard not in self.current:
            self.replace(copy.shard, 0.0)
        return "host"

    def stop(self, copy):
        self.scheduler.step(f"stop {copy}")
        if process := self.current.pop(copy.shard, None):
            self.scheduler.kill(process)

    def replace(self, index, delay):
        """Starts another process for a shard or a copy, whether or not the last one is dead."""
        copy = index if isinstance(index, CopyId) else CopyId(index)
        name = f"{copy}.{next(self._numbers)}"
        process = self._launch(name, lambda: self._host_shard(copy), delay, copy)
        self.current[index], self.indices[process] = process, index

        def restart():
            if self._running and self.current.get(index) is process:
                self.replace(index, self._downtime())

        process.on_death.append(restart)
        self.on_start(process)

    def processes(self):
        return [process for process in self._own if process.alive]

    def stores(self, name):
        """Looks behind the protocol, for what each shard holds."""
        latest = {index: shard for (index, _), shard in sorted(self._shards.items())}
        held = (latest[index]._parameters.stores for index in self.current)
        return [stores[name] for stores in held if name in stores]

    def kill_all(self):
        self._running = False
        for process in self.processes():
            self.scheduler.kill(process)

    def _downtime(self):
        return self.world.random.choice([0.0, 0.02, 0.2, 1.0])

    def _launch(self, name, function, delay, copy=None):
        process = self.scheduler.start_process(name, function, delay)
        self._own[process] = None
        return process

    def _host_name(self):
        return "host"

    def _start_coordinator(self, delay):
        name = f"coordinator {next(self._numbers)}"
        self.coordinator = self._launch(name, self._host_coordinator, delay)
        self.coordinator.on_death.append(
            lambda: self._running and self._start_coordinator(self._downtime())
        )
        self.on_start(self.coordinator)

    def _surroundings(self):
        world = self.world
        return {"transport": world.network, "clock": self.scheduler, "opener": world.open_folder}

    def _host_coordinator(self):
        coordinator = Coordinator(self.settings, self._count, self, **self._surroundings())
        self.world.network.listen(self.address, coordinator.handle)
        coordinator.open(self.address, 1)
        self.latest = coordinator

        def repair():
            while True:
                coordinator.repair()

        self.scheduler.spawn(self.scheduler.process, repair)
        while True:
            if not coordinator.work():
                coordinator.idle(0.25)

    def _host_shard(self, copy):
        index = copy.shard
        scheduler, network, process = self.scheduler, self.world.network, self.scheduler.process

        def open_shard(assignment, _):
            self.world.log(f"{process} recovers with epoch {assignment.epoch}")
            backend = open_backend("cpu", 1)
            shard = Shard(
                self.settings,
                index,
                assignment,
                backend,
                memory_limit=1 << 30,
                endpoint=registration.endpoint,
                coordinator=peer,
                wake=registration.wake,
                **self._surroundings(),
            )
            self.recovered.add(process)
            self._shards[index, assignment.epoch] = shard
            scheduler.spawn(process, lambda: write(shard))
            return shard

        def write(shard):
            while not shard.finished:
                shard.has_work.clear()
                if not shard.work():
                    shard.has_work.wait(1.0)

        peer = Peer(network, Endpoint(self.address), "the coordinator")
        registration = Registration(self.settings.run, copy, peer, open_shard, ProcessFacts)
        # The lowest free port, so that late requests reach other shards and later incarnations.
        ports = (f"{self._host_name()}:{port}" for port in itertools.count(2))
        registration.endpoint = Endpoint(next(a for a in ports if not network.listening(a)))
        network.listen(registration.endpoint.address, registration.handle)
        while not registration.replaced:
            registration.pause(registration.step())
        self.world.log(f"{process} learns that it was replaced")
        scheduler.kill(process)
