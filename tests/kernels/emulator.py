"""A stand-in for the few parts of CuPy that the backend uses, which runs its kernels with g++.

Like a real stream it does nothing until it is waited for, so a buffer that is reused too early
gives wrong results. Fresh memory is full of NaN, and every wait checks the guards of the newest.
"""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
GUARD = 256


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


@functools.cache
def library(source):
    names = re.findall(r"__global__ void (\w+)", source)
    text = source + "".join(f"\nEXPORT({name})" for name in names)
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/kernels.so"
        flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Wall", "-Werror"]
        command = ["g++", *flags, "-Wno-unused", "-include", HEADER, "-xc++", "-", "-o", built]
        subprocess.run(command, input=text.encode(), check=True)
        return ctypes.PyDLL(built)  # holds the GIL, as the header's state is global


class Card:
    """`cupy.cuda.runtime`, for a GPU with `capacity` bytes."""

    CUDARuntimeError = CudaError
    memcpyDefault = 4

    def __init__(self, capacity=1 << 31, count=1):
        self.capacity, self.count = capacity, count
        self.device, self.pinned = {}, {}
        self.queue = []
        self.peak = self.launches = 0
        self.lock = threading.RLock()

    @property
    def used(self):
        return sum(len(block) - 2 * GUARD for block in list(self.device.values()))

    def getDeviceCount(self):
        return self.count

    def memGetInfo(self):
        return self.capacity - self.used, self.capacity

    def malloc(self, size):
        if self.used + size > self.capacity:
            raise CudaError(2)
        self.peak = max(self.peak, self.used + size)
        return self._allocate(self.device, size)

    def hostAlloc(self, size, _flags):
        return self._allocate(self.pinned, size)

    def free(self, address):
        self.streamSynchronize(0)
        self.device.pop(address)[:] = 0xFF

    def freeHost(self, address):
        self.streamSynchronize(0)
        del self.pinned[address]

    def memcpyAsync(self, target, source, size, _kind, _stream):
        self.queue.append(functools.partial(ctypes.memmove, target, source, size))

    def streamSynchronize(self, _stream):
        with self.lock:
            while self.queue:
                self.queue.pop(0)()
            for block in list(self.device.values())[-8:]:
                assert block[:GUARD].tobytes() == block[-GUARD:].tobytes() == b"\xff" * GUARD

    def _allocate(self, blocks, size):
        block = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        blocks[block.ctypes.data + GUARD] = block
        return block.ctypes.data + GUARD


class Module:
    def __init__(self, card):
        self.card = card

    def load(self, cubin):
        self.library = library(cubin.decode())

    def get_function(self, name):
        launch = getattr(self.library, f"launch_{name}")

        def run(grid, block, arguments):
            cells = [np.array(argument) for argument in arguments]
            values = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            sizes = (ctypes.c_size_t * len(cells))(*(cell.nbytes for cell in cells))
            status = launch(*grid, *block, values, sizes, ctypes.c_size_t(len(cells)))
            assert status == 0, {1: "wrong arguments", 2: "a warp diverged"}[status]

        def enqueue(grid, block, arguments):
            assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
            self.card.launches += 1
            self.card.queue.append(functools.partial(run, grid, block, arguments))

        return enqueue


@contextlib.contextmanager
def emulated_gpu(**options):
    """Backends that are opened inside get the `Card` that this yields, and keep it."""
    if shutil.which("g++") is None:
        pytest.skip("emulating CUDA needs g++")
    card = Card(**options)
    nvrtc = SimpleNamespace(
        NVRTCError=CudaError,
        createProgram=lambda source, *_: source,
        compileProgram=lambda *_: None,
        getCUBIN=str.encode,
        destroyProgram=lambda _: None,
    )
    cuda = SimpleNamespace(
        runtime=card,
        nvrtc=nvrtc,
        driver=SimpleNamespace(CUDADriverError=CudaError),
        Device=lambda: SimpleNamespace(compute_capability="80"),
        Module=lambda: Module(card),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
        yield card
