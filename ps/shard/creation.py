"""Making a shard's part of a new table or parameter."""

from typing import Any

from ps.arrays import NO_BYTES, NO_INTS, Bytes
from ps.protocol.catalog import Entry
from ps.protocol.messages import control
from ps.protocol.payloads import unpack_rows
from ps.protocol.push_history import COORDINATOR
from ps.shard.state import ShardState
from ps.tables import update
from ps.tables.batch import Batch
from ps.tables.dense_slice import DenseSlice
from ps.tables.embedding_table import EmbeddingTable


def create(holdings: ShardState, arguments: dict[str, Any], head: bytes, payload: Bytes) -> None:
    """A store that is here already is what a failed attempt left, and a later one replaces it."""
    model, entry, serial = holdings.model, Entry.from_json(arguments), arguments["serial"]
    spec = entry.spec
    existing = model.stores.get(spec.name)
    if existing is not None:
        if existing.serial >= serial:
            return
        failed = {"serial": existing.serial}  # There may not be room for both.
        undo(holdings, failed, control("", "undo", **failed).body, NO_BYTES)
    store = model.new_store(entry, serial)
    assert store is not None
    rows = arguments["rows"]
    if not holdings.replaying:
        growth = store.growth(rows) if isinstance(store, EmbeddingTable) else 0
        model.check_budget(store.bytes + growth, repr(spec.name))
    if isinstance(store, DenseSlice) and len(payload):
        store.fill(store.span[0], unpack_rows(payload, store.size, 0)[0])
    elif isinstance(store, EmbeddingTable) and rows:
        batch = _batch(store, rows, payload)
        store.reserve(rows)
        update.assign(model, batch, model.find(batch))
    with holdings.committing(head, payload):
        model.add_store(store)


def fill(holdings: ShardState, arguments: dict[str, Any], head: bytes, payload: Bytes) -> None:
    """Take one piece of a large first value. A late repeat must not overwrite trained rows."""
    model, serial, rows = holdings.model, arguments["serial"], arguments["rows"]
    store, number = model.stores.get(arguments["name"]), (serial << 32) + arguments["piece"]
    if store is None or store.serial != serial or holdings.ledger.duplicate(COORDINATOR, number):
        return
    holdings.check_writable([store])
    if isinstance(store, EmbeddingTable):
        batch = _batch(store, rows, payload)
        found = model.find(batch)
        model.reserve(model.new_rows(batch, found), not holdings.replaying)
        with holdings.committing(head, payload):
            last, values = (
                update.last_of_each(batch.ids),
                batch.values.reshape(-1, store.spec.width),
            )
            store.fill(batch.ids[last], found.slots[last], values[last])
            if arguments["last"]:
                store.after_update(NO_INTS)
            model.resized()
    else:
        assert isinstance(store, DenseSlice)
        values = unpack_rows(payload, rows * store.spec.width, 0)[0]
        with holdings.committing(head, payload):
            store.fill(arguments["first"], values)
    holdings.ledger.record(COORDINATOR, number, 0, ())


def undo(holdings: ShardState, arguments: dict[str, Any], head: bytes, payload: Bytes) -> None:
    """Free what an attempt made here before another shard refused it."""
    stores = holdings.model.stores.values()
    kept = [store for store in stores if store.serial != arguments["serial"]]
    if len(kept) < len(stores):
        with holdings.committing(head, payload, essential=True):
            holdings.model.set_stores(kept)


def _batch(table: EmbeddingTable, rows: int, payload: Bytes) -> Batch:
    values, ids = unpack_rows(payload, rows * table.spec.width, rows)
    batch = Batch.of([(table, ids, values[:0])], [])
    batch.values, batch.size = values, len(values)
    return batch
