"""Compiles kernels with numba, and keeps the results between processes."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types

Function = TypeVar("Function", bound=Callable[..., Any])

I64, U64, F32, F64, BOOL, VOID = (
    types.int64,
    types.uint64,
    types.float32,
    types.float64,
    types.boolean,
    types.void,
)


def reads(scalar: Any, ndim: int = 1) -> Any:
    """The type of a contiguous array argument that is only read; it takes writable ones too."""
    return types.Array(scalar, ndim, "C", readonly=True)


def writes(scalar: Any, ndim: int = 1) -> Any:
    return types.Array(scalar, ndim, "C")


def inline(function: Function) -> Function:
    """A helper for kernels, compiled into each of its callers."""
    compiled = numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function)
    return cast(Function, compiled)


def kernel(signature: Any, *, uses: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Compile now, for one signature, to run without the GIL. A kernel cannot allocate.

    numba notices edits only to the kernel's own file, so `uses` names the other files, relative
    to this folder, whose helpers it calls.
    """

    def compile_(function: Function) -> Function:
        folder = _cache_folder(("jit.py", "unsafe/pointers.py", *uses))
        before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder or ""
        try:
            options = {"nogil": True, "error_model": "numpy", "_nrt": False}
            with _turn(folder, function):
                compiled = numba.njit(signature, cache=bool(folder), **options)(function)
            return cast(Function, compiled)
        finally:
            numba.config.CACHE_DIR = before

    return compile_


@contextlib.contextmanager
def _turn(folder: str | None, function: Callable[..., Any]) -> Iterator[None]:
    """Of processes that start together, one compiles a kernel and the others load it."""
    with contextlib.ExitStack() as stack:
        if folder:
            with contextlib.suppress(OSError):  # without the lock, work is only repeated
                path = Path(folder, f"{function.__module__}.{function.__name__}.lock")
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _cache_folder(sources: tuple[str, ...]) -> str | None:
    here = Path(__file__).parent
    digest = hashlib.sha256(b"".join((here / name).read_bytes() for name in sources))
    for root in _cache_roots(here):
        folder = root / f"numba-{digest.hexdigest()[:12]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return str(folder)
    return None


def _cache_roots(package: Path) -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield package / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "shardwell"
