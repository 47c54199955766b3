from collections import Counter

import pytest

from ps.coordinator import registry
from ps.shard.replication.backups import Backups
from ps.shard.replication.link import BackupLink
from ps.shard.replication.promise import Promise
from tests.simulator.simulation import simulate

# What a hundred and fifty seeds must come across, or they have become too easy.
EXPECTED = [
    *("crash", "pause", "power cut", "lost disk", "lost folder", "lost head", "replaced head"),
    *("cut off", "partition", "one-way partition", "rejection", "drop", "duplicate", "delay"),
    *("during a failover", "during a rebuild", "during a scaling", "failover", "caught up"),
    *("Tally async", "Tally sync", "Script async", "scale", "drain", "relaunch", "equal copies"),
]
WRONG = "a pull is stale, or a push lost"


@pytest.mark.parametrize("first", [0, 150])
def test_a_hundred_and_fifty_seeds_pass(first):
    outcomes = (simulate(seed, replicas=True) for seed in range(first, first + 150))
    events = sum((outcome.events for outcome in outcomes), Counter())
    assert [event for event in EXPECTED if not events[event]] == []
    assert events["all copies lost"] + events["no intact copy"] < 15  # Those runs prove little.


def test_a_seed_runs_the_same_way_twice():
    assert simulate(3, replicas=True).history == simulate(3, replicas=True).history


def without_the_lease(patch):
    patch.setattr(Backups, "renew", lambda *_: None)


def without_the_coordinators_version_check(patch):
    patch.setattr(registry, "is_current", lambda *_: True)


def without_the_backups_term_check(patch):
    patch.setattr(Promise, "check", lambda *_: None)


def without_the_wait_for_a_backup(patch):
    """A backup's answer is read only when the next records are sent."""
    begin = BackupLink.begin

    def begin_after_the_last(link, *records):
        if link._body:
            link.finish()
        begin(link, *records)

    patch.setattr(BackupLink, "begin", begin_after_the_last)
    patch.setattr(Backups, "await_acknowledgements", lambda *_: None)


@pytest.mark.parametrize(
    ("switch_off", "first"),
    [
        (without_the_lease, 327),
        (without_the_coordinators_version_check, 154),
        (without_the_backups_term_check, 582),
        (without_the_wait_for_a_backup, 10),
    ],
)
def test_it_fails_with_a_safeguard_switched_off(monkeypatch, switch_off, first):
    """The search begins at the seed that was last found to show it, which only saves time."""

    def is_wrong(seed):
        try:
            simulate(seed, replicas=True)
        except Exception as error:
            return WRONG in str(error)
        return False

    with monkeypatch.context() as patch:
        switch_off(patch)
        seed = next(seed for seed in range(first, first + 1000) if is_wrong(seed))
    simulate(seed, replicas=True)


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 10_000, 250))
def test_ten_thousand_seeds_pass(first):
    for seed in range(first, first + 250):
        simulate(seed, replicas=True)
