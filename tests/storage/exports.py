"""Reads an export as a stranger would, with no import of ours."""

import json
from pathlib import Path

import numpy as np

FORMATS = ["safetensors", "npy", "parquet"]
_STORED = {"float32": np.float32, "bfloat16": np.uint16, "int8": np.int8}


def read_export(folder):
    """A table becomes {id: row}, and a parameter nested lists."""
    assert "base" not in _index(folder)
    return {name: values for name, _, values, _ in _parameters(folder)}


def apply_delta(model, folder):
    """Returns what `read_export` has given, after the changes in a delta."""
    model = {
        name: values for name, values in model.items() if name not in _index(folder)["dropped"]
    }
    for name, about, values, deleted in _parameters(folder):
        if not about["whole"]:
            values = {i: row for i, row in model[name].items() if i not in deleted} | values
        model[name] = values
    return model


def _index(folder):
    index = json.loads(Path(folder, "index.json").read_text())
    plain = "base" not in index and not any("dtype" in one for one in index["parameters"].values())
    assert index["format"] == "shardwell export" and index["version"] == (1 if plain else 2)
    return index


def _parameters(folder):
    index = _index(folder)
    for name, about in index["parameters"].items():
        files = {key: Path(folder, file) for key, file in about["files"].items()}
        arrays, dtype = _read(index["file_format"], files, about["shape"]), about.get("dtype")
        weights = arrays["weights"]
        assert (
            weights.dtype == _STORED[dtype or "float32"] and list(weights.shape) == about["shape"]
        )
        if dtype == "int8":
            weights = weights * arrays["scales"][:, None]
        elif dtype == "bfloat16":
            weights = (weights.astype(np.uint32) << 16).view(np.float32)
        values = weights.tolist()
        if about["kind"] == "table":
            values = dict(sorted(zip(arrays["ids"].tolist(), values, strict=True)))
            assert len(values) == about["shape"][0]
        yield name, about, values, {*arrays["deleted"].tolist()} if "deleted" in files else set()


def _read(file_format, files, shape):
    if file_format == "npy":
        return {key: np.load(file) for key, file in files.items()}
    if file_format == "safetensors":
        import torch
        from safetensors.torch import load_file

        found = load_file(files["weights"]).items()
        return {
            k: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).numpy() for k, t in found
        }
    from pyarrow.parquet import read_table

    table = read_table(files["weights"]).sort_by("id")
    values = table["weights"].combine_chunks().flatten().to_numpy()
    arrays = {"ids": table["id"].to_numpy(), "weights": values.reshape(shape)}
    if "scales" in files:
        arrays["scales"] = table["scale"].to_numpy()
    if "deleted" in files:
        arrays["deleted"] = read_table(files["deleted"])["id"].to_numpy()
    return arrays
