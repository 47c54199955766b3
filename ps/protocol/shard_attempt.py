"""One attempt at one request to one shard, which may be finished on a thread of its own."""

from ps.errors import UnavailableError
from ps.protocol.messages import Answer, Message
from ps.protocol.retry import BYTES_PER_SECOND
from ps.protocol.threads import Latch, start_thread
from ps.protocol.transport import Link, Transport
from ps.protocol.v1.ps_pb2 import Reply, Request
from ps.protocol.view import ShardInfo


class ShardAttempt:
    """A request on its way to a shard, which ends with an `answer` or an `error`.

    It owns its link, so that nobody else finds one with a request still under way. `address` is the
    shard's item of `View.headers`, and `asked` says whether any of the request may have been sent.
    """

    __slots__ = (
        "_abandoned",
        "_address",
        "_done",
        "_message",
        "_threaded",
        "answer",
        "asked",
        "error",
        "info",
        "link",
        "shard",
    )

    def __init__(
        self, shard: int, info: ShardInfo, address: bytes, message: Message, link: Link | None
    ) -> None:
        self.shard, self.info, self.link = shard, info, link
        self._address, self._message = address, message
        self.asked = self._abandoned = self._threaded = False
        self._done: Latch | None = None
        self.answer: Answer | None = None
        self.error: Exception | None = None

    def send(self, patience: float) -> None:
        assert self.link
        header = self._address
        if patience < 2:  # Let a shard say what it is waiting for before the time is up.
            header += Request(wait_seconds=patience / 2).SerializeToString()
        self.asked = True
        self.link.send(header + self._message.body, self._message.payload, patience)

    def receive(self, patience: float, spent: float = 0.0) -> None:
        """Waits for the reply. The shard has already had the request for `spent` seconds."""
        assert self.link
        work = len(self._message.payload) / BYTES_PER_SECOND - spent
        timeout = patience + work if work > 0 else patience
        header, payload = self.link.receive(timeout, self._message.into)
        self.answer = Answer(Reply.FromString(header), payload)

    def finish(self, transport: Transport, patience: float, spent: float) -> None:
        """Does whatever is left of connecting, sending and receiving, and keeps any error."""
        try:
            self.link = self.link or transport.connect(self.info.endpoint, patience)
            if not (self.asked or self._abandoned):
                self.send(patience)
                spent = 0.0
            if not self._abandoned:
                self.receive(patience, spent)
        except Exception as error:
            self.error = error

    def finish_on_thread(self, transport: Transport, patience: float, spent: float) -> Latch:
        """Runs `finish` in the background, and returns a latch that is set when it is done."""
        done = self._done = Latch()

        def run() -> None:
            try:
                self.finish(transport, patience, spent)
            finally:
                self._threaded = False
                if self._abandoned:
                    self.abandon()
                done.set()

        self._threaded = True
        try:
            start_thread(run, "shardwell-request")
        except RuntimeError:  # The process is out of threads, or is exiting.
            run()
        return done

    def cancel(self, reason: str) -> None:
        """Makes the attempt fail at once. Any thread may do this."""
        self.error = UnavailableError(reason)
        self.asked = self._abandoned = True
        if self.link:
            self.link.hang_up()
        elif self._done:  # Its thread is still connecting, and will go no further.
            self._done.set()

    def abandon(self) -> None:
        """Ends the link. One that a thread is using is left for that thread to close."""
        self._abandoned = True
        if self.link and self._threaded:
            self.link.hang_up()
        elif self.link:
            self.link.close()
