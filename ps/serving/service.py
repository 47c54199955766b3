"""Answers a model server's requests, as the coordinator and the only shard of a cluster would."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, Bytes
from ps.errors import AuthError, LimitError, NotFoundError
from ps.layout import ALL_BUCKETS, BUCKETS
from ps.protocol.clock import Clock
from ps.protocol.messages import Answer, Retry, reply_to_failure
from ps.protocol.namespaces import DEFAULT
from ps.protocol.stats import Stats
from ps.protocol.transport import Allocate, Endpoint
from ps.protocol.v1.ps_pb2 import Reply, Request, View
from ps.protocol.view import ShardInfo, add_entries, add_shards
from ps.serving import reads
from ps.serving.model import Catalog, Model
from ps.serving.source import Source
from ps.tables.listing import list_ids

_CLUSTER = "model server"  # All have this id, so that a client can turn from one to another.
_FIGURES = ("uptime_seconds", "pulls", "pulls_per_second", "pull_seconds", "bytes_in", "bytes_out")

_log = logging.getLogger(__name__)


class Service:
    """`handle` may be called from many threads."""

    def __init__(
        self, model: Model, source: Source, clock: Clock, settings: dict[str, Any]
    ) -> None:
        """The status shows the `settings`."""
        self._model, self._source, self._clock, self._settings = model, source, clock, settings
        self._stats = Stats(clock)
        self.endpoint = Endpoint("")  # Clients are told to pull from here.

    def handle(self, header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        started = self._clock.monotonic()
        try:
            request = Request.FromString(header)
            if (kind := request.WhichOneof("body")) == "pull":
                reply, lock = Reply(), self._model.lock
                lock.acquire_read()
                try:
                    catalog = self._current(request)
                    out = reads.pull(catalog, request.pull, payload, allocate, reply)
                finally:
                    lock.release_read()
            else:
                reply, out = self._dispatch(kind, request, payload, allocate)
            self._stats.add(kind, started, len(header) + len(payload), len(out))
        except Exception as error:
            if isinstance(error, MemoryError):
                error = LimitError(f"out of memory ({error}); make the call smaller")
            reply, out = reply_to_failure(error, _log), NO_BYTES
        return reply.SerializeToString(), out

    def status(self) -> dict[str, Any]:
        """docs/monitoring.md explains the figures."""
        catalog, figures = self._model.catalog, self._stats.figures()
        parameters = {
            name: {
                "kind": "table" if one.spec.is_table else "parameter",
                "shape": list(one.spec.shape),
                "step": one.step,
                "rows": len(one.store),
                "bytes": one.store.bytes,
            }
            for name, one in (catalog.served if catalog else {}).items()
        }
        return {
            "address": self.endpoint.address,
            "role": "model server",
            "ready": catalog is not None,
            **self._settings,
            **self._source.status(),
            **{key: figures[key] for key in _FIGURES},
            "parameters": parameters,
            "shards": [],
        }

    def _dispatch(
        self, kind: str | None, request: Request, payload: Bytes, allocate: Allocate
    ) -> Answer:
        if kind == "describe":
            return Answer(Reply(view=self._describe(request)))
        if kind == "inspect":
            return Answer.of_json(self.status())
        if kind == "read_attachment":
            catalog, size = self._catalog(request), limits.PIECE_BYTES
            data, start = np.frombuffer(catalog.attachment, np.uint8), request.read_attachment.piece
            reply = Reply(pieces=-(-len(data) // size), checkpoint=catalog.checkpoint)
            return Answer(reply, data[start * size : (start + 1) * size])
        if kind == "read_rows":
            with self._reading(request) as catalog:
                out = reads.read_rows(catalog, request.read_rows, payload, allocate)
            return Answer(Reply(), out)
        if kind == "list_ids":
            asked, reading = request.list_ids, partial(self._reading, request)
            table = reads.table_of(self._current(request), asked.name, "ListIds")
            ids, last = list_ids(table, reading, ALL_BUCKETS, asked.buckets[:], asked.first_hash)
            return Answer(Reply(last_hash=last), ids.view(np.uint8))
        raise AuthError("this is a model server, which can only be pulled from and scanned")

    def _describe(self, request: Request) -> View:
        catalog = self._catalog(request)
        view = View(
            cluster=_CLUSTER,
            namespace=request.namespace,
            map_version=catalog.version,
            owners=[0] * BUCKETS,
            ready=True,
            read_only=True,
            serving=True,
        )
        add_shards(view, [ShardInfo(self.endpoint, 1)])
        current = request.describe.known_version == catalog.version
        add_entries(view, catalog.entries, request, current)
        return view

    def _catalog(self, request: Request) -> Catalog:
        if (catalog := self._model.catalog) is None:
            raise Retry("the server is loading its first model")
        if request.namespace not in self._source.namespaces:
            own = max(self._source.namespaces) or DEFAULT
            raise NotFoundError(f"this server has the namespace {own!r}, not {request.namespace!r}")
        return catalog

    def _current(self, request: Request) -> Catalog:
        """Returns the catalog, if it is the one that the request was made under."""
        catalog = self._model.catalog
        if catalog is None or request.map_version != catalog.version:
            raise Retry("the server has another model now")
        return self._catalog(request) if request.namespace else catalog

    @contextmanager
    def _reading(self, request: Request) -> Iterator[Catalog]:
        with self._model.lock.reading():
            yield self._current(request)
