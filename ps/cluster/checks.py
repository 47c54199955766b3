"""Checks single options. Each check returns the value as a plain `int`, `float` or `str`."""

import math
import numbers
import os
import re
from typing import Any

from ps.errors import InvalidError
from ps.slices import as_integer
from ps.storage.fs import paths

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}


def whole(name: str, value: Any, low: int, high: int = 1_000_000) -> int:
    return as_integer(value, name, low, high)


def number(name: str, value: Any, low: float, high: float = 1e9) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidError(f"{name} must be a number, not {value!r}")
    if not low <= float(value) <= high:
        raise InvalidError(f"{name} must be between {low:g} and {high:g}, not {value}")
    return float(value)


def size(name: str, value: Any) -> int:
    """Returns a number of bytes, given a number or text such as "8 GiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?([a-z]*)", value.strip().lower())
        if match is None or match[2] not in _UNITS:
            raise InvalidError(f'{name} must be bytes or a size such as "8GiB", not {value!r}')
        value = int(float(match[1]) * _UNITS[match[2]])
    elif isinstance(value, float) and math.isfinite(value):
        value = int(value)
    return whole(name, value, 1, 10**15)


def location(name: str, value: Any) -> str:
    """Returns a URL as it is, and a path made absolute, since other processes work elsewhere."""
    return paths.absolute(paths.as_path(value, name))


def folder(name: str, value: Any) -> str:
    """Returns the absolute path of a folder on a mounted file system. It need not exist yet."""
    path = location(name, value)
    if paths.is_url(path):
        raise InvalidError(f"{name} must be a folder of a mounted file system, not the URL {path}")
    if os.path.lexists(path) and not os.path.isdir(path):
        raise InvalidError(f"{name} must be a folder, but {path} is not one")
    return path
