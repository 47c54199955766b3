"""Counts what each shard has acknowledged, so that a worker hears of every push that one loses."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping

from ps.client.directory import Directory
from ps.errors import Error, LostPushWarning, UnavailableError
from ps.protocol.caller import Caller, MapChanged
from ps.protocol.clock import Clock
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.v1.ps_pb2 import Push, Request
from ps.protocol.view import View

_NOTHING = 0, 0, 0
_ASK_SECONDS = 30.0  # The time between tries at a coordinator that does not answer.


class Receipts:
    """The number of this client's pushes that each shard has acknowledged.

    A shard keeps the same count with its rows, so a count that is behind there shows a loss.
    Counts start afresh with each map. The coordinator keeps the shards' last ones for comparison.
    """

    def __init__(self, client: str, caller: Caller, directory: Directory, clock: Clock) -> None:
        self._client, self._caller, self._directory = client, caller, directory
        self.version = 0  # The version of the map that the counts are about.
        # For each shard: the count, the number of its last push, and the epoch that confirmed it.
        self._shards: dict[int, tuple[int, int, int]] = {}
        self._earlier: dict[int, list[int]] = {}  # The counts under replaced maps, by version.
        self._clock, self._ask_at = clock, 0.0
        self._warnings: list[str] = []  # The warnings that `warn` has yet to give.

    def count(self, shard: int, with_push: int = 0) -> int:
        """Returns a shard's count, including the push numbered `with_push` if it is not yet."""
        count, number, _ = self._shards.get(shard, _NOTHING)
        return count + (with_push > number)

    def add(self, view: View, number: int, shards: Iterable[int]) -> None:
        """Counts a push on those shards. Repeating this does not count it again."""
        for shard in shards:
            self._shards[shard] = self.count(shard, number), number, view.shards[shard].epoch

    def acknowledge(self, view: View, number: int, answers: Mapping[int, Answer]) -> None:
        """Counts an asynchronous push. A shard that reports a loss has taken over our count."""
        self.add(view, number, answers)
        for shard, (reply, _) in answers.items():
            if reply.lost:
                self._note_loss(shard, reply.lost)

    def confirm(self, view: View, answers: Mapping[int, Answer]) -> None:
        """Takes answers that only compared the counts. After a loss, we take over the shard's."""
        for shard, (reply, _) in answers.items():
            if reply.lost:
                self._note_loss(shard, reply.lost)
            if held := self._shards.get(shard):
                self._shards[shard] = held[0] - reply.lost, held[1], view.shards[shard].epoch

    def follow(self, version: int) -> None:
        """Starts the counts of a new map. The old ones wait for `ask_coordinator`."""
        if self._shards:
            counts = [self.count(shard) for shard in range(max(self._shards) + 1)]
            self._earlier[self.version] = counts
        self.version, self._shards = version, {}

    def ask_coordinator(self, deadline: Deadline) -> None:
        """Compares the counts under earlier maps with the coordinator's.

        Pushes must go on while the coordinator is down, so a failure only puts this off.
        """
        if not self._earlier or self._clock.monotonic() < self._ask_at:
            return
        try:
            for version, counts in list(self._earlier.items()):
                lost = self._directory.lost_by(version, self._client, counts, deadline)
                if lost is None:
                    self._note_doubt("the cluster has been scaled too often since its last push")
                for shard, count in enumerate(lost or ()):
                    if count:
                        self._note_loss(shard, count)
                del self._earlier[version]
        except Error:
            self._ask_at = self._clock.monotonic() + _ASK_SECONDS

    def audit(self, deadline: Deadline) -> None:
        """Compares counts with the shards that have restarted since they last confirmed them."""
        if not (self._shards or self._earlier):
            return
        # A silent coordinator alone is no reason to warn, since the cluster may have shut down.
        reached = self._directory.try_load(deadline)
        try:
            while (view := self._directory.view).layout.version == self.version:
                messages = {shard: self._audit_message(shard) for shard in self._restarted()}
                if messages and not reached:
                    raise UnavailableError("the coordinator does not answer")
                with contextlib.suppress(MapChanged):
                    self.confirm(view, self._caller.exchange(self.version, messages, deadline))
                    break
            else:
                self.follow(view.layout.version)
        except Error as error:
            self._note_doubt(str(error))
        if reached:
            self._ask_at = 0.0
            self.ask_coordinator(deadline)
        if self._earlier:
            self._note_doubt("the coordinator does not answer")

    def warn(self) -> None:
        """Warns of the losses that have been found since the last call."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), LostPushWarning, stacklevel=2)

    def _restarted(self) -> list[int]:
        shards = self._directory.view.shards
        return [
            shard
            for shard, (_, _, epoch) in self._shards.items()
            if shard < len(shards) and shards[shard].epoch != epoch
        ]

    def _audit_message(self, shard: int) -> Message:
        push = Push(action=Push.AUDIT, client=self._client, acknowledged=self.count(shard))
        return Message(Request(push=push).SerializeToString())

    def _note_loss(self, shard: int, lost: int) -> None:
        self._warnings.append(
            f"shard {shard} restarted without the last {lost} of this worker's acknowledged "
            "pushes; a higher durability would have kept them"
        )

    def _note_doubt(self, reason: str) -> None:
        if self._directory.unlogged:
            self._warnings.append(
                "this worker cannot tell whether a shard restarted without some of its pushes, so "
                f"see `rollbacks` in the status: {reason}"
            )
