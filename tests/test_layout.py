"""Which shard holds each id of a table, and each row of a fixed-shape parameter."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps import limits
from ps.client.pending import remainder
from ps.client.push_request import PushPart
from ps.client.routing import Router
from ps.layout import BUCKETS, SPREAD, Layout, buckets_of, mix
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec
from ps.protocol.view import View


@pytest.mark.parametrize("shards", [2, 5, 64])
@pytest.mark.parametrize("stride", [1, 2, 4096, 2**32, 0])
def test_ids_balance(shards, stride):
    count = 500_000
    hashed = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, count)
    ids = np.arange(count) * stride if stride else hashed
    loads = np.bincount(Layout.even(shards).owners_of(ids), minlength=shards)
    assert np.abs(loads / loads.mean() - 1).max() < 0.05


def test_the_mixer_is_splitmix64():
    # The first output of SplitMix64 from seed 0, as published with the algorithm.
    assert mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF
    assert buckets_of(np.zeros(1, np.int64))[0] == 0xE22


@given(st.lists(st.integers(1, 70), min_size=2, max_size=5))
def test_resizing_stays_even_and_moves_no_more_than_it_must(counts):
    layout = Layout.even(counts[0])
    for count in counts[1:]:
        resized = layout.resized(count)
        old = np.bincount(layout.owners, minlength=70)
        new = np.bincount(resized.owners, minlength=70)
        assert set(new[:count]) <= {BUCKETS // count, BUCKETS // count + 1}
        moved = np.count_nonzero(layout.owner_array != resized.owner_array)
        assert moved == np.maximum(old - new, 0).sum()
        assert moved <= BUCKETS - np.minimum(old[:count], BUCKETS // count).sum()
        layout = Layout.from_json(resized.to_json())
        assert layout == resized


@given(
    st.integers(1, 9) | st.sampled_from([64, limits.SHARDS]),
    st.integers(1, 40) | st.integers(1, 2**40),
    st.data(),
)
def test_everyone_agrees_which_shard_holds_a_dense_row(shards, rows, data):
    home = data.draw(st.just(SPREAD) | st.integers(0, shards - 1))
    layout = Layout.even(shards)
    entry = Entry(Spec(name="p", is_table=False, shape=(rows, 2), optimizer=None), home)
    view, router = View("", layout, (), {"p": entry}), Router()

    # The oracle is the rule as ps.proto states it.
    spans = [(0, rows) if shard == home else (0, 0) for shard in range(shards)]
    if home == SPREAD:
        spans = [(rows * i // shards, rows * (i + 1) // shards) for i in range(shards)]
    assert [layout.span(rows, home, shard) for shard in range(shards)] == spans
    assert [entry.span(layout, shard) for shard in range(shards + 1)] == [*spans, (0, 0)]
    assert list(entry.holders(layout)) == (list(range(shards)) if home == SPREAD else [home])

    # A wrong rule shows at the first or last row of some shard.
    held = {shard: span for shard, span in enumerate(spans) if span[0] < span[1]}
    owners = {row: shard for shard, (start, stop) in held.items() for row in (start, stop - 1)}
    ids = np.array(list(owners))
    assert layout.owners_of_rows(rows, home, ids).tolist() == list(owners.values())

    route = router.route(router.plan(view, ("p",), (), "pull"), [ids])
    assert {row: shard for shard in range(shards) for row in route.ids[shard].tolist()} == owners

    whole = router.plan(view, (), ("p",), "pull").shards
    slices = {shard: [(0, 2 * start, 2 * stop)] for shard, (start, stop) in held.items()}
    assert {shard: plan.slices for shard, plan in whole.items()} == slices

    applied = data.draw(st.sets(st.integers(0, shards - 1), max_size=4))
    rest = remainder([PushPart("p", ids, np.zeros(2 * len(ids), np.float32))], view, applied)
    left = [row for row, shard in owners.items() if shard not in applied]
    assert [row for part in rest for row in part.ids.tolist()] == left
