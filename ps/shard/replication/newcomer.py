"""Fills an empty copy from the primary, while pushes go on."""

from contextlib import closing

from ps.arrays import Bytes
from ps.errors import ConflictError
from ps.protocol.codec import from_data
from ps.protocol.messages import Retry, Wait
from ps.protocol.replication import BeginRebuild, NextChunk, unpack_records
from ps.protocol.v1.ps_pb2 import Records
from ps.shard.move import unpack_chunk
from ps.shard.phase import Phase
from ps.shard.recovery import load_chunk, replay_record
from ps.shard.replication.identity import Identity
from ps.shard.replication.upstream import Upstream
from ps.shard.state import StoredShard
from ps.shard.writer import Writer

_HOLD_SECONDS = 0.25


class Newcomer:
    """Loads a snapshot of the primary, and writes the records after it into its own log meanwhile.

    It then replays that log until it has reached the end. Only the thread in `fill` touches the
    state until then, so that one needs the writer's lock just for the fields here and for the log.
    As in a recovery, the memory limit refuses nothing: the shard may be above it with good reason.
    """

    def __init__(self, identity: Identity, writer: Writer) -> None:
        self._identity, self._writer, self._state = identity, writer, writer.state
        self._term = 0
        self._received: int | None = None  # The position of the next record, once that is known.
        # While the log is replayed, a record is acknowledged only once the replay has got so far.
        self._owed: int | None = None
        self.progress = 0

    def spool(self, term: int, packed: Records, payload: Bytes) -> bool:
        """Logs records for later. Returns False if the copy has become able to apply them."""
        lock, log, state = self._writer.lock, self._writer.log, self._state
        with lock:
            if self._received is None:
                lock.wait(_HOLD_SECONDS)
            elif self._owed is not None and state.lineage.position < self._owed:
                self._await_replay(self._owed)
            if state.phase is not Phase.RECOVERING:
                return False
            if self._received is None:
                raise Wait("it has yet to hear of its snapshot")
            if term != self._term or packed.position > self._received:
                raise Retry("these records do not follow its snapshot")
            records = unpack_records(packed, payload)[self._received - packed.position :]
            try:
                for header, data in records:
                    log.write(header, data)
                log.flush()
            except BaseException:
                state.stop()
                raise
            self._received += len(records)
            # Replaying two records for each new one brings the copy level however fast those come.
            if self._owed is not None:
                self._owed = min(state.lineage.position + 2 * len(records), self._received)
            return True

    def fill(self, upstream: Upstream) -> None:
        """Returns once the copy applies records as they come. After an error it is of no use."""
        writer, me = self._writer, self._identity.me
        description = upstream.call(BeginRebuild(me))
        with writer.lock:
            self._state.load(from_data(description, StoredShard))
            files = writer.begin_snapshot()
            self._term, self._received = upstream.term, self._state.lineage.position
            writer.lock.notify_all()
        try:
            while len(data := upstream.call(NextChunk(me, self.progress))):
                chunk = unpack_chunk(data)
                load_chunk(writer, chunk)
                files.write(chunk)
                self.progress += 1
            files.commit(description)
        finally:
            files.abort()
        self._replay(files.position)

    def _replay(self, position: int) -> None:
        writer, state = self._writer, self._state
        with closing(writer.log.follow(position)) as follower:
            while True:
                with writer.lock:
                    writer.lock.notify_all()
                    if state.phase is not Phase.RECOVERING:
                        raise ConflictError("the copy has stopped")
                    if state.lineage.position == self._received:
                        state.finish_recovery()
                        return
                    self._owed = self._owed or 0
                record = follower.next(0.0)
                assert record
                replay_record(writer, record)
                self.progress += 1

    def _await_replay(self, position: int) -> None:
        clock, state = self._identity.clock, self._state
        until = clock.monotonic() + _HOLD_SECONDS
        while state.lineage.position < position and state.phase is Phase.RECOVERING:
            if (left := until - clock.monotonic()) <= 0:
                return
            self._writer.lock.wait(left)
