"""What a primary does when it has fewer copies than it should."""

from ps.protocol.clock import Clock
from ps.protocol.messages import Unconfirmed, Wait
from ps.settings import Settings
from ps.shard.replication.backups import Backups

_WARNING_SECONDS = 30.0  # A restarted or replaced copy is usually back before workers are told.


class Shortage:
    """Holds writes back below `min_replicas`, and notices a lasting lack of `replicas`."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._wanted, self._least, self._clock = settings.replicas, settings.min_replicas, clock
        self.backups: Backups | None = None  # Those of the copy's latest term as the primary.
        self._complete_at = clock.monotonic()
        self.lasts = False

    def hold_back(self) -> None:
        """Raises `Wait` if no new write should be taken."""
        if self._least > 1 and (reason := self._reason()):
            raise Wait(reason)

    def confirm(self) -> None:
        """Raises `Unconfirmed` if a write that has been applied cannot be acknowledged yet."""
        if self._least > 1 and (reason := self._reason()):
            raise Unconfirmed(reason)

    def watch(self) -> None:
        """To be called about once a second, or more often."""
        backups, now = self.backups, self._clock.monotonic()
        if not backups or backups.closed or backups.copies >= self._wanted:
            self._complete_at = now
        self.lasts = now - self._complete_at > _WARNING_SECONDS

    def _reason(self) -> str | None:
        copies = self.backups.copies if self.backups else 0
        if copies >= self._least:
            return None
        return (
            f"it has {copies} of the {self._least} copies that min_replicas asks for; bring a "
            "node back, or add one"
        )
