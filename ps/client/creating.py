"""Asks the coordinator to create a table or parameter, with a large first value in pieces."""

import json
import os
import secrets

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, NO_INTS, Bytes, Floats, Ints
from ps.client.directory import Directory
from ps.client.routing import check_size
from ps.errors import InvalidError
from ps.protocol.deadline import Deadline
from ps.protocol.payloads import pack_rows
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Create, Reply, Request


def create(
    directory: Directory, spec: Spec, values: Floats | None, ids: Ints | None, deadline: Deadline
) -> bool:
    """Creates what `spec` declares, and returns False if it existed.

    `values` is flat, and for a table has a row for each id.
    """
    request = Create(spec=json.dumps(spec.declaration()), split_bytes=_split_bytes())
    request.known_version = directory.view.layout.version

    def ask(payload: Bytes) -> Reply:
        message = directory.message(Request(create=request), payload)
        return directory.coordinator.call(message, deadline).reply

    if values is None:
        return ask(NO_BYTES).created
    keys = NO_INTS if ids is None else ids.reshape(-1)
    request.rows = len(keys)
    check_size(None, values.nbytes + keys.nbytes)
    if values.nbytes + keys.nbytes <= limits.PIECE_BYTES:
        return ask(_packed(values, keys)).created
    request.id, rows = secrets.token_hex(8), values.reshape(-1, spec.width)
    count, furthest = spec.rows_in_a_piece, 0
    reply = ask(NO_BYTES)
    while reply.HasField("next_row"):
        request.first_row = first = reply.next_row
        # After a restart the coordinator asks for the first piece again, which is no progress.
        deadline.note(create, furthest := max(first, furthest))
        reply = ask(_packed(rows[first : first + count], keys[first : first + count]))
    return reply.created


def _packed(values: Floats, ids: Ints) -> Bytes:
    return pack_rows(values, ids) if len(ids) else values.reshape(-1).view(np.uint8)


def _split_bytes() -> int | None:
    """Returns the size from which the user wants a parameter spread over all shards, if any."""
    text = os.environ.get("SHARDWELL_SPLIT_BYTES", "").strip()
    if text and not text.isdecimal():
        raise InvalidError(f"SHARDWELL_SPLIT_BYTES is not a size: {text!r}")
    return min(int(text), 2**63) if text else None
