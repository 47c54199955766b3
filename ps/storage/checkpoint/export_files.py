"""Writes the tensors of one table or parameter, a chunk at a time, in each format of an export."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.errors import InvalidError
from ps.kernels import wire
from ps.kernels.packing import quantize
from ps.storage import tensors
from ps.storage.checkpoint.weights import Weights

_IDS, _FLOATS, _HALVES = np.dtype("<i8"), np.dtype("<f4"), np.dtype("<u2")
_WEIGHTS = {"float32": _FLOATS, "bfloat16": tensors.BFLOAT16, "int8": np.dtype("i1")}

Files = dict[str, Path]  # The file that holds each tensor.
Block = dict[str, NDArray[Any]]  # Some consecutive rows of each tensor.


@dataclass(frozen=True)
class Exported:
    """What an export has of one name: "weights", and for a table "ids", "scales" and "deleted"."""

    weights: Weights
    dtype: str

    @cached_property
    def deleted(self) -> Ints | None:
        weights = self.weights
        wanted = weights.delta and weights.spec.is_table
        return weights.deleted(weights.checkpoint) if wanted else None

    def layout(self, rows: int) -> tensors.Layout:
        """Returns each tensor's type and shape. The widest types come first, for alignment."""
        spec = self.weights.spec
        if not spec.is_table:
            return {"weights": (_FLOATS, spec.shape)}
        deleted = {} if self.deleted is None else {"deleted": (_IDS, self.deleted.shape)}
        scales = {"scales": (_FLOATS, (rows,))} if self.dtype == "int8" else {}
        weights = _WEIGHTS[self.dtype], (rows, spec.width)
        return {"ids": (_IDS, (rows,)), **deleted, **scales, "weights": weights}

    def blocks(self) -> Iterator[Block]:
        """Yields the rows. A parameter's "ids" are its row numbers."""
        for ids, values in self.weights.blocks():
            block: Block = {"ids": ids, "weights": values}
            if self.dtype == "int8":
                block["weights"], block["scales"] = quantize(values)
            elif self.dtype == "bfloat16":
                halves = wire.encode(values.reshape(-1), wire.BFLOAT16).view(_HALVES)
                block["weights"] = halves.reshape(values.shape)
            yield block


def _fill(exported: Exported, places: dict[str, tuple[Path, int]]) -> Files:
    """Writes each tensor at its offset in its file, whose header is in place."""

    def write(key: str, row: int, values: NDArray[Any]) -> None:
        if key in places and len(values):
            path, offset = places[key]
            with path.open("r+b") as file:
                file.seek(offset + row * (values.nbytes // len(values)))
                file.write(tensors.raw(values).data)

    done = 0
    for block in exported.blocks():
        for key, values in block.items():
            write(key, done if exported.weights.spec.is_table else int(block["ids"][0]), values)
        done += len(block["ids"])
    if exported.deleted is not None:
        write("deleted", 0, exported.deleted)
    return {key: path for key, (path, _) in places.items()}


def _safetensors(exported: Exported, stem: Path) -> tuple[int, Files]:
    rows, path, places = exported.weights.count(), stem.with_suffix(".safetensors"), {}
    layout = exported.layout(rows)
    offset = path.write_bytes(tensors.header(layout, {"name": exported.weights.spec.name}))
    for key, (dtype, shape) in layout.items():
        places[key] = path, offset
        offset += dtype.itemsize * int(np.prod(shape))
    return rows, _fill(exported, places)


def _npy(exported: Exported, stem: Path) -> tuple[int, Files]:
    rows, places = exported.weights.count(), {}
    for key, (dtype, shape) in exported.layout(rows).items():
        header, path = io.BytesIO(), stem.with_suffix(f".{key}.npy")
        fields = {"descr": _plain(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        places[key] = path, path.write_bytes(header.getvalue())
    return rows, _fill(exported, places)


def _parquet(exported: Exported, stem: Path) -> tuple[int, Files]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InvalidError("Parquet needs pyarrow: pip install 'shardwell[train]'") from None
    rows, path, layout = 0, stem.with_suffix(".parquet"), exported.layout(0)
    width, kind = exported.weights.spec.width, pa.from_numpy_dtype(_plain(layout["weights"][0]))
    scale = [("scale", pa.float32())] if "scales" in layout else []
    schema = pa.schema([("id", pa.int64()), ("weights", pa.list_(kind, width)), *scale])
    options: dict[str, Any] = {"use_dictionary": False, "compression": "none"}
    # Trained floats neither repeat nor compress, but Parquet widens small integers to 32 bits.
    if exported.dtype != "float32":
        options = {"use_dictionary": ["weights.list.element"], "compression": "zstd"}
    with pq.ParquetWriter(path, schema, **options) as writer:
        for block in exported.blocks():
            lists = pa.FixedSizeListArray.from_arrays(block["weights"].reshape(-1), width)
            scales = [block["scales"]] if scale else []
            writer.write_table(pa.table([block["ids"], lists, *scales], schema=schema))
            rows += len(lists)
    files = dict.fromkeys(layout, path)
    if exported.deleted is not None:
        files["deleted"] = stem.with_suffix(".deleted.parquet")
        pq.write_table(pa.table({"id": exported.deleted}), files["deleted"])
    return rows, files


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A format that has no bfloat16 gets its bits."""
    return _HALVES if dtype == tensors.BFLOAT16 else dtype


# Each returns the number of rows that it wrote, and their files.
WRITERS: dict[str, Callable[[Exported, Path], tuple[int, Files]]] = {
    "safetensors": _safetensors,
    "npy": _npy,
    "parquet": _parquet,
}
