"""A copy's role: it leads when the coordinator says so, and otherwise follows the one that does."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from ps.arrays import Bytes
from ps.errors import ConflictError, Error, FencedError, LimitError, StorageError, UnavailableError
from ps.protocol.control import ControlMessage
from ps.protocol.copies import Configuration
from ps.protocol.messages import Answer, Retry, Wait
from ps.protocol.replication import CopyStatus, Join, Ping, RenewLease, Suspect, Watch
from ps.protocol.threads import start_thread
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import BackupState, Records, Reply, Request
from ps.shard.compaction import Compactor
from ps.shard.phase import Phase
from ps.shard.replication.backups import Backups
from ps.shard.replication.identity import Identity
from ps.shard.replication.newcomer import Newcomer
from ps.shard.replication.primary import NEARLY_LEVEL, WATCH_SECONDS, Primary
from ps.shard.replication.promise import Promise
from ps.shard.replication.receiver import Receiver
from ps.shard.replication.upstream import Upstream
from ps.shard.writer import Writer

SILENCE_SECONDS = 1.7  # A primary that has not answered a watch for so long is suspected.
_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE = 5.0
_FINISH_SECONDS = 0.8  # A primary that is deposed lets the write under way finish for this long.
_SETBACKS = 8  # A copy that fails to gain on the primary so often takes a snapshot instead.

_log = logging.getLogger(__name__)


class Service(Protocol):
    """The part of a shard that answers workers."""

    has_work: threading.Event

    def begin_serving(self, backups: Backups) -> None:
        """It is called under the writer's lock."""

    def end_serving(self) -> None:
        """It is called on any thread, and must not wait."""

    def abandon_tasks(self) -> None:
        """Ends what only a primary does, such as a save. It is called under the writer's lock."""

    def stop(self) -> None: ...


