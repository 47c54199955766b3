"""Sparse gradients, and the conversion of what users pass into checked arrays."""

import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ps.arrays import Floats, Ints
from ps.errors import InvalidError

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_DLPACK_CPU = 1


@dataclass(frozen=True, eq=False, slots=True)
class GradientSlice:
    """The gradient of some rows: `values[i]` belongs to row `indices[i]`.

    Indices may repeat and have any shape; `values` has that shape followed by the shape of a row.
    """

    indices: ArrayLike
    values: ArrayLike


def as_ids(ids: Any, name: str, what: str = "ids") -> Ints:
    """Returns a contiguous int64 array of the same shape, which is `ids` if it is one already."""
    if type(ids) is np.ndarray and ids.dtype == _INT64 and ids.flags.carray:
        return ids
    array = _as_array(ids, f"the {what} for {name!r}")
    if array.size and array.dtype.kind not in "iu":
        raise InvalidError(
            f"the {what} for {name!r} must be integers that fit in int64, "
            f"but they are {array.dtype}"
        )
    if array.size and array.dtype.kind == "u" and int(array.max()) >= 2**63:
        raise InvalidError(
            f"id {array.max()} for {name!r} does not fit in int64; "
            "reinterpret unsigned hashes with ids.view(np.int64)"
        )
    return np.require(array, _INT64, ["C", "A"])


def as_values(
    values: Any, name: str, shape: tuple[int, ...] | None = None, what: str = "values"
) -> Floats:
    """Returns a contiguous float32 array, of the given shape if there is one.

    A number that is too large becomes infinite, for the caller to refuse.
    """
    if not (type(values) is np.ndarray and values.dtype == _FLOAT32 and values.flags.carray):
        array = _as_array(values, f"the {what} for {name!r}")
        if array.dtype.kind not in "fiu":
            raise InvalidError(
                f"the {what} for {name!r} must be real numbers, but they are {array.dtype}"
            )
        with np.errstate(over="ignore"):
            values = np.require(array, _FLOAT32, ["C", "A"])
    result: Floats = values
    if shape is None or result.shape == shape:
        return result
    if result.shape == (0,) and math.prod(shape) == 0:
        return result.reshape(shape)
    raise InvalidError(f"the {what} for {name!r} must have shape {shape}, not {result.shape}")


def as_integer(value: Any, what: str, low: int, high: int) -> int:
    """Returns `value` if it is an integer from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidError(f"{what} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise InvalidError(f"{what} must be from {low:,} to {high:,}, not {value}")
    return int(value)


def as_seconds(value: Any, what: str, *, zero: bool = False) -> float:
    """Checks a length of time, which must be positive unless `zero` is allowed."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and (value > 0 or (zero and value == 0))):
        kind = "non-negative" if zero else "positive"
        raise InvalidError(f"{what} must be a {kind}, finite number of seconds: {value!r}")
    return float(value)


def as_flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidError(f"{what} must be True or False, not {value!r:.80}")
    return bool(value)


def as_choice(value: Any, what: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _as_array(data: Any, what: str) -> NDArray[Any]:
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        raise InvalidError(f"{what} have masked elements; fill or remove them first")
    try:
        return _on_host(data)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidError(f"{what} do not form an array: {error}") from error


def _on_host(data: Any) -> NDArray[Any]:
    """Returns a numpy array. One on another device, such as CuPy's, is copied through DLPack."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        # DLPack takes no tensor that requires a gradient, and numpy has no bfloat16.
        data = data.detach().cpu()
        narrow = data.is_floating_point() and data.element_size() < 4
        return np.asarray((data.float() if narrow else data).numpy(force=True))
    if hasattr(data, "__dlpack_device__"):
        if data.__dlpack_device__()[0] != _DLPACK_CPU:
            return np.from_dlpack(data, device="cpu")
        if not hasattr(data, "__array__"):
            return np.from_dlpack(data)
    return np.asarray(data)
