"""Creates tables and parameters, so that one first value wins on all shards."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, Bytes, Floats, Ints
from ps.coordinator.placement import SPLIT_BYTES, Placer
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState
from ps.coordinator.state_file import StateFile
from ps.coordinator.upload import Upload
from ps.errors import Error, InvalidError, LimitError
from ps.layout import Layout
from ps.protocol.altering import check_same
from ps.protocol.catalog import Entry
from ps.protocol.control import CreateStore, DropStore, FillStore
from ps.protocol.messages import Retry
from ps.protocol.namespaces import STAGING, qualify
from ps.protocol.payloads import pack_rows, unpack_rows
from ps.protocol.spec import HISTORY, Spec
from ps.protocol.v1.ps_pb2 import Create


class _Rows(NamedTuple):
    """Consecutive rows of a first value. Only a table's have ids."""

    first: int  # The number of the first of them within the whole value.
    values: Floats
    ids: Ints


def read_spec(namespace: str, request: Create) -> Spec:
    try:
        data = json.loads(request.spec)
        spec = Spec.from_json(data)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidError(f"the spec is not JSON: {error}") from None
    if ours := [key for key in HISTORY if key in data]:
        raise InvalidError(f"a {data['kind']} has no option {ours[0]!r}")
    return spec.moved(namespace)


def check_room(state: ClusterState, specs: Iterable[Spec]) -> None:
    """Raises unless the catalog can take those of the specs that it does not have."""
    count = len(state.entries)
    for spec in specs:
        entry = state.entries.get(spec.qualified_name)
        staged = spec.qualified_name.startswith(qualify(STAGING, ""))
        if staged or (entry and entry.spec.namespace != spec.namespace):
            raise InvalidError(f"the name {spec.name!r} is reserved; choose another")
        count += entry is None
    if count > limits.PARAMETERS:
        raise LimitError(
            f"a cluster holds at most {limits.PARAMETERS:,} tables and parameters; "
            "client.drop makes room"
        )


class Catalog:
    """Adds to the cluster's tables and parameters.

    Any thread may call `has`. The rest is for the coordinator's working thread.
    """

    def __init__(self, state_file: StateFile, caller: ShardCaller) -> None:
        self._state_file, self._caller = state_file, caller
        self._placer: tuple[int, Placer] | None = None  # It holds for that version of the map.

    def has(self, spec: Spec) -> bool:
        """Returns whether it exists, and raises if its name exists with another spec."""
        entry = self._state_file.state.entries.get(spec.qualified_name)
        if entry is None or entry.spec.namespace != spec.namespace:
            return False
        check_same(entry.spec, spec)
        return True

    def create(self, spec: Spec, request: Create, value: Bytes | Upload) -> bool:
        """Makes it on the shards that will hold it, and only then enters it in the catalog.

        Nobody learns of it before that, so a failed attempt can be overwritten. Returns False if it
        exists already.
        """
        if self.has(spec):
            return False
        check_room(self._state_file.state, [spec])
        count = request.rows if spec.is_table else spec.rows
        whole = None
        if isinstance(value, Upload):
            value.check_alive()
            pieces: Iterable[_Rows] = _received(spec, value, count)
        elif len(value) > limits.PIECE_BYTES:
            pieces = _in_pieces(spec, _unpacked(spec, value, 0, count))
        else:
            whole, pieces = _unpacked(spec, value, 0, count), ()
        serial = self._state_file.state.serial + 1
        state = self._state_file.update(serial=serial, creating=serial)
        placer = self._placer_for(state)
        split_bytes = request.split_bytes if request.HasField("split_bytes") else SPLIT_BYTES
        entry = placer.place(spec, split_bytes)
        entry = entry._replace(created=serial, rewritten=state.checkpoint_generation)
        try:
            self._create_stores(state, entry, whole)
            self._fill_stores(state, entry, pieces, count)
        except (Error, Retry):
            with contextlib.suppress(Error):
                self._caller.tell(entry.holders(state.layout), DropStore(serial), seconds=2.0)
            raise
        self._state_file.update(
            entries={**state.entries, spec.qualified_name: entry}, creating=None
        )
        placer.add(entry)
        return True

    def clean_up(self) -> None:
        """Frees what the shards hold of a create or restore that was left unfinished."""
        state = self._state_file.state
        if state.creating is not None:
            self._caller.tell(range(state.layout.shards), DropStore(state.creating))
            self._state_file.update(creating=None)

    def _placer_for(self, state: ClusterState) -> Placer:
        """It is kept between creates, so that each need not add up the whole catalog."""
        if self._placer is None or self._placer[0] != state.layout.version:
            self._placer = state.layout.version, Placer(state.layout.shards, state.entries.values())
        return self._placer[1]

    def _create_stores(self, state: ClusterState, entry: Entry, whole: _Rows | None) -> None:
        """`whole` is the first value, unless that follows in pieces."""
        layout, messages = state.layout, {}
        for shard in entry.holders(layout):
            data, _, rows = _part_for(entry, layout, shard, whole) if whole else (NO_BYTES, 0, 0)
            messages[shard] = CreateStore(
                layout.version, state.serial, entry.spec, entry.home, rows, data
            )
        self._caller.tell_each(messages)

    def _fill_stores(
        self, state: ClusterState, entry: Entry, pieces: Iterable[_Rows], count: int
    ) -> None:
        """Sends a first value of `count` rows, a piece at a time."""
        layout, spec, name = state.layout, entry.spec, entry.spec.qualified_name
        for number, piece in enumerate(pieces, 1):
            last, messages = piece.first + len(piece.values) == count, {}
            for shard in entry.holders(layout):
                data, first, rows = _part_for(entry, layout, shard, piece)
                # The last piece makes a table evict, so every shard gets it even if it is empty.
                if rows or (last and spec.is_table):
                    messages[shard] = FillStore(
                        layout.version, state.serial, name, number, last, first, rows, data
                    )
            self._caller.tell_each(messages)
            self._caller.advance()


def _unpacked(spec: Spec, payload: Bytes, first: int, count: int) -> _Rows:
    """Reads `count` rows from a payload, and refuses weights that cannot be stored."""
    values, ids = unpack_rows(payload, count * spec.width, count * spec.is_table)
    largest = spec.largest_weight
    if not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
        raise InvalidError(f"the first value of {spec.name!r} has NaN or infinity")
    return _Rows(first, values.reshape(-1, spec.width), ids)


def _in_pieces(spec: Spec, whole: _Rows) -> Iterator[_Rows]:
    count = spec.rows_in_a_piece
    for first in range(0, len(whole.values), count):
        yield _Rows(first, whole.values[first : first + count], whole.ids[first : first + count])


def _received(spec: Spec, upload: Upload, total: int) -> Iterator[_Rows]:
    """Yields the pieces as the client sends them. One of the wrong size is refused."""
    first = 0
    while first < total:
        payload = upload.take(first)
        count = len(payload) // (4 * spec.width + 8 * spec.is_table)
        yield _unpacked(spec, payload, first, min(max(count, 1), total - first))
        first += count


def _part_for(entry: Entry, layout: Layout, shard: int, rows: _Rows) -> tuple[Bytes, int, int]:
    """Returns a shard's payload of these rows, the number of its first row, and their count."""
    if entry.spec.is_table:
        own = np.flatnonzero(layout.owners_of(rows.ids) == shard)
        return pack_rows(rows.values[own], rows.ids[own]), 0, len(own)
    start, stop = (max(row - rows.first, 0) for row in entry.span(layout, shard))
    values = rows.values[start:stop]
    return values.reshape(-1).view(np.uint8), rows.first + start, len(values)
