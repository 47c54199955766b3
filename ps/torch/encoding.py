"""Turns nested state, such as a `state_dict`, into the bytes of a safetensors file, with no pickle.

The tensor "tree" has JSON in UTF-8. A JSON object in it is a pair of a type's tag and its contents,
and a tensor stands there as the name of another of the file's tensors.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ps.errors import InvalidError
from ps.storage.fs.failures import damaged, too_new
from ps.torch.replicas import is_sharded

_FORMAT, _VERSION = "shardwell torch", 1
_COLLECTIONS = {"tuple": tuple, "set": set}


def encode(state: Mapping[str, Any]) -> bytes:
    """Under FSDP it gathers the sharded tensors, so every rank has to call it."""
    tensors: dict[str, Tensor] = {}

    def stored(tensor: Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return name

    data = _to_json(state, "the state", stored)
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "data": data})
    tensors["tree"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def decode(data: bytes, origin: str) -> Any:
    """`origin` says where the bytes are from, for errors."""
    try:
        tensors = safetensors.torch.load(data)
        document = json.loads(tensors["tree"].numpy().tobytes())
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r:.40}")
        if document["version"] > _VERSION:
            raise too_new(origin, document["version"], _VERSION)
        return _from_json(document["data"], tensors)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise damaged(origin, f"ps.torch.save did not write it ({error})") from None


def _to_json(value: Any, place: str, stored: Callable[[Tensor], str]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"numpy": stored(torch.from_numpy(np.array(value)))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and not (value.is_meta or value.is_quantized):
        whole = value.full_tensor() if is_sharded(value) else value  # type: ignore[attr-defined]
        if whole.is_sparse:  # It is not coalesced, since that would change later sums.
            return {"sparse": [stored(whole._indices()), stored(whole._values()), [*whole.shape]]}
        if whole.is_complex():
            return {"complex": stored(torch.view_as_real(whole.resolve_conj()))}
        return {"tensor": stored(whole)}
    if isinstance(value, Mapping):
        pairs = [
            [_to_json(key, place, stored), _to_json(item, f"{place}[{key!r}]", stored)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [_to_json(item, f"{place}[{i}]", stored) for i, item in enumerate(value)]
        tags = (tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
        return next(({tag: items} for tag in tags), items)
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    kind = "tensor with no plain values" if isinstance(value, Tensor) else type(value).__name__
    raise InvalidError(
        f"{place} is a {kind}, which cannot be saved without pickle: use tensors, arrays, numbers,"
        " strings, and lists, tuples, sets or dicts of them"
    )


def _from_json(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_from_json(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, contents),) = value.items()
    match tag:
        case "tensor":
            return tensors[contents]
        case "numpy":
            return tensors[contents].numpy()[()]
        case "complex":
            return torch.view_as_complex(tensors[contents])
        case "sparse":
            indices, values, shape = tensors[contents[0]], tensors[contents[1]], contents[2]
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "bytes":
            return bytes.fromhex(contents)
        case "dict" | "counter":
            pairs = dict(_from_json(contents, tensors))
            return Counter(pairs) if tag == "counter" else pairs
    return _COLLECTIONS[tag](_from_json(contents, tensors))
