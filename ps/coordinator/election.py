"""Chooses the member that becomes a shard's primary.

Every member has logged every acknowledged write, so one vote is enough in principle. The others are
worth a short wait, since those that stay members need not catch up. A member that has restarted may
have lost what it had not synced, so it wins only if no other that could be better is on its way.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from ps.coordinator.records import ShardRecord
from ps.protocol.control import Report

_VOTE_SECONDS = 0.15
_HANDOVER_SECONDS = 1.5
_RESTART_SECONDS = 10.0


@dataclass(frozen=True)
class Election:
    """Why an election is being held. A coordinator that restarts knows none of this."""

    began: float
    deposed: int | None = None  # Nobody waits for this copy.
    heir: int | None = None  # This one is to take over from a primary that is well.

    def outcome(
        self,
        record: ShardRecord,
        now: float,
        reports: Mapping[int, Report],
        hopeless: Container[int],
        load: Callable[[int], int],
    ) -> ShardRecord | None:
        """Returns the record with its new primary and members, or None if it is too early.

        `reports` has the recent ones by the copies' numbers. The `hopeless` copies cannot recover.
        `load` counts the primaries on a copy's host.
        """
        votes = {
            copy.number: report
            for copy in record.members
            if (report := reports.get(copy.number))
            and (report.term, report.epoch) == (record.epoch, copy.epoch)
            and report.endpoint
        }
        if not votes:
            return None
        absent = {copy.number for copy in record.members if copy.number not in hopeless}
        absent -= votes.keys()
        if any(vote.intact for vote in votes.values()):
            patience = _VOTE_SECONDS if self.heir is None else _HANDOVER_SECONDS
            if absent - {self.deposed} and now - self.began < patience:
                return None
        elif absent and (now - self.began < _RESTART_SECONDS or absent & reports.keys()):
            return None

        def merit(number: int) -> tuple[bool, int, bool, int]:
            vote = votes[number]
            return vote.intact, vote.position, number == self.heir, -load(number)

        return record.with_members(votes).led_by(max(votes, key=merit), self.deposed)
