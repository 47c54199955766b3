"""The word that update kernels set when they write NaN or infinity."""

import contextlib
import ctypes
import weakref

from ps.kernels.cuda.gpu import Gpu

_BYTES = 8


class Alarm:
    """A word on the GPU, with a copy in pinned memory."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        with gpu.exclusive(), contextlib.ExitStack() as undo:
            self.address = gpu.allocate(_BYTES)
            undo.callback(gpu.free, self.address)
            self._host = gpu.allocate_pinned(_BYTES)
            undo.callback(gpu.free_pinned, self._host)
            weakref.finalize(self, undo.pop_all().close).atexit = False
        self._word = ctypes.c_int64.from_address(self._host)
        self._clear()

    def fetch(self) -> None:
        """Queue the copy to the host. It is there once the GPU has been waited for."""
        self._gpu.copy(self._host, self.address, _BYTES)

    def take(self) -> bool:
        """Return whether the alarm was set at the last `fetch`, and clear it."""
        if raised := bool(self._word.value):
            self._clear()
        return raised

    def _clear(self) -> None:
        with self._gpu.exclusive():
            self._word.value = 0
            self._gpu.copy(self.address, self._host, _BYTES)
            self._gpu.wait()
