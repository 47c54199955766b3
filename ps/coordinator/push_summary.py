"""What became of each client's pushes under a version of the map that has ended.

A move clears the shards' push histories, so the coordinator keeps a summary of them. A client with
an unanswered push learns from it which shards had applied the push, and sends exactly the rest
again. The summary also has how many of the client's pushes each shard held, from which the client
learns of any that were lost.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from ps.errors import UnavailableError
from ps.protocol.push_history import Receipt, missing

# A client can learn its push's fate only while the summaries of its version of the map are kept.
# The latest KEPT_VERSIONS always are. Edits of the catalog can come in quick runs, so older ones
# stay too, until the versions and their clients' summaries together exceed KEPT_SUMMARIES.
KEPT_VERSIONS = 16
KEPT_SUMMARIES = 1024


class PushCount(NamedTuple):
    """The counts in one shard's `Receipt` for a client."""

    shard: int
    pushes: int
    lost: int


class PushSummary(NamedTuple):
    """How far one client's pushes had got, over all shards."""

    number: int  # The number of its latest push that any shard had applied.
    applied_by: tuple[int, ...]  # The shards that had applied that push.
    counts: tuple[PushCount, ...] | None  # Format version 1 has none.

    @classmethod
    def of(cls, receipts: Mapping[int, Receipt]) -> Self:
        """`receipts` has the client's receipt from each shard that has one."""
        number = max(receipt.number for receipt in receipts.values())
        return cls(
            number,
            tuple(shard for shard, receipt in receipts.items() if receipt.number == number),
            tuple(PushCount(shard, one.pushes, one.lost) for shard, one in receipts.items()),
        )

    def to_json(self) -> Sequence[Any]:
        return self[:2] if self.counts is None else self

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Self:
        counts = tuple(map(PushCount._make, data[2])) if len(data) > 2 else None
        return cls(data[0], tuple(data[1]), counts)


PushSummaries = dict[int, dict[str, PushSummary]]  # By version of the map, and then by client.

_NO_PUSHES = PushSummary(0, (), ())


def with_version(
    summaries: PushSummaries, version: int, pushes: dict[str, PushSummary]
) -> PushSummaries:
    """Returns the summaries with one more version's, and without the oldest if there are many."""
    kept = [*summaries.items(), (version, pushes)]
    size = sum(1 + len(clients) for _, clients in kept)
    while len(kept) > KEPT_VERSIONS and size > KEPT_SUMMARIES:
        size -= 1 + len(kept.pop(0)[1])
    return dict(kept)


def applied_by(summaries: PushSummaries, version: int, client: str, number: int) -> Sequence[int]:
    """Returns the shards that had applied a client's push when that version of the map ended."""
    if version not in summaries:
        raise UnavailableError(
            f"the cluster was scaled or changed more than {len(summaries)} times during one push, "
            "whose fate is unknown"
        )
    summary = summaries[version].get(client, _NO_PUSHES)
    return summary.applied_by if summary.number == number else ()


def lost_by(
    summaries: PushSummaries, version: int, client: str, acknowledged: Sequence[int]
) -> list[int] | None:
    """Returns how many of a client's pushes each shard had lost, or None if nobody knows.

    `acknowledged` has how many each shard had acknowledged under that version of the map.
    """
    counts = summaries[version].get(client, _NO_PUSHES).counts if version in summaries else None
    if counts is None:
        return None
    receipts = {shard: Receipt(0, pushes, lost, ()) for shard, pushes, lost in counts}
    return [missing(receipts.get(shard), count) for shard, count in enumerate(acknowledged)]
