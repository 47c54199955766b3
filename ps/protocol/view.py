"""What a client knows of the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Reply, Request

LEADER = 0  # This shard leads the workers' group. Scaling never removes it.
REVISION = 1  # See `Request.revision` in ps.proto.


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
