"""Exports weights, one chunk at a time, in formats that need no Shardwell to read."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ps.errors import InvalidError
from ps.kernels.packing import DTYPES
from ps.slices import as_choice
from ps.storage.checkpoint.export_files import WRITERS, Exported, Files
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.weights import Weights
from ps.storage.fs.failures import reporting
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import absolute, is_url

INDEX = "index.json"


def export(
    checkpoint: Checkpoint,
    out: str,
    file_format: str,
    names: Sequence[str] = (),
    source: str = "weights",
    dtype: str = "float32",
    delta: bool = False,
) -> dict[str, Any]:
    """Fills the new or empty folder `out`, and returns the index, which is written last.

    `dtype` is that of the tables' rows. With `delta`, it has only what an increment has changed.
    """
    write = WRITERS[as_choice(file_format, "the format", tuple(WRITERS))]
    as_choice(dtype, "dtype", DTYPES)
    base = _describe_base(checkpoint, source) if delta else {}
    names = list(dict.fromkeys(names or checkpoint.manifest.state.parameters))
    every = (replace(Weights.of(checkpoint, name, source), delta=delta) for name in names)
    chosen = [Exported(one, dtype if one.spec.is_table else "float32") for one in every]
    target = _target(out)
    index: dict[str, Any] = {
        "format": "shardwell export",
        # A reader of version 1 must not take a delta for a whole model, nor int8 for weights.
        "version": 2 if delta or dtype != "float32" else 1,
        "file_format": file_format,
        "checkpoint": checkpoint.manifest.id,
        **base,
        "source": source,
        "parameters": {},
    }
    stems, existed = _stems(names), target.exists()
    try:
        with reporting("create", str(target)):
            target.mkdir(parents=True, exist_ok=True)
        for name, stem, exported in zip(names, stems, chosen, strict=True):
            with reporting("write", f"{target / stem}.{file_format}"):
                rows, files = write(exported, target / stem)
            index["parameters"][name] = _describe(exported, rows, files)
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


def _describe(exported: Exported, rows: int, files: Files) -> dict[str, Any]:
    """Returns a parameter's entry in the index."""
    weights = exported.weights
    spec = weights.spec.to_json()
    entry = {
        "kind": spec["kind"],
        "shape": list(exported.layout(rows)["weights"][1]),
        "step": weights.step,
        "files": {key: path.name for key, path in files.items()},
        **({"init": spec["init"]} if weights.spec.is_table else {}),
    }
    if exported.dtype != "float32":
        entry["dtype"] = exported.dtype
    if weights.delta:
        links = weights.checkpoint.links_of(weights.spec.name)
        entry["whole"] = not (weights.spec.is_table and links[1:])
    return entry


def _describe_base(checkpoint: Checkpoint, source: str) -> dict[str, Any]:
    """Returns what the index of a delta says of the model that it applies to."""
    if not checkpoint.manifest.base:
        raise InvalidError(
            f"{checkpoint.path} is no increment, so export it whole. Even a save with base= is a "
            "full one after an erase, or once every name has been restored"
        )
    if source != "weights":
        raise InvalidError(f"a delta has only weights, because every row's {source} keeps changing")
    base, own = checkpoint.chain[-2].manifest, checkpoint.manifest.state
    absent = [name for name in base.state.parameters if name not in own.parameters]
    return {"base": base.id, "dropped": [] if own.partial else absent}