class Replica:
    """One incarnation of a copy among the others. Any thread may use it.

    A shard that has never had a backup leads at once, and none of this takes a thread.
    """

    def __init__(
        self,
        identity: Identity,
        writer: Writer,
        compactor: Compactor,
        service: Service,
        wake: Callable[[], None],
        usage: Callable[[], dict[str, Any]],
        is_new: bool,
    ) -> None:
        """`wake` makes the process report at once. A copy that `is_new` had no files to recover."""
        self._identity, self._clock, self._writer = identity, identity.clock, writer
        self._state, self._service, self._wake, self._usage = writer.state, service, wake, usage
        self.promise = Promise(identity.clock)
        self._receiver = Receiver(
            writer, compactor, self.promise, self._clock, service.has_work.set, self.tidy
        )
        is_blank = writer.state.phase is Phase.RECOVERING
        self._newcomer = Newcomer(identity, writer) if is_blank else None
        self._changed = threading.Condition()  # It guards changes to the fields below.
        self._configuration: Configuration | None = None
        self._upstream: Upstream | None = None  # It leads to the primary, if that is another copy.
        # This is its latest term as primary, which may be over.
        self.primary: Primary | None = None
        self._tidied: Primary | None = None  # Nothing is left of this term.
        self._has_thread = self._closed = False
        self.intact = is_new and not is_blank  # See `Report`.
        self.needs_snapshot = False  # Its files are of no use, and it has stopped.
        self.trouble: Error | None = None  # Why it cannot catch up.

    @property
    def leads(self) -> bool:
        return self.primary is not None and self.primary.serves

    @property
    def progress(self) -> int:
        return self._newcomer.progress if self._newcomer else 0

    def configure(self, configuration: Configuration) -> None:
        """Takes an answer of the coordinator, which may be older than one that it has had."""
        if configuration.term > self.promise.term and self.leads:
            self._service.end_serving()  # The writes that are queued up need not be waited for.
            with self._between_writes():
                self._resign()
        with self._changed:
            known = self._configuration
            if (known and configuration.version < known.version) or self._has_stopped():
                return
            self._configuration = configuration
            self.promise.advance(configuration.term)
            if primary := self.primary:
                if primary.backups.term == configuration.term:
                    primary.backups.configure(configuration)
                elif not primary.backups.closed:
                    self._resign()
            self._find_upstream(configuration)
            if configuration != known:
                self._changed.notify_all()
            if not (configuration.alone or self._has_thread):
                start_thread(self._run, "shardwell-replica")
                self._has_thread = True
        if configuration.alone and self.primary is None and self._is_chosen(configuration):
            self._lead(configuration)

    def append(self, request: Request, payload: Bytes) -> Reply:
        """Takes a primary's records. Its reply counts as their acknowledgement."""
        term, upstream = request.term, self._upstream
        self.promise.check(term)
        if upstream is None or upstream.term != term:
            self._wake()
            self._await(lambda: self._upstream and self._upstream.term >= term, WATCH_SECONDS)
            if (upstream := self._upstream) is None or upstream.term != term:
                raise Wait("it has yet to hear of this term")
        packed = request.records
        if self._spool(term, packed, payload):
            reply = Reply(backup=BackupState(durable=packed.position + len(packed.headers)))
        else:
            reply = self._receiver.append(upstream, packed, payload)
            self.intact = True
        # A vote that was cast meanwhile may not count these records, so the term is checked again.
        self.promise.grant(term)
        return reply

    def handle(self, term: int, message: ControlMessage[Any], allocate: Allocate) -> Answer:
        """Answers a message that is addressed to this incarnation."""
        if term > self.promise.term:
            self._wake()
        match message:
            case Ping():
                cpu_seconds = self._usage().get("cpu_seconds")
                return message.answer(replace(self.status(term), cpu_seconds=cpu_seconds))
            case RenewLease():
                self.promise.grant(term)
                return message.answer(None)
        return self._primary_of(term).handle(message, allocate)

    def status(self, term: int) -> CopyStatus:
        known, primary = self._configuration, self.primary
        leads = known is not None and known.term == term and self._is_chosen(known)
        if primary and primary.backups.term == term:
            leads = leads and not (primary.backups.closed or primary.backups.is_stuck)
        return CopyStatus(leads, self._state.lineage.position, self.intact)

    def tidy(self) -> None:
        """Frees what a term that is over, or a newcomer that has gone, was using.

        It runs under the writer's lock.
        """
        if (primary := self.primary) is not self._tidied and primary:
            is_over = primary.backups.closed
            primary.tidy()
            if is_over:
                self._service.abandon_tasks()
                self._tidied = primary

    def close(self) -> None:
        """Ends every wait. A write under way may finish first, unless backups keep it waiting."""
        with self._between_writes(), self._changed:
            self._closed = True
            self._resign()
            if self._upstream:
                self._upstream.close()
            self._changed.notify_all()

    def _has_stopped(self) -> bool:
        return self._closed or self._state.phase is Phase.STOPPED

    def _is_chosen(self, configuration: Configuration) -> bool:
        me, primary = self._identity.me, configuration.member(configuration.primary)
        return primary is not None and (primary.number, primary.epoch) == (me.number, me.epoch)

    def _is_over(self, term: int) -> bool:
        return term < self.promise.term or self._has_stopped()

    @contextlib.contextmanager
    def _between_writes(self) -> Iterator[None]:
        """To end a term in the middle of a write stops the copy, which then has to reload."""
        lock = self._writer.lock
        while not (locked := lock.acquire(timeout=_FINISH_SECONDS)):
            if self.primary and self.primary.backups.links:
                break
        try:
            yield
        finally:
            if locked:
                lock.release()

    def _resign(self) -> None:
        if self.primary:
            self.primary.close()
            self._service.end_serving()
            self._service.has_work.set()

    def _find_upstream(self, configuration: Configuration) -> None:
        primary, old = configuration.member(configuration.primary), self._upstream
        if primary and (primary.number == self._identity.me.number or not primary.endpoint.address):
            primary = None
        if old and old.term == configuration.term:
            return
        if old:
            old.close()
        self._upstream = primary and Upstream(
            self._identity, primary, configuration.term, self._is_over
        )

    def _await(self, ready: Callable[[], Any], seconds: float) -> None:
        until = self._clock.monotonic() + seconds
        with self._changed:
            while not (ready() or self._has_stopped()):
                if (left := until - self._clock.monotonic()) <= 0:
                    return
                self._changed.wait(left)

    def _primary_of(self, term: int) -> Primary:
        """A backup may hear of an election's outcome before its winner does."""
        if not (self.primary and self.primary.backups.term >= term):
            self._await(lambda: self.primary and self.primary.backups.term >= term, WATCH_SECONDS)
        primary = self.primary
        if primary is None or primary.backups.term != term or primary.backups.closed:
            raise Retry(f"this copy does not lead in term {term}")
        return primary

    def _spool(self, term: int, packed: Records, payload: Bytes) -> bool:
        try:
            return self._newcomer is not None and self._newcomer.spool(term, packed, payload)
        except (LimitError, StorageError) as error:  # The snapshot's reader sees only that it ends.
            self.trouble = type(error)(*error.args)
            raise

    def _run(self) -> None:
        linked, pause = 0, _PAUSE_SECONDS  # The primary of that term sends records here.
        while not self._has_stopped():
            known, upstream = self._configuration, self._upstream
            assert known
            me = known.member(self._identity.me.number)
            try:
                if self._is_chosen(known) and not (
                    self.primary and self.primary.backups.term == known.term
                ):
                    self._lead(known)
                elif upstream is None or upstream.term != known.term:
                    self._await(lambda: self._configuration is not known, _LONGEST_PAUSE)  # noqa: B023
                elif me or linked == known.term:
                    linked = known.term if self._watch(upstream) else 0
                elif known.serves:
                    self._catch_up(upstream)
                    linked, pause, self.trouble = known.term, _PAUSE_SECONDS, None
                    self._wake()
                else:
                    self._await(lambda: self._configuration is not known, _LONGEST_PAUSE)  # noqa: B023
            except Exception as error:
                self._note_failure(error)
                self._await(lambda: self.promise.term > known.term, pause)  # noqa: B023
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _lead(self, configuration: Configuration) -> None:
        if not configuration.alone:
            self.promise.outwait()
        with self._writer.lock:
            self.tidy()
            with self._changed:
                if self._is_over(configuration.term):
                    return
                assert self._configuration
                backups = Backups(
                    self._identity, self._configuration, self.configure, self._service.has_work.set
                )
                primary = self.primary = Primary(self._identity, self._writer, backups)
                self._writer.backups = backups
                self._changed.notify_all()
            try:
                if not configuration.alone:
                    primary.begin_term()
            except BaseException:
                self._service.stop()
                raise
            with self._changed:
                if not backups.closed:
                    self._service.begin_serving(backups)
                    if not configuration.alone:
                        name, term = self._identity.name, configuration.term
                        _log.info("%s leads in term %d (intact: %s)", name, term, self.intact)
                    primary.serves = self.intact = True
                    self.trouble = None
        self._wake()

    def _watch(self, upstream: Upstream) -> bool:
        """Returns whether the primary still sends records here."""
        watch = Watch(self._identity.me)
        try:
            if watch.read(upstream.attempt(watch, SILENCE_SECONDS)):
                return True
        except Error as error:
            if not self._is_over(upstream.term):
                _log.info("%s has lost touch with its primary: %s", self._identity.name, error)
                with contextlib.suppress(Error):
                    suspect = Suspect(self._identity.addresser.shard, upstream.term)
                    self.configure(self._identity.ask_coordinator(suspect))
        self._wake()
        self._await(lambda: self._is_over(upstream.term), _PAUSE_SECONDS)
        return False

    def _catch_up(self, upstream: Upstream) -> None:
        began = self._clock.monotonic()
        if self._newcomer and self._state.phase is Phase.RECOVERING:
            self._newcomer.fill(upstream)
            upstream.call(Join(self._identity.me, self._state.lineage.tip))
        else:
            self._read_until_level(upstream)
        seconds = self._clock.monotonic() - began
        _log.info("%s has caught up with the primary in %.2f s", self._identity.name, seconds)

    def _read_until_level(self, upstream: Upstream) -> None:
        setbacks, least, lineage = 0, math.inf, self._state.lineage
        while setbacks < _SETBACKS:
            left = self._receiver.fetch(upstream)
            if left <= NEARLY_LEVEL // 2 and upstream.call(Join(self._identity.me, lineage.tip)):
                return
            setbacks, least = (setbacks + 1, least) if left >= least else (0, left)
        raise ConflictError("the primary's log grows as fast as this copy reads it")

    def _note_failure(self, error: Exception) -> None:
        """A copy that is half filled, or whose log cannot be continued, must start afresh."""
        name, is_known = self._identity.name, isinstance(error, Error | Retry | Wait)
        if not self._has_stopped():
            _log.warning("%s cannot catch up yet: %s", name, error, exc_info=not is_known)
        if isinstance(error, Error) and not isinstance(error, ConflictError | UnavailableError):
            self.trouble = error.with_traceback(None)
        if isinstance(error, ConflictError) or self._state.phase is Phase.RECOVERING:
            self.needs_snapshot = True
        if self.needs_snapshot or isinstance(error, FencedError) or not is_known:
            self._service.stop()
        self._wake()
