"""A worker's place in a synchronous or bounded-staleness group."""

import contextlib
import threading

from ps.errors import Error
from ps.protocol.caller import Caller, MapChanged, ViewSource
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message
from ps.protocol.rounds import heartbeat_seconds
from ps.protocol.transport import Transport
from ps.protocol.v1.ps_pb2 import Attend, Reply, Request
from ps.protocol.view import LEADER

_LEAVE_SECONDS = 3.0  # If leaving takes longer, the group finds out from the missing heartbeats.
_LEAST_PATIENCE = 0.5  # A beat that gets no answer is repeated after an interval, or this long.


class Membership:
    """Tells the shard that leads the group that this worker is alive, and how far it has got.

    `beat`, `keep_beating` and `hang_up` use a link of their own, and are for one thread at a time.
    """

    def __init__(
        self, identity: Attend, transport: Transport, directory: ViewSource, clock: Clock
    ) -> None:
        """`identity` has what every request repeats: the client, its rank and the group's shape."""
        self._identity, self._directory, self._clock = identity, directory, clock
        self.synchronous = not identity.HasField("max_staleness")
        self.pushes = 0  # How many this worker has finished.
        self.interval = 1.0  # The seconds between beats.
        self._caller = Caller(transport, directory)  # A push must not hold up the beats.
        self._gone = threading.Event()
        self._claimed = False

    def message(self, action: Attend.Action, number: int = 0, round_: int = 0) -> Message:
        """Returns a request to the leader. `number` is that of the push that it is about."""
        request = Request(attend=self._identity)
        attend = request.attend
        attend.action, attend.pushes = action, self.pushes
        attend.number, attend.round = number, round_
        return Message(request.SerializeToString())

    def tell(self, caller: Caller, action: Attend.Action, deadline: Deadline) -> Reply:
        """Sends the leader an action that does not depend on the map, and returns the reply."""
        while True:
            with contextlib.suppress(MapChanged):
                version = self._directory.view.layout.version
                answers = caller.exchange(version, {LEADER: self.message(action)}, deadline)
                return answers[LEADER].reply

    def claim_rank(self, caller: Caller, deadline: Deadline) -> None:
        """Before the first push, makes sure that no other live client pushes under this rank."""
        if not self._claimed:
            self.tell(caller, Attend.CLAIM, deadline)
            self._claimed = True

    def beat(self, seconds: float) -> None:
        """Sends one heartbeat, trying for at most so many seconds."""
        self._caller.fixed_patience = max(self.interval, _LEAST_PATIENCE)
        reply = self.tell(self._caller, Attend.BEAT, Deadline(self._clock, seconds))
        self.interval = heartbeat_seconds(reply.worker_timeout)

    def keep_beating(self) -> None:
        """Tells the leader that this worker is alive, however slow, until it leaves."""
        began = self._clock.monotonic()
        while not self._gone.wait(max(began + self.interval - self._clock.monotonic(), 0)):
            began = self._clock.monotonic()
            with contextlib.suppress(Error):  # The worker's own calls will report it.
                self.beat(max(2 * self.interval, _LEAST_PATIENCE))
        self.hang_up()

    def hang_up(self) -> None:
        """Closes the link that beats use. Only the thread that beats may call this."""
        self._caller.close()

    def leave(self, caller: Caller) -> None:
        """Stops the heartbeats, and tells the leader if it can be reached."""
        self._gone.set()
        with contextlib.suppress(Error):
            self.tell(caller, Attend.LEAVE, Deadline(self._clock, _LEAVE_SECONDS))
