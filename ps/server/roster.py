"""Hands out epochs, and knows which incarnation of each shard is the current one."""

from typing import Any

from ps.protocol.messages import Retry
from ps.protocol.v1.ps_pb2 import Reply
from ps.server.records import Records


class Roster:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.facts: dict[int, dict[str, Any]] = {}

    def enlist(self, index: int) -> dict[str, Any]:
        """Displaces nobody yet, so a late repeat of this request only wastes a number."""
        with self._records.lock:
            state = self._records.state
            if index >= state.wanted:
                raise Retry(f"the cluster has no shard {index}")
            seat = state.seat(index)
            self._records.update(seats=state.with_seat(index, issued=seat.issued + 1))
        restore = None
        if state.restored and state.layout.version == 1 and index < state.layout.shards:
            homes = {name: entry.home for name, entry in state.entries.items()}
            restore = {**state.restored, "homes": homes}
        return {
            "cluster": state.cluster,
            "epoch": seat.issued + 1,
            "fresh": not seat.has_state,
            "layout": state.layout.to_json(),
            "restore": restore,
        }

    def report(
        self,
        index: int,
        epoch: int,
        endpoint: list[str] | None,
        failure: int,
        message: str,
        facts: dict[str, Any],
    ) -> str:
        """The verdict: "ok", "replaced", or "again" if it should enlist anew."""
        records = self._records
        with records.lock:
            state = records.state
            seat = state.seat(index)
            if index >= state.wanted or epoch < seat.epoch:
                return "replaced"
            # A later incarnation was also told to start afresh, and may yet wipe the files.
            if not seat.has_state and epoch < seat.issued:
                return "again"
            if epoch > seat.epoch:
                seats = state.with_seat(index, epoch=epoch, endpoint=None)
                state = records.update(seats=seats)
            if endpoint and tuple(endpoint) != state.seat(index).endpoint:
                seats = state.with_seat(
                    index, endpoint=tuple(endpoint), has_state=True, starts=seat.starts + 1
                )
                records.update(seats=seats)
            if failure == Reply.OK:
                records.failures.pop(index, None)
            else:
                records.failures[index] = failure, message
            self.facts[index] = facts
            records.lock.notify_all()
            return "ok"

    def vacate(self, index: int) -> None:
        """For a removed shard: whoever takes the seat next starts afresh."""
        records = self._records
        with records.lock:
            issued = records.state.seat(index).issued + 1
            changes = {"endpoint": None, "has_state": False, "starts": 0}
            records.update(
                seats=records.state.with_seat(index, issued=issued, epoch=issued, **changes),
                retired=[other for other in records.state.retired if other != index],
            )
            records.failures.pop(index, None)
            self.facts.pop(index, None)

    def condition(self, index: int) -> str:
        """Of a shard that does not answer."""
        if index in self._records.failures:
            return "failed"
        starting = self._records.state.seat(index).endpoint is None
        return "recovering" if starting and index in self.facts else "down"
