"""The `shardwell export` command."""

from enum import StrEnum
from typing import Annotated

import typer

from ps.cli.checkpoint import Location
from ps.cli.common import Json, print_json, printable


class ExportFormat(StrEnum):
    """The choices of `--format`."""

    safetensors = "safetensors"
    npy = "npy"
    parquet = "parquet"


class WeightsKind(StrEnum):
    """The choices of `--source`: the weights themselves, or one of their moving averages."""

    weights = "weights"
    ema = "ema"
    teacher = "teacher"


class Dtype(StrEnum):
    """The choices of `--dtype`."""

    float32 = "float32"
    bfloat16 = "bfloat16"
    int8 = "int8"


Source = Annotated[WeightsKind, typer.Option(help="The weights, or one of their moving averages.")]
RowType = Annotated[Dtype, typer.Option(help="The type of the tables' rows; int8 is row-wise.")]


def export(
    checkpoint: Location,
    out: Annotated[str, typer.Argument(help="A new or empty folder.")],
    file_format: Annotated[
        ExportFormat, typer.Option("--format", help="The kind of files to write.")
    ] = ExportFormat.safetensors,
    names: Annotated[
        list[str] | None,
        typer.Option("--name", help="Export only this table or parameter; may be repeated."),
    ] = None,
    source: Source = WeightsKind.weights,
    dtype: RowType = Dtype.float32,
    delta: Annotated[
        bool, typer.Option("--delta", help="Of an increment, only its changes and deleted ids.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint's weights as files that load without Shardwell."""
    from ps.storage.checkpoint import export as files
    from ps.storage.checkpoint.weights import find_checkpoint

    found = find_checkpoint(checkpoint)
    index = files.export(
        found, out, file_format.value, names or (), source.value, dtype.value, delta
    )
    if as_json:
        print_json({"out": out, **index})
        return
    for name, parameter in index["parameters"].items():
        written = ", ".join(dict.fromkeys(parameter["files"].values()))
        print(f"{printable(name)} {parameter['shape']}: {written}")
    print(f"Exported to {printable(out)}; {files.INDEX} there lists the files.")
