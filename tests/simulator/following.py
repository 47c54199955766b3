"""A model server that follows the cluster, and is itself killed, frozen or cut off."""

from ps.client.client import Client
from ps.client.session import ClientOptions, Session
from ps.errors import Error
from ps.protocol.transport import Endpoint
from ps.serving.follower import Follower
from ps.serving.model import Model
from ps.serving.service import Service
from tests.scans import stored_weights
from tests.simulator.cluster import TIMEOUT


class Following:
    def __init__(self, world, cluster, namespace=""):
        self._world, self._scheduler, self._random = world, world.scheduler, world.random
        self._cluster, self._namespace = cluster, namespace
        self._address, self._interval = f"server-{namespace}:0", self._random.choice([0.05, 0.5])
        self._faults, self._running = self._random.choice([0, 1, 3]), True
        self._start()

    def check(self, client):
        """Once it claims to have all that has been acknowledged, it must equal the idle cluster."""
        since, expected = self._scheduler.now, stored_weights(client)
        while True:
            process, follower = self._process, self._follower
            if follower and (follower.caught_up_at or -1) > since:
                found = self._read()
                if process.alive:  # Its successor may have taken its first copy at a worse time.
                    break
            self._scheduler.sleep(0.1)
        assert found == expected, f"the follower has\n{found}\nbut may only hold\n{expected}"
        self._expected = expected
        self._world.events["followed"] += 1
        self._world.events["gap"] += follower.status()["gaps"]

    def calm(self):
        self._faults = 0

    def check_alone(self):
        """The cluster has gone since the last check."""
        self._scheduler.sleep(4.0)
        assert self._read() == self._expected
        self.stop()

    def stop(self):
        self._running = False
        self._scheduler.kill(self._process)

    def _session(self, address):
        options = ClientOptions(timeout=TIMEOUT, namespace=self._namespace)
        while True:
            try:
                return Session(address, "reader", options, self._world.network, self._scheduler)
            except Error:  # Connecting is impatient by design.
                self._scheduler.sleep(1.0)

    def _read(self):
        with Client(self._session(self._address)) as reader:
            return stored_weights(reader)

    def _start(self):
        self._follower = None
        self._process = process = self._scheduler.start_process("follower", self._host)
        process.on_death.append(lambda: self._running and self._start())
        self._arm(process)

    def _host(self):
        scheduler, model, address = self._scheduler, Model(), self._cluster.address
        session = self._session(address)
        follower = Follower(session, model, scheduler, interval=self._interval)
        service = Service(model, follower, scheduler, {})
        service.endpoint = Endpoint(self._address)
        self._world.network.listen(self._address, service.handle)
        follower.start()
        self._follower = follower
        while True:
            scheduler.sleep(follower.step())

    def _arm(self, process):
        steps = self._random.expovariate(1 / 60)

        def fuse(what):
            nonlocal steps
            steps -= 1
            if steps < 0 and self._faults:
                self._faults -= 1
                self._arm(process)
                self._strike(process, what)

        process.fuse = fuse

    def _strike(self, process, what):
        kind = self._random.choice(["death", "pause", "isolation"])
        self._world.log(f"the follower's {kind}, about to {what}")
        self._world.events[f"follower's {kind}"] += 1
        until = self._scheduler.now + self._random.choice([0.5, 3.0])
        if kind == "death":
            self._scheduler.kill(process)
        elif kind == "pause":
            process.paused_until = until
        else:
            self._world.network.cuts[process, None] = until
