"""The copies of a shard: who they are, which of them leads, and how long they wait for one another.

A *member* is a copy that has every acknowledged write. One member is the *primary* for a *term*,
which clients know as the shard's epoch, and the others are its *backups*.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ps.protocol.transport import Endpoint

# A primary may answer for so long after it has asked all its backups. A backup that takes over
# waits longer than that from when it was asked, so two clocks' rates may differ by this factor.
LEASE_SECONDS = 0.2
CLOCK_DRIFT = 1.25

_KEPT_TERMS = 32


class CopyId(NamedTuple):
    """Names one copy of a shard, and so its folder. A lost copy's successor has another number."""

    shard: int
    number: int = 0

    def __str__(self) -> str:
        return f"copy {self.number} of shard {self.shard}" if self.number else f"shard {self.shard}"


class Incarnation(NamedTuple):
    """One life of a copy, and where it listens."""

    number: int
    epoch: int
    endpoint: Endpoint = Endpoint("")


@dataclass(frozen=True)
class Configuration:
    """A shard's members as the coordinator has stored them."""

    term: int
    version: int  # It rises with every change of the term, the primary or the members.
    primary: int | None  # This is a copy's number, or None during an election.
    members: tuple[Incarnation, ...]
    serves: bool = False  # The primary has begun to answer workers.
    alone: bool = False  # The shard has never had another copy.

    def member(self, number: int | None) -> Incarnation | None:
        return next((one for one in self.members if one.number == number), None)


class Tip(NamedTuple):
    """Where a copy's lineage ends: the term of its last command, and the number of its commands."""

    term: int
    position: int


@dataclass
class Lineage:
    """Counts a copy's commands, and remembers the position at which each recent term began.

    A term has one primary, so copies whose tips are equal have applied the same commands. `terms`
    is empty until a shard first has a backup, and again once a copy has lost commands.
    """

    position: int = 0
    terms: list[tuple[int, int]] = field(default_factory=list)

    @property
    def tip(self) -> Tip:
        return Tip(self.terms[-1][0] if self.terms else 0, self.position)

    def begin(self, term: int, position: int) -> None:
        self.position, self.terms = position, [*self.terms, (term, position)][-_KEPT_TERMS:]

    def includes(self, tip: Tip) -> bool:
        """Returns whether a copy with that tip has applied a first part of these commands."""
        terms = self.terms
        ends = [*(first for _, first in terms[1:]), self.position]
        spans = zip(terms, ends, strict=False)
        return any(term == tip.term and first < tip.position <= end for (term, first), end in spans)
