"""A toy shard whose state is the list of the records that it has applied."""

import numpy as np

from ps.storage.chunks import Chunk
from ps.storage.wal.log import WriteAheadLog


def record(number):
    """Returns a header and a payload. They have every length modulo 8, and some are empty."""
    header = str(number).encode() + b"." * (number % 9)
    return header, np.random.default_rng(number).integers(0, 256, number * 37 % 211, np.uint8)


def number_of(found):
    """Returns the number that `record` made this `Record` from, having checked its bytes."""
    number = int(found.header.rstrip(b"."))
    assert (found.header, found.payload.tobytes()) == tuple(map(bytes, record(number)))
    assert found.payload.ctypes.data % 8 == 0 or not len(found.payload)
    return number


class Toy:
    """Recovers from `folder`, checking every record, and then takes pushes and snapshots."""

    def __init__(self, folder, epoch, *, fresh=False, sync=False, segment_bytes=512):
        self.log = WriteAheadLog(folder, epoch, sync=sync, fresh=fresh, segment_bytes=segment_bytes)
        self.applied = []
        if snapshot := self.log.snapshot:
            for chunk in snapshot.chunks():
                self.applied += chunk.tensors["ids"].tolist()
            assert snapshot.state == {"count": len(self.applied)}
            assert snapshot.position == len(self.applied)
        for found in self.log.replay():
            assert found.position == len(self.applied)
            self.applied.append(number_of(found))

    def push(self, *numbers):
        for number in numbers:
            self.log.append(*record(number))
            self.applied.append(number)

    def push_group(self, *numbers):
        """Pushes records that share one flush."""
        for number in numbers:
            self.log.write(*record(number))
        self.log.flush()
        self.applied += numbers

    def begin_snapshot(self):
        """Returns the function that finishes it."""
        writer, applied = self.log.begin_snapshot(), np.array(self.applied, np.int64)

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
