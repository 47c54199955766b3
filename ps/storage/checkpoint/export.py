"""Exports weights, one chunk at a time, in formats that need no Shardwell to read."""

import io
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ps.errors import InvalidError
from ps.slices import as_choice
from ps.storage import tensors
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.weights import Weights
from ps.storage.fs.failures import reporting
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import absolute, is_url

INDEX = "index.json"
VERSION = 1
_IDS, _VALUES = np.dtype("<i8"), np.dtype("<f4")

# The file and the offset at which "weights", and a table's "ids", are to be written.
_Offsets = dict[str, tuple[Path, int]]


def export(
    checkpoint: Checkpoint,
    out: str,
    file_format: str,
    names: Sequence[str] = (),
    source: str = "weights",
) -> dict[str, Any]:
    """Fills the new or empty folder `out`, and returns the index, which is written last."""
    write = _WRITERS[as_choice(file_format, "the format", tuple(_WRITERS))]
    names = list(dict.fromkeys(names or checkpoint.manifest.state.parameters))
    chosen = [Weights.of(checkpoint, name, source) for name in names]
    target = _target(out)
    index: dict[str, Any] = {
        "format": "shardwell export",
        "version": VERSION,
        "file_format": file_format,
        "checkpoint": checkpoint.manifest.id,
        "source": source,
        "parameters": {},
    }
    stems, existed = _stems(names), target.exists()
    try:
        with reporting("create", str(target)):
            target.mkdir(parents=True, exist_ok=True)
        for name, stem, weights in zip(names, stems, chosen, strict=True):
            with reporting("write", f"{target / stem}.{file_format}"):
                rows, files = write(weights, target / stem)
            index["parameters"][name] = _describe(weights, rows, files)
        folder = open_folder(str(target))
        folder.sync(folder.names())
        folder.write(INDEX, [json.dumps(index, indent=2).encode(), b"\n"])
        folder.sync([INDEX])
    except BaseException:
        with suppress(OSError):
            for file in os.listdir(target):
                if file == INDEX or file.partition(".")[0] in stems:
                    (target / file).unlink()
            if not existed:
                target.rmdir()
        raise
    return index


def _target(out: str) -> Path:
    if is_url(out):
        raise InvalidError(f"cannot export to the URL {out}; export to a folder and copy that")
    target = Path(absolute(out))
    with reporting("list", str(target)):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidError(f"{target} is in use; export to a new or empty folder")
    return target


def _stems(names: list[str]) -> list[str]:
    """Returns file names that resemble these, and differ even where letter case is ignored."""
    stems: dict[str, str] = {}
    for name in names:
        stem = start = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:100]
        number = 1
        while stem.lower() in stems:
            stem = f"{start}-{(number := number + 1)}"
        stems[stem.lower()] = stem
    return list(stems.values())


def _describe(weights: Weights, rows: int, files: dict[str, Path]) -> dict[str, Any]:
    """Returns a parameter's entry in the index."""
    spec = weights.spec.to_json()
    return {
        "kind": spec["kind"],
        "shape": list(_layout(weights, rows)["weights"][1]),
        "step": weights.step,
        "files": {key: path.name for key, path in files.items()},
        **({"init": spec["init"]} if weights.spec.is_table else {}),
    }


def _layout(weights: Weights, rows: int) -> tensors.Layout:
    if weights.spec.is_table:
        return {"ids": (_IDS, (rows,)), "weights": (_VALUES, (rows, weights.spec.width))}
    return {"weights": (_VALUES, weights.spec.shape)}


def _fill(weights: Weights, places: _Offsets) -> dict[str, Path]:
    """Writes the rows into files whose headers are in place, and returns each tensor's file."""
    done = 0
    for ids, values in weights.blocks():
        row = done if weights.spec.is_table else int(ids[0])
        for key, (path, offset) in places.items():
            block = ids if key == "ids" else values
            with path.open("r+b") as file:
                file.seek(offset + row * (block.nbytes // len(block)))
                file.write(tensors.raw(block).data)
        done += len(ids)
    return {key: path for key, (path, _) in places.items()}


def _safetensors(weights: Weights, stem: Path) -> tuple[int, dict[str, Path]]:
    rows, path = weights.count(), stem.with_suffix(".safetensors")
    offset = path.write_bytes(tensors.header(_layout(weights, rows), {"name": weights.spec.name}))
    places = {"weights": (path, offset)}
    if weights.spec.is_table:
        places = {"ids": (path, offset), "weights": (path, offset + rows * _IDS.itemsize)}
    return rows, _fill(weights, places)


def _npy(weights: Weights, stem: Path) -> tuple[int, dict[str, Path]]:
    rows, places = weights.count(), {}
    for key, (dtype, shape) in _layout(weights, rows).items():
        header, path = io.BytesIO(), stem.with_suffix(f".{key}.npy")
        fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        places[key] = path, path.write_bytes(header.getvalue())
    return rows, _fill(weights, places)


def _parquet(weights: Weights, stem: Path) -> tuple[int, dict[str, Path]]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InvalidError("Parquet needs pyarrow: pip install 'shardwell[train]'") from None
    rows, path, width = 0, stem.with_suffix(".parquet"), weights.spec.width
    schema = pa.schema([("id", pa.int64()), ("weights", pa.list_(pa.float32(), width))])
    # Trained floats neither repeat nor compress.
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none") as writer:
        for ids, values in weights.blocks():
            lists = pa.FixedSizeListArray.from_arrays(values.reshape(-1), width)
            writer.write_table(pa.table([ids, lists], schema=schema))
            rows += len(ids)
    return rows, dict.fromkeys(_layout(weights, rows), path)


# Each returns the number of rows that it wrote, and the file that holds each tensor.
_WRITERS: dict[str, Callable[[Weights, Path], tuple[int, dict[str, Path]]]] = {
    "safetensors": _safetensors,
    "npy": _npy,
    "parquet": _parquet,
}
