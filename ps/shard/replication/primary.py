"""What a primary does for the other copies: it lets them watch it, and brings them level."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ps.arrays import Bytes
from ps.errors import ConflictError, InvalidError, UnavailableError
from ps.protocol.control import ControlMessage
from ps.protocol.copies import Incarnation, Tip
from ps.protocol.messages import Answer, Retry, Wait
from ps.protocol.replication import BeginRebuild, Join, NextChunk, ReadLog, Watch, pack_records
from ps.protocol.threads import Latch
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Reply
from ps.shard.commands import BeginTerm
from ps.shard.phase import Phase
from ps.shard.replication.backups import Backups
from ps.shard.replication.identity import Identity
from ps.shard.replication.link import BackupLink
from ps.shard.replication.rebuild import Rebuild
from ps.shard.writer import Writer
from ps.storage.wal.log import CompactedError

WATCH_SECONDS = 0.5
BATCH_BYTES = 8 << 20  # A reply to `ReadLog` ends with the record that takes it to this size,
_BATCH_HEADERS = 1 << 20  # or its headers to this.
NEARLY_LEVEL = 32  # Pushes wait while a copy that joins fetches at most so many records.
_HOLD_SECONDS = 1.0


class Primary:
    """One term of a copy as the primary. Make it under the writer's lock; any thread may use it."""

    def __init__(self, identity: Identity, writer: Writer, backups: Backups) -> None:
        self._clock, self._writer, self.backups = identity.clock, writer, backups
        self._lineage = writer.state.lineage
        # A command's position in the log is this much beyond its position in the lineage.
        self._offset = writer.log.end - self._lineage.position
        # Each newcomer's latest rebuild, with its epoch. The writer's lock guards changes.
        self._rebuilds: dict[int, tuple[int, Rebuild]] = {}
        self._ended = Latch()
        self.serves = False

    def begin_term(self) -> None:
        """Marks the term in the log, which also brings every member level or drops it."""
        if self._lineage.tip.term != self.backups.term:
            self._writer.commit(BeginTerm(self.backups.term, self._lineage.position))

    def handle(self, message: ControlMessage[Any], allocate: Allocate) -> Answer:
        match message:
            case Watch():
                return message.answer(self._watch(message.copy))
            case ReadLog():
                return self._read_log(message, allocate)
            case BeginRebuild():
                return message.answer(self._begin_rebuild(message.copy).description)
            case NextChunk():
                return message.answer(self._rebuild_to(message.copy).chunk(message.number))
            case Join():
                return message.answer(self._join(message.copy, message.tip))
        raise InvalidError(f"a primary does not take {message.action!r} from a copy")

    def tidy(self) -> None:
        """Frees what newcomers that have gone were using. It runs under the writer's lock."""
        self.backups.tidy()
        for _, rebuild in self._rebuilds.values():
            if rebuild.link and rebuild.has_stalled:
                self.backups.fail(rebuild.link, "it has stopped reading its snapshot")
            if rebuild.is_open and (rebuild.link is None or rebuild.link.failure):
                rebuild.close()

    def end_rebuilds(self) -> None:
        """Gives up the snapshots under way, which could not follow a move."""
        for _, rebuild in self._rebuilds.values():
            if rebuild.link and rebuild.is_open:
                self.backups.fail(rebuild.link, "a move has begun")
        self.tidy()

    def close(self) -> None:
        self.serves = False
        self.backups.close()
        self._ended.set()

    def _watch(self, copy: Incarnation) -> bool:
        if self._link(copy):
            self._ended.wait(WATCH_SECONDS)
        if self.backups.closed or self.backups.is_stuck:
            raise Retry("this copy no longer leads")
        return self._link(copy) is not None

    def _link(self, copy: Incarnation) -> BackupLink | None:
        link = self.backups.link(copy)
        return link if link and link.copy.epoch == copy.epoch and not link.failure else None

    def _read_log(self, request: ReadLog, allocate: Allocate) -> Answer:
        """It takes no lock, because a write may be waiting for the copy that asks."""
        end, position = self._lineage.position, request.tip.position
        self._check_tip(request.tip)
        stop = end if request.stop is None else min(request.stop, end)
        records = self._records(position, stop) if position < stop else []
        packed, payload = pack_records(position, records, allocate)
        packed.end = end
        return Answer(Reply(records=packed), payload)

    def _check_tip(self, tip: Tip) -> None:
        if not self._lineage.includes(tip):
            raise ConflictError("the copy's log is not a first part of the primary's")

    def _records(self, position: int, stop: int) -> list[tuple[bytes, Bytes]]:
        if not self._writer.logs_pushes or position + self._offset < 0:
            raise ConflictError("the primary has no log of what the copy lacks")
        records: list[tuple[bytes, Bytes]] = []
        size = headers = 0
        try:
            with closing(self._writer.log.follow(position + self._offset)) as follower:
                while len(records) < stop - position and size < BATCH_BYTES:
                    if headers >= _BATCH_HEADERS or (record := follower.next(0.0)) is None:
                        break
                    records.append((record.header, record.payload))
                    size, headers = size + len(record.payload), headers + len(record.header)
        except CompactedError as error:
            raise ConflictError(str(error)) from None
        return records

    def _begin_rebuild(self, copy: Incarnation) -> Rebuild:
        with self._locked():
            if copy.epoch <= self._rebuilds.get(copy.number, (0,))[0]:
                return self._rebuild_to(copy)
            if self.backups.link(copy):
                raise Wait("its last incarnation is being dropped")
            if self._writer.state.phase is not Phase.SERVING:
                raise Wait("a move is under way")
            self.tidy()
            self.begin_term()
            rebuild = Rebuild(self._writer, self._clock)
            self._rebuilds[copy.number] = copy.epoch, rebuild
            rebuild.link = self.backups.add(copy)
            return rebuild

    def _rebuild_to(self, copy: Incarnation) -> Rebuild:
        epoch, rebuild = self._rebuilds.get(copy.number, (0, None))
        if epoch != copy.epoch or not (rebuild and rebuild.link) or rebuild.link.failure:
            raise ConflictError("the snapshot has been given up")
        return rebuild

    def _join(self, copy: Incarnation, tip: Tip) -> bool:
        link = self._link(copy)
        if not (link and link.counts):
            with self._locked():
                if (link := self._link(copy)) is None:
                    if self.backups.link(copy):
                        raise Wait("its last incarnation is being dropped")
                    self._check_tip(tip)
                    if self._lineage.position - tip.position > NEARLY_LEVEL:
                        return False
                    link = self.backups.add(copy)
                self._writer.settle(())  # The copy fetches what it lacks before it answers.
                self.backups.admit(link)
        self.backups.await_verdict(link, _HOLD_SECONDS)
        if link.failure:
            raise UnavailableError(link.failure)
        if not link.is_member:
            raise Wait("the coordinator has yet to answer")
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._writer.overtaking():
            if not self._writer.lock.acquire(timeout=_HOLD_SECONDS):
                raise Wait("a write is under way")
        try:
            if not self.serves or self._writer.state.phase in (Phase.STOPPED, Phase.REMOVED):
                raise Retry("this copy does not serve")
            yield
        finally:
            self._writer.lock.release()
