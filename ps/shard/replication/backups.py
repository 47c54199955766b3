"""A primary's backups for one term: its records go to all of them, and they give it its lease."""

import logging
import math
import threading
from collections.abc import Callable, Sequence

from ps.arrays import Bytes, aligned_bytes
from ps.errors import Error, FencedError
from ps.protocol.copies import LEASE_SECONDS, Configuration, Incarnation
from ps.protocol.messages import Retry, Wait
from ps.protocol.replication import Reconfigure, pack_records
from ps.protocol.threads import start_thread
from ps.protocol.v1.ps_pb2 import Request
from ps.shard.replication.identity import Identity
from ps.shard.replication.link import BackupLink

_TICK_SECONDS = 0.25
_IDLE_SECONDS = 1.0  # A backup that has been sent nothing is asked this often if it is alive.
_ASK_SECONDS = 0.9
_ASKS = 2  # One silence may be a pause of this process, so it takes two to give a backup up.
_STUCK_SECONDS = 2.0

_log = logging.getLogger(__name__)


class Backups:
    """Any thread may use it, but only the holder of the writer's lock may `add`, `send` and `tidy`.

    A backup *counts* if it is a member, or may become one through a proposal that is under way.
    Nothing is acknowledged or read without one that counts, until the coordinator has answered that
    it is no member. Any other is a newcomer, which is simply dropped if it fails.
    """

    def __init__(
        self,
        identity: Identity,
        configuration: Configuration,
        on_news: Callable[[Configuration], None],
        on_drop: Callable[[], None],
    ) -> None:
        """`on_news` gets the coordinator's answers, and passes this term's to `configure`."""
        self._identity, self._clock, self.term = identity, identity.clock, configuration.term
        self._on_news, self._on_drop = on_news, on_drop
        self._changed = threading.Condition()  # It guards changes to the fields below.
        self._version = configuration.version
        self.links: tuple[BackupLink, ...] = ()
        self._dropped: list[BackupLink] = []  # Their connections have yet to be closed.
        self.lease_until = math.inf  # A request that arrives before this time may be answered.
        self.closed = self._is_watching = False
        self._sent_at: float | None = None  # When the records that are on their way were sent.
        self._stuck_since: float | None = None  # A member has been waiting to be dropped since.
        self._renewing = threading.Lock()
        for member in configuration.members:
            if member.number != identity.me.number:
                self.add(member, is_member=True)

    @property
    def copies(self) -> int:
        """The number of members that are well, the primary included."""
        return 1 + sum(link.is_member and not link.failure for link in self.links)

    @property
    def is_stuck(self) -> bool:
        """Whether it has long been unable to drop a member, which might do better as primary."""
        since = self._stuck_since
        return since is not None and self._clock.monotonic() - since > _STUCK_SECONDS

    @property
    def are_prompt(self) -> bool:
        """Whether all take a push as quickly as the primary does. A newcomer may hold it."""
        return all(link.counts for link in self.links)

    def check_room(self, position: int) -> None:
        """Raises `Wait` if a backup has to get on with a snapshot before it can take rows.

        Otherwise the write would wait with its locks held, and its worker would hear nothing.
        """
        if any(link.state.blocked for link in self.links):
            self._refresh(position)
            if blocked := [link for link in self.links if link.state.blocked and not link.failure]:
                raise Wait("a backup's snapshot is catching up", sum(b.progress for b in blocked))

    def are_durable(self, position: int) -> bool:
        """Returns whether a restart would keep so many commands on every backup.

        It raises `Wait` while a snapshot may yet bring that about. Send something first, so that
        the answer is up to date.
        """
        behind = [link for link in self.links if link.state.durable < position and not link.failure]
        if any(link.state.compacting for link in behind):
            raise Wait("a backup is writing a snapshot", sum(link.progress for link in behind))
        return not behind

    def link(self, copy: Incarnation) -> BackupLink | None:
        """Returns the link to that copy, after giving up any to an earlier incarnation of it."""
        for link in self.links:
            if link.copy.number == copy.number:
                if link.copy.epoch < copy.epoch and not link.failure:
                    self.fail(link, "it has restarted")
                return link
        return None

    def add(self, copy: Incarnation, *, is_member: bool = False) -> BackupLink:
        """Sends a copy all further records."""
        link = BackupLink(self._identity, copy, self.term)
        link.counts = link.is_member = is_member
        with self._changed:
            self._check_open()
            self.links = (*self.links, link)
            self._update_lease()
            if not self._is_watching:
                start_thread(self._watch, "shardwell-backups")
                self._is_watching = True
        return link

    def admit(self, link: BackupLink) -> None:
        """Proposes as a member a copy that has applied every record so far."""
        with self._changed:
            if not link.counts and link in self.links:
                link.counts = True
                self._update_lease()
                self._changed.notify_all()

    def await_verdict(self, link: BackupLink, seconds: float) -> None:
        """Waits for at most so long until a copy is a member, or has been dropped."""
        until = self._clock.monotonic() + seconds
        with self._changed:
            while link in self.links and not (link.is_member or self.closed):
                if (left := until - self._clock.monotonic()) <= 0:
                    return
                self._changed.wait(left)

    def fail(self, link: BackupLink, reason: str) -> None:
        link.fail(reason)
        with self._changed:
            self._changed.notify_all()

    def send(self, position: int, records: Sequence[tuple[bytes, Bytes]]) -> Sequence[BackupLink]:
        """Sends records on their way. Returns what `await_acknowledgements` takes."""
        self._check_open()
        packed, payload = pack_records(position, records, aligned_bytes)
        packed.key = self._identity.addresser.key
        body, links = Request(records=packed).SerializeToString(), self.links
        self._sent_at = self._clock.monotonic()
        for link in links:
            link.begin(body, payload)
        return links

    def await_acknowledgements(self, links: Sequence[BackupLink]) -> None:
        """Returns once every member has logged them, or raises `FencedError` if the term ends."""
        for link in links:
            link.finish()
        self._sent_at = None
        with self._changed:
            if any(link.failure for link in links):
                self._changed.notify_all()
            while any(link.failure and link.counts for link in self.links):
                self._check_open()
                self._changed.wait(1.0)
            self._update_lease()

    def renew(self, arrived: float) -> None:
        """Gets a lease that covers a request which arrived at that time, or raises `Retry`."""
        if not self._renewing.acquire(timeout=_ASK_SECONDS):
            raise Retry("the primary cannot reach a backup")
        try:
            for link in self.links:
                if link.counts and link.granted_at + LEASE_SECONDS <= arrived:
                    self._renew_once(link)
        finally:
            self._renewing.release()
        with self._changed:
            self._update_lease()
            if self.lease_until <= arrived and not self.closed:
                self._changed.wait(_TICK_SECONDS)  # The backup may be just about to be dropped.
        if self.lease_until <= arrived:
            raise Retry("the primary cannot reach a backup, which may have taken its place")

    def configure(self, configuration: Configuration) -> None:
        """Takes the coordinator's word on who is a member."""
        with self._changed:
            if configuration.version <= self._version:
                return
            self._version = configuration.version
            for link in self.links:
                if link.counts:
                    link.is_member = configuration.member(link.copy.number) is not None
                    if not link.is_member:
                        self._drop(link)
            self._stuck_since = None
            self._update_lease()
            self._changed.notify_all()

    def close(self) -> None:
        """Ends the term. No write that is still waiting for a backup will be acknowledged."""
        with self._changed:
            self.closed, self.lease_until = True, -math.inf
            for link in self.links:
                link.fail("the term is over")
            self._changed.notify_all()

    def tidy(self) -> None:
        """Closes the connections that are no longer used."""
        while self._dropped:
            self._dropped.pop().close()
        for link in self.links if self.closed else ():
            link.close()

    def _refresh(self, position: int) -> None:
        try:
            self.await_acknowledgements(self.send(position, ()))
        except FencedError as error:  # Nothing has been written.
            raise Retry(str(error)) from None

    def _check_open(self) -> None:
        if self.closed:
            raise FencedError("another copy has taken this one's place")

    def _update_lease(self) -> None:
        grants = [link.granted_at for link in self.links if link.counts]
        if not self.closed:
            self.lease_until = min(grants, default=math.inf) + LEASE_SECONDS

    def _drop(self, link: BackupLink) -> None:
        link.fail("it has been retired")
        _log.warning(
            "%s goes on without copy %d: %s", self._identity.name, link.copy.number, link.failure
        )
        self.links = tuple(other for other in self.links if other is not link)
        self._dropped.append(link)
        self._on_drop()

    def _renew_once(self, link: BackupLink) -> Error | None:
        try:
            if not link.failure:
                link.renew(_ASK_SECONDS)
        except Error as error:
            return error.with_traceback(None)
        return None

    def _watch(self) -> None:
        """Gives up the backups that are silent, and asks the coordinator for the right members."""
        while True:
            with self._changed:
                if not self._proposal():
                    self._changed.wait(_TICK_SECONDS)
                for link in self.links:
                    if link.failure and not link.counts and not self.closed:
                        self._drop(link)
                if self.closed or not self.links:
                    self._is_watching = False
                    return
                proposal = self._proposal()
            if proposal:
                self._propose(proposal)
            for link in self.links:
                self._check_alive(link)

    def _check_alive(self, link: BackupLink) -> None:
        now, sent_at = self._clock.monotonic(), self._sent_at
        is_awaited = sent_at is not None and now - sent_at > _TICK_SECONDS
        if now - link.heard_at > (_TICK_SECONDS if is_awaited else _IDLE_SECONDS):
            for _ in range(_ASKS):
                if not (error := self._renew_once(link)):
                    return
            self.fail(link, str(error))

    def _proposal(self) -> Reconfigure | None:
        """Even members that stay the same need a new version, to defeat an earlier proposal."""
        counted = [link for link in self.links if link.counts]
        if self.closed or all(link.is_member and not link.failure for link in counted):
            return None
        members = (self._identity.me, *(link.copy for link in counted if not link.failure))
        return Reconfigure(self._identity.addresser.shard, self._version, members)

    def _propose(self, proposal: Reconfigure) -> None:
        if self._stuck_since is None and any(
            link.is_member and link.failure for link in self.links
        ):
            self._stuck_since = self._clock.monotonic()
        try:
            self._on_news(self._identity.ask_coordinator(proposal))
        except Error as error:
            _log.debug("%s cannot change its members: %s", self._identity.name, error)
            self._clock.sleep(_TICK_SECONDS)
