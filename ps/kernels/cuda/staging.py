"""The buffer through which all data reaches and leaves the GPU."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.kernels.cuda.gpu import Gpu

PIECE_BYTES = 4 << 20
_PIECES = 8
_CHUNK_BYTES = 1 << 20  # The bus takes this much of an array while the host copies the next part.
_ALIGNMENT = 256
_PADDING = 12 * _ALIGNMENT  # A piece has at most 12 arrays.
_ROW_WORDS = 48  # These are the bytes of a row's slot, noise, bounds and so on.
_MEMBER_WORDS = 12  # These are the bytes of a group's member and its weight.


class Staging:
    """Pinned host memory and its twin on the GPU, handed out from front to back.

    A call of any size is cut into pieces that fit, so it needs no memory of its own and cannot
    fail halfway for lack of it. While the GPU works on one piece, the host fills the next.

    The `Gpu`'s lock guards every field. `call` takes it, and the other methods need it held.
    Work that returns nothing may hold just the lock, and leave the waiting to a later call.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._size = self._used = 0
        self._sent = 0  # What lies between this and `_used` is yet to be copied to the GPU.
        self._arrivals: list[tuple[int, NDArray[Any]]] = []
        self._release: Any = None
        with gpu.exclusive():
            self._allocate(_PIECES * PIECE_BYTES)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Hold the lock for one call. At its end the GPU is done and every `receive` is filled."""
        with self._gpu.exclusive():
            try:
                yield
            finally:
                self.drain()

    def fit(self, width: int) -> None:
        """Make room for any piece of rows of this width."""
        # The largest has four pieces' worth of sums, one of members and one of values. Where a row
        # is longer than a piece, it has one sum, one that is carried over and one row of values.
        self._reserve(6 * PIECE_BYTES + 3 * 4 * width + _ROW_WORDS + _MEMBER_WORDS)

    def pieces(self, rows: int, width: int) -> Iterator[slice]:
        """Cuts `rows` into parts, and before each makes room for all that it may stage."""
        most = max(1, PIECE_BYTES // (4 * width + 8))
        for start in range(0, rows, most):
            stop = min(start + most, rows)
            self._reserve((stop - start) * (8 * width + _ROW_WORDS))
            yield slice(start, stop)

    def group_pieces(self, bounds: Ints, values: Floats) -> Iterator[tuple[slice, int, Ints]]:
        """As `pieces`, for the members of groups. It also yields their first group, and the bounds.

        A piece may begin or end inside a group. It has room for a sum for each of its groups, one
        that is carried over, and a row of `values` for each member, or all of them if that is less.
        """
        row = 4 * values.shape[1]
        member = _MEMBER_WORDS + (row if values.nbytes > PIECE_BYTES else 0)
        most_members = max(1, PIECE_BYTES // member)
        most_groups = max(1, 4 * PIECE_BYTES // (row + _ROW_WORDS))
        start = first = 0
        while start < bounds[-1]:
            own = bounds[first : first + most_groups + 1]
            stop = min(start + most_members, int(own[-1]))
            groups, members = int(own.searchsorted(stop)), stop - start
            rows = groups + 1 + min(members, len(values))
            self._reserve(rows * row + groups * _ROW_WORDS + members * _MEMBER_WORDS)
            yield slice(start, stop), first, own[: groups + 1]
            start, first = stop, first + groups - int(own[groups] > stop)

    def space(self, size: int) -> int:
        """Set that many bytes aside for a kernel's results, and return their address on the GPU."""
        self._flush(self._used)
        address = self._take(size)
        self._sent = self._used
        return address

    def send(self, array: NDArray[Any]) -> int:
        """Return an address on the GPU, at which the next `launch` finds a copy of `array`.

        Small arrays wait for that launch, and cross the bus together.
        """
        address = self._take(array.nbytes)
        twin = self._twin(address, array)
        if array.nbytes <= _CHUNK_BYTES:
            twin[...] = array
            return address
        most = max(1, _CHUNK_BYTES // twin.strides[0])
        for start in range(0, len(array), most):
            self._flush(address - self._device + start * twin.strides[0])
            twin[start : start + most] = array[start : start + most]
        return address

    def launch(self, kernel: Any, threads: int, *arguments: int | np.float32) -> None:
        """Queue a kernel, behind the copy of all that was sent."""
        self._flush(self._used)
        self._gpu.launch(kernel, threads, *arguments)

    def receive(self, address: int, out: NDArray[Any]) -> None:
        """Fill `out` from that part of the buffer, by the next `drain`."""
        self._gpu.copy(address - self._device + self._host, address, out.nbytes)
        self._arrivals.append((address, out))

    def drain(self) -> None:
        """Wait for the GPU, fill in what was received, and make the whole buffer free again."""
        arrivals, self._arrivals = self._arrivals, []
        self._used = self._sent = 0
        self._gpu.wait()
        for address, out in arrivals:
            out[...] = self._twin(address, out)

    def _reserve(self, size: int) -> None:
        size += _PADDING
        if self._used + size > self._size:
            self.drain()
        if size > self._size:
            self._allocate(size)

    def _take(self, size: int) -> int:
        start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        assert self._used <= self._size, "a piece staged more than its share"
        return self._device + start

    def _flush(self, stop: int) -> None:
        if stop > self._sent:
            self._gpu.copy(self._device + self._sent, self._host + self._sent, stop - self._sent)
            self._sent = stop

    def _twin(self, address: int, like: NDArray[Any]) -> NDArray[Any]:
        return np.ndarray(like.shape, like.dtype, self._pinned, address - self._device)

    def _allocate(self, size: int) -> None:
        gpu = self._gpu
        with contextlib.ExitStack() as undo:
            device = gpu.allocate(size)
            undo.callback(gpu.free, device)
            host = gpu.allocate_pinned(size)
            undo.callback(gpu.free_pinned, host)
            if self._release is not None:
                self._release()
            self._release = weakref.finalize(self, undo.pop_all().close)
        self._release.atexit = False  # By then CUDA may be gone.
        self._device, self._host, self._size = device, host, size
        self._pinned = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host))
