"""Records that share a flush, through power cuts, failures and damage."""

import copy
import itertools
import math
import random
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps.errors import FencedError, LimitError, StorageError
from ps.storage.wal import segments
from ps.storage.wal.log import CompactedError
from tests.simulator.disk import Disk, MemoryFile, MemoryFolder
from tests.storage.logs import Toy, number_of, record
from tests.storage.wal.test_faults import Crash

REFUSALS = LimitError, StorageError


class Shard:
    """A toy shard on a disk whose steps can be made to fail."""

    def __init__(self, sync=True, segment_bytes=4096):
        self.disk, self.faults, self.steps, self.error = Disk(), [], [], StorageError
        folder = self.disk.folder("/s", self.step)
        self.toy = Toy(folder, 1, fresh=True, sync=sync, segment_bytes=segment_bytes)
        self.log = self.toy.log

    def step(self, verb, path):
        """Each of `faults` is a verb and the start of a file name. They strike once, in order."""
        self.steps.append((verb, path))
        if self.faults and verb == self.faults[0][0] and path.startswith(f"/s/{self.faults[0][1]}"):
            del self.faults[0]
            raise self.error("injected")

    def write(self, *numbers):
        return [self.log.write(*record(number)) for number in numbers]

    def spoil(self, number):
        """Flips a bit in the payload of a record."""
        payload = record(number)[1].tobytes()
        (inode,) = (i for i in self.disk.directories["/s"].files.values() if payload in i.data)
        inode.data[inode.data.index(payload)] ^= 1

    def recovered(self, power_cut=None):
        """Returns what a successor would find on a copy of the disk."""
        disk = copy.deepcopy(self.disk)
        if power_cut is not None:
            disk.lose_power("/s", random.Random(power_cut))
        return Toy(disk.folder("/s"), 2).applied

    def outcomes(self):
        """Returns all that a successor finds after a kill and after several power cuts."""
        return {tuple(self.recovered(seed)) for seed in (None, *range(8))}


@pytest.fixture
def late_failures():
    """Gives every write a last step, so that it can fail when all its bytes are in the file."""

    def write(self, offset, parts, real=MemoryFile.write):
        end = real(self, offset, parts)
        self.step("written", self.path)
        return end

    with mock.patch.object(MemoryFile, "write", write):
        yield


@pytest.mark.parametrize("sync", [False, True])
def test_a_group_takes_one_sync_and_consecutive_positions(sync):
    shard = Shard(sync)
    assert shard.log.append(*record(7)) == 0
    shard.steps.clear()
    assert shard.write(1, 2, 3) == [1, 2, 3]
    assert (shard.log.start, shard.log.end) == (0, 4)
    shard.log.flush()
    shard.log.flush()
    assert [verb for verb, _ in shard.steps].count("sync") == sync
    assert shard.log.syncs == 2 * sync
    assert shard.recovered(0 if sync else None) == [7, 1, 2, 3]


def test_a_power_cut_keeps_any_start_of_an_unflushed_group_and_no_more():
    shard = Shard(segment_bytes=200)  # The group outgrows its segment.
    shard.toy.push(1)
    shard.write(6, 12, 18)
    for file in shard.disk.directories["/s"].files.values():
        file.durable = file.durable.ljust(len(file.data), b"\0")
    found = {tuple(shard.recovered(seed)) for seed in (None, *range(150))}
    assert found == {(1,), (1, 6), (1, 6, 12), (1, 6, 12, 18)}


@pytest.mark.parametrize("spoiled", range(1, 7))
@pytest.mark.parametrize("sync", [False, True])
def test_only_the_last_sync_can_have_been_torn(sync, spoiled):
    shard = Shard(sync)
    shard.toy.push_group(1, 2, 3)
    shard.toy.push_group(4, 5, 6)
    shard.spoil(spoiled)
    if spoiled >= (4 if sync else 6):
        assert shard.recovered() == [*range(1, spoiled)]
    else:
        with pytest.raises(StorageError, match=f"damaged: record {spoiled - 1},"):
            shard.recovered()


