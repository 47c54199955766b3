import os

import pytest

from ps.node import machine


@pytest.mark.parametrize(
    ("allowed", "shards", "expected"),
    [
        ({4, 9}, 2, [4, 9]),
        ({4, 9}, 5, [4, 9, 4, 9, 4]),
        ({0, 1, 2}, 2, [None, None]),
        ({3}, 2, [None, None]),
    ],
)
def test_shards_are_pinned_only_where_no_core_is_spare(monkeypatch, allowed, shards, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    assert [machine.own_core(place, shards) for place in range(shards)] == expected
    assert machine.own_core(None, shards) is None
