"""All that the backend asks of CuPy: memory, copies, compiling and launching.

The GPU is the first that the process can see. Everything runs on the default stream, in order.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ps.errors import DeviceError
from ps.kernels.backend import DeviceLostError, OnLost
from ps.kernels.cuda.compiler import Compiler

# This much stays free, because loading a kernel takes memory and must not fail during a push.
HEADROOM = 64 << 20
_BLOCK = 256
_OUT_OF_MEMORY = 2  # This is cudaErrorMemoryAllocation.
# The runtime and the driver use the same numbers. After any of these, says CUDA's reference, "the
# process must be terminated and relaunched".
_STICKY = (226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)
# After an uncorrectable error of the memory or of NVLink, the rows cannot be trusted either.
_FATAL = frozenset((*_STICKY, 214, 220))
# These mean that the PTX is invalid or too new, or the driver's compiler is missing or disabled.
_PTX_REFUSED = (218, 221, 222, 223)


class Gpu:
    """One card, through CuPy. Except for freeing memory, it is used only inside `exclusive`."""

    def __init__(self, on_lost: OnLost | None = None) -> None:
        try:
            import cupy
        except ImportError as error:
            raise DeviceError(
                f'device="cuda" needs CuPy ({error}); install shardwell[cuda12] or '
                'shardwell[cuda13] to match the driver, or use device="cpu"'
            ) from error
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}
        # The lock guards the two caches above, the stream and the staging buffer.
        self._lock = threading.RLock()
        self._errors = self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError
        self._on_lost = on_lost
        self._lost: str | None = None  # Once the GPU can no longer be used, this says why.
        try:
            if self._runtime.getDeviceCount() == 0:
                raise RuntimeError("none is visible")
            capability = int(self._cuda.Device().compute_capability)
        except RuntimeError as error:
            if getattr(error, "status", None) in _FATAL:
                raise self._lose(error) from error
            raise DeviceError(
                f'device="cuda" needs a GPU ({error}); check the NVIDIA driver and '
                'CUDA_VISIBLE_DEVICES, or use device="cpu"'
            ) from error
        self._compiler = Compiler(self._cuda.nvrtc, capability)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other threads out, and turns CUDA's errors into ours."""
        with self._lock:
            if self._lost:
                raise DeviceLostError(self._lost)
            try:
                yield
            except self._errors as error:
                raise self._translate(error) from error

    def allocate(self, size: int) -> int:
        free, _ = self._runtime.memGetInfo()
        if size + HEADROOM > free:
            raise MemoryError(
                f"the GPU is out of memory: {size:,} bytes are needed and {free:,} are free, "
                f"of which {HEADROOM:,} must stay so"
            )
        return int(self._runtime.malloc(size))

    def allocate_pinned(self, size: int) -> int:
        return int(self._runtime.hostAlloc(size, 0))

    def free(self, address: int) -> None:
        self._free(self._runtime.free, address)

    def free_pinned(self, address: int) -> None:
        self._free(self._runtime.freeHost, address)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy between any two kinds of memory. Neither may be touched before `wait`."""
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, 0)

    def wait(self) -> None:
        self._runtime.streamSynchronize(0)

    def kernel(self, source: str, name: str) -> Any:
        if source not in self._modules:
            image, module = self._compiler.compile(source), self._cuda.Module()
            try:
                module.load(image)
            except self._errors as error:
                if self._compiler.makes_ptx and error.status in _PTX_REFUSED:
                    raise self._compiler.refused_ptx(error) from error
                raise
            self._modules[source] = module
        if (source, name) not in self._kernels:
            self._kernels[source, name] = self._modules[source].get_function(name)
        return self._kernels[source, name]

    def launch(self, kernel: Any, threads: int, *arguments: int | np.float32) -> None:
        """Queue a kernel. CuPy passes an `int` as 64 bits, but a `bool` would be a single byte."""
        if threads:
            kernel((-(-threads // _BLOCK),), (_BLOCK,), arguments)

    def _free(self, free: Callable[[int], None], address: int) -> None:
        """Finalizers call this without the lock. A lost GPU's memory goes with the process."""
        if self._lost:
            return
        try:
            free(address)
        except self._errors as error:
            ours = self._translate(error)
            if not self._lost:
                raise ours from error

    def _translate(self, error: Any) -> Exception:
        if error.status == _OUT_OF_MEMORY:
            return MemoryError(f"the GPU is out of memory: {error}")
        if error.status in _FATAL or not self._responds():
            return self._lose(error)
        return DeviceError(f"the GPU failed: {error}")

    def _responds(self) -> bool:
        """Any error that the next call repeats is sticky, whether or not CUDA lists it as such."""
        try:
            self.wait()
        except self._errors:
            return False
        return True

    def _lose(self, error: Exception) -> DeviceLostError:
        if not self._lost:
            self._lost = f"the GPU failed, and only a new process can use it again: {error}"
            if self._on_lost:
                self._on_lost(DeviceLostError(self._lost))
        return DeviceLostError(self._lost)
