"""What a client knows of the cluster, and how a server tells it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ps.layout import Layout
from ps.optim.data import as_first_released
from ps.protocol.catalog import Entry
from ps.protocol.transport import Endpoint
from ps.protocol.v1 import ps_pb2
from ps.protocol.v1.ps_pb2 import Reply, Request

LEADER = 0  # This shard leads the workers' group. Scaling never removes it.
REVISION = 1  # See `Request.revision` in ps.proto.
_PAGE = 1000  # The most parameters in one reply, so that it fits in a frame.


class ShardInfo(NamedTuple):
    """What is known of the process that now runs a shard."""

    endpoint: Endpoint = Endpoint("")  # Its address is empty while the shard is starting.
    epoch: int = 0  # Each start of the shard gets a higher one.
    failure: Reply.Status = Reply.OK  # Any other status means that the shard cannot serve.
    message: str = ""  # The reason for that failure.


@dataclass(frozen=True, eq=False)
class View:
    """The map, the shards and the catalog as they were at one moment. It never changes."""

    cluster: str  # The cluster's id, which tells it from another that takes its address.
    layout: Layout
    shards: tuple[ShardInfo, ...]
    entries: Mapping[str, Entry]
    namespace: str = ""  # A client's view has only the names of its own namespace.
    replicated: bool = False  # A backup may take over from a shard that does not answer.

    @cached_property
    def headers(self) -> list[bytes]:
        """The start of a request's header for each shard, with the fields that address it.

        Protobuf merges these with whatever serialised fields follow them.
        """
        return [
            Request(
                cluster=self.cluster,
                shard=i,
                epoch=info.epoch,
                map_version=self.layout.version,
                namespace=self.namespace,
                revision=REVISION,
            ).SerializeToString()
            for i, info in enumerate(self.shards)
        ]


def add_shards(view: ps_pb2.View, shards: Iterable[ShardInfo]) -> None:
    for (address, tcp, local), epoch, failure, message in shards:
        view.shards.add(
            address=address, tcp=tcp, local=local, epoch=epoch, failure=failure, message=message
        )


def add_entries(
    view: ps_pb2.View, entries: Mapping[str, Entry], request: Request, current: bool
) -> None:
    """Adds the next page of the catalog. `current` says that the client knows this map."""
    first = min(request.describe.known_parameters, len(entries)) if current else 0
    view.first_parameter, view.parameter_count = first, len(entries)
    for entry in islice(entries.values(), first, first + _PAGE):
        spec = entry.spec
        if request.revision:
            data = spec.to_json()
        else:
            optimizer = spec.optimizer and as_first_released(spec.optimizer)
            data = replace(spec, optimizer=optimizer).declaration()
        view.parameters.add(
            spec=json.dumps(data), home=entry.home, created=entry.created, restored=entry.restored
        )
