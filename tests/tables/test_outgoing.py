"""Takers that load what `OutgoingRows` reads end with the rows that leave the table."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.kernels.devices import open_backend
from ps.layout import SPREAD, Layout, buckets_of
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec
from ps.tables import outgoing
from ps.tables.context import StoreContext
from ps.tables.embedding_table import EmbeddingTable

TARGET, TAKERS = Layout.even(1).resized(3), (1, 2)
ROW_BYTES = 4 + 16

some_ids = st.lists(st.integers(0, 39), unique=True, max_size=20)
actions = st.one_of(
    st.tuples(st.sampled_from(["write", "delete"]), some_ids),
    st.tuples(st.just("read"), st.tuples(st.sampled_from(TAKERS), st.integers(1, 200))),
)


class Source:
    """A table whose every write has a new value, and a plain dictionary for each taker's copy."""

    def __init__(self, ids):
        context = StoreContext(open_backend("cpu", 1), 0, Layout.even(1))
        spec = Spec(name="t", is_table=True, shape=(1,), optimizer=None)
        self.table = EmbeddingTable(context, Entry(spec, SPREAD), 1)
        self.rows, self.writes = {}, 0
        self.copies = {taker: {} for taker in TAKERS}
        self.write(ids)
        self.outgoing = self.table.track_outgoing(TARGET)

    def write(self, ids):
        self.writes += 1
        self.rows |= dict.fromkeys(ids, self.writes)
        ids, values = np.array(ids, np.int64), np.full((len(ids), 1), self.writes, np.float32)
        self.table.reserve(len(ids))
        self.table.assign(ids, self.table.index.find(ids), values, reset_state=False)

    def delete(self, ids):
        self.rows = {id_: value for id_, value in self.rows.items() if id_ not in ids}
        self.table.delete(self.table.index.find(np.array(ids, np.int64)))

    def read(self, request):
        taker, most_bytes = request
        chunk, _ = self.outgoing.read(taker, most_bytes)
        self.outgoing.wrap(taker)
        if chunk is None:
            return
        copy, ids = self.copies[taker], chunk.tensors["ids"].tolist()
        if chunk.kind == "deleted":
            for id_ in ids:
                del copy[id_]
            return
        assert len(ids) <= max(most_bytes // ROW_BYTES, 1)
        for id_, (value,) in zip(ids, chunk.tensors["w"].tolist(), strict=True):
            assert copy.get(id_) != value, "a row that has not changed was sent again"
            copy[id_] = value

    def leaving(self, taker):
        owners = TARGET.owner_array[buckets_of(np.array(list(self.rows), np.int64))]
        pairs = zip(self.rows.items(), owners, strict=True)
        return dict(row for row, owner in pairs if owner == taker)


@settings(max_examples=100)
@given(some_ids, st.lists(actions, min_size=10, max_size=40), st.sampled_from([1, 3, 16, 100]))
def test_copies_are_exact_whatever_happens_between_reads(first_ids, steps, window):
    with mock.patch.object(outgoing, "WINDOW_SLOTS", window):
        source = Source(first_ids)
        for action, argument in steps:
            getattr(source, action)(argument)
            for taker in TAKERS:
                assert source.outgoing.has_more(taker) or (
                    source.copies[taker] == source.leaving(taker)
                )
        for taker in TAKERS:
            for _ in range(2 * len(source.rows) + 2):  # This is enough for two sweeps.
                if source.outgoing.has_more(taker):
                    source.read((taker, 1 << 20))
            assert not source.outgoing.has_more(taker)
            assert source.copies[taker] == source.leaving(taker)
        assert source.outgoing.backlog == 0
