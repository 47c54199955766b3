"""The `shardwell serve` command."""

import logging
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

import ps
from ps.cli import common
from ps.cli.export import Dtype, RowType, Source, WeightsKind
from ps.cluster import up_files
from ps.errors import InvalidError
from ps.transport.security.tokens import token_in

_WAKE_SECONDS = 0.5  # A signal that reaches another thread is handled only when this one wakes.


class _Notices(logging.Handler):
    """Shows the server's log lines as the command's own messages."""

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            common.notify(line)


def serve(
    path: Annotated[
        str | None, typer.Argument(help="A checkpoint, or a folder in which new ones arrive.")
    ] = None,
    follow: Annotated[
        str | None, typer.Option(help="Follow the cluster at this HOST:PORT.")
    ] = None,
    state_dir: Annotated[
        Path | None, typer.Option(help="Follow the cluster that `shardwell up` started there.")
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(help="The token for the cluster and for clients; by default SHARDWELL_TOKEN."),
    ] = None,
    client_token_file: Annotated[
        Path | None, typer.Option(help="Another token for clients, in place of that one.")
    ] = None,
    names: common.Names = None,
    namespace: common.Namespace = None,
    dtype: RowType = Dtype.float32,
    mmap: Annotated[
        bool, typer.Option("--mmap", help="Read only the rows that are asked for from the files.")
    ] = False,
    source: Source = WeightsKind.weights,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; by default a free one.")] = 0,
    advertise: Annotated[
        str | None, typer.Option(help="The HOST:PORT that clients reach, if that is a proxy's.")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(help="The port for Prometheus.")] = None,
    interval: Annotated[float, typer.Option(help="Seconds between looks for changes.")] = 0.5,
    as_json: common.Json = False,
) -> None:
    """Serve a model's weights to readers, until SIGTERM or Ctrl-C."""
    if [path, follow, state_dir].count(None) != 2:
        raise InvalidError("give one of a checkpoint's path, --follow and --state-dir")
    token, client_token, tls = _token(token_file), _token(client_token_file), None
    if state_dir is not None:
        found = up_files.read(state_dir)
        follow, tls = found.address, found.tls
        token = token or up_files.token(state_dir, up_files.READ_TOKEN)
    signal.signal(signal.SIGTERM, common.exit_on_signal(0))
    logger = logging.getLogger("ps.serving")
    logger.addHandler(_Notices())
    logger.setLevel(logging.INFO)
    with ps.serve(
        path,
        follow=follow,
        token=token,
        client_token=client_token,
        names=common.split_names(names),
        namespace=namespace,
        dtype=dtype.value,
        mmap=mmap,
        source=source.value,
        host=host,
        port=port,
        advertise=advertise,
        metrics_port=metrics_port,
        tls=tls,
        interval=interval,
    ) as server:
        facts = {"address": server.address, "metrics_address": server.metrics_address}
        common.print_facts(facts, as_json)
        while True:
            time.sleep(_WAKE_SECONDS)


def _token(file: Path | None) -> str | None:
    return None if file is None else token_in(file, f"the token file {file}")
