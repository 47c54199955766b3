"""A `Transport` that drops, duplicates and delays messages, and so also reorders them."""

from collections import Counter

from ps.arrays import aligned_bytes
from ps.errors import UnavailableError
from tests.simulator.scheduler import Waiters


def copied(payload):
    copy = aligned_bytes(len(payload))
    copy[:] = payload
    return copy


class Network:
    def __init__(self, scheduler, log):
        self.scheduler, self.log = scheduler, log
        self.fault_rate = 0.0
        self.faults = Counter()
        self.cuts = {}  # {(process, process or None for all others): until when}
        # Until when messages from one machine to another vanish, or its connections are refused.
        self.silent, self.rejected = {}, {}
        self._servers = {}

    def listen(self, address, handler):
        process = self.scheduler.process
        self._servers[address] = process, handler

    def listening(self, address):
        return address in self._servers and self._servers[address][0].alive

    def connect(self, endpoint, timeout):
        self.scheduler.step(f"connect {endpoint.address}")
        if not self.listening(endpoint.address):
            raise UnavailableError("nothing listens there")
        server, handler = self._servers[endpoint.address]
        if self.rejected and self.rejects(self.scheduler.process, server):
            raise UnavailableError("the connection was refused")
        return Link(self, server, handler)

    def rejects(self, client, server):
        return self.rejected.get((client.machine, server.machine), 0) > self.scheduler.now

    def is_cut(self, sender, receiver):
        return self.silent.get((sender.machine, receiver.machine), 0) > self.scheduler.now

    def fate(self, sender, receiver):
        """What befalls one message, and how long it travels."""
        random, now = self.scheduler.random, self.scheduler.now
        pairs = (sender, receiver), (receiver, sender), (sender, None), (receiver, None)
        if self.cuts and any(self.cuts.get(pair, 0) > now for pair in pairs):
            return "drop", 0.0
        if self.silent and self.is_cut(sender, receiver):
            return "drop", 0.0
        if random.random() >= self.fault_rate:
            return "deliver", random.random() * 2e-3
        fate = random.choice(["drop", "reset", "reset", "duplicate", "duplicate", "delay"])
        self.faults[fate] += 1
        self.log(f"{fate} a message from {sender} to {receiver}")
        return fate, random.choice([0.01, 0.1, 1.0, 8.0]) * random.random()


class Link:
    kind = "tcp"

    def __init__(self, network, server, handler):
        self._network, self._scheduler = network, network.scheduler
        self._server, self._handler = server, handler
        self._waiters = Waiters(self._scheduler)
        self._reply = None
        self._broken = False
        self._lent = []  # memory that is valid only until the next send

    def scratch(self, size):
        memory = aligned_bytes(size)
        memory[:] = 0xFF
        return memory

    def send(self, head, payload, timeout):
        self._scheduler.step(f"send to {self._server}")
        assert self._reply is None, "a link carries one request at a time"
        if self._broken or not self._server.alive:
            raise UnavailableError("the connection is closed")
        payload, client = copied(payload), self._scheduler.process
        if self._network.rejected and self._network.rejects(client, self._server):
            raise UnavailableError("the connection was reset")
        while self._lent:
            self._lent.pop()[:] = 0xFF
        fate, delay = self._network.fate(client, self._server)
        if fate == "reset":
            self._broken = True
        # A request may outlive its connection, and then races its own retry.
        if fate == "duplicate" or (fate == "reset" and self._scheduler.random.random() < 0.5):
            self._deliver(head, payload, delay, None)
        if fate in ("deliver", "delay", "duplicate"):
            self._deliver(head, payload, 0.0 if fate == "duplicate" else delay, client)

    def receive(self, timeout, into=None):
        self._server.on_death.append(self._waiters.wake)
        try:
            self._waiters.wait(lambda: self._reply or self._is_closed(), timeout)
        finally:
            self._server.on_death.remove(self._waiters.wake)
        reply, self._reply = self._reply, None
        if reply is None:
            reason = "the connection broke" if self._is_closed() else "no answer in time"
            self._broken = True
            raise UnavailableError(reason)
        head, payload = reply
        if into is not None and len(into) == len(payload):
            into[:] = payload
            return head, into
        self._lent.append(payload)
        return reply

    def transfer_seconds(self):
        return 0.0  # A message arrives all at once.

    def hang_up(self):
        self._broken = True
        self._waiters.wake()

    def close(self):
        self._broken = True

    def _is_closed(self):
        return self._broken or not self._server.alive

    def _deliver(self, head, payload, delay, client):
        def serve():
            request = copied(payload)
            reply_head, reply_payload = self._handler(head, request, self.scratch)
            reply = reply_head, copied(reply_payload)
            request[:] = 0xFF
            if client:
                self._answer(client, reply)

        self._scheduler.spawn(self._server, serve, delay)

    def _answer(self, client, reply):
        self._scheduler.step(f"reply to {client}")
        fate, delay = self._network.fate(self._server, client)
        if fate == "drop":
            return
        self._scheduler.sleep(delay)
        if fate == "reset":
            self._broken = True
        elif not self._broken:
            self._reply = reply
        self._waiters.wake()
