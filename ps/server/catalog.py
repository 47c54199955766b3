"""Creating tables and parameters, so that one first value wins on all shards."""

import contextlib
import json

import numpy as np

from ps import limits
from ps.arrays import Bytes
from ps.errors import Error, InvalidError, LimitError
from ps.protocol.payloads import pack_rows, unpack_rows
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Create
from ps.protocol.view import Entry
from ps.server.fleet import Fleet
from ps.server.records import SPLIT_BYTES, Records, State, place


def read_spec(request: Create) -> Spec:
    try:
        return Spec.from_json(json.loads(request.spec))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidError(f"the spec is not JSON: {error}") from None


def exists(state: State, spec: Spec) -> bool:
    if entry := state.entries.get(spec.name):
        entry.spec.check_same(spec)
    return entry is not None


def create(records: Records, fleet: Fleet, spec: Spec, request: Create, payload: Bytes) -> None:
    """Nobody learns of it until every shard has it, so a failed attempt can be overwritten."""
    if exists(records.state, spec):
        return
    if len(records.state.entries) >= limits.PARAMETERS:
        raise LimitError(f"a cluster holds at most {limits.PARAMETERS:,} tables and parameters")
    id_count = request.rows if spec.is_table else 0
    values, ids = unpack_rows(payload, (id_count or spec.rows) * spec.width, id_count)
    if (
        not -spec.largest_weight
        <= values.min(initial=0)
        <= values.max(initial=0)
        <= spec.largest_weight
    ):
        raise InvalidError(f"the first value of {spec.name!r} has NaN or infinity")
    values = values.reshape(-1, spec.width)
    state = records.update(serial=records.state.serial + 1)
    layout = state.layout
    split_bytes = request.split_bytes if request.HasField("split_bytes") else SPLIT_BYTES
    entry = Entry(spec, place(spec, state.entries, layout.shards, split_bytes))
    arguments = {**entry.to_json(), "serial": state.serial, "version": layout.version}
    owners, messages = layout.owners_of(ids), {}
    for shard in entry.holders(layout):
        if spec.is_table:
            rows = np.flatnonzero(owners == shard)
            data, count = pack_rows(values[rows], ids[rows]), len(rows)
        else:
            data, count = values[slice(*entry.span(layout, shard))].reshape(-1).view(np.uint8), 0
        messages[shard] = fleet.message("create", data, rows=count, **arguments)
    try:
        fleet.send(messages)
    except Error:
        with contextlib.suppress(Error):
            fleet.send(dict.fromkeys(messages, fleet.message("undo", serial=state.serial)), 2.0)
        raise
    records.update(entries={**state.entries, spec.name: entry})
