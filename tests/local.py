"""A cluster in the test's own process: the real servers on real sockets, with no Ray."""

import secrets
import shutil
import tempfile
import threading

import ps
from ps.coordinator.provisioner import Host
from ps.node.coordinator import CoordinatorNode
from ps.node.readiness import wait_ready
from ps.node.shard import ShardNode
from ps.protocol.copies import CopyId
from ps.settings import Settings
from ps.transport.security import tokens


class _Provisioner:
    def __init__(self, cluster):
        self._cluster = cluster

    def hosts(self):
        return [Host("local", "127.0.0.1", "localhost")]

    def start(self, copy, coordinator_address, hosts):
        self._cluster.start(copy.shard, coordinator_address, *filter(None, [copy.number]))
        return "local"

    def stop(self, copy):
        self._cluster.stop(copy.shard, *filter(None, [copy.number]))


class LocalCluster:
    def __init__(self, shards=2, *, device="cpu", state_dir=None, **settings):
        self._temporary = None if state_dir else tempfile.mkdtemp(prefix="shardwell-test-")
        self._device, self._count = device, shards
        self.token = settings.pop("token", None) or tokens.new_token()
        self.read_token = tokens.new_token()
        if settings.get("restore"):
            settings["restore"] = str(settings["restore"])
        self.settings = Settings(
            state_dir=str(state_dir or self._temporary),
            token=self.token,
            read_token=self.read_token,
            run=secrets.token_hex(16),
            **settings,
        )
        # `shards` has copy 0 of each shard by its index, and `copies` the others by their ids.
        self.shards, self.copies, self.coordinator, self.address = {}, {}, None, None
        self._lock = threading.Lock()
        self.ended = []  # the shards that asked for their process to be ended
        try:
            self.start_coordinator()
            tokens.publish(self.address, self.token)
            self.wait()
        except BaseException:
            self.shutdown()
            raise

    def start(self, index, coordinator_address=None, copy=0):
        nodes, key = (self.copies, CopyId(index, copy)) if copy else (self.shards, index)
        with self._lock:
            if key not in nodes:
                devices = [self._device] if isinstance(self._device, str) else self._device
                nodes[key] = ShardNode(
                    self.settings,
                    index,
                    coordinator_address or self.address,
                    copy=copy,
                    device=devices[index % len(devices)],
                    neighbours=self._count * self.settings.replicas,
                    on_replaced=lambda: self.ended.append(index),
                )

    def stop(self, index, copy=0, *, save=False):
        nodes, key = (self.copies, CopyId(index, copy)) if copy else (self.shards, index)
        if node := nodes.pop(key, None):
            node.close(save=save)

    def restart(self, index, copy=0):
        """Like a crash, in that a shard with no log writes no last snapshot."""
        self.stop(index, copy)
        self.start(index, copy=copy)

    def members(self, index):
        record = self.coordinator._coordinator._state_file.state.shard_record(index)
        return [copy.number for copy in record.members]

    def compact(self):
        """Has every shard replace its log by a snapshot, and waits for that."""
        for node in list(self.shards.values()):
            shard = node._registration.shard
            with shard._writer.lock:
                task = shard._compactor.begin()
                while not (task.done and shard._compactor.idle):
                    shard._writer.lock.wait(1.0)
            if task.error:
                raise task.error

    def start_coordinator(self):
        self.coordinator = CoordinatorNode(self.settings, self._count, _Provisioner(self))
        self.address = self.coordinator.address

    def stop_coordinator(self):
        coordinator, self.coordinator = self.coordinator, None
        if coordinator:
            coordinator.close()

    def wait(self):
        wait_ready(self.address, token=self.token, tls=self.settings.tls, timeout=120)

    def connect(self, **options):
        return ps.connect(
            self.address, **{"token": self.token, "tls": self.settings.tls, **options}
        )

    def shutdown(self):
        self.stop_coordinator()
        for copy in [*map(CopyId, self.shards), *self.copies]:
            self.stop(*copy, save=not self._temporary)
        if self.address:
            tokens.withdraw(self.address)
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()
