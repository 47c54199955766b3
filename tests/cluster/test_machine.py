import os
from concurrent.futures import ThreadPoolExecutor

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


def test_serving_on_a_core_affects_the_calling_thread_alone():
    def scheduling():
        return os.sched_getaffinity(0), os.sched_getscheduler(0)

    before, core = scheduling(), max(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(machine.serve_on, core).result()
        assert thread.submit(scheduling).result() == ({core}, os.SCHED_BATCH)
    assert scheduling() == before
