"""Options and output that the commands share.

A command lets `ps.Error` escape: `ps.cli.main` turns it into one line and an exit code.
"""

import csv
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ps
from ps.cluster import up_files
from ps.errors import InvalidError

if TYPE_CHECKING:
    from ps import Client

Address = Annotated[
    str | None,
    typer.Option("--address", help="The cluster's HOST:PORT; by default SHARDWELL_ADDRESS."),
]
StateDir = Annotated[
    Path | None,
    typer.Option("--state-dir", help="The folder given to `shardwell up`, in place of --address."),
]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", help="The namespace; by default SHARDWELL_NAMESPACE, or default."),
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--names", help="Only these tables and parameters; may be repeated.", metavar="A,B"
    ),
]
Timeout = Annotated[float, typer.Option("--timeout", help="Seconds to wait for an answer.")]
Json = Annotated[
    bool, typer.Option("--json", help="Make the last line of standard output one JSON object.")
]

QUERY_TIMEOUT = 15.0  # A query that a healthy cluster answers at once gets this many seconds.


def connect(
    address: str | None, state_dir: Path | None, namespace: str | None, *, timeout: float = 60.0
) -> "Client":
    """Returns a client of the cluster that the options name. It joins no group of workers."""
    if address is not None and state_dir is not None:
        raise InvalidError("give --address or --state-dir, not both")
    if state_dir is None:
        if not (address or os.environ.get("SHARDWELL_ADDRESS")):
            raise InvalidError("name the cluster with --address, --state-dir or SHARDWELL_ADDRESS")
        return ps.connect(address, mode="async", timeout=timeout, namespace=namespace)
    found = up_files.read(state_dir)
    token = up_files.token(state_dir)
    return ps.connect(
        found.address,
        mode="async",
        token=token,
        tls=found.tls,
        timeout=timeout,
        namespace=namespace,
    )


def split_names(given: list[str] | None) -> list[str] | None:
    """Returns the names of `--names`. As in CSV, one that has a comma goes in double quotes."""
    if given is None:
        return None
    try:
        return [name for text in given for name in next(csv.reader([text], skipinitialspace=True))]
    except csv.Error:
        raise InvalidError("--names takes names with commas between them, on one line") from None


def exit_on_signal(code: int) -> Callable[..., None]:
    """Returns a signal handler that raises `SystemExit`, so that the command cleans up."""
    return lambda *_: sys.exit(code)


def notify(message: str) -> None:
    print(f"shardwell: {printable(message)}", file=sys.stderr, flush=True)


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data), flush=True)


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(facts)
    else:
        for name, value in facts.items():
            print(f"{name:16} {printable(value)}", flush=True)


def printable(text: object) -> str:
    """Returns the text with everything that a terminal would act on written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
