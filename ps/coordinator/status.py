"""The cluster's status, as plain data."""

import contextlib
import time
from typing import Any

from ps.coordinator.registry import ShardRegistry
from ps.coordinator.state import Records
from ps.errors import Error
from ps.protocol.caller import Caller, Outcome
from ps.protocol.clock import Clock
from ps.protocol.codec import to_data
from ps.protocol.control import GetStatus, ShardStatus, StoreStatus
from ps.protocol.deadline import Deadline
from ps.protocol.transport import Transport
from ps.protocol.view import LEADER, View
from ps.settings import Settings

PROBE_SECONDS = 2.0


def collect(
    settings: Settings,
    records: Records,
    roster: ShardRegistry,
    transport: Transport,
    clock: Clock,
    seconds: float = PROBE_SECONDS,
) -> dict[str, Any]:
    """Shards have at most `seconds` to answer. What is "partial" lacks those that did not."""
    state, view = records.state, records.view
    deadline = Deadline(clock, min(seconds, PROBE_SECONDS))
    found = _ask_shards(settings.run, records, view, transport, deadline)
    stores = [answer.stores for answer in found.values()]
    groups = {index: answer.group for index, answer in found.items()}
    shards = []
    for index, member in enumerate(view.shards):
        facts = found[index].facts if index in found else roster.facts.get(index)
        shards.append(
            {
                "index": index,
                "state": "serving" if index in found else roster.condition(index),
                "error": member.message or None,
                "address": member.endpoint.address or None,
                "restarts": max(state.seat(index).starts - 1, 0),
                **dict.fromkeys(("pid", "node", "device")),
                **(to_data(facts) if facts else {}),
                **(found[index].figures if index in found else {}),
            }
        )
    parameters = {}
    silent = set(range(state.layout.shards)) - found.keys()
    for name, entry in state.entries.items():
        spec = entry.spec
        parts = [held[name] for held in stores if name in held] or [StoreStatus()]
        steps, rows, sizes, nonfinite = zip(*parts, strict=True)
        parameters[name] = {
            "kind": "table" if spec.is_table else "parameter",
            "shape": list(spec.shape),
            "optimizer": spec.optimizer and type(spec.optimizer).__name__,
            "step": max(steps),
            "rows": sum(rows),
            "bytes": sum(sizes),
            "nonfinite_rows": sum(nonfinite),
            "partial": not silent.isdisjoint(entry.holders(state.layout)),
        }
    counts = [answer.figures["rows"] for answer in found.values()]
    saved = state.checkpoint
    return {
        "cluster": state.cluster,
        "state_dir": settings.state_dir,
        "durability": settings.durability,
        "map_version": state.layout.version,
        "scaling": state.move is not None,
        "restarts": state.restarts,
        "checkpoint": {
            "path": saved and saved["path"],
            "age_seconds": saved and time.time() - saved["created"],
        },
        "partial": bool(silent),
        "skew": max(counts) * len(counts) / sum(counts) if sum(counts) else 1.0,
        "group": groups.get(LEADER),
        "parameters": parameters,
        "shards": shards,
    }


def _ask_shards(
    key: str, records: Records, view: View, transport: Transport, deadline: Deadline
) -> dict[int, ShardStatus]:
    """Those that answer at the first try."""
    message, outcome = GetStatus().encode(key), Outcome()
    messages = {i: message for i, member in enumerate(view.shards) if member.endpoint.address}
    with contextlib.closing(Caller(transport, records)) as caller, contextlib.suppress(Error):
        caller.attempt(view, messages, deadline.seconds, deadline, outcome)
    return {index: GetStatus().read(answer) for index, answer in outcome.answers.items()}
