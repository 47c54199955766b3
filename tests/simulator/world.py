"""One run's clock, network and disk, and the patches that put the product inside them."""

import hashlib
import logging
import os
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from ps import limits
from ps.client import call_queue, pieces
from ps.coordinator import catalog_pages as pages
from ps.coordinator import freezing
from ps.coordinator import shard_caller as fleet
from ps.errors import Error
from ps.serving import copies
from ps.shard import changes, compaction, exporting, service
from ps.shard.group_commit import GroupCommit
from ps.shard.replication import primary
from ps.storage.wal.log import WriteAheadLog
from ps.tables import embedding_table, journal, listing, outgoing, snapshot, store
from tests.simulator.cluster import TIMEOUT
from tests.simulator.disk import Disk
from tests.simulator.network import Network
from tests.simulator.scheduler import Scheduler
from tests.simulator.threads import simulated_threading

_LAYERS = (
    "ps.client.",
    "ps.coordinator.",
    "ps.shard.",
    "ps.tables.",
    "ps.protocol.",
    "ps.storage.",
    "ps.serving.",
)
_LIMIT = 3000.0  # simulated seconds


class World:
    def __init__(self, seed, verbose=False):
        self.random = random.Random(seed)
        self.scheduler = Scheduler(self.random)
        self.threading = simulated_threading(self.scheduler)
        self.network = Network(self.scheduler, self.log)
        self.disk = Disk()
        self.history = hashlib.sha256()  # of every event, to show that a run repeats exactly
        self.warnings = []  # each with the process that got it
        self.log_level = logging.WARNING
        self.on_record = lambda record: None
        self._chunk_seconds = self.random.choice([0.0, 0.01, 0.05])
        self._sync_seconds = self.random.choice([0.0, 0.005, 0.05])
        self.chunk_bytes = self.random.choice([150, 400, 4000])
        self.drain_seconds = self.random.choice([0.0, 0.0, 0.1, 2.0])
        self.is_followed = seed % 3 == 2  # A model server follows the cluster.
        self.events = Counter()
        self._verbose = verbose
        self._failure, self._has_ended = None, False
        self.on_acknowledgement = self.threading.Event()
        self.private_disks = list  # It returns the hosts' own disks.

    def end(self):
        """Ends the run early, without a failure."""
        self._has_ended = True

    @property
    def drains_fully(self):
        return self.drain_seconds >= TIMEOUT

    def log(self, text):
        line = f"{self.scheduler.now:11.6f}  {text}"
        self.history.update(line.encode())
        if self._verbose:
            print(line)

    def open_folder(self, path):
        return self.disk.folder(path, self.disk_step)

    def disk_step(self, verb, path):
        if verb == "create" and "/chunk-" in path:  # so that pushes overtake snapshots and saves
            self.scheduler.sleep(self.random.random() * self._chunk_seconds)
        if verb == "sync" and "/log-" in path:  # Pushes that queue up meanwhile share the next.
            self.scheduler.sleep(self.random.random() * self._sync_seconds)
        self.scheduler.step(f"{verb} {path}")

    def run(self, function):
        """Runs `function` as a process, until it returns or any thread fails."""
        with self._inside():
            process = self.scheduler.start_process("test", function)
            (task,) = process.tasks
            try:
                self.scheduler.run(lambda: task.dead or self._failure or self._has_ended, _LIMIT)
            finally:
                failure, self._verbose = self._failure, False
                self.scheduler.close()
        if failure:
            raise failure

    def _on_record(self, record):
        """The servers turn their own bugs into replies and log lines. Here they end the run."""
        error = record.exc_info and record.exc_info[1]
        if self.scheduler.process.alive:
            self.log(f"{self.scheduler.process}: {record.getMessage()} {error or ''}")
            if error and not isinstance(error, Error):
                self.fail(error)
            self.on_record(record)

    def fail(self, error):
        self._failure = self._failure or error

    def _warn(self, message, *_, **__):
        self.log(f"{self.scheduler.process} is warned: {message}")
        self.warnings.append((self.scheduler.process, message))

    @contextmanager
    def _inside(self):
        handler, logger = logging.Handler(), logging.getLogger("ps")
        handler.handle = self._on_record  # This goes around the handler's real lock.
        with ExitStack() as stack:
            for owner, name, value in [*self._determinism(), *self._miniature(), self._counting()]:
                stack.enter_context(mock.patch.object(owner, name, value))
            stack.enter_context(mock.patch.object(logger, "handlers", [handler]))
            stack.enter_context(mock.patch.object(logger, "propagate", False))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(self.log_level)
            stack.enter_context(mock.patch.dict(os.environ, SHARDWELL_SPLIT_BYTES="40"))
            yield

    def _counting(self):
        settle = GroupCommit._settle

        def counted(group_commit, written):
            self.events["shared sync"] += len(written) > 1
            settle(group_commit, written)

        return GroupCommit, "_settle", counted

    def _determinism(self):
        rng, clock = self.random, self.scheduler
        stand_ins = {
            "threading": self.threading,
            "secrets": SimpleNamespace(
                randbits=rng.getrandbits, token_hex=lambda size: rng.randbytes(size).hex()
            ),
            "time": SimpleNamespace(
                time=clock.monotonic,
                perf_counter=clock.monotonic,
                gmtime=lambda: time.gmtime(clock.now),
                strftime=time.strftime,
            ),
            "warnings": SimpleNamespace(warn=self._warn),
            # A dead worker's client must not say goodbye when it is collected.
            "weakref": SimpleNamespace(finalize=lambda _, *call: partial(*call)),
        }
        modules = [module for name, module in sys.modules.items() if name.startswith(_LAYERS)]
        # Nor must its futures warn, at a time that the collector chooses.
        quiet = type("Call", (call_queue._Call,), {"__del__": lambda _: None})
        return [
            (m, name, new) for m in modules for name, new in stand_ins.items() if name in vars(m)
        ] + [(call_queue, "_Call", quiet), (fleet, "TIMEOUT", TIMEOUT)]

    def _miniature(self):
        """Sizes at which a few dozen rows take several segments, snapshots and chunks."""
        choose, start_snapshot = self.random.choice, snapshot.Snapshot.__init__
        chunk_bytes = self.chunk_bytes

        def small_snapshot(self, *arguments, **options):
            start_snapshot(self, *arguments, **options)
            assert self._chunk_bytes > chunk_bytes
            self._chunk_bytes = chunk_bytes

        return [
            (
                service,
                "WriteAheadLog",
                partial(WriteAheadLog, segment_bytes=choose([600, 2000, 8000])),
            ),
            (compaction, "LEAST_REPLAY", compaction.RECORD_COST * choose([3, 8, 30])),
            (store, "MOVE_BYTES", choose([60, 200, 4000])),
            (exporting, "FLOOR_BYTES", choose([0, 100, 4000])),
            (outgoing, "WINDOW_SLOTS", choose([3, 4000])),
            (embedding_table, "PURGE_SLOTS", choose([2, 4000])),
            (snapshot, "_LEAST_COPY", choose([0, 60, 4000])),
            (snapshot.Snapshot, "__init__", small_snapshot),
            (limits, "PIECE_BYTES", choose([40, 4000, 4000])),
            (pieces, "PIECE_BYTES", choose([150, 4000, 4000, 4000])),
            (freezing, "DRAIN_SECONDS", self.drain_seconds),
            (listing, "PAGE_IDS", choose([3, 8, 4000])),
            (listing, "PIECE_SLOTS", choose([2, 4000])),
            (primary, "BATCH_BYTES", (100, 4000)[chunk_bytes > 150]),
            (pages, "PAGE_ENTRIES", choose([2, 32])),
            *(
                [
                    (journal, "MOST_BYTES", choose([1500, 6000, 1 << 20, 1 << 20])),
                    (changes, "MOST_RUNS", choose([2, 4096])),
                    (copies, "BATCH_BYTES", choose([100, 4000])),
                    (copies, "MERGED_IDS", choose([5, 4000])),
                ]
                if self.is_followed
                else []
            ),
        ]
