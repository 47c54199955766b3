"""What is particular to the CUDA backend. The conformance tests run it too."""

import ctypes
import gc
import importlib.metadata
import re
import subprocess
import sys

import numpy as np
import pytest

from ps.errors import DeviceError, InvalidError
from ps.kernels.backend import Groups, Update
from ps.kernels.cuda import gpu, rows, staging
from ps.kernels.cuda.source import OPTIONS, fixed_source, update_source
from ps.kernels.devices import open_backend
from ps.optim import Adagrad, Adam
from tests.kernels.backends import DENSE, OPTIMIZERS, backend_for, bits, filled, ints, normal
from tests.kernels.emulator import emulated_gpu

STEPS = [optimizer.step(1, sparse=True, ndim=2, total=1.0) for optimizer in OPTIMIZERS.values()]
STEPS += [OPTIMIZERS[name].step(1, sparse=False, ndim=2, total=1.0) for name in DENSE]
SOURCES = {"fixed": fixed_source()} | {rule.name: update_source(rule) for rule, _ in STEPS}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = {file.name: file for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu12")}
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvrtc-cu12 is not installed")
    builtins = next(name for name in files if name.startswith("libnvrtc-builtins.so"))
    ctypes.CDLL(files[builtins].locate())
    return ctypes.CDLL(files["libnvrtc.so.12"].locate())


def product(nvrtc, program, kind):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw.rstrip(b"\0")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", SOURCES)
def test_nvrtc_compiles_to_strict_arithmetic_without_atomics(nvrtc, name, architecture):
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCES[name].encode(), b"k.cu", 0, None, None)
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *OPTIONS)]
    listed = (ctypes.c_char_p * len(options))(*options)
    status = nvrtc.nvrtcCompileProgram(program, len(options), listed)
    log, cubin, ptx = (product(nvrtc, program, kind) for kind in ("ProgramLog", "CUBIN", "PTX"))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert (status, log) == (0, b"")
    assert cubin.startswith(b"\x7fELF")
    assert re.findall(rb"\b(?:atom|red|fma)\.|\.(?:ftz|approx|full)\b", ptx) == []


def test_a_missing_cupy_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"shardwell\[cuda12\]"):
        open_backend("cuda")


def test_a_missing_gpu_is_an_error():
    with emulated_gpu(count=0), pytest.raises(DeviceError, match="needs a GPU"):
        open_backend("cuda")


def test_an_unknown_device_is_an_error():
    with pytest.raises(InvalidError, match="cuda"):
        open_backend("gpu")


def test_optimizers_load_no_backend():
    code = "import sys, ps.optim, ps.caffe2; print({'numba', 'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def cramped(request, monkeypatch):
    """A backend whose pages and pieces hold only a few rows."""
    backend_for(request.param)
    monkeypatch.setattr(rows, "PAGE_BYTES", 1000)
    monkeypatch.setattr(staging, "PIECE_BYTES", 1000)
    return backend_for.__wrapped__(request.param)


@pytest.mark.parametrize("width", [1, 7, 5000])
@pytest.mark.parametrize("optimizer", [Adam(0.1), Adagrad(0.1, rowwise=True)], ids=["adam", "row"])
def test_calls_that_span_many_pages_and_pieces(cramped, width, optimizer):
    count = 700 if width < 100 else 9

    def run(backend):
        rng = np.random.default_rng(0)
        table = filled(backend, optimizer, normal(rng, count, width))
        table.resize(2 * count)
        table.resize(count)
        slots = np.minimum(rng.zipf(1.2, 2 * count), count) - 2
        values = normal(rng, 2 * count, width)
        update = Update(table, optimizer.step(1, sparse=True, ndim=2))
        backend.update([update], ints(len(slots)), slots, values.ravel(), distinct=False)
        if not optimizer.rowwise:
            backend.update_all(update, values.ravel()[: count * width - 1])
        gathered, everything = np.empty(values.size, "f4"), np.empty(count * width, "f4")
        backend.gather([table], ints(len(slots)), slots + 1, gathered)
        backend.gather_all(table, everything)
        merged = [*backend.dedup(slots, values, False), *backend.dedup(slots, values, True)]
        sizes = np.minimum(rng.zipf(1.5, count // 3), count)
        bounds, weights = np.append(0, sizes.cumsum()), normal(rng, sizes.sum())
        groups = Groups(bounds, rng.integers(0, count, sizes.sum()), weights, mean=True)
        backend.update_groups(update, slots[: len(sizes)], values, groups, distinct=False)
        merged += [backend.sum_groups(values, groups), np.empty((len(sizes), width), "f4")]
        backend.pool(table, groups._replace(members=groups.members - 5), values[:5], merged[-1])
        sums = [*backend.square_sums(values), backend.weight_square_sum(table, count * width)]
        return [bits(table), *(x.tobytes() for x in (gathered, everything, *merged))], sums

    (found, sums), (expected, expected_sums) = run(cramped), run(backend_for("numpy"))
    assert found == expected
    np.testing.assert_allclose(sums, expected_sums, rtol=1e-13)


def test_growth_copies_at_most_a_page_and_all_memory_comes_back(monkeypatch):
    monkeypatch.setattr(rows, "PAGE_BYTES", 1 << 16)
    with emulated_gpu() as card:
        backend = open_backend("cuda")
    idle, table = card.used, backend.rows({"w": 16, "h": 16})
    for capacity in (1, 10_000, 10_001, 30_000):
        table.resize(capacity)
    assert card.peak - idle < 30_000 * 128 + 2 * (1 << 16)
    del table
    gc.collect()
    assert card.used == idle


@pytest.mark.parametrize("headroom", [gpu.HEADROOM, -(1 << 40)], ids=["foreseen", "cuda-error"])
def test_a_full_gpu_refuses_growth_and_still_works(monkeypatch, headroom):
    monkeypatch.setattr(gpu, "HEADROOM", headroom)
    with emulated_gpu(capacity=170 << 20) as card:
        backend = open_backend("cuda")
    table = filled(backend, Adagrad(), np.ones((100, 64), np.float32))
    used = card.used
    with pytest.raises(MemoryError, match="GPU is out of memory"):
        table.resize(1_000_000)
    assert (card.used, table.capacity) == (used, 100)
    card.capacity, card.launches = used, 0
    update = Update(table, Adagrad(0.25).step(1, sparse=True, ndim=2))
    backend.update([update], ints(100), np.arange(100), np.ones(6400, np.float32))
    assert card.launches == 1
    assert (table.read("w", slice(0, 100)) == 0.75).all()


@pytest.mark.gpu
def test_offsets_beyond_four_gigabytes():
    backend = backend_for("cuda")
    table, last = backend.rows({"w": 1}), 2**32 + 5
    try:
        table.resize(last + 1)
    except MemoryError:
        pytest.skip("needs 16 GiB on the GPU")
    table.write("w", ints(5, last), np.float32([[1], [2]]))
    assert table.read("w", ints(5, last)).tolist() == [[1], [2]]
