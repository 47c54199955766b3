"""A primary's connections to one backup."""

import math

from ps.arrays import NO_BYTES, Bytes
from ps.errors import Error
from ps.protocol.copies import Incarnation
from ps.protocol.deadline import Deadline
from ps.protocol.peer import Peer
from ps.protocol.replication import RenewLease
from ps.protocol.retry import BYTES_PER_SECOND
from ps.protocol.transport import Link
from ps.protocol.v1.ps_pb2 import BackupState, Reply
from ps.shard.replication.identity import Identity, attempt

_CONNECT_SECONDS = 1.0
_PATIENCE = 2.5  # Records are sent again after this long, in case they were lost.
# A backup that renews leases is alive, and may be slow. It is given up only after this long.
_STUCK_SECONDS = 30.0
_MOST_ERRORS = 3


class BackupLink:
    """Sends a backup records under the writer's lock, and asks it for leases on any thread."""

    def __init__(self, identity: Identity, copy: Incarnation, term: int) -> None:
        self.copy, self._transport, self._clock = copy, identity.transport, identity.clock
        self._header = identity.addresser.header(copy, term)
        self._renewal = identity.addresser.message(copy, term, RenewLease())
        self._peer = Peer(identity.transport, copy.endpoint, "the backup")
        self._link: Link | None = None
        self._body, self._payload = b"", NO_BYTES  # These are on their way.
        self._sent_at: float | None = None
        self._error: Error | None = None
        self.counts = False  # It is a member, or has been proposed as one.
        self.is_member = False  # The coordinator has confirmed that.
        self.granted_at = -math.inf  # When the primary sent the last request that it answered.
        self.heard_at = self._clock.monotonic()
        self.state, self.progress = BackupState(), 0  # These are from its latest acknowledgement.
        self._moved_at = (
            self.heard_at
        )  # It was last seen to get on with a snapshot, or to have none.
        self.failure: str | None = None  # Once this is set, it is sent nothing more.
        if not copy.endpoint.address:
            self.fail("it has restarted")

    def renew(self, seconds: float) -> None:
        """Tries once, and raises if that fails."""
        asked = self._clock.monotonic()
        attempt(self._peer, self._renewal, seconds)
        self._note_grant(asked)

    def begin(self, body: bytes, payload: Bytes) -> None:
        """Sends records. It never raises, and `finish` must follow."""
        self._body, self._payload = self._header + body, payload
        self._send(_PATIENCE)

    def finish(self) -> None:
        """Returns once the backup has logged the records, or has failed."""
        work = len(self._payload) / BYTES_PER_SECOND
        deadline, patience, errors = Deadline(self._clock, _STUCK_SECONDS + work), _PATIENCE, 0
        while not self.failure:
            began = self._clock.monotonic()
            if reply := self._receive(patience + work):
                if reply.status == Reply.OK:
                    assert self._sent_at is not None
                    self._note_grant(self._sent_at)
                    self._note_state(reply)
                    break
                if reply.status != Reply.WAIT:
                    self.fail(reply.message)
                deadline.note(self, reply.progress)
            elif self._clock.monotonic() - began >= patience / 2:
                patience *= 2
            elif (errors := errors + 1) >= _MOST_ERRORS:
                self.fail(str(self._error))
            if deadline.left() <= 0:
                self.fail(f"it has logged nothing for {_STUCK_SECONDS:g} s")
            self._send(patience)
        self._payload, self._error = NO_BYTES, None

    def fail(self, reason: str) -> None:
        """Gives the backup up, and ends any wait for it. Any thread may do this."""
        self.failure = self.failure or reason
        self._peer.close()
        if link := self._link:
            link.hang_up()

    def close(self) -> None:
        """Frees the connection of a backup that has failed, under the writer's lock."""
        link, self._link = self._link, None
        if link:
            link.close()

    def _send(self, patience: float) -> None:
        self._sent_at = None
        try:
            if self._link is None and not self.failure:
                self._link = self._transport.connect(self.copy.endpoint, _CONNECT_SECONDS)
            if self._link and not self.failure:
                sent_at = self._clock.monotonic()
                self._link.send(self._body, self._payload, patience)
                self._sent_at = sent_at
        except Error as error:
            self._error = error.with_traceback(None)
            self.close()

    def _receive(self, seconds: float) -> Reply | None:
        if self._link is None or self._sent_at is None:
            return None
        try:
            return Reply.FromString(self._link.receive(seconds)[0])
        except Error as error:
            self._error = error.with_traceback(None)
            self.close()
            return None

    def _note_state(self, reply: Reply) -> None:
        if (
            not (reply.backup.compacting and self.state.compacting)
            or reply.progress != self.progress
        ):
            self._moved_at = self.heard_at
        elif self.heard_at - self._moved_at > _STUCK_SECONDS:
            self.fail(f"its snapshot has not got on for {_STUCK_SECONDS:g} s")
        self.state, self.progress = reply.backup, reply.progress

    def _note_grant(self, asked: float) -> None:
        self.granted_at, self.heard_at = max(self.granted_at, asked), self._clock.monotonic()
