"""What a client knows of the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Reply, Request

LEADER = 0  # the shard that leads the workers' group; scaling never removes it


class ShardInfo(NamedTuple):
    endpoint: Endpoint = Endpoint("")
    epoch: int = 0
    failure: Reply.Status = Reply.OK
    message: str = ""


@dataclass(frozen=True, eq=False)
class View:
    cluster: str
    layout: Layout
    shards: tuple[ShardInfo, ...]
    entries: Mapping[str, Entry]

    @cached_property
    def headers(self) -> list[bytes]:
        """The fields that address each shard. Protobuf merges them with whatever follows."""
        return [
            Request(
                cluster=self.cluster, shard=i, epoch=member.epoch, map_version=self.layout.version
            ).SerializeToString()
            for i, member in enumerate(self.shards)
        ]
