"""The `shardwell predict` command."""

from pathlib import Path
from typing import Annotated

import typer

from ps.cli import reading
from ps.cli.common import Json, print_json, printable


def predict(
    model: Annotated[Path, typer.Argument(help="The --out folder of `shardwell train`.")],
    files: Annotated[list[str], typer.Argument(help="Files, folders or globs to score.")],
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write; by default standard output.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="Columns to copy beside the score.", metavar="A,B")
    ] = None,
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Copy cells exactly: for programs, not for spreadsheets."),
    ] = False,
    model_name: Annotated[
        str | None,
        typer.Option("--model", help="Your own model's package.module:Class.", metavar="CLASS"),
    ] = None,
    label: reading.Label = None,
    weight: reading.Weight = None,
    gauc: reading.Gauc = None,
    columns: reading.Columns = None,
    format: reading.Format = None,
    delimiter: reading.Delimiter = None,
    encoding: reading.Encoding = None,
    decimal: reading.Decimal = None,
    quotes: reading.Quotes = True,
    json: Json = False,
) -> None:
    """Score files with a saved model. No cluster is needed."""
    reading.require_extra()
    from ps.train import predict as scoring
    from ps.train.data import ReadOptions
    from ps.train.display import Display

    options = ReadOptions(
        label=reading.labels(label),
        weight=weight,
        group=gauc,
        columns=reading.names(columns),
        format=format,
        delimiter=delimiter,
        encoding=encoding,
        decimal=decimal,
        quotes=quotes,
    )
    with reading.unwind_on_signals():
        result = scoring.predict(
            model,
            files,
            options,
            Display(printable),
            out=out,
            keep=reading.names(keep),
            raw=raw,
            model_name=model_name,
        )
    if json:
        print_json(result)
