"""A toy shard whose state is the list of the records that it has applied."""

import numpy as np

from ps.storage.chunks import Chunk
from ps.storage.wal.log import WriteAheadLog


def record(number):
    """Heads and payloads of every length modulo 8, empty ones included."""
    head = str(number).encode() + b"." * (number % 9)
    return head, np.random.default_rng(number).integers(0, 256, number * 37 % 211, np.uint8)


class Toy:
    def __init__(self, folder, epoch, *, fresh=False, sync=False, segment_bytes=512):
        self.journal = WriteAheadLog(
            folder, epoch, sync=sync, fresh=fresh, segment_bytes=segment_bytes
        )
        self.applied = []
        if snapshot := self.journal.snapshot:
            for chunk in snapshot.chunks():
                self.applied += chunk.tensors["ids"].tolist()
            assert snapshot.state == {"count": len(self.applied)}
        for _, head, payload in self.journal.replay():
            number = int(head.rstrip(b"."))
            assert (head, payload.tobytes()) == tuple(map(bytes, record(number)))
            assert payload.ctypes.data % 8 == 0 or not len(payload)
            self.applied.append(number)

    def push(self, *numbers):
        for number in numbers:
            self.journal.append(*record(number))
            self.applied.append(number)

    def begin_snapshot(self):
        """Returns the function that finishes it."""
        writer, applied = self.journal.begin_snapshot(), np.array(self.applied, np.int64)

        def finish():
            try:
                for part in np.array_split(applied, 2):
                    writer.write(Chunk("toy", "rows", {"ids": part}))
                writer.commit({"count": len(applied)})
            finally:
                writer.abort()

        return finish

    def snapshot(self):
        self.begin_snapshot()()
