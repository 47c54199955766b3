"""Creating tables and parameters, so that one first value wins on all shards."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, Bytes, Floats, Ints
from ps.coordinator.placement import SPLIT_BYTES, Loads
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import Records, State
from ps.coordinator.upload import Upload
from ps.errors import Error, InvalidError, LimitError
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.messages import Retry
from ps.protocol.payloads import pack_rows, unpack_rows
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Create


class _Rows(NamedTuple):
    """Consecutive rows of a first value. Only a table's have ids."""

    first: int
    values: Floats
    ids: Ints


def read_spec(request: Create) -> Spec:
    try:
        return Spec.from_json(json.loads(request.spec))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidError(f"the spec is not JSON: {error}") from None


def exists(state: State, spec: Spec) -> bool:
    if entry := state.entries.get(spec.name):
        entry.spec.check_same(spec)
    return entry is not None


class Catalog:
    """For the coordinator's working thread."""

    def __init__(self, records: Records, fleet: ShardCaller) -> None:
        self._records, self._fleet = records, fleet
        self._loads: tuple[int, Loads] | None = None  # with the version of the map

    def create(self, spec: Spec, request: Create, value: Bytes | Upload) -> None:
        """Nobody learns of it until every shard has it, so a failed attempt can be overwritten."""
        records, fleet = self._records, self._fleet
        if exists(records.state, spec):
            return
        if len(records.state.entries) >= limits.PARAMETERS:
            raise LimitError(f"a cluster holds at most {limits.PARAMETERS:,} tables and parameters")
        count = request.rows if spec.is_table else spec.rows
        whole = None
        if isinstance(value, Upload):
            value.check_alive()
            pieces: Iterable[_Rows] = _received(spec, value, count)
        elif len(value) > limits.PIECE_BYTES:
            pieces = _cut(spec, _unpacked(spec, value, 0, count))
        else:
            whole, pieces = _unpacked(spec, value, 0, count), ()
        serial = records.state.serial + 1
        state = records.update(serial=serial, creating=serial)
        if self._loads is None or self._loads[0] != state.layout.version:
            self._loads = state.layout.version, Loads(state.layout.shards, state.entries.values())
        loads = self._loads[1]
        split_bytes = request.split_bytes if request.HasField("split_bytes") else SPLIT_BYTES
        entry = loads.place(spec, split_bytes)
        try:
            self._send(state, entry, whole, pieces, count)
        except (Error, Retry):
            undo = fleet.message("undo", serial=state.serial)
            with contextlib.suppress(Error):
                fleet.send(dict.fromkeys(entry.holders(state.layout), undo), 2.0)
            raise
        records.update(entries={**state.entries, spec.name: entry}, creating=None)
        loads.add(entry)

    def clean_up(self) -> None:
        """Free what the shards hold of a create that the last coordinator left unfinished."""
        state = self._records.state
        if state.creating is not None:
            self._fleet.tell(range(state.layout.shards), "undo", serial=state.creating)
            self._records.update(creating=None)

    def _send(
        self, state: State, entry: Entry, whole: _Rows | None, pieces: Iterable[_Rows], count: int
    ) -> None:
        fleet, layout, messages = self._fleet, state.layout, {}
        attempt = {"serial": state.serial, "version": layout.version}
        for shard in entry.holders(layout):
            data, _, rows = _share(entry, layout, shard, whole) if whole else (NO_BYTES, 0, 0)
            messages[shard] = fleet.message("create", data, rows=rows, **entry.to_json(), **attempt)
        fleet.send(messages)
        for number, piece in enumerate(pieces, 1):
            last = piece.first + len(piece.values) == count
            messages, named = (
                {},
                {"name": entry.spec.name, "piece": number, "last": last, **attempt},
            )
            for shard in entry.holders(layout):
                data, first, rows = _share(entry, layout, shard, piece)
                if rows or (last and entry.spec.is_table):  # The last makes a table evict.
                    messages[shard] = fleet.message("fill", data, first=first, rows=rows, **named)
            fleet.send(messages)
            fleet.advance()


def _unpacked(spec: Spec, payload: Bytes, first: int, count: int) -> _Rows:
    values, ids = unpack_rows(payload, count * spec.width, count * spec.is_table)
    largest = spec.largest_weight
    if not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
        raise InvalidError(f"the first value of {spec.name!r} has NaN or infinity")
    return _Rows(first, values.reshape(-1, spec.width), ids)


def _cut(spec: Spec, whole: _Rows) -> Iterator[_Rows]:
    count = spec.rows_in_a_piece
    for first in range(0, len(whole.values), count):
        yield _Rows(first, whole.values[first : first + count], whole.ids[first : first + count])


def _received(spec: Spec, upload: Upload, total: int) -> Iterator[_Rows]:
    first = 0
    while first < total:
        payload = upload.take(first)
        count = len(payload) // (4 * spec.width + 8 * spec.is_table)
        yield _unpacked(spec, payload, first, min(max(count, 1), total - first))
        first += count


def _share(entry: Entry, layout: Layout, shard: int, rows: _Rows) -> tuple[Bytes, int, int]:
    """A shard's payload of these rows, the number of its first row, and how many it has."""
    if entry.spec.is_table:
        own = np.flatnonzero(layout.owners_of(rows.ids) == shard)
        return pack_rows(rows.values[own], rows.ids[own]), 0, len(own)
    start, stop = (max(row - rows.first, 0) for row in entry.span(layout, shard))
    values = rows.values[start:stop]
    return values.reshape(-1).view(np.uint8), rows.first + start, len(values)
