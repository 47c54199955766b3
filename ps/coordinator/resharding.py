"""Changing the number of shards. The phase is on disk, so a restarted coordinator carries on.

start   Start the new shards. Nothing else has changed yet.
freeze  Stop writes, finish the decided round, and note which pushes were half applied: the *cut*.
thaw    Only if some shard could not be frozen: go on as before.
copy    Each shard fetches the rows that it gains from the shards that lose them.
commit  Shards take up the new map and drop what they lost. Only then do clients see it.

If copying fails, the old map is committed under a new version. Either way a client with an
unanswered push asks for the cut, and sends again exactly what had not been applied. The cut also
has how many pushes of each client each shard held, from which a client learns of any that it lost.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ps.coordinator.memory import send_shares
from ps.coordinator.placement import Loads
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import Records, State
from ps.errors import Error, LimitError, StorageError, UnavailableError
from ps.layout import SPREAD, Layout
from ps.protocol.catalog import Entry
from ps.protocol.push_history import PushHistory, Receipt, missing
from ps.protocol.view import LEADER

_CUTS = 16  # a client that sleeps through more moves than this cannot learn its push's fate

_log = logging.getLogger(__name__)


def plan_move(records: Records, shards: int) -> None:
    state = records.state
    if shards == state.layout.shards:
        return
    entries, loads = dict(state.entries), Loads(shards, state.entries.values())
    for name, (spec, home) in state.entries.items():
        if home >= shards or (home == SPREAD and 0 < spec.rows < shards):
            entries[name] = loads.add(loads.place(spec))
    target = state.layout.resized(shards).to_json()
    homes = {name: entry.home for name, entry in entries.items()}
    move = {"phase": "start", "target": target, "homes": homes, "attempt": state.serial + 1}
    records.update(move=move, serial=state.serial + 1)


def resume(records: Records, fleet: ShardCaller, start_shards: Callable[[], None]) -> None:
    """Finish or abandon the move. After an error `move` may remain, for another call."""
    if not (move := records.state.move):
        return
    started = fleet.clock.monotonic()
    what = f"scaling from {records.state.layout.shards} to {move['target']['shards']} shards"
    try:
        _run_phases(records, fleet, start_shards)
    except Error as error:
        _log.warning("%s failed after %.1f s: %s", what, fleet.clock.monotonic() - started, error)
        raise
    _log.info("%s took %.1f s", what, fleet.clock.monotonic() - started)


def _run_phases(records: Records, fleet: ShardCaller, start_shards: Callable[[], None]) -> None:
    failure: Error | None = None

    def enter(phase: str, **more: Any) -> None:
        records.update(move={**(records.state.move or {}), "phase": phase, **more})

    while move := records.state.move:
        state = records.state
        if move["phase"] == "start":
            try:
                start_shards()
                fleet.tell(range(state.wanted), "status")
            except Error:
                records.update(move=None, retired=[*range(state.layout.shards, state.wanted)])
                raise
            enter("freeze")
        elif move["phase"] == "freeze":
            try:
                frozen = _freeze(state, fleet)
            except (LimitError, StorageError) as error:
                failure = error
                enter("thaw")
            else:
                enter("copy", **frozen)
        elif move["phase"] == "thaw":
            terms = {"version": state.layout.version, "attempt": move.get("attempt", 0)}
            fleet.tell(range(state.layout.shards), "thaw", **terms)
            records.update(move=None, retired=[*range(state.layout.shards, state.wanted)])
        elif move["phase"] == "copy":
            try:
                _copy(records, fleet)
            except Error as error:
                failure = error
            enter("commit", abandoned=failure is not None)
        else:
            _commit(records, fleet)
    if failure:
        raise failure


def applied_by(state: State, version: int, client: str, number: int) -> list[int]:
    """The shards that had applied a client's push when that version of the map ended."""
    if str(version) not in state.cuts:
        raise UnavailableError(
            f"the cluster was scaled more than {_CUTS} times during one push, whose fate is unknown"
        )
    last, shards, *_ = state.cuts[str(version)].get(client, (0, []))
    return list(shards) if last == number else []


def lost_by(
    state: State, version: int, client: str, acknowledged: Sequence[int]
) -> list[int] | None:
    """How many of a client's pushes each shard had lost by then; None if that is forgotten."""
    if str(version) not in state.cuts:
        return None
    _, _, *counts = state.cuts[str(version)].get(client, (0, [], []))
    if not counts:  # the cut is of format version 1
        return None
    receipts = {shard: Receipt(0, pushes, lost, ()) for shard, pushes, lost in counts[0]}
    return [missing(receipts.get(shard), count) for shard, count in enumerate(acknowledged)]