def test_a_group_too_long_for_its_counter_can_still_be_torn(monkeypatch):
    monkeypatch.setattr(segments, "_MANY_UNSYNCED", 2)
    shard = Shard()
    shard.write(1, 2, 3, 4, 5)
    shard.spoil(1)
    assert shard.recovered() == []


@pytest.mark.parametrize("manifest_fault", [[], [("create", "head")], [("rename", "head")]])
def test_a_failed_sync_withdraws_the_whole_group(manifest_fault):
    shard = Shard()
    shard.toy.push(1)
    before, follower = shard.log.log_bytes, shard.log.follow(0)
    assert number_of(follower.next(0)) == 1
    shard.write(2, 3, 4)
    shard.faults = [("sync", "log"), *manifest_fault]
    with pytest.raises(StorageError, match="injected"):
        shard.log.flush()
    assert (shard.log.end, shard.log.log_bytes, shard.log.syncs) == (1, before, 1)
    assert shard.outcomes() == {(1,)} and follower.next(0) is None
    shard.toy.push_group(5, 6)
    assert shard.outcomes() == {(1, 5, 6)} and number_of(follower.next(0)) == 5


@pytest.mark.parametrize("erasing", ["write", "sync"])
def test_a_group_that_cannot_be_withdrawn_costs_the_ownership(erasing):
    shard = Shard()
    shard.write(1, 2)
    shard.faults = [("sync", "log"), ("create", "head"), (erasing, "log")]
    for action in (shard.log.flush, shard.log.flush, lambda: shard.write(3)):
        with pytest.raises(FencedError):
            action()


@pytest.mark.parametrize("manifest_fault", [[], [("create", "head")]])
@pytest.mark.parametrize("verb", ["write more", "written"])
def test_a_failed_write_spares_the_records_before_it(late_failures, verb, manifest_fault):
    shard = Shard()
    shard.write(1, 2)
    shard.faults = [(verb, "log"), *manifest_fault]
    for number in (3, 4):
        with pytest.raises(StorageError, match="injected"):
            shard.write(number)
    assert shard.outcomes() == {(1, 2)} and not list(shard.log.read(0))
    shard.log.flush()
    assert shard.log.append(*record(5)) == 2
    assert shard.outcomes() == {(1, 2, 5)}


def test_a_sync_that_failed_during_a_write_is_reported_by_the_flush(late_failures):
    shard = Shard()
    shard.write(1, 2)
    shard.faults = [("written", "log"), ("sync", "log")]
    for action in (lambda: shard.write(3), shard.log.flush):
        with pytest.raises(StorageError, match="injected"):
            action()
        assert shard.outcomes() == {()}
    assert (shard.log.end, shard.log.log_bytes) == (0, 0)
    assert shard.log.append(*record(4)) == 0


def test_a_shortage_refuses_one_record_and_the_group_goes_on():
    shard = Shard()
    shard.write(1)
    shard.log.set_limit(1)
    shard.log.on_shortage = mock.Mock(side_effect=TimeoutError)
    with pytest.raises(TimeoutError):
        shard.write(2)
    assert shard.log.write(*record(3), essential=True) == 1
    shard.log.flush()
    assert shard.outcomes() == {(1, 3)}


def test_a_snapshot_that_leaves_the_manifest_in_doubt_does_not_split_a_group():
    shard = Shard(segment_bytes=200)
    shard.toy.push(1)
    finish = shard.toy.begin_snapshot()
    shard.write(2)
    shard.faults = [("rename", "head")]
    with pytest.raises(StorageError):
        finish()
    shard.log.reserve(5000)  # The segment lacks this room, and must grow rather than end.
    shard.write(3, 4, 5)
    assert shard.outcomes() <= {(1, 2, 3, 4, 5)[:n] for n in range(1, 6)}
    shard.faults = [("sync", "log")]
    with pytest.raises(StorageError):
        shard.log.flush()
    assert shard.outcomes() == {(1,)}


