"""Reads an export as a stranger would, with no import of ours."""

import json
from pathlib import Path

import numpy as np

FORMATS = ["safetensors", "npy", "parquet"]


def read_export(folder):
    """A table becomes {id: row}, and a parameter nested lists."""
    index = json.loads(Path(folder, "index.json").read_text())
    assert (index["format"], index["version"]) == ("shardwell export", 1)
    result = {}
    for name, about in index["parameters"].items():
        files = {key: Path(folder, file) for key, file in about["files"].items()}
        arrays = _read(index["file_format"], files, about["shape"])
        assert arrays["weights"].dtype == np.float32
        assert list(arrays["weights"].shape) == about["shape"]
        result[name] = arrays["weights"].tolist()
        if about["kind"] == "table":
            result[name] = dict(sorted(zip(arrays["ids"].tolist(), result[name], strict=True)))
            assert len(result[name]) == about["shape"][0]
    return result


def _read(file_format, files, shape):
    if file_format == "npy":
        return {key: np.load(file) for key, file in files.items()}
    if file_format == "safetensors":
        from safetensors.numpy import load_file

        return load_file(files["weights"])
    from pyarrow.parquet import read_table

    table = read_table(files["weights"]).sort_by("id")
    values = table["weights"].combine_chunks().flatten().to_numpy()
    return {"ids": table["id"].to_numpy(), "weights": values.reshape(shape)}
