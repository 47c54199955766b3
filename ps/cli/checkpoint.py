"""The `shardwell checkpoint` commands: `save`, `list`, `inspect` and `verify`."""

import sys
from collections import Counter
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from ps.cli.common import (
    Address,
    Json,
    Names,
    Namespace,
    StateDir,
    Timeout,
    connect,
    print_json,
    printable,
    split_names,
)
from ps.errors import NotFoundError, StorageError
from ps.protocol.namespaces import DEFAULT

if TYPE_CHECKING:
    from ps.storage.checkpoint.manifest import Checkpoint

_SHOWN_IDS = 5

app = typer.Typer(help="Save, list, inspect and verify checkpoints.", no_args_is_help=True)

Location = Annotated[
    str,
    typer.Argument(help="A checkpoint's folder or URL, or the --out folder of `shardwell train`."),
]


@app.command()
def save(
    path: Annotated[str, typer.Argument(help="A folder that all nodes share, or an fsspec URL.")],
    base: Annotated[
        str | None, typer.Option(help="An earlier checkpoint: write only what changed since.")
    ] = None,
    names: Names = None,
    address: Address = None,
    state_dir: StateDir = None,
    namespace: Namespace = None,
    timeout: Timeout = 60.0,
    as_json: Json = False,
) -> None:
    """Save one namespace of a running cluster."""
    with connect(address, state_dir, namespace, timeout=timeout) as client:
        saved = client.save(path, base=base, names=split_names(names))
    if as_json:
        print_json(saved)
    else:
        print(f"Saved {printable(saved['path'])}: {decimal(saved['bytes'])}")


@app.command("list")
def list_(
    path: Annotated[str, typer.Argument(help="A folder or URL that holds checkpoints.")],
    as_json: Json = False,
) -> None:
    """List the checkpoints in a folder and in its namespace-NAME folders, oldest first."""
    from ps.storage.checkpoint.manifest import list_checkpoints
    from ps.storage.fs.opener import open_folder
    from ps.storage.fs.paths import NAMESPACE_FOLDER, join, relative

    folder = open_folder(path)
    if not (folder.names() or folder.exists(".")):
        raise NotFoundError(f"there is no folder {folder.path}; give one that holds checkpoints")
    errors: list[StorageError] = []
    found = []
    inner = [join(folder.path, n) for n in folder.names() if n.startswith(NAMESPACE_FOLDER)]
    checkpoints = {
        one.path: one
        for place in (path, *inner)
        for one in list_checkpoints(place, on_damage=errors.append)
    }
    for checkpoint in sorted(checkpoints.values(), key=lambda one: one.manifest.created):
        try:
            found.append(_summary(checkpoint.chain[-1]))
        except StorageError as error:
            errors.append(error)
    # A damaged base is met once for each checkpoint that builds on it.
    reasons = list(dict.fromkeys(map(str, errors)))
    for reason in reasons:
        print(f"shardwell: {printable(reason)}", file=sys.stderr)
    if as_json:
        print_json({"checkpoints": found, "unreadable": reasons})
    elif not found:
        print(f"No checkpoints in {printable(folder.path)}")
    else:
        namespace = ["namespace"] * any(one["namespace"] != DEFAULT for one in found)
        rows = [
            [
                relative(one["path"], folder.path),
                *(one[key] for key in namespace),
                one["created"],
                f"{one['step']:,}",
                decimal(one["bytes"]),
                relative(one["base"], folder.path) if one["base"] else "",
            ]
            for one in found
        ]
        _print_table(["checkpoint", *namespace, "created", "step", "size", "base"], rows)


