"""The `shardwell` command. Each command imports what is slow to load only when it runs."""

import os
import sys

import typer

from ps.cli import (
    catalog,
    checkpoint,
    export,
    ids,
    operate,
    predict,
    rows,
    run,
    serve,
    status,
    train,
)
from ps.cli.common import printable
from ps.errors import Error, InvalidError

app = typer.Typer(
    help="A parameter server for embedding-heavy recommender models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, the token among them.
)
app.command()(train.train)
app.command()(predict.predict)
app.command()(export.export)
app.command()(serve.serve)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(operate.up)
app.command()(status.status)
app.command()(operate.scale)
app.command()(operate.drain)
app.command()(operate.down)
app.command()(rows.scan)
app.command(context_settings=ids.NEGATIVE_IDS)(rows.contains)
app.command(context_settings=ids.NEGATIVE_IDS)(rows.delete)
app.command()(rows.erase)
app.command()(catalog.alter)
app.command()(catalog.drop)
app.command()(catalog.restore)
app.add_typer(checkpoint.app, name="checkpoint")


def main() -> None:
    """Runs a command. It exits with 2 for bad input, 1 for our other errors and 130 on Ctrl-C."""
    # Run from within a worker, a command must not join that worker's group.
    os.environ.pop("SHARDWELL_MAX_STALENESS", None)
    try:
        app(prog_name="shardwell")
    except Error as error:
        print(f"shardwell: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidError) else 1)
