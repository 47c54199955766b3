"""What a client knows of the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ps.layout import SPREAD, Layout
from ps.protocol.spec import Spec
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Reply, Request

LEADER = 0  # the shard that leads the workers' group; scaling never removes it


class Entry(NamedTuple):
    spec: Spec
    home: int  # a shard, or SPREAD

    def holders(self, layout: Layout) -> range:
        return range(layout.shards) if self.home == SPREAD else range(self.home, self.home + 1)

    def span(self, layout: Layout, shard: int) -> tuple[int, int]:
        return layout.span(self.spec.rows, self.home, shard)

    def to_json(self) -> dict[str, Any]:
        return {"spec": self.spec.to_json(), "home": self.home}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Entry":
        return cls(Spec.from_json(data["spec"]), data["home"])


class Member(NamedTuple):
    endpoint: Endpoint = Endpoint("")
    epoch: int = 0
    failure: Reply.Status = Reply.OK
    message: str = ""


@dataclass(frozen=True, eq=False)
class View:
    cluster: str
    layout: Layout
    members: tuple[Member, ...]
    entries: Mapping[str, Entry]

    @cached_property
    def headers(self) -> list[bytes]:
        """The fields that address each shard. Protobuf merges them with whatever follows."""
        return [
            Request(
                cluster=self.cluster, shard=i, epoch=member.epoch, map_version=self.layout.version
            ).SerializeToString()
            for i, member in enumerate(self.members)
        ]