def _freeze(state: State, fleet: ShardCaller) -> dict[str, Any]:
    assert state.move
    shards = range(state.layout.shards)
    terms = {"version": state.layout.version, "attempt": state.move.get("attempt", 0)}
    decision = fleet.tell(shards, "freeze", **terms)[LEADER]["decision"]
    fleet.finish_round(decision)
    frozen = fleet.tell(shards, "freeze", **terms)
    ledgers = {s: PushHistory.from_json(frozen[s]["ledger"]).receipts() for s in shards}
    cut, behind = {}, {name: dict.fromkeys(shards, 0) for name in state.entries}
    for client in sorted({client for ledger in ledgers.values() for client in ledger}):
        receipts = {s: ledger[client] for s, ledger in ledgers.items() if client in ledger}
        last = max(receipt.number for receipt in receipts.values())
        done = [s for s, receipt in receipts.items() if receipt.number == last]
        counts = [[s, receipt.pushes, receipt.lost] for s, receipt in receipts.items()]
        cut[client] = last, done, counts
        if len(done) < len(shards):
            for name in {name for s in done for name in receipts[s].stepped} & behind.keys():
                for shard in set(shards).difference(done):
                    behind[name][shard] += 1
    # A half-applied push counts as a step from now on; its rest will come as `resumed`.
    progress = {}
    for name, entry in state.entries.items():
        parts = {s: frozen[s]["progress"][name] for s in entry.holders(state.layout)}
        step = max(part["step"] + behind[name][s] for s, part in parts.items())
        progress[name] = {**max(parts.values(), key=lambda part: part["step"]), "step": step}
    rollbacks = [frozen[s]["rollbacks"] for s in shards]
    return {"cut": cut, "progress": progress, "round": decision["round"], "rollbacks": rollbacks}


def _copy(records: Records, fleet: ShardCaller) -> None:
    state = records.state
    assert state.move
    version, target = state.layout.version, Layout.from_json(state.move["target"])
    entries = [entry.to_json() for entry in _moved_entries(state).values()]
    send_shares(records, fleet, state.wanted)
    fleet.tell(range(state.wanted), "prepare", entries, version=version, target=target.to_json())
    queues = _sources(state, target)
    cursors: dict[int, tuple[int, list[int]]] = {}  # by taker: the source's epoch, and a cursor
    deadline = fleet.deadline()
    while queues:
        view, messages = records.view, {}
        for taker, (source, *_) in queues.items():
            member = view.shards[source]
            if taker not in cursors or cursors[taker][0] != member.epoch:
                cursors[taker] = member.epoch, [0, 0]  # recovery reorders a shard's rows
            messages[taker] = fleet.message(
                "fetch",
                version=version,
                shard=source,
                endpoint=member.endpoint,
                epoch=member.epoch,
                cursor=cursors[taker][1],
            )
        answers = fleet.send(messages)
        for taker, answer in answers.items():
            if "trouble" in answer:
                continue
            fleet.advance()
            deadline = fleet.deadline()
            if answer["cursor"]:
                cursors[taker] = cursors[taker][0], answer["cursor"]
            else:
                del cursors[taker], queues[taker][0]
                if not queues[taker]:
                    del queues[taker]
        if all("trouble" in answer for answer in answers.values()):
            if deadline.left() <= 0:
                taker, answer = answers.popitem()
                raise UnavailableError(
                    f"no rows from shard {queues[taker][0]}: {answer['trouble']}"
                )
            deadline.pause()


def _sources(state: State, target: Layout) -> dict[int, list[int]]:
    """For each shard that gains anything, the shards that it gains from."""
    pairs = set(zip(target.owners, state.layout.owners, strict=True))
    for name, new in _moved_entries(state).items():
        old = state.entries[name]
        if not new.spec.is_table:
            for taker in new.holders(target):
                start, stop = new.span(target, taker)
                spans = {s: old.span(state.layout, s) for s in old.holders(state.layout)}
                pairs.update((taker, s) for s, (a, b) in spans.items() if a < stop and start < b)
    queues: dict[int, list[int]] = {}
    # Takers start from different sources, so that they do not queue up at one.
    for taker, source in sorted(pairs, key=lambda p: (p[0], (p[1] - p[0]) % state.layout.shards)):
        if taker != source:
            queues.setdefault(taker, []).append(source)
    return queues


def _commit(records: Records, fleet: ShardCaller) -> None:
    state = records.state
    move, version = state.move, state.layout.version
    assert move
    if move["abandoned"]:
        layout, entries = replace(state.layout, version=version + 1), state.entries
    else:
        layout, entries = Layout.from_json(move["target"]), _moved_entries(state)
    send_shares(records, fleet, layout.shards)
    fleet.tell(
        range(layout.shards),
        "commit",
        move["progress"],
        version=version,
        layout=layout.to_json(),
        abandoned=move["abandoned"],
        era=state.era,
        round=move["round"],
        rollbacks=sum(move.get("rollbacks", [])[layout.shards :]),
    )
    cuts = dict([*state.cuts.items(), (str(version), move["cut"])][-_CUTS:])
    retired = [*range(layout.shards, state.wanted)]
    with contextlib.suppress(Error):  # one that does not answer serves nobody either
        fleet.send(dict.fromkeys(retired, fleet.message("remove", version=version)), 2.0)
    records.update(layout=layout, entries=entries, cuts=cuts, move=None, retired=retired)


def _moved_entries(state: State) -> dict[str, Entry]:
    assert state.move
    homes = state.move["homes"]
    return {name: entry._replace(home=homes[name]) for name, entry in state.entries.items()}
