"""What `train` and `predict` share, mainly the flags that say how files are read."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from ps.errors import Error


def _option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Files", show_default=False)


Label = Annotated[list[str] | None, _option("Columns to predict; by default `label`.", "A,B")]
Weight = Annotated[str | None, _option("How much each row counts.", "COLUMN")]
Gauc = Annotated[str | None, _option("Also measure AUC within groups, such as users.", "COLUMN")]
Numeric = Annotated[list[str] | None, _option("Columns that are numbers, not ids.", "A,B")]
Multi = Annotated[list[str] | None, _option("Columns split at --multi-separator too.", "A,B")]
MultiSeparator = Annotated[str, _option("For --multi columns; by default a comma.", "CHAR")]
Ignore = Annotated[list[str] | None, _option("Columns to leave out.", "A,B")]
Columns = Annotated[list[str] | None, _option("The names, for files with no header.", "A,B")]
Format = Annotated[str | None, _option("csv, tsv, criteo, parquet, libsvm or libfm.", "NAME")]
Delimiter = Annotated[str | None, _option("Between cells, or `tab` or `space`.", "CHAR")]
Encoding = Annotated[str | None, _option("Such as utf-8, utf-16 or cp1252.", "NAME")]
Decimal = Annotated[str | None, _option("The decimal mark: a point or a comma.", "CHAR")]
Quotes = Annotated[bool, _option('Whether " encloses a value, as it does by default.', "")]


def names(given: list[str] | None) -> tuple[str, ...]:
    """Returns the column names of a flag that may be repeated, each time with several."""
    return tuple(name.strip() for each in given or () for name in each.split(","))


def labels(given: list[str] | None) -> str:
    """Returns the `label` of `ReadOptions`, which decides whether a comma is part of a name."""
    return ",".join(dict.fromkeys(given or ["label"]))


def require_extra() -> None:
    """Raises unless the packages of the `train` extra are installed."""
    for module in ("torch", "pyarrow", "sklearn", "matplotlib", "tensorboard", "ftfy"):
        if find_spec(module) is None:
            raise Error(f"this command needs {module}: pip install 'shardwell[train]'")


@contextmanager
def unwind_on_signals() -> Iterator[None]:
    """Makes SIGTERM and a closed terminal unwind the stack and clean up, as Ctrl-C does."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
