"""Hands out epochs, and knows which incarnation of each shard is the current one."""

import logging
import time
from typing import Any

from ps.coordinator.memory import share_of
from ps.coordinator.state import Records
from ps.protocol.codec import from_data
from ps.protocol.control import ProcessFacts
from ps.protocol.messages import Retry
from ps.protocol.v1.ps_pb2 import Reply

_log = logging.getLogger(__name__)


class ShardRegistry:
    def __init__(self, records: Records) -> None:
        self._records = records
        # The records' lock guards both of these.
        self.facts: dict[int, ProcessFacts] = {}
        # When each shard last said that it serves or, if it has not, when it first reported.
        self._heard: dict[int, float] = {}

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
            "starts": seat.starts,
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
    ) -> dict[str, Any]:
        """Returns a verdict, which is "ok", "replaced", or "again" if the shard should enlist anew.

        With "ok" comes the shard's share of its machine's memory.
        """
        records = self._records
        with records.lock:
            state = records.state
            seat = state.seat(index)
            if index >= state.wanted or epoch < seat.epoch:
                return {"verdict": "replaced"}
            # A later incarnation was also told to start afresh, and may yet wipe the files.
            if not seat.has_state and epoch < seat.issued:
                return {"verdict": "again"}
            if epoch > seat.epoch:
                seats = state.with_seat(index, epoch=epoch, endpoint=None)
                state = records.update(seats=seats)
            if endpoint and tuple(endpoint) != state.seat(index).endpoint:
                seats = state.with_seat(
                    index, endpoint=tuple(endpoint), has_state=True, starts=seat.starts + 1
                )
                state = records.update(seats=seats)
                self._log_arrival(index, endpoint[0], seat.starts)
            if endpoint or index not in self._heard:
                self._heard[index] = time.perf_counter()
            if failure == Reply.OK:
                records.failures.pop(index, None)
            elif records.failures.get(index) != (failure, message):
                records.failures[index] = failure, message
                _log.warning("shard %d cannot serve: %s", index, message)
            self.facts[index] = from_data(facts, ProcessFacts)
            records.lock.notify_all()
            return {"verdict": "ok", "share": share_of(index, state, self.facts)}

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
            self._heard.pop(index, None)

    def condition(self, index: int) -> str:
        """Of a shard that does not answer."""
        if index in self._records.failures:
            return "failed"
        starting = self._records.state.seat(index).endpoint is None
        return "recovering" if starting and index in self.facts else "down"

    def _log_arrival(self, index: int, address: str, restarts: int) -> None:
        now = time.perf_counter()
        seconds = now - self._heard.get(index, now)
        if restarts:
            message = "shard %d is back at %s after %.1f s (restart %d)"
            _log.info(message, index, address, seconds, restarts)
        else:
            _log.info("shard %d serves at %s after %.1f s", index, address, seconds)
