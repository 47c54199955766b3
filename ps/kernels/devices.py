"""Chooses a backend. Each is imported only when it is asked for."""

from ps.errors import InvalidError
from ps.kernels.backend import Backend, OnLost


def open_backend(device: str, threads: int = 1, on_lost: OnLost | None = None) -> Backend:
    """Raises `DeviceError` if "cuda" lacks CuPy or a GPU. Only "cpu" uses `threads`.

    "cuda" calls `on_lost` when it loses its GPU. That may be in any thread, or in a finalizer, so
    it must take no lock.
    """
    if device == "cpu":
        from ps.kernels.cpu.backend import CpuBackend

        return CpuBackend(threads)
    if device == "numpy":
        from ps.kernels.numpy_backend import NumpyBackend

        return NumpyBackend()
    if device == "cuda":
        from ps.kernels.cuda.backend import CudaBackend

        return CudaBackend(on_lost)
    raise InvalidError(f'device must be "cpu", "numpy" or "cuda", not {device!r}')
