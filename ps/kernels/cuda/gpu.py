"""All that the backend asks of CuPy: memory, copies, compiling and launching.

The GPU is the first that the process can see. Everything runs on the default stream, in order.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ps.errors import DeviceError
from ps.kernels.cuda.source import OPTIONS

# Left free, because loading a kernel takes memory too and must not fail in the middle of a push.
HEADROOM = 64 << 20
_BLOCK = 256
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def compile_cubin(nvrtc: Any, source: str, architecture: str) -> bytes:
    """NVRTC is called directly, as `cupy.RawModule` always flushes tiny numbers to zero."""
    program = nvrtc.createProgram(source, "shardwell.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={architecture}", *OPTIONS))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC cannot compile for {architecture}: {error}\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


class Gpu:
    def __init__(self) -> None:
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
        self._lock = threading.RLock()
        try:
            if self._runtime.getDeviceCount() == 0:
                raise RuntimeError("none is visible")
            self._architecture = f"sm_{self._cuda.Device().compute_capability}"
        except RuntimeError as error:
            raise DeviceError(
                f'device="cuda" needs a GPU ({error}); check the NVIDIA driver and '
                'CUDA_VISIBLE_DEVICES, or use device="cpu"'
            ) from error

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other threads out, and turns CUDA's errors into ours."""
        with self._lock:
            try:
                yield
            except (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
                if error.status == _OUT_OF_MEMORY:
                    raise MemoryError(f"the GPU is out of memory: {error}") from error
                raise DeviceError(f"the GPU failed: {error}") from error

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
        self._runtime.free(address)

    def free_pinned(self, address: int) -> None:
        self._runtime.freeHost(address)

    def copy(self, target: int, source: int, size: int) -> None:
        """Between any two kinds of memory. Neither may be touched before `wait`."""
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, 0)

    def wait(self) -> None:
        self._runtime.streamSynchronize(0)

    def kernel(self, source: str, name: str) -> Any:
        if source not in self._modules:
            try:
                cubin = compile_cubin(self._cuda.nvrtc, source, self._architecture)
            except (ImportError, OSError, RuntimeError) as error:
                raise DeviceError(
                    f'device="cuda" needs NVRTC ({error}); install the CUDA toolkit, '
                    "or its wheels with CuPy's extra ctk"
                ) from error
            module = self._cuda.Module()
            module.load(cubin)
            self._modules[source] = module
        if (source, name) not in self._kernels:
            self._kernels[source, name] = self._modules[source].get_function(name)
        return self._kernels[source, name]

    def launch(self, kernel: Any, threads: int, *arguments: int | np.float32) -> None:
        """Addresses and integers all travel as 64 bits."""
        if threads:
            typed = tuple(x if isinstance(x, np.float32) else np.int64(x) for x in arguments)
            kernel((-(-threads // _BLOCK),), (_BLOCK,), typed)
