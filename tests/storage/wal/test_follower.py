"""Reading a log from a position while it is written, rolled, compacted and closed."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ps.errors import FencedError, InvalidError, StorageError
from ps.storage.fs.opener import open_folder
from ps.storage.wal.log import CompactedError
from tests.simulator.disk import Disk
from tests.storage.logs import Toy, number_of, record


@pytest.fixture
def disk():
    return Disk()


@pytest.fixture
def toy(disk):
    return Toy(disk.folder("/s"), 1, fresh=True)


def test_any_position_can_be_read_across_segments_and_restarts(disk, toy):
    toy.push(0, 1, 2)
    toy.snapshot()
    toy.push(*range(3, 12))
    toy = Toy(disk.folder("/s"), 2)
    toy.push(*range(12, 20))
    assert (toy.log.start, toy.log.snapshot.position, toy.log.end) == (3, 3, 20)
    for position in range(3, 21):
        records = list(toy.log.read(position))  # Each payload outlives the next read.
        assert [found.position for found in records] == [*range(position, 20)]
        assert [number_of(found) for found in records] == [*range(position, 20)]


def test_a_read_ends_where_the_flushed_records_did_when_it_was_called(toy):
    toy.push(0)
    toy.log.write(*record(1))
    records, follower = toy.log.read(0), toy.log.follow(1)
    assert follower.next(0.001) is None
    toy.log.flush()
    assert [*map(number_of, records)] == [0]
    assert number_of(follower.next(0)) == 1


@pytest.mark.parametrize("position", [-1, 2])
def test_a_position_that_the_log_never_had_is_bad_input(toy, position):
    toy.push(0)
    with pytest.raises(InvalidError, match=f"no position {position}; it ends at 1"):
        toy.log.follow(position)


def test_a_compacted_position_says_where_to_go_on(toy):
    toy.push(0, 1, 2)
    records = toy.log.read(0)
    next(records)
    toy.snapshot()
    for action in (lambda: next(records), lambda: toy.log.read(1), lambda: toy.log.follow(1)):
        with pytest.raises(CompactedError, match=r"record 1 .* from position 3"):
            action()


def test_a_file_that_is_recycled_at_any_step_of_a_read_gives_no_wrong_record():
    def attempt(at):
        def step(verb, path):
            if armed and next(steps) == at:
                armed.clear()
                for _ in range(3):
                    toy.snapshot()
                    toy.push(*range(50, 56))

        armed, steps, found = [], itertools.count(), []
        toy = Toy(Disk().folder("/s", step), 1, fresh=True)
        toy.push(*range(7))
        armed.append(True)
        try:
            found.extend(map(number_of, toy.log.read(1)))
        except CompactedError:
            assert not armed
        else:
            assert len(found) == 6
        assert found == [*range(1, 7)][: len(found)]
        return not armed

    assert len(list(itertools.takewhile(attempt, itertools.count()))) > 12


def test_a_snapshot_that_is_replaced_while_it_is_read_is_not_called_damaged(toy):
    toy.snapshot()
    old = toy.log.snapshot
    for number in range(2):
        toy.push(number)
        toy.snapshot()
    with pytest.raises(CompactedError, match=old.file):
        list(old.chunks())


def test_a_follower_reports_damage(disk, toy):
    toy.push(1)
    disk.directories["/s"].files["log-1-000001"].data[60] ^= 1
    with pytest.raises(StorageError, match="log-1-000001 is damaged: record 0"):
        toy.log.follow(0).next(0)


def test_a_follower_of_a_replaced_log_is_fenced_and_sees_nothing_unacknowledged(disk, toy):
    toy.push(0)
    behind, abreast = toy.log.follow(0), toy.log.follow(1)
    Toy(disk.folder("/s"), 2).snapshot()
    with pytest.raises(FencedError):
        toy.push(1)
    for follower in (behind, abreast):
        with pytest.raises(FencedError):
            follower.next()


def test_a_follower_reads_each_record_once():
    reads = []
    toy = Toy(Disk().folder("/s", lambda verb, _: reads.append(verb)), 1, fresh=True)
    follower = toy.log.follow(0)
    for number in range(30):
        toy.push(number)
        assert number_of(follower.next(0)) == number
    assert reads.count("read") == 2 * 30  # They are of the prefix, and of all that follows it.


def test_followers_on_other_threads_get_every_record_and_wake_at_the_close(tmp_path):
    toy = Toy(open_folder(str(tmp_path)), 1, fresh=True, segment_bytes=4096)

    def follow(timeout):
        found = []
        with closing(toy.log.follow(0)) as follower, pytest.raises(FencedError):
            while True:
                found.append(number_of(follower.next(timeout)))
                progress[timeout] = len(found)
        return found

    progress = {None: 0, 60: 0}
    with ThreadPoolExecutor(2) as pool, closing(toy.log):
        followers = [pool.submit(follow, timeout) for timeout in progress]
        deadline = time.monotonic() + 50
        for end in range(3, 301, 3):
            toy.push_group(*range(end - 3, end))
            while end % 60 == 0 and min(progress.values()) < end:
                assert time.monotonic() < deadline, "a flush must wake the followers"
                time.sleep(0.001)
    assert [follower.result() for follower in followers] == [[*range(300)]] * 2
