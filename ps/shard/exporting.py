"""The source's side of a move: numbered batches of chunks for each taker, and the throttle.

None of this is stored. A source that restarts has a new epoch, under which takers start again.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ps.arrays import NO_BYTES, Bytes
from ps.protocol.clock import Clock
from ps.protocol.messages import Retry, Wait
from ps.shard.move import ChunkBatch, Move, Transfer
from ps.storage.chunks import Chunk
from ps.tables import store
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.outgoing import OutgoingRows
from ps.tables.parameter_store import ParameterStore

FLOOR_BYTES = 4 << 20  # A backlog of this size is small enough to send while writes are frozen.
IDLE_SECONDS = 0.25  # Pushes are not held back for takers that have been silent for so long.
_SLOTS_PER_BATCH = 4 << 20  # This bounds how long the search for a batch's rows holds up pushes.
_FULL_BATCHES = 8  # With more takers than this, batches are smaller, since each taker's is kept.
# A source that has sent this many times its first backlog has takers too slow for the throttle.
_MOST_COPIES = 4


class Throttle:
    """Makes the backlog shrink however fast workers push.

    Pushes wait while the backlog is above a ceiling, which falls by half of what is sent. So they
    keep half of the copy's speed, and no more than twice the first backlog is sent.
    """

    def __init__(self, backlog: int, clock: Clock) -> None:
        self._clock, self._sent_at = clock, clock.monotonic()
        self._ceiling = backlog + FLOOR_BYTES
        self._allowance = _MOST_COPIES * self._ceiling
        self.caught_up = False  # From now on there is nothing to gain by putting off the freeze.

    def holds(self, backlog: int) -> bool:
        return backlog > self._ceiling and not self._is_idle()

    def note_sent(self, size: int, backlog: int) -> None:
        """`backlog` is what is left after those `size` bytes."""
        if self._is_idle():  # No single push should wait for all that came meanwhile.
            self._ceiling = max(self._ceiling, backlog + size)
        self._ceiling = max(self._ceiling - size // 2, FLOOR_BYTES)
        self._allowance -= size
        self._sent_at = self._clock.monotonic()
        if backlog <= FLOOR_BYTES:  # It must stay there until the other sources have caught up.
            self.caught_up, self._ceiling = True, FLOOR_BYTES
        self.caught_up |= self._allowance < 0

    def _is_idle(self) -> bool:
        return self._clock.monotonic() - self._sent_at >= IDLE_SECONDS


@dataclass
class _Stream:
    """What one taker has been sent."""

    number: int = 0  # That of its next batch.
    previous: Bytes = field(default_factory=lambda: NO_BYTES)  # It is kept for a repeat.
    chunks: list[Chunk] = field(default_factory=list)  # These are read, and in no batch yet.
    table: int = 0  # Its sweep is in this one of the outgoing tables.
    # Admission counts and dense slices have been read up to this store, and this position in it.
    fixed: tuple[int, int] = (0, 0)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for chunk in self.chunks for tensor in chunk.tensors.values())


class Exporter:
    """Hands over what leaves this shard in one transfer. It runs under the writer's lock."""

    def __init__(self, parameters: ParameterStore, transfer: Transfer, clock: Clock) -> None:
        self.transfer, self._parameters = transfer, parameters
        context = parameters.context
        self._takers = set(transfer.target.owner_array[context.owned].tolist()) - {context.shard}
        self._batch_bytes = store.MOVE_BYTES * _FULL_BATCHES
        self._batch_bytes //= max(len(self._takers), _FULL_BATCHES)
        self._tables: list[OutgoingRows] = []
        for name in transfer.tables if self._takers else ():
            table = parameters.stores[name]
            assert isinstance(table, EmbeddingTable)
            self._tables.append(table.track_outgoing(transfer.target))
        self._streams: dict[int, _Stream] = defaultdict(_Stream)
        self._throttle = Throttle(self._backlog(), clock)
        self._batches = 0

    def export(self, taker: int, number: int, move: Move | None) -> Bytes:
        """Returns the taker's batch with that number. An empty one does not use its number up.

        `move` is given once no write can come any more, and the stream then has an end.
        """
        stream = self._streams[taker]
        if number == stream.number - 1:
            return stream.previous
        if number != stream.number:
            raise Retry(f"shard {taker} asks for batch {number}, and the next is {stream.number}")
        tables = self._tables if taker in self._takers else []
        self._read_rows(taker, stream, tables)
        last = False
        if move and not any(table.has_more(taker) for table in tables):
            last = self._read_fixed(taker, stream, move)
        self._throttle.note_sent(stream.size, self._backlog())
        data = ChunkBatch(stream.chunks, self._throttle.caught_up, last).pack()
        if stream.chunks:
            stream.number, stream.previous, stream.chunks = number + 1, data, []
            self._batches += 1
        return data

    def throttle(self) -> None:
        """Raises `Wait` if a push should let the takers catch up first."""
        if self._throttle.holds(self._backlog()):
            raise Wait("rows are being copied to other shards", self._batches)

    def close(self) -> None:
        for table in self._tables:
            table.close()

    def _backlog(self) -> int:
        return sum(table.backlog for table in self._tables)

    def _read_rows(self, taker: int, stream: _Stream, tables: list[OutgoingRows]) -> None:
        """Goes on round the tables, so that rows which change all the time hold up no others."""
        room, slots = self._batch_bytes - stream.size, _SLOTS_PER_BATCH
        wraps = len(tables) + 1 if tables else 0  # The sweep may start in the middle of a table.
        while room > 0 and slots > 0 and wraps:
            table = tables[stream.table]
            if table.has_more(taker):
                chunk, seen = table.read(taker, room)
                slots -= seen
                if chunk:
                    stream.chunks.append(chunk)
                    room -= sum(tensor.nbytes for tensor in chunk.tensors.values())
            if table.wrap(taker):
                stream.table, wraps = (stream.table + 1) % len(tables), wraps - 1

    def _read_fixed(self, taker: int, stream: _Stream, move: Move) -> bool:
        """Reads what is not tracked, and returns whether it has reached the end."""
        held = self._parameters.stores
        names, room = sorted(held.keys() & move.homes.keys()), self._batch_bytes - stream.size
        place, position = stream.fixed
        while place < len(names) and room > 0:
            source, home = held[names[place]], move.homes[names[place]]
            chunk, position = source.leaving_chunk(self.transfer.target, home, taker, position)
            place += position == 0
            stream.fixed = place, position
            if chunk:
                stream.chunks.append(chunk)
                room -= sum(tensor.nbytes for tensor in chunk.tensors.values())
        return place == len(names)
