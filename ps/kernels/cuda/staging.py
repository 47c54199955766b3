"""The buffer through which all data reaches and leaves the GPU."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.kernels.cuda.gpu import Gpu

PIECE_BYTES = 4 << 20
_PIECES = 8
_ALIGNMENT = 256
_ARRAYS_A_PIECE = 12


def _piece_bytes(rows: int, width: int) -> int:
    """The most that a piece stages: values in and out, and a few words for each row."""
    return rows * (8 * width + 40) + _ARRAYS_A_PIECE * _ALIGNMENT


class Staging:
    """Pinned host memory and its twin on the GPU, handed out from front to back.

    A call of any size is cut into pieces that fit, so it needs no memory of its own and cannot
    fail halfway for lack of it. While the GPU works on one piece, the host fills the next.

    The `Gpu`'s lock guards every field. `call` takes it, and the other methods run inside a call.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._size = self._used = 0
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
        """Make room for a single row of this width."""
        if _piece_bytes(1, width) > self._size:
            self.drain()
            self._allocate(_piece_bytes(1, width))

    def pieces(self, rows: int, width: int) -> Iterator[slice]:
        """Cuts `rows` into parts, and before each makes room for all that it may stage."""
        self.fit(width)
        most = max(1, PIECE_BYTES // (4 * width + 8))  # These stage about half the buffer at most.
        for start in range(0, rows, most):
            stop = min(start + most, rows)
            if self._used + _piece_bytes(stop - start, width) > self._size:
                self.drain()
            yield slice(start, stop)

    def space(self, size: int) -> int:
        """Set that many bytes aside, and return their address on the GPU."""
        start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        assert self._used <= self._size, "a piece staged more than its share"
        return self._device + start

    def send(self, array: NDArray[Any]) -> int:
        """Queue a copy of `array`, and return its address on the GPU."""
        address = self.space(array.nbytes)
        self._twin(address, array)[...] = array
        self._gpu.copy(address, address - self._device + self._host, array.nbytes)
        return address

    def receive(self, address: int, out: NDArray[Any]) -> None:
        """Fill `out` from that part of the buffer, by the next `drain`."""
        self._gpu.copy(address - self._device + self._host, address, out.nbytes)
        self._arrivals.append((address, out))

    def drain(self) -> None:
        """Wait for the GPU, fill in what was received, and make the whole buffer free again."""
        arrivals, self._arrivals, self._used = self._arrivals, [], 0
        self._gpu.wait()
        for address, out in arrivals:
            out[...] = self._twin(address, out)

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
