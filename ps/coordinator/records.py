"""What the coordinator stores of each shard and its copies, and the changes that it can make."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from ps.protocol.codec import Omittable
from ps.protocol.copies import Configuration, Incarnation
from ps.protocol.transport import Endpoint


@dataclass(frozen=True)
class CopyRecord:
    """What the coordinator knows of one copy, through all its incarnations."""

    number: int = 0
    member: bool = True
    # Its folder is to be emptied, and filled from the primary. No member's is.
    blank: Omittable[bool] = False
    retired: Omittable[bool] = False  # It is only waiting to be stopped.
    disk: Omittable[str] = ""  # The id of the disk with its folder, in a cluster that has keepers.
    issued: int = 0  # The highest epoch that it has been given.
    epoch: int = 0  # The highest epoch that it has reported, which is its current incarnation's.
    endpoint: Endpoint | None = None  # Where that one listens, once it has recovered.

    @property
    def incarnation(self) -> Incarnation:
        return Incarnation(self.number, self.epoch, self.endpoint or Endpoint(""))


@dataclass(frozen=True)
class ShardRecord:
    """What the coordinator knows of one shard. Terms and epochs are drawn from one counter."""

    issued: int = 0  # The highest term or epoch that has been handed out.
    epoch: int = 0  # The current term, by which clients address the shard.
    endpoint: Endpoint | None = None  # Where that term's primary serves, once it does.
    # The shard has served, so a member that finds no files must not start afresh.
    has_state: bool = False
    starts: int = 0  # How many primaries have served since the launch.
    copies: tuple[CopyRecord, ...] = (CopyRecord(),)
    primary: int | None = 0  # The next two are as in `Configuration`.
    version: int = 0
    numbered: int = 0  # The highest number that a copy has had.
    failovers: int = 0  # How often another copy has taken over from a silent one since the launch.

    @property
    def members(self) -> list[CopyRecord]:
        return [copy for copy in self.copies if copy.member]

    @property
    def backups(self) -> list[CopyRecord]:
        """All the copies but the primary, whether or not they are level."""
        return [copy for copy in self.copies if copy.number != self.primary and not copy.retired]

    @property
    def configuration(self) -> Configuration:
        members = tuple(copy.incarnation for copy in self.members)
        return Configuration(
            self.epoch, self.version, self.primary, members, bool(self.endpoint), not self.numbered
        )

    def copy(self, number: int | None) -> CopyRecord | None:
        return next((copy for copy in self.copies if copy.number == number), None)

    def starts_afresh(self, copy: CopyRecord) -> bool:
        """Returns whether a new incarnation of that copy is to empty its folder."""
        return copy.blank or not self.has_state

    def with_copy(self, copy: CopyRecord) -> Self:
        """Replaces the copy that has this number, or adds it."""
        copies = {one.number: one for one in (*self.copies, copy)}
        return replace(
            self, copies=tuple(copies.values()), numbered=max(self.numbered, copy.number)
        )

    def without_copy(self, number: int) -> Self:
        return replace(self, copies=tuple(one for one in self.copies if one.number != number))

    def with_members(self, numbers: Collection[int]) -> Self:
        copies = tuple(
            replace(copy, member=True, blank=False)
            if copy.number in numbers
            else replace(copy, member=False)
            for copy in self.copies
        )
        return replace(self, copies=copies, version=self.version + 1)

    def in_next_term(self, primary: int | None, term: int = 0) -> Self:
        """Deposes the primary. `term` is used if it is a new one. With no `primary`, all vote."""
        term = term if term > self.epoch else self.issued + 1
        return replace(
            self,
            issued=max(self.issued, term),
            epoch=term,
            endpoint=None,
            primary=primary,
            version=self.version + 1,
        )

    def led_by(self, primary: int, deposed: int | None) -> Self:
        """Ends an election. `deposed` is the primary whose silence began it, if one's did."""
        failovers = self.failovers + (deposed not in (None, primary))
        return replace(self, primary=primary, failovers=failovers)

    def renumbered(self) -> Self:
        """Replaces the one member of a shard that has never served, whose disk has gone."""
        if self.has_state:
            return self
        copies = [replace(c, member=False, retired=c.member or c.retired) for c in self.copies]
        record = replace(self, copies=tuple(copies)).with_copy(CopyRecord(self.numbered + 1))
        return record.in_next_term(record.numbered)

    def relaunched(self, keeps_disks: bool) -> Self:
        """Forgets the processes of the last launch."""
        copies = tuple(
            replace(copy, endpoint=None, disk=copy.disk if keeps_disks else "")
            for copy in self.copies
        )
        record = replace(self, copies=copies, endpoint=None, starts=0, failovers=0)
        return record.in_next_term(None) if len(self.members) > 1 else record

    def forgotten(self) -> "ShardRecord":
        """Returns the record of a removed shard, which fences all that it has had.

        If it has had backups, the next shard with its index takes none of their folders.
        """
        epoch, number = self.issued + 1, self.numbered and self.numbered + 1
        first = CopyRecord(number, issued=epoch, epoch=epoch)
        return ShardRecord(
            epoch, epoch, copies=(first,), primary=number, version=self.version + 1, numbered=number
        )