@app.command()
def inspect(path: Location, as_json: Json = False) -> None:
    """Show what a checkpoint holds, from its manifest alone."""
    from ps.storage.checkpoint.weights import find_checkpoint

    checkpoint = find_checkpoint(path)
    summary, parameters = _summary(checkpoint), _parameters(checkpoint)
    chain = [link.path for link in checkpoint.chain]
    if as_json:
        print_json({**summary, "chain": chain, "parameters": parameters})
        return
    print(printable(checkpoint.path))
    print(f"Saved {summary['created']} by {summary['shards']} shards: {decimal(summary['bytes'])}")
    if summary["namespace"] != DEFAULT:
        print(f"From the namespace {printable(summary['namespace'])}")
    if summary["base"]:
        tables = {n: one for n, one in parameters.items() if one["spec"]["kind"] == "table"}
        whole = ", ".join(name for name, one in tables.items() if one["whole"])
        rest = f", but all the rows of {whole}" if whole else ""
        print(printable(f"Holds only the changes since {summary['base']}{rest}"))
    rows = [
        [
            name,
            one["spec"]["kind"],
            one["spec"]["shape"],
            one["optimizer"] or "frozen",
            f"{one['step']:,}",
            f"{one['rows']:,}" + (f", {one['deleted']:,} deleted" if one["deleted"] else ""),
            decimal(one["bytes"]),
        ]
        for name, one in parameters.items()
    ]
    _print_table(["name", "kind", "shape", "optimizer", "step", "rows", "size"], rows)


@app.command()
def verify(path: Location, as_json: Json = False) -> None:
    """Check every file of a checkpoint and of its bases, and report rows with NaN or infinity."""
    from ps.storage.checkpoint.nonfinite import find_nonfinite
    from ps.storage.checkpoint.weights import find_checkpoint

    checkpoint = find_checkpoint(path)
    found = find_nonfinite(checkpoint)
    sizes = [entry.bytes for link in checkpoint.chain for entry in link.manifest.chunks]
    if as_json:
        nonfinite = {
            name: {"rows": len(ids), "columns": columns, "first_ids": ids[:_SHOWN_IDS].tolist()}
            for name, (ids, columns) in found.items()
        }
        whole = {"path": checkpoint.path, "ok": True, "chunks": len(sizes), "bytes": sum(sizes)}
        print_json({**whole, "nonfinite": nonfinite})
        return
    print(f"{printable(checkpoint.path)} is whole: {len(sizes)} chunks, {decimal(sum(sizes))}")
    if found:
        print("But these rows hold NaN or infinity, so their training has diverged:")
        rows = [
            [
                name,
                f"{len(ids):,}",
                ", ".join(f"{column} ({count:,})" for column, count in columns.items()),
                ", ".join(map(str, ids[:_SHOWN_IDS])),
            ]
            for name, (ids, columns) in found.items()
        ]
        _print_table(["name", "rows", "columns", "first ids"], rows)


def _summary(checkpoint: "Checkpoint") -> dict[str, Any]:
    manifest = checkpoint.manifest
    return {
        "path": checkpoint.path,
        "id": manifest.id,
        "created": datetime.fromtimestamp(manifest.created, UTC).isoformat(timespec="seconds"),
        "base": manifest.base and manifest.base[0],
        "namespace": manifest.state.namespace or DEFAULT,
        "shards": manifest.state.shards,
        "step": max((one.step for one in manifest.state.parameters.values()), default=0),
        "bytes": sum(entry.bytes for entry in manifest.chunks),
    }


def _parameters(checkpoint: "Checkpoint") -> dict[str, dict[str, Any]]:
    from ps.storage.checkpoint.weights import Weights

    rows, sizes = Counter[tuple[str, str]](), Counter[str]()
    for entry in checkpoint.manifest.chunks:
        rows[entry.name, entry.kind] += entry.rows
        sizes[entry.name] += entry.bytes
    parameters = {}
    for name in checkpoint.manifest.state.parameters:
        weights = Weights.of(checkpoint, name)
        optimizer = weights.spec.optimizer
        parameters[name] = {
            "spec": weights.spec.declaration(),
            "optimizer": optimizer and type(optimizer).__name__,
            "step": weights.step,
            "rows": rows[name, "rows"] + rows[name, "range"],
            "deleted": rows[name, "deleted"],
            "bytes": sizes[name],
            "whole": not weights.spec.is_table or len(checkpoint.links_of(name)) == 1,
        }
    return parameters


def _print_table(titles: list[str], rows: list[list[Any]]) -> None:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