def test_any_exception_after_the_manifests_rename_spares_the_snapshot_that_it_names():
    shard = Shard()
    shard.toy.push(1)
    finish = shard.toy.begin_snapshot()
    shard.error = MemoryError

    def rename(folder, old, new, real=MemoryFolder.rename):
        real(folder, old, new)
        folder.step("renamed", f"{folder.path}/{new}")

    shard.faults = [("renamed", "head")]
    with mock.patch.object(MemoryFolder, "rename", rename), pytest.raises(MemoryError):
        finish()
    assert shard.outcomes() == {(1,)}


def test_no_snapshot_begins_within_a_group_and_closing_drops_it():
    shard = Shard()
    shard.toy.push(1)
    shard.write(2)
    with pytest.raises(RuntimeError, match="flushed"):
        shard.log.begin_snapshot()
    shard.log.close()
    assert shard.outcomes() == {(1,)}


def test_a_group_that_a_replaced_shard_writes_during_the_replay_is_not_damage():
    for at in itertools.count():
        shard, steps = Shard(sync=False), itertools.count()
        shard.toy.push(1)

        def step(verb, path, shard=shard, steps=steps, at=at):
            if verb == "read" and "/log-" in path and next(steps) == at:
                shard.write(2, 3)

        applied = Toy(shard.disk.folder("/s", step), 2).applied
        with pytest.raises(FencedError):
            shard.log.flush()
        assert applied in ([1], [1, 2, 3])
        assert Toy(shard.disk.folder("/s"), 3).applied == applied
        if next(steps) <= at:
            assert at > 3
            return


class Model:
    """Does random things to a log whose disk fails at random, and tracks what it has promised."""

    def __init__(self, rng, failure_rate):
        self.rng, self.disk, self.failure_rate, self.steps_left = rng, Disk(), 0, math.inf
        self.toy = Toy(self.disk.folder("/s", self.step), 1, fresh=True, sync=True)
        self.log, self.follower = self.toy.log, self.toy.log.follow(0)
        self.numbers, self.unsettled, self.finish = itertools.count(), [], None
        self.failure_rate, self.steps_left = failure_rate, rng.randrange(400)

    def step(self, verb, path):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise Crash
        # A failed look at the owner file would end most runs early, in `FencedError`.
        if verb != "look" and self.rng.random() < self.failure_rate:
            raise (StorageError if verb in ("list", "read") else self.rng.choice(REFUSALS))("fault")

    def write(self):
        self.unsettled.append(next(self.numbers))
        try:
            position = self.log.write(*record(self.unsettled[-1]))
        except REFUSALS:
            self.unsettled.pop()
        else:
            assert position == len(self.toy.applied) + len(self.unsettled) - 1

    def flush(self):
        with suppress(*REFUSALS):
            self.log.flush()
            self.toy.applied += self.unsettled
        self.unsettled = []
        assert self.log.end == len(self.toy.applied)

    def reserve(self):
        with suppress(*REFUSALS):
            self.log.reserve(self.rng.randrange(2000))

    def snapshot(self):
        finish, self.finish = self.finish, None
        with suppress(*REFUSALS):
            if finish:
                finish()
            elif not self.unsettled:
                self.finish = self.toy.begin_snapshot()

    def follow(self):
        try:
            while found := self.follower.next(0):
                assert number_of(found) == self.toy.applied[found.position]
            assert self.follower.position == len(self.toy.applied)
        except CompactedError:
            assert self.follower.position < self.log.start
            self.follower = self.log.follow(self.log.snapshot.position)
        except REFUSALS as error:
            assert str(error) == "fault"


@settings(max_examples=120)
@given(seed=st.integers(0, 2**32), failure_rate=st.sampled_from([0, 0.03, 0.15]))
def test_flushed_records_survive_and_refused_ones_never_appear(late_failures, seed, failure_rate):
    rng = random.Random(seed)
    model = Model(rng, failure_rate)
    actions = [model.write, model.flush, model.reserve, model.snapshot, model.follow]
    with suppress(Crash, FencedError):
        for action in rng.choices(actions, [6, 3, 1, 2, 2], k=80):
            action()
    if rng.random() < 0.7:
        model.disk.lose_power("/s", rng)
    found, flushed = Toy(model.disk.folder("/s"), 2).applied, model.toy.applied
    assert len(found) >= len(flushed)
    assert found == (flushed + model.unsettled)[: len(found)]
