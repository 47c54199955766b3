"""Digests all that numba compiles into a kernel, so that a stale cached kernel is never loaded.

numba inlines the helpers that a kernel calls and freezes the constants that it reads, wherever they
are defined. This follows the same names from the bytecode, so no list of files has to be kept.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_CONSTANTS = (int, float, complex, str, bytes, np.generic, np.dtype, type(None))


def fingerprint(function: Callable[..., Any], compiler: Callable[..., Any]) -> str:
    """Digest the source files of the functions that `function` reaches, and their constants.

    The file of `compiler`, which chooses numba's options, counts too. Functions of packages other
    than those of these two are left out. The result does not depend on where the files are.
    """
    walk = _Walk({_package(function.__module__), _package(compiler.__module__)})
    walk.add_file(inspect.getfile(compiler))
    walk.add(function, [])
    return walk.digest.hexdigest()


class _Walk:
    """Visits what a function refers to, in a fixed order, and adds each thing to `digest`."""

    def __init__(self, packages: set[str]) -> None:
        self.digest = hashlib.sha256()
        self._packages = packages
        self._seen: set[object] = set()

    def add(self, value: Any, names: list[str]) -> None:
        """`names` are those that the referring function uses, perhaps as a module's attributes."""
        if isinstance(value, _CONSTANTS):
            self.digest.update(f"{type(value).__name__} {value!r};".encode())
        elif isinstance(value, np.ndarray):
            self.add((value.dtype, value.shape, value.tobytes()), names)
        elif isinstance(value, tuple):
            self.add(len(value), names)
            for item in value:
                self.add(item, names)
        elif isinstance(value, ModuleType):
            if _package(value.__name__) in self._packages and self._is_new((value, *names)):
                self._add_named(vars(value), names)
        elif isinstance(value, type):
            self.add((value.__qualname__, getattr(value, "_fields", ())), names)
        elif callable(value) and isinstance(inner := inspect.unwrap(value), FunctionType):
            self.add(tuple(sorted(getattr(value, "targetoptions", {}).items())), names)
            self._add_function(inner)

    def add_file(self, path: str) -> None:
        if self._is_new(path):
            self.digest.update(Path(path).read_bytes())

    def _add_function(self, function: FunctionType) -> None:
        self.add(function.__qualname__, [])
        if _package(function.__module__) in self._packages and self._is_new(function):
            self.add_file(inspect.getfile(function))
            names = sorted(set(_names(function.__code__)))
            self._add_named(function.__globals__, names)
            enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
            self.add((enclosed, function.__defaults__), names)

    def _add_named(self, namespace: dict[str, Any], names: list[str]) -> None:
        for name in names:
            if name in namespace:
                self.add(namespace[name], names)

    def _is_new(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that this code and the functions inside it name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _package(module: str) -> str:
    return module.partition(".")[0]
