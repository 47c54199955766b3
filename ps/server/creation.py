"""Making a shard's part of a new table or parameter."""

from typing import Any

from ps.arrays import Bytes
from ps.protocol.payloads import unpack_rows
from ps.protocol.view import Entry
from ps.server import update
from ps.server.batch import Batch
from ps.server.holdings import Holdings
from ps.server.piece import Piece
from ps.server.table import Table


def create(holdings: Holdings, arguments: dict[str, Any], head: bytes, payload: Bytes) -> None:
    """A store that is here already is what a failed attempt left, and a later one replaces it."""
    model, entry, serial = holdings.model, Entry.from_json(arguments), arguments["serial"]
    spec = entry.spec
    existing = model.stores.get(spec.name)
    if existing is not None and existing.serial >= serial:
        return
    store = model.new_store(entry, serial)
    assert store is not None
    rows = arguments["rows"]
    if not holdings.replaying:
        growth = store.growth(rows) if isinstance(store, Table) else 0
        model.check_budget(store.bytes + growth, repr(spec.name))
    if isinstance(store, Piece):
        store.fill(unpack_rows(payload, store.size, 0)[0])
    elif isinstance(store, Table) and rows:
        values, ids = unpack_rows(payload, rows * spec.width, rows)
        batch = Batch.of([(store, ids, values[:0])], [])
        batch.values, batch.size = values, len(values)
        store.reserve(rows)
        update.assign(model, batch, model.find(batch))
    with holdings.committing(head, payload):
        model.set_stores([*model.stores.values(), store])


def undo(holdings: Holdings, arguments: dict[str, Any], head: bytes, payload: Bytes) -> None:
    """Free what an attempt made here before another shard refused it."""
    stores = holdings.model.stores.values()
    kept = [store for store in stores if store.serial != arguments["serial"]]
    if len(kept) < len(stores):
        with holdings.committing(head, payload):
            holdings.model.set_stores(kept)
