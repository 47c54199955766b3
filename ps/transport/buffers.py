"""Memory for payloads, reused from one message to the next because fresh pages are slow."""

from collections.abc import Callable

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.errors import LimitError
from ps.transport.admission import check_sizes
from ps.transport.alarms import Alarm

HUGE_BYTES = 64 << 20
HUGE_SECONDS = 10.0  # how long a huge block outlives the last message that needed it


class Buffer:
    """Hands out the start of one block. A block that it lets go lives on in the views of it."""

    def __init__(self, new_block: Callable[[int], Bytes] = aligned_bytes) -> None:
        self._new_block = new_block
        self._block = NO_BYTES
        self._expiry: Alarm | None = None

    def take(self, size: int) -> Bytes:
        block = self._block
        if size > len(block):
            block = self._grow(size)
        if len(block) > HUGE_BYTES and size > len(block) // 4:
            self._expiry = self._expiry or Alarm(self.release)
            self._expiry.set(HUGE_SECONDS)
        return block[:size]

    def release(self) -> None:
        self._block = NO_BYTES

    def _grow(self, size: int) -> Bytes:
        check_sizes(0, size)
        self.release()
        try:
            # Batches vary a little in size, and spare room costs nothing until it is written.
            self._block = block = self._new_block(size + size // 4 + 4096)
        except (MemoryError, OSError) as error:
            raise LimitError(f"no memory for a message of {size:,} bytes: {error}") from None
        return block
