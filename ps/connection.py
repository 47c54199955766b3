"""Connects a worker to a cluster, with settings from its arguments and the environment."""

import os
import secrets
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ps import limits
from ps.client.client import Client
from ps.client.session import ClientOptions, Session
from ps.errors import AuthError, InvalidError
from ps.kernels.wire import ENCODINGS
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.namespaces import as_namespace
from ps.protocol.warmup import MODES
from ps.slices import as_choice, as_integer, as_seconds
from ps.tls import Tls
from ps.transport.addresses import join_address, split_address
from ps.transport.network import Network
from ps.transport.security.tokens import find_token


def connect(
    address: str | Sequence[str] | None = None,
    *,
    mode: str | None = None,
    rank: int | None = None,
    workers: int | None = None,
    max_staleness: int | None = None,
    transport: str = "auto",
    token: str | None = None,
    timeout: float = 60.0,
    wire: str = "float32",
    tls: Tls | None = None,
    namespace: str | None = None,
) -> Client:
    """Connect to the cluster at `address` (default: `SHARDWELL_ADDRESS`), or to a model server.

    address: several model servers may be given, as a list or with commas between them. The client
        keeps to the first that answers, and turns to the next when that one fails.
    mode: "async" applies each push as it comes. "warmup" does too, but lets the workers in
        gradually while the model is young, when stale gradients do most harm. "sync" averages one
        push from every worker into a single update.
        Default: `SHARDWELL_MODE`, else "async".
    rank, workers: this worker's place in its group. Default: `RANK` and `WORLD_SIZE`.
    max_staleness: unless in sync mode, a push returns only once this worker is at most so many
        pushes ahead of the slowest. Default: `SHARDWELL_MAX_STALENESS`, else no bound.
    transport: "grpc", "tcp" or "shm"; "auto" takes the fastest that reaches each shard.
    token: default: `SHARDWELL_TOKEN`, else the one that this user's launcher left on this host.
    timeout: the seconds that a call may go without progress, waiting for other workers included.
    wire: "bfloat16" or "float16" halves the bytes of gradients and pulled rows, by rounding them.
    tls: default: from the `SHARDWELL_TLS_*` variables.
    namespace: each has its own names, group of workers and checkpoints, so that jobs can share a
        cluster. It is no barrier between users. Default: `SHARDWELL_NAMESPACE`, else "default".
    """
    addresses = _addresses(address)
    options = _options(mode, rank, workers, max_staleness, timeout, wire)
    options = replace(options, namespace=given_namespace(namespace) or "")
    tls = tls or Tls.from_environment()
    session = open_session(addresses, options, find_token_of(addresses, token), tls, transport)
    if session.membership:
        beats = session.membership.keep_beating
        threading.Thread(target=beats, name="shardwell-heartbeat", daemon=True).start()
    return Client(session)


def open_session(
    addresses: Sequence[str],
    options: ClientOptions,
    token: str | None,
    tls: Tls | None,
    transport: str = "auto",
    clock: Clock = SYSTEM_CLOCK,
) -> Session:
    address, network = ",".join(addresses), Network(token, transport=transport, tls=tls)
    try:
        session = Session(address, secrets.token_hex(8), options, network, clock)
    except AuthError as error:
        if token:
            raise
        raise AuthError(
            f"found no token for {address}: pass token=, or set SHARDWELL_TOKEN ({error})"
        ) from None
    network.quick_replies = session.directory.serving  # Shards need the cores that this would take.
    return session


def find_token_of(addresses: Sequence[str], token: str | None) -> str | None:
    """Returns the given token, or else the environment's, or else the one left on this host."""
    if token is not None:
        return token
    if token := os.environ.get("SHARDWELL_TOKEN", "").strip():
        return token
    if len(found := {find_token(address) for address in addresses} - {None}) > 1:
        raise InvalidError("these servers have different tokens; start them all with the same one")
    return found.pop() if found else None


def given_namespace(namespace: str | None) -> str | None:
    """Checks the given namespace, or else the environment's. Returns None if there is neither."""
    if namespace is None:
        namespace = os.environ.get("SHARDWELL_NAMESPACE", "").strip() or None
    return None if namespace is None else as_namespace(namespace)


def _addresses(given: object) -> list[str]:
    if given is None or (isinstance(given, str) and not given):
        given = os.environ.get("SHARDWELL_ADDRESS") or []
    listed: Any = given.split(",") if isinstance(given, str) else given
    if not (listed := list(listed) if isinstance(listed, Iterable) else [listed]):
        raise InvalidError("no address: pass cluster.address, or set SHARDWELL_ADDRESS")
    return list(dict.fromkeys(join_address(*split_address(address)) for address in listed))


def _options(
    mode: str | None,
    rank: int | None,
    workers: int | None,
    max_staleness: int | None,
    timeout: float,
    wire: str,
) -> ClientOptions:
    """Checks the arguments of `connect`, and takes missing ones from the environment."""
    if mode is None:
        mode = os.environ.get("SHARDWELL_MODE") or "async"
    as_choice(mode, "mode", MODES)
    if mode == "sync" and max_staleness is not None:
        raise InvalidError('max_staleness is for mode="async"; synchronous workers are never stale')
    if mode != "sync" and max_staleness is None:
        max_staleness = _from_environment("SHARDWELL_MAX_STALENESS")
    if max_staleness is not None:
        max_staleness = as_integer(max_staleness, "max_staleness", 0, 2**32 - 1)
    grouped = mode == "sync" or max_staleness is not None
    rank = _from_environment("RANK") if rank is None else rank
    workers = _from_environment("WORLD_SIZE") if workers is None else workers
    if grouped and (workers is None or (rank is None and workers != 1)):
        raise InvalidError(
            "a worker of a synchronous or bounded-staleness group needs rank= and workers=, "
            "or RANK and WORLD_SIZE"
        )
    if mode == "warmup" and workers is None:
        raise InvalidError('mode="warmup" needs workers=, or WORLD_SIZE')
    most = limits.WORKERS if grouped or mode == "warmup" else 2**31
    rank = as_integer(0 if rank is None else rank, "rank", 0, most - 1)
    workers = as_integer(rank + 1 if workers is None else workers, "workers", 1, most)
    if rank >= workers:
        raise InvalidError(f"rank must be below workers, but they are {rank} and {workers}")
    return ClientOptions(
        mode=mode,
        rank=rank,
        workers=workers,
        max_staleness=max_staleness,
        timeout=as_seconds(timeout, "timeout"),
        wire=as_choice(wire, "wire", ENCODINGS),
    )


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InvalidError(f"{name} must be an integer, not {text!r}") from None
