"""`ps.serve`, and a model server's sockets and threads."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterable
from typing import Any, Self

from ps.client.arguments import as_names
from ps.client.session import ClientOptions
from ps.connection import find_token_of, given_namespace, open_session
from ps.errors import InvalidError, LaunchError
from ps.kernels.packing import DTYPES
from ps.node.exporter import Exporter
from ps.protocol.spec import SOURCES
from ps.protocol.transport import Endpoint
from ps.serving.follower import Follower
from ps.serving.metrics import exposition
from ps.serving.model import Model
from ps.serving.service import Service
from ps.serving.source import Source
from ps.serving.watcher import Watcher
from ps.slices import as_choice, as_flag, as_integer, as_seconds
from ps.storage.checkpoint.loaded import check_mappable
from ps.storage.fs.paths import as_path
from ps.tls import Tls, check_tls
from ps.transport.addresses import join_address, split_address
from ps.transport.security import tokens
from ps.transport.server import Server

_STOP_SECONDS = 2.0  # A source that is busy for longer is left to end by itself.
_FAULT_SECONDS = 1.0

_log = logging.getLogger(__name__)


class _Stopped(BaseException):
    """Ends whatever the source was waiting for."""


class _StoppableClock:
    """The system's clock, with pauses that `stop` cuts short."""

    monotonic = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self.stop = self._stopped.set

    def sleep(self, seconds: float, /) -> None:
        if self._stopped.wait(seconds):
            raise _Stopped


class ModelServer:
    """A running model server, from `ps.serve`. It ends at `close()`, or with this process."""

    def __init__(
        self, service: Service, token: str, metrics: str | None, parts: contextlib.ExitStack
    ) -> None:
        self._service, self._token, self._metrics, self._parts = service, token, metrics, parts
        self._owner_pid = os.getpid()
        atexit.register(self.close)

    @property
    def address(self) -> str:
        """The HOST:PORT to give to `ps.connect`."""
        return self._service.endpoint.address

    @property
    def token(self) -> str:
        """What clients must present. This user's processes on this machine find it themselves."""
        return self._token

    @property
    def metrics_address(self) -> str | None:
        """The HOST:PORT of the Prometheus metrics, if `metrics_port` was given."""
        return self._metrics

    def status(self) -> dict[str, Any]:
        """What its clients' `status` gives: its model, its lag and any error, as JSON data."""
        return self._service.status()

    def close(self) -> None:
        """Stops serving. It may be repeated."""
        if os.getpid() == self._owner_pid:  # A forked child must not withdraw the token.
            self._parts.close()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ModelServer(address={self.address!r})"


