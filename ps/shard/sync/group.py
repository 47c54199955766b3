"""What the leading shard stores of the workers' group: who belongs, and what it has decided."""

from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from cattrs import override

from ps.protocol.v1.ps_pb2 import Decision

_REMEMBERED = 10_000  # So many clients that have gone are kept, in case a request comes late.

_T = TypeVar("_T")


@dataclass(frozen=True)
class Membership:
    """Who belongs to the group. A rank can have several clients, of which one pushes."""

    run: str = ""  # The launch whose workers these are.
    workers: int = 0
    max_staleness: int | None = None  # None for a synchronous group.
    ranks: dict[str, int] = field(default_factory=dict)  # Each client's rank.
    # Under bounded staleness, a client that joins late counts as having made so many pushes.
    offsets: dict[str, int] = field(default_factory=dict)
    expected: list[int] = field(default_factory=list)  # These ranks have yet to join.
    pushers: list[str] = field(default_factory=list)  # These clients have claimed their ranks.


@dataclass(frozen=True)
class StoredGroup:
    """A `Group` in a snapshot."""

    membership: Annotated[Membership, override(rename="roll")]
    decision: Decision
    counted: dict[str, int]


class Group:
    """The part of the group that survives a restart. Only `ShardState` changes it."""

    def __init__(self, run: str) -> None:
        self._run = run
        self.membership = Membership()
        self.decision = Decision()  # The latest one.
        self._counted: dict[str, int] = {}  # Each client's last push that was in a decision.

    def set_membership(self, membership: Membership) -> None:
        """The workers of an earlier launch are not coming back, so they are forgotten."""
        self.membership = membership if membership.run == self._run else Membership()

    def decide(self, decision: Decision) -> None:
        self.decision = decision
        for client, number in zip(decision.clients, decision.numbers, strict=True):
            remember(self._counted, client, number)

    def has_counted(self, client: str, number: int) -> bool:
        return self._counted.get(client, 0) >= number

    def describe(self) -> StoredGroup:
        return StoredGroup(self.membership, self.decision, dict(self._counted))

    def load(self, stored: StoredGroup) -> None:
        self._counted = dict(stored.counted)
        self.set_membership(stored.membership)
        self.decide(stored.decision)


def remember(memory: dict[str, _T], client: str, value: _T) -> None:
    """Stores a value for a client, and forgets the oldest client if there are too many."""
    memory.pop(client, None)
    memory[client] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]
