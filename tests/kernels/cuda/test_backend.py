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
from ps.kernels.backend import DeviceLostError, Groups, Update
from ps.kernels.cuda import gpu, rows, selftest, staging
from ps.kernels.cuda.source import OPTIONS, fixed_source, update_source
from ps.kernels.devices import open_backend
from ps.optim import Adagrad, Adam
from tests.kernels.backends import DENSE, OPTIMIZERS, backend_for, bits, filled, ints, normal
from tests.kernels.emulator import CudaError, emulated_gpu
from tests.optim.added import ADDED

STEPS = [optimizer.step(1, sparse=True, ndim=2, total=1.0) for optimizer in OPTIMIZERS.values()]
STEPS += [OPTIMIZERS[name].step(1, sparse=False, ndim=2, total=1.0) for name in DENSE]
STEPS += [optimizer.step(1, sparse=True, ndim=2) for optimizer in ADDED.values()]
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


@pytest.mark.parametrize("architecture", ["sm_80", "compute_90"])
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
    assert cubin.startswith(b"\x7fELF") == architecture.startswith("sm_")
    # The driver, which compiles PTX for newer cards, may fuse what names no rounding.
    assert re.findall(rb"\b(?:add|sub|mul|mad)\.f(?:32|64)", ptx) == []
    assert re.findall(rb"\b(?:atom|red|fma)\.|\.(?:ftz|approx|full)\b", ptx) == []


def test_a_missing_cupy_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"shardwell\[cuda12\]"):
        open_backend("cuda")


def test_a_missing_gpu_is_an_error():
    with emulated_gpu(count=0), pytest.raises(DeviceError, match="needs a GPU"):
        open_backend("cuda")


@pytest.mark.parametrize(
    ("version", "capability", "target"),
    [
        ((12, 6), 70, "sm_70"),
        ((12, 6), 100, "compute_90"),
        ((12, 6), 120, "compute_90"),
        ((13, 0), 101, "compute_100"),
        ((13, 0), 120, "sm_120"),
    ],
)
def test_a_card_that_nvrtc_does_not_know_runs_ptx(version, capability, target):
    with emulated_gpu(version, capability=capability):
        backend = open_backend("cuda")
    table = filled(backend, Adagrad(), np.ones((3, 4), np.float32))
    assert table.read("w", slice(0, 3)).tolist() == [[1] * 4] * 3
    assert backend._gpu._compiler.target == target


@pytest.mark.parametrize(
    ("version", "card", "advice"),
    [
        ((13, 0), {"capability": 70}, r"sm_70, and NVRTC 13.0 .* install shardwell\[cuda12\]"),
        ((12, 6), {"capability": 37}, "use a card of sm_50 or later"),
        ((12, 6), {"capability": 120, "jit_status": 221}, "NVRTC 12.6 .* install .* knows sm_120"),
    ],
)
def test_a_card_that_nvrtc_cannot_serve_is_told_what_to_install(version, card, advice):
    with emulated_gpu(version, **card), pytest.raises(DeviceError, match=advice):
        open_backend("cuda")


# CUDA's sticky errors, its two uncorrectable ones, and an unknown one that happens to stick.
@pytest.mark.parametrize(
    "status", [226, 700, 702, 710, *range(714, 720), 721, 810, 911, 214, 220, 999]
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_sticky_error_loses_the_gpu_for_good(status):
    lost = []
    with emulated_gpu() as card:
        backend = open_backend("cuda", on_lost=lost.append)
    table = filled(backend, Adagrad(), np.ones((3, 4), np.float32))
    card.crash = lambda kernel: status
    with pytest.raises(DeviceLostError, match=f"new process.*status {status}"):
        table.read("w", slice(0, 3))
    with pytest.raises(DeviceLostError, match=f"status {status}"):
        table.resize(100)
    del table, backend  # Their finalizers must not try to free anything.
    assert len(lost) == 1


@pytest.mark.parametrize(("status", "fatal"), [(1, False), (701, False), (214, True)])
def test_an_error_that_passes_is_fatal_only_if_rows_may_be_damaged(monkeypatch, status, fatal):
    def fail(*_):
        raise CudaError(status)

    lost = []
    with emulated_gpu() as card:
        table = filled(open_backend("cuda", on_lost=lost.append), Adagrad(), np.ones((1, 1), "f4"))
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=f"status {status}"):
        patch.setattr(card, "memcpyAsync", fail)
        table.read("w", slice(0, 1))
    assert len(lost) == fatal
    if not fatal:
        assert table.read("w", slice(0, 1)) == 1


def test_a_sticky_error_that_surfaces_in_a_finalizer_is_heard():
    lost = []
    with emulated_gpu() as card:
        backend = open_backend("cuda", on_lost=lost.append)
    table = filled(backend, Adagrad(), np.ones((1, 1), np.float32))
    card.status = 719
    del table
    assert len(lost) == 1


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sound_kernels_pass_the_self_test(device):
    selftest.check_kernels(backend_for(device))


