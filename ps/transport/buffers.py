"""Memory for payloads, reused from one message to the next because fresh pages are slow."""

import weakref
from collections.abc import Callable

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.errors import LimitError
from ps.kernels.unsafe.arena import HUGE_FROM, Arena
from ps.transport.alarms import Alarm
from ps.transport.framing import check_sizes

ZERO_COPY_BYTES = 512 << 10  # A smaller payload is quicker to copy than to send by its pages.
HUGE_BYTES = 64 << 20
HUGE_SECONDS = 10.0  # A huge block is freed this long after the last message that needed it.

_mappings: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def new_send_block(size: int) -> Bytes:
    """Return memory that, if it is large enough, can be sent without a copy.

    Such a block is a mapping of its own. Once it is freed, any of its pages that a socket still
    holds are the socket's alone, whereas the allocator would hand them out again while an abandoned
    connection was still draining.
    """
    if size < ZERO_COPY_BYTES:
        return aligned_bytes(size)
    block = Arena(max(size, HUGE_FROM)).bytes  # Sending costs time per page, so they must be huge.
    _mappings[id(block.base)] = block.base
    return block


def allows_zero_copy(payload: Bytes) -> bool:
    """Say whether the payload lies in a mapping that `new_send_block` made."""
    return id(payload.base) in _mappings


class Buffer:
    """One reusable block of memory, which is replaced when a message needs a larger one.

    A block that has been replaced or released lives on for as long as there are views of it.
    """

    def __init__(self, new_block: Callable[[int], Bytes] = aligned_bytes) -> None:
        self._new_block = new_block
        self._block = NO_BYTES
        self._expiry: Alarm | None = None

    def take(self, size: int) -> Bytes:
        """Return the first `size` bytes of the block."""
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
