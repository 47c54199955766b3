"""Compiles kernels with numba, and keeps the results between processes."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types

from ps.kernels.fingerprint import fingerprint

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
    """The type of a contiguous array argument that is written."""
    return types.Array(scalar, ndim, "C")


def inline(function: Function, *, boundscheck: bool = False) -> Function:
    """Make a helper for kernels, which is compiled into each of its callers."""
    options = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    return cast(Function, numba.njit(boundscheck=boundscheck, **options)(function))


def kernel(signature: Any, *, boundscheck: bool = False) -> Callable[[Function], Function]:
    """Compile now, for one signature, to run without the GIL. A kernel cannot allocate.

    numba notices edits only to the kernel's own file, so the cache is kept in a folder named for
    the kernel's `fingerprint`, which covers every helper and constant that is compiled into it.

    With `boundscheck`, an index outside its array raises IndexError. That covers only the kernel's
    own lines, so its `inline` helpers need the option too.
    """

    def compile_(function: Function) -> Function:
        folder = _cache_folder(fingerprint(function, kernel))
        before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder or ""
        try:
            options = dict(nogil=True, error_model="numpy", _nrt=False, boundscheck=boundscheck)
            with _compile_lock(folder, function):
                compiled = numba.njit(signature, cache=bool(folder), **options)(function)
            return cast(Function, compiled)
        finally:
            numba.config.CACHE_DIR = before

    return compile_


@contextlib.contextmanager
def _compile_lock(folder: str | None, function: Callable[..., Any]) -> Iterator[None]:
    """Hold a file lock, so that of processes that start together only one compiles a kernel."""
    with contextlib.ExitStack() as stack:
        if folder:
            with contextlib.suppress(OSError):  # Without the lock, work is only repeated.
                path = Path(folder, f"{function.__module__}.{function.__name__}.lock")
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _cache_folder(digest: str) -> str | None:
    """The first folder for that digest that can be written, if there is one."""
    for root in _cache_roots(Path(__file__).parent):
        folder = root / f"numba-{digest[:12]}"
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