def serve(
    path: str | os.PathLike[str] | None = None,
    *,
    follow: str | None = None,
    token: str | None = None,
    client_token: str | None = None,
    names: Iterable[str] | None = None,
    namespace: str | None = None,
    dtype: str = "float32",
    mmap: bool = False,
    source: str = "weights",
    host: str = "127.0.0.1",
    port: int = 0,
    advertise: str | None = None,
    metrics_port: int | None = None,
    tls: Tls | None = None,
    interval: float = 0.5,
) -> ModelServer:
    """Serves a model's weights from threads of this process, and returns once it has them all.

    Args:
        path: A checkpoint, or a folder of them, of which the newest good one is served.
        follow: In place of `path`, the HOST:PORT of a cluster to follow as it trains.
        token: The cluster's token, for `follow`, and what clients present. By default it is found
            as `ps.connect` does, or else random. If it can write to the followed cluster, or is
            SHARDWELL_TOKEN, `server.token` is the read token that is derived from it.
        client_token: What clients present, if that is to be another.
        names: The tables and parameters to serve; by default all.
        namespace: The one to follow, or to take from a folder. By default SHARDWELL_NAMESPACE.
        dtype: "bfloat16" or "int8" keeps the tables' rows in less memory, by rounding them.
        mmap: Leave the rows in the checkpoint's files, and read those that are asked for.
        source: "ema" or "teacher" serves that average of a checkpoint as its weights.
        host: The address to listen on. "0.0.0.0" listens on all.
        port: The port to listen on. 0 picks a free one.
        advertise: The HOST:PORT at which clients reach it, behind a proxy or a forwarded port.
        metrics_port: The port on which to serve Prometheus metrics. 0 picks a free one.
        tls: Certificates, for its clients and for the cluster. By default from the environment.
        interval: Seconds between two looks for changes or for a newer checkpoint.
    """
    if (path is None) == (follow is None):
        raise InvalidError("give the path of a checkpoint, or follow= with a cluster's address")
    settings = _check_weights(follow is not None, dtype, mmap, source)
    _check_listening(host, port, metrics_port)
    interval = as_seconds(interval, "interval")
    chosen, namespace = None if names is None else as_names(names), given_namespace(namespace)
    advertise = advertise and join_address(*split_address(advertise))
    model, clock, tls = Model(), _StoppableClock(), check_tls(tls or Tls.from_environment())
    feed: Source
    if follow is None:
        location = _location(as_path(path), mmap)
        feed = Watcher(
            location, model, clock, namespace=namespace, names=chosen, interval=interval, **settings
        )
        # The environment's token may well be that of a cluster.
        may_write, token = token is None, find_token_of([], token)
        accepted = [tokens.new_token()] if token is None else _accepted(token, may_write)
    else:
        address = join_address(*split_address(follow))
        token, options = find_token_of([address], token), ClientOptions(namespace=namespace or "")
        session = open_session([address], options, token, tls, clock=clock)
        feed = Follower(session, model, clock, names=chosen, dtype=dtype, interval=interval)
        assert token  # Without one, the cluster would have refused.
        accepted = _accepted(token, not session.directory.read_only)
    service = Service(model, feed, clock, settings)
    with contextlib.ExitStack() as parts, contextlib.ExitStack() as until_started:
        until_started.callback(feed.close)
        if client_token is not None:
            if follow and client_token in accepted[1:]:
                raise InvalidError("client_token can write to the cluster; give clients another")
            accepted = [client_token]
        handlers = {tokens.check_token(each): service.handle for each in accepted}
        server = Server(handlers, host=host, port=port, tls=tls, direct=not advertise)
        parts.callback(server.close)
        server.set_healthy(False)
        service.endpoint = Endpoint(advertise) if advertise else server.endpoint
        metrics = None
        if metrics_port is not None:
            exporter = Exporter(
                lambda: exposition(service.status()), host, metrics_port, accepted, tls
            )
            parts.callback(exporter.close)
            metrics = exporter.address
        feed.start()
        server.set_healthy(True)
        for reached_at in {service.endpoint.address, _local(host, server.endpoint)}:
            with contextlib.suppress(LaunchError):  # A container may have nowhere to write.
                tokens.publish(reached_at, accepted[0])
                parts.callback(tokens.withdraw, reached_at)
        thread = threading.Thread(
            target=_keep_up, args=(feed, clock), name="shardwell-serving", daemon=True
        )
        thread.start()
        until_started.pop_all()
        parts.callback(thread.join, _STOP_SECONDS)
        parts.callback(clock.stop)
        return ModelServer(service, accepted[0], metrics, parts.pop_all())


def _accepted(token: str, may_write: bool) -> list[str]:
    """Returns the tokens that clients may show. The first is the one to hand out."""
    return [tokens.derive_read_token(tokens.check_token(token)), token] if may_write else [token]


def _keep_up(source: Source, clock: _StoppableClock) -> None:
    with contextlib.closing(source), contextlib.suppress(_Stopped):
        while True:
            try:
                pause = source.step()
            except Exception:
                _log.exception("the model could not be brought up to date; it will be tried again")
                pause = _FAULT_SECONDS
            clock.sleep(pause)


def _check_weights(follows: bool, dtype: str, mmap: bool, source: str) -> dict[str, Any]:
    as_choice(dtype, "dtype", DTYPES)
    as_choice(source, "source", SOURCES)
    if as_flag(mmap, "mmap") and follows:
        raise InvalidError("mmap=True is for checkpoints; a follower keeps its rows in memory")
    if mmap and dtype != "float32":
        raise InvalidError(f"mmap=True reads the files' float32 rows; leave out dtype={dtype!r}")
    if follows and source != "weights":
        raise InvalidError(
            f"every row's {source} changes with each step, so it cannot be followed; serve it from"
            " periodic checkpoints"
        )
    return {"dtype": dtype, "mmap": bool(mmap), "source": source}


def _check_listening(host: str, port: int, metrics_port: int | None) -> None:
    if not (isinstance(host, str) and host):
        raise InvalidError(f"host must be an address of this machine, not {host!r}")
    as_integer(port, "port", 0, 65535)
    if metrics_port is not None:
        as_integer(metrics_port, "metrics_port", 0, 65535)


def _location(path: str, mmap: bool) -> str:
    """Returns a path that outlasts a change of directory, with its symbolic links unresolved."""
    if mmap:
        check_mappable(path)
    return path if "://" in path else os.path.join(os.getcwd(), os.path.expanduser(path))


def _local(host: str, endpoint: Endpoint) -> str:
    """Returns the address at which this machine's own processes are likely to look for it."""
    everywhere = host.strip("[]") in ("0.0.0.0", "::")
    port = split_address(endpoint.address)[1]
    return join_address("127.0.0.1", port) if everywhere else endpoint.address