def test_the_self_test_has_every_rule_and_no_nan():
    assert {rule.name for rule in selftest.steps()} == {rule.name for rule, _ in STEPS}
    # A card's NaN has other bits than a CPU's, so one would fail a sound card.
    assert all(np.isfinite(result).all() for _, result in selftest._run(backend_for("numpy")))


@pytest.mark.parametrize(
    ("right", "wrong", "blamed"),
    [
        ("= value;\n  }\n}\n\n//", "= fabsf(value) < 1e-38f ? 0 : value;}}//", "a gather"),
        ("(1.0f - kept) * w", "w", "an average"),
        ("sum / divisors[g]", "sum * (1 / divisors[g])", "a bag"),
        ("sums[warp] = sum", "sums[warp] = (float)sum", "a sum of squares"),
    ],
    ids=["flushed to zero", "wrong formula", "approximate division", "lost precision"],
)
def test_the_self_test_finds_a_wrong_kernel(right, wrong, blamed):
    with emulated_gpu(miscompile=lambda source: source.replace(right, wrong)):
        backend = open_backend("cuda")
    with pytest.raises(DeviceError, match=f"failed its self-test: {blamed}"):
        selftest.check_kernels(backend)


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


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_queued_updates_keep_their_own_gradients(device, monkeypatch):
    """The caller reuses its array at once, and the staging buffer fills up several times."""
    backend_for(device)
    monkeypatch.setattr(staging, "PIECE_BYTES", 10_000)
    monkeypatch.setattr(staging, "_CHUNK_BYTES", 1000)

    def run(backend):
        rng, values = np.random.default_rng(0), np.empty((90, 24), np.float32)
        table = filled(backend, Adagrad(0.1), normal(rng, 100, 24))
        update = Update(table, Adagrad(0.1).step(1, sparse=True, ndim=2))
        for _ in range(20):
            values[:] = normal(rng, *values.shape)
            backend.update([update], ints(90), rng.permutation(100)[:90], values.ravel())
            groups = Groups(ints(0, 1, 1900, 2000), rng.integers(0, 90, 2000))
            backend.update_groups(update, rng.permutation(100)[:3], values, groups)
        return bits(table)

    assert run(backend_for.__wrapped__(device)) == run(backend_for("numpy"))


@pytest.mark.parametrize("piece", [500, 4000])
@pytest.mark.parametrize("width", [1, 2, 7, 120, 1000, 5000])
def test_no_shape_of_groups_needs_more_memory(monkeypatch, piece, width):
    """The gradients fill a piece, so that its sums, members and values all reach their limits."""
    monkeypatch.setattr(staging, "PIECE_BYTES", piece)
    with emulated_gpu() as card:
        backend = open_backend("cuda")
    values = np.ones((max(1, piece // (4 * width)), width), np.float32)
    update = Update(filled(backend, Adagrad(), values), Adagrad().step(1, sparse=True, ndim=2))
    card.capacity = card.used
    for size in (1, 2, 3, 50):
        members = np.arange(600) % len(values)
        groups = Groups(np.arange(0, 601, size), members, np.ones(600, np.float32), mean=True)
        backend.update_groups(update, members[: 600 // size], values, groups, distinct=False)
        backend.pool(update.rows, groups, values, np.empty((600 // size, width), np.float32))
    assert not backend.diverged()


def test_an_update_from_many_members_takes_two_launches_and_no_wait():
    with emulated_gpu() as card:
        backend = open_backend("cuda")
    values = np.ones((1024, 64), np.float32)
    update = Update(filled(backend, Adagrad(), values), Adagrad().step(1, sparse=True, ndim=2))
    groups = Groups(np.arange(0, 102_401, 100), np.arange(102_400) % 1024)
    card.launches = 0
    backend.update_groups(update, np.arange(1024), values, groups)
    assert (card.launches, len(card.queue)) == (2, 4)


def test_a_sticky_error_in_a_queued_update_is_heard_by_diverged():
    with emulated_gpu() as card:
        backend = open_backend("cuda")
    table = filled(backend, Adagrad(), np.ones((1, 1), np.float32))
    card.crash = lambda kernel: 700
    backend.update_all(Update(table, Adagrad().step(1, sparse=False, ndim=2)), np.ones(1, "f4"))
    with pytest.raises(DeviceLostError):
        backend.diverged()


ILLEGAL_ADDRESS = """
import numpy as np, pytest
from ps.kernels.backend import DeviceLostError
from ps.kernels.devices import open_backend

lost = []
rows = open_backend("cuda", on_lost=lost.append).rows({"w": 1})
for call in (lambda: rows.read("w", np.array([0])), lambda: rows.resize(1)):
    with pytest.raises(DeviceLostError, match="IllegalAddress"):
        call()
assert len(lost) == 1
"""


@pytest.mark.gpu
def test_a_real_illegal_address_loses_the_gpu_for_that_process_only():
    table = filled(backend_for("cuda"), Adagrad(), np.ones((1, 1), np.float32))
    subprocess.run([sys.executable, "-c", ILLEGAL_ADDRESS], check=True)
    assert table.read("w", slice(0, 1)) == 1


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
