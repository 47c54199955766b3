import subprocess
import sys
from collections import Counter

import pytest

from ps.protocol.push_history import PushHistory
from ps.serving.copies import TableCopy
from ps.serving.live_table import LiveTable
from ps.storage.wal.inventory import Inventory
from ps.storage.wal.ownership import Ownership
from ps.tables.journal import Journal
from ps.tables.snapshot import Snapshot
from tests.shared import ROOT
from tests.simulator.disk import MemoryFile
from tests.simulator.simulation import simulate

# What a hundred seeds must come across, or they have become too easy.
EXPECTED = [
    *("drop", "duplicate", "delay", "reset", "isolate", "pause", "zombie", "sleeping zombie"),
    *("crash", "power cut", "blackout", "worker's death", "full disk", "refusal"),
    *("at create", "at write", "at write more", "at allocate", "at sync", "at rename", "at remove"),
    *("at look", "at send", "at reply", "save", "increment", "scale", "restored", "resumed"),
    *("Sums async", "Sums sync", "Training async", "Training sync"),
    *("Losses async", "Losses sync", "loss", "future", "assign", "max_rows", "periodic"),
    *("worker's pause", "dropped worker", "shared sync"),
    *("Script async", "Script sync", "Race async", "scan", "delete", "reset rows", "erase"),
    *("alter", "reset state", "freeze", "eviction", "drop table", "created again"),
    *("save names", "attachment", "restore", "rename", "stale worker", "push during an edit"),
    *("followed", "gap", "follower's death", "follower's pause", "follower's isolation"),
]


@pytest.mark.parametrize("first", [0, 100, 200])
def test_a_hundred_seeds_pass(first):
    events = sum((simulate(seed).events for seed in range(first, first + 100)), Counter())
    assert [event for event in EXPECTED if not events[event]] == []


def test_a_seed_runs_the_same_way_in_any_process():
    seeds = range(8)
    script = (
        "from tests.simulator.simulation import simulate\n"
        f"for seed in reversed({seeds}): print(simulate(seed).history)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    histories = [simulate(seed).history for seed in seeds]
    assert done.stdout.split()[::-1] == histories, done.stderr
    assert len(set(histories)) == len(seeds)


@pytest.mark.parametrize(
    ("owner", "method"),
    [(PushHistory, "duplicate"), (Ownership, "check"), (MemoryFile, "sync")],
    ids=["duplicate detection", "epoch check", "fsync"],
)
def test_it_fails_with_a_safeguard_switched_off(monkeypatch, owner, method):
    def failure(seed):
        try:
            simulate(seed)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    # Wrong values, or with no fsync lost files: not just any stumble.
    signs = (
        ("may only hold", "other bits", "is at step") if owner is not MemoryFile else ("damaged",)
    )
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *_: None)
        failures = ((seed, failure(seed)) for seed in range(300))
        seed, message = next(f for f in failures if any(sign in f[1] for sign in signs))
        assert failure(seed) == message
    simulate(seed)


@pytest.mark.parametrize(
    ("owner", "method", "stand_in", "sign", "first"),
    [
        (Inventory, "set_recycling", lambda *_: None, "holds a deleted row", 203),
        (Snapshot, "_deleted", lambda *_: iter(()), "may only hold", 1),
    ],
    ids=["new files for erasing", "deletions in increments"],
)
def test_it_fails_with_a_part_of_an_edit_left_out(
    monkeypatch, owner, method, stand_in, sign, first
):
    """The search begins at the seed that was last found to show it, which only saves time."""
    monkeypatch.setattr(owner, method, stand_in)
    with pytest.raises(AssertionError, match=sign):
        for seed in range(first, first + 600, 2):
            simulate(seed)


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Journal, "note"), (TableCopy, "note_gap"), (LiveTable, "remove")],
    ids=["the journal", "copying after a gap", "removing rows"],
)
def test_it_fails_with_a_part_of_following_left_out(monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *_: None)
    with pytest.raises(AssertionError, match="the follower has"):
        for seed in range(2, 300, 3):
            simulate(seed)


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 10_000, 250))
def test_ten_thousand_seeds_pass(first):
    for seed in range(first, first + 250):
        simulate(seed)
