"""A stand-in for the few parts of CuPy that the backend uses, which runs its kernels with g++.

Like a real stream it does nothing until it is waited for, so a buffer that is reused too early
gives wrong results. Fresh memory is full of NaN, and every wait checks the guards of the newest.
After a sticky error every call fails, until `Card.new_process`.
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
# What `getSupportedArchs` returns in those versions of NVRTC.
ARCHITECTURES = {
    (12, 6): (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90),
    (13, 0): (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121),
}


class CudaError(RuntimeError):
    """An error of the runtime or the driver, with CUDA's number for it."""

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
        return ctypes.PyDLL(built)  # This holds the GIL, as the header's state is global.


class Card:
    """`cupy.cuda.runtime`, for a GPU with `capacity` bytes."""

    CUDARuntimeError = CudaError
    memcpyDefault = 4

    def __init__(self, capacity=1 << 31, count=1, capability=80, jit_status=0, miscompile=str):
        """`jit_status` is the driver's answer to PTX, and `miscompile` changes kernels' source."""
        self.capacity, self.count, self.capability = capacity, count, capability
        self.jit_status, self.miscompile = jit_status, miscompile
        self.device, self.pinned = {}, {}
        self.queue = []
        self.peak = self.launches = 0
        self.lock = threading.RLock()
        self.status = 0  # This is the number of a sticky error, or 0.
        self.crash = lambda kernel: 0  # It gives the sticky error that a kernel ends with.

    def check(self):
        if self.status:
            raise CudaError(self.status)

    def new_process(self):
        self.queue, self.status, self.crash = [], 0, lambda kernel: 0

    @property
    def used(self):
        return sum(len(block) - 2 * GUARD for block in list(self.device.values()))

    def getDeviceCount(self):
        return self.count

    def memGetInfo(self):
        self.check()
        return self.capacity - self.used, self.capacity

    def malloc(self, size):
        self.check()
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
        self.check()
        self.queue.append(functools.partial(ctypes.memmove, target, source, size))

    def streamSynchronize(self, _stream):
        with self.lock:
            while self.queue and not self.status:
                self.queue.pop(0)()
            self.check()
            for block in list(self.device.values())[-8:]:
                assert block[:GUARD].tobytes() == block[-GUARD:].tobytes() == b"\xff" * GUARD

    def _allocate(self, blocks, size):
        block = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        blocks[block.ctypes.data + GUARD] = block
        return block.ctypes.data + GUARD


class Module:
    """`cupy.cuda.Module`, whose kernels are queued on the card."""

    def __init__(self, card):
        self.card = card

    def load(self, image):
        """Machine code must be for this very card, and PTX for this or an older one."""
        card, (target, source) = self.card, image.decode().split("\n", 1)
        kind, capability = target.split("_")
        card.check()
        if int(capability) > card.capability or (
            kind == "sm" and int(capability) < card.capability
        ):
            raise CudaError(209)
        if kind == "compute" and card.jit_status:
            raise CudaError(card.jit_status)
        self.library = library(card.miscompile(source))

    def get_function(self, name):
        launch = getattr(self.library, f"launch_{name}")

        def run(grid, block, arguments):
            self.card.status = self.card.crash(name)
            cells = [np.array(argument) for argument in arguments]
            values = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            sizes = (ctypes.c_size_t * len(cells))(*(cell.nbytes for cell in cells))
            status = launch(*grid, *block, values, sizes, ctypes.c_size_t(len(cells)))
            assert status == 0, {1: "wrong arguments", 2: "a warp diverged"}[status]

        def enqueue(grid, block, arguments):
            assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
            self.card.check()
            self.card.launches += 1
            self.card.queue.append(functools.partial(run, grid, block, arguments))

        return enqueue


class Nvrtc:
    """`cupy.cuda.nvrtc`. What it makes is the source, under a line that names the target."""

    class NVRTCError(RuntimeError):
        """A compilation failed."""

    def __init__(self, version):
        self.getVersion = lambda: version
        self.getSupportedArchs = lambda: ARCHITECTURES[version]

    def createProgram(self, source, *_):
        return SimpleNamespace(source=source, target=None)

    def compileProgram(self, program, options):
        program.target = options[0].removeprefix("--gpu-architecture=")
        if int(program.target.split("_")[1]) not in self.getSupportedArchs():
            raise self.NVRTCError("NVRTC_ERROR_INVALID_OPTION (5)")

    def getProgramLog(self, _):
        return "nvrtc: error: invalid value for --gpu-architecture (-arch)"

    def getCUBIN(self, program):
        if not program.target.startswith("sm_"):
            raise RuntimeError("there is no cubin for a virtual architecture")
        return f"{program.target}\n{program.source}".encode()

    def getPTX(self, program):
        return f"{program.target.replace('sm_', 'compute_')}\n{program.source}".encode()

    def destroyProgram(self, _):
        pass


@contextlib.contextmanager
def emulated_gpu(nvrtc=(12, 6), **options):
    """Backends that are opened inside get the `Card` that this yields, and keep it."""
    if shutil.which("g++") is None:
        pytest.skip("emulating CUDA needs g++")
    card = Card(**options)
    cuda = SimpleNamespace(
        runtime=card,
        nvrtc=Nvrtc(nvrtc),
        driver=SimpleNamespace(CUDADriverError=CudaError),
        Device=lambda: SimpleNamespace(compute_capability=str(card.capability)),
        Module=lambda: Module(card),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
        yield card
