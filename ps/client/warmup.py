"""A worker's side of the warm-up, in which it computes only when it has a turn."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Iterable

from ps.errors import Error
from ps.protocol.caller import Caller, MapChanged, ViewSource
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.v1.ps_pb2 import Request, Turn
from ps.protocol.view import LEADER
from ps.protocol.warmup import LONGEST_TURN, workers_at

# A turn lasts so many times the median of the worker's last steps, and at least _SHORTEST_TURN.
_MARGIN, _STEPS = 4, 5
_FIRST_TURN, _SHORTEST_TURN = 1.0, 0.05
_END_SECONDS = 1.0  # If the leader takes longer to hear of a turn's end, the turn just lapses.


class Warmup:
    """A turn begins with a pull and ends with a push. One thread at a time may call the methods."""

    def __init__(
        self,
        client: str,
        rank: int,
        workers: int,
        caller: Caller,
        directory: ViewSource,
        clock: Clock,
    ) -> None:
        self._client, self._rank, self._workers = client, rank, workers
        self._caller, self._directory, self._clock = caller, directory, clock
        self.turns = 0  # How many this worker has had.
        self._number = self._step = 0
        self._began: float | None = None  # This is when the turn that it has now began.
        self._seconds = _FIRST_TURN
        self._durations: list[float] = []
        self._unreported = False  # The leader has yet to hear that a push has ended the turn.
        self._has_given_up = False
        self._steps_left = math.inf
        self._alone = 0

    def expect(self, steps: int, alone: int) -> None:
        """Says that the worker will pause after so many steps, and take the last `alone` alone.

        Stale gradients leave the weights swinging about their path. A few fresh ones settle them.
        """
        self._steps_left, self._alone = steps, alone
        if not self._durations:  # It will not idle in its first turn, which may be slow.
            self._seconds = LONGEST_TURN

    @property
    def active(self) -> bool:
        """Whether the next step takes a turn."""
        if self._steps_left <= 0 or self._has_given_up:
            return False
        return self._steps_left <= self._alone or workers_at(self._step) < self._workers

    @property
    def needs_turn(self) -> bool:
        began = self._began
        return self.active and (began is None or self._clock.monotonic() > began + self._seconds)

    def await_turn(self, deadline: Deadline) -> None:
        if self.needs_turn:
            self._ask(self._seconds, deadline)
            self._began = self._clock.monotonic()
            self.turns += 1

    def note_push(self, answers: Iterable[Answer]) -> None:
        """Ends the turn, and learns the model's age from the shards' answers."""
        if self._began is not None:
            self._note_duration(self._clock.monotonic() - self._began)
            self._began, self._unreported = None, True
        self._step = min((reply.step for reply, _ in answers if reply.step), default=self._step)
        self._steps_left -= 1

    def pass_turn(self) -> None:
        """Lets the next worker begin. `await_turn` does that too, in the same message."""
        if self._unreported:
            with contextlib.suppress(Error):
                self._ask(0.0, Deadline(self._clock, _END_SECONDS))

    def _note_duration(self, seconds: float) -> None:
        self._durations = [*self._durations, seconds][-_STEPS:]
        usual = statistics.median_low(self._durations)
        self._seconds = min(max(_MARGIN * usual, _SHORTEST_TURN), LONGEST_TURN)
        if usual > LONGEST_TURN and len(self._durations) == _STEPS:
            self._has_given_up = True
            warnings.warn(
                f"this worker leaves the warm-up, because its steps take over {LONGEST_TURN:g} s; "
                'workers that wait for one another in every step need mode="sync"',
                RuntimeWarning,
                stacklevel=2,
            )

    def _ask(self, seconds: float, deadline: Deadline) -> None:
        self._number += 1
        turn = Turn(client=self._client, number=self._number, seconds=seconds, step=self._step)
        turn.rank, turn.alone = self._rank, self._steps_left <= self._alone
        turn.pushed, self._unreported = self._unreported, False
        messages = {LEADER: Message(Request(turn=turn).SerializeToString())}
        while True:
            with contextlib.suppress(MapChanged):
                self._caller.exchange(self._directory.view.layout.version, messages, deadline)
                return
