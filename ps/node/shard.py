"""A shard that serves on real sockets."""

import contextlib
import gc
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable

from ps.arrays import Bytes
from ps.errors import Error
from ps.kernels.backend import Backend, DeviceLostError
from ps.kernels.devices import open_backend
from ps.node import machine
from ps.node.state_dir_lock import StateDirLock
from ps.node.tokens import handlers_of
from ps.protocol.control import MemoryShare, ProcessFacts, ShardAssignment
from ps.protocol.copies import CopyId
from ps.protocol.peer import Peer
from ps.protocol.transport import Allocate, Endpoint
from ps.settings import Settings
from ps.shard.registration import Registration
from ps.shard.service import Shard
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import shard_folder
from ps.transport.network import Network
from ps.transport.server import Server

_RELEASE_SECONDS = 3.0  # Threads that still use a stopped shard get this long to let go of it.

_log = logging.getLogger(__name__)


class ShardNode:
    """Hosts a shard: its server, the thread that keeps it registered, and its working thread.

    The constructor returns at once. The shard recovers in the background, and reports a failure
    to the coordinator.
    """

    def __init__(
        self,
        settings: Settings,
        index: int,
        coordinator_address: str,
        *,
        copy: int = 0,
        host: str = "127.0.0.1",
        device: str = "cpu",
        neighbours: int = 1,
        place: int | None = None,
        on_replaced: Callable[[], None] | None = None,
    ) -> None:
        """`neighbours` is the number of shards expected on this machine, and `place` this one's.

        They decide its threads and its core, and its memory limit until the coordinator has heard
        where all the shards are.

        `on_replaced` should end the process, so that its host restarts it if it is in fact the one
        that should be serving. It is also called when only a new process can use the GPU again.
        """
        self._settings, self._index, self._device = settings, index, device
        self._copy = CopyId(index, copy)
        self._neighbours, self._on_replaced = neighbours, on_replaced
        self._network = Network(settings.token, tls=settings.tls)
        self._coordinator = Peer(self._network, Endpoint(coordinator_address), "the coordinator")
        self._registration = Registration(
            settings.run, self._copy, self._coordinator, self._open, self._facts
        )
        self._pools = {} if settings.memory_limit else machine.memory_pools()
        self._backend: Backend | None = None
        self._device_lost: DeviceLostError | None = None
        self._loaded = False  # Whether a shard, or part of one, may still take up memory.
        self._latest: Callable[[], Shard | None] = lambda: None  # It refers weakly to the last one.
        self._state_dir_lock: StateDirLock | None = None
        self._writer: threading.Thread | None = None
        self._core = machine.core_to_pin(place, neighbours)
        self._this_thread = threading.local()  # It has `pinned` once the thread has been.
        self._server = Server(
            handlers_of(settings, self._handle), host=host, tls=settings.tls, direct=True
        )
        self._server.set_healthy(False)
        self._registration.endpoint = self._server.endpoint
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._stay_registered, name="shardwell-shard", daemon=True
        )
        self._thread.start()

    def close(self, *, save: bool = True, remove: bool = False) -> None:
        """`save` writes a last snapshot where there is no log, so that stopping loses nothing.

        `remove` is for a copy that has been retired, and removes its folder.
        """
        self._closing.set()
        self._registration.wake()
        self._server.close()
        self._thread.join()
        try:
            if shard := self._registration.shard:
                shard.replica.close()  # A write may be waiting for a backup, with the lock.
                shard.has_work.set()
                if self._writer:
                    self._writer.join()
                shard.close(save=save)
        except Error as error:
            _log.warning("shard %d stopped without a last snapshot: %s", self._index, error)
        finally:
            self._registration.shard = None
            self._coordinator.close()
            if remove:
                with contextlib.suppress(Error):
                    folder = open_folder(self._settings.state_dir)
                    folder.child(shard_folder(*self._copy)).remove_all()
            if self._state_dir_lock:
                self._state_dir_lock.close()

    def _handle(self, header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        if self._core is not None and not hasattr(self._this_thread, "pinned"):
            self._this_thread.pinned = True
            machine.pin_thread(self._core)
        return self._registration.handle(header, payload, allocate)

    def _stay_registered(self) -> None:
        registration = self._registration
        while not self._closing.is_set():
            registration.pause(registration.step())
            if self._closing.is_set():
                break
            self._server.set_healthy(
                registration.shard is not None and not registration.shard.finished
            )
            if registration.replaced:
                _log.warning("shard %d has been replaced", self._index)
                break
            if self._loaded and registration.shard is None and not self._device_lost:
                self._release()
            if self._device_lost:
                _log.error("shard %d ends its process: %s", self._index, self._device_lost)
                self._server.set_healthy(False)
                self._closing.wait(registration.give_up())
                break
        if self._on_replaced and not self._closing.is_set():
            self._on_replaced()

    def _release(self) -> None:
        """Frees the rows of a stopped shard or a failed recovery, before any are loaded again.

        A shard is full of reference cycles, and Python's collector counts objects, not bytes.
        """
        self._loaded = False
        until = time.monotonic() + _RELEASE_SECONDS
        if shard := self._latest():
            shard.has_work.set()
        del shard
        if self._writer:
            self._writer.join(_RELEASE_SECONDS)
        gc.collect()
        while self._latest() is not None and not self._closing.wait(0.1):
            if time.monotonic() > until:
                _log.warning("shard %d reloads while its old rows are still in use", self._index)
                break
            gc.collect()
        self._latest = lambda: None

    def _open_backend(self) -> Backend:
        threads = self._settings.threads or machine.spare_threads(self._neighbours)
        backend = open_backend(self._device, threads, self._note_lost_device)
        if self._device == "cuda":
            from ps.kernels.cuda.selftest import check_kernels

            started = time.monotonic()
            check_kernels(backend)
            seconds = time.monotonic() - started
            _log.info("shard %d's GPU passed its self-test in %.2f s", self._index, seconds)
        return backend

    def _note_lost_device(self, error: DeviceLostError) -> None:
        self._device_lost = error

    def _open(self, assignment: ShardAssignment, share: MemoryShare | None) -> Shard:
        settings, self._loaded = self._settings, True
        self._backend = self._backend or self._open_backend()
        limit = settings.memory_limit or min(self._pools.values()) // self._neighbours
        self._state_dir_lock = self._state_dir_lock or StateDirLock(
            settings.state_dir, settings.run, claim=False
        )
        shard = Shard(
            settings,
            self._index,
            assignment,
            self._backend,
            memory_limit=share.replacing(limit) if share else limit,
            transport=self._network,
            endpoint=self._server.endpoint,
            coordinator=self._coordinator,
            wake=self._registration.wake,
            facts=self._facts,
            usage=machine.usage,
        )
        self._latest = weakref.ref(shard)
        self._writer = threading.Thread(
            target=self._write, args=(shard,), name="shardwell-snapshots", daemon=True
        )
        self._writer.start()
        return shard

    def _write(self, shard: Shard) -> None:
        while not (shard.finished or self._closing.is_set()):
            shard.has_work.clear()
            if not shard.work():
                shard.has_work.wait(1.0)

    def _facts(self) -> ProcessFacts:
        return ProcessFacts(os.getpid(), socket.gethostname(), self._device, self._pools)
