"""A crash, a power cut, a failure or a takeover at every single step of a log's life."""

import itertools
import random
from contextlib import suppress

import pytest

from ps.errors import Error, FencedError, LimitError, StorageError
from tests.simulator.disk import Disk
from tests.storage.logs import Toy, record


class Crash(BaseException):
    """The death of the process, which no handler in the log can catch."""


class Life:
    """Restarts on an existing log, then pushes and snapshots, with `fault` from step `at` on."""

    def __init__(self, at, fault, sync):
        self.disk, self.sync = Disk(), sync
        self.at, self.fault, self.steps = at, fault, 0
        first = self.open(1, fresh=True)
        first.push(0, 1, 2)
        first.snapshot()
        first.push(3, 4, 5, 6)
        self.acknowledged, self.unanswered = first.applied, []

    @property
    def struck(self):
        return self.steps > self.at

    def step(self, verb, path):
        self.steps, self.verb = self.steps + 1, verb
        if self.struck:
            self.fault(self, self.steps - self.at - 1)

    def open(self, epoch, fresh=False):
        return Toy(self.disk.folder("/shard"), epoch, fresh=fresh, sync=self.sync)

    def run(self, survivable=()):
        toy = Toy(self.disk.folder("/shard", self.step), 2, sync=self.sync)
        numbers = itertools.count(7)

        def attempt(action):
            try:
                return action()
            except survivable:
                self.unanswered = []

        def push():
            self.unanswered = [next(numbers)]
            toy.push(*self.unanswered)
            self.acknowledged += self.unanswered
            self.unanswered = []

        for _ in range(3):  # The third round reuses the files of the first.
            for _ in range(5):
                attempt(push)
            finish = attempt(toy.begin_snapshot)
            attempt(push)
            if finish:
                attempt(finish)
        attempt(push)
        return toy

    def check(self, toy):
        assert toy.applied in (self.acknowledged, self.acknowledged + self.unanswered)


def lives(fault, sync):
    for at in itertools.count():
        life = Life(at, fault, sync)
        yield life
        if not life.struck:
            assert at > 150
            return


def crash(life, since):
    raise Crash


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_crash_at_any_step_loses_nothing_acknowledged(power_cut):
    for life in lives(crash, sync=power_cut):
        with suppress(Crash):
            life.run().log.close()
        for epoch in (3, 4):
            if power_cut:
                life.disk.lose_power("/shard", random.Random(life.at))
            toy = life.open(epoch)
            life.check(toy)
            toy.push(100 + epoch)
            life.acknowledged, life.unanswered = toy.applied, []


def test_what_a_restart_replayed_survives_a_later_power_cut():
    for life in lives(crash, sync=True):
        try:
            life.run()
        except Crash:
            replayed = life.open(3).applied
            life.disk.lose_power("/shard", random.Random(life.at))
            assert life.open(4).applied == replayed


@pytest.mark.parametrize("error", [LimitError, StorageError])
@pytest.mark.parametrize("burst", [1, 2, 12])
def test_a_refused_record_is_never_replayed_and_later_ones_are(error, burst):
    def fail(life, since):
        if since < burst:
            raise (StorageError if life.verb in ("look", "list", "read") else error)("injected")

    for life in lives(fail, sync=True):
        with suppress(Error):  # It may fail to open, or give up its ownership.
            life.run(survivable=(LimitError, StorageError))
        life.check(life.open(3))


@pytest.mark.parametrize("successor_pushes", [0, 12])
def test_a_shard_replaced_at_any_step_acknowledges_and_harms_nothing(successor_pushes):
    def take_over(life, since):
        if since == 0:
            life.successor = toy = life.open(3)
            life.inherited = list(toy.applied)
            for number in range(successor_pushes):
                toy.push(100 + number)
                if number == 6:
                    toy.snapshot()

    for life in lives(take_over, sync=False):
        try:
            life.run().log.close()
        except FencedError:
            assert life.struck
        if life.struck:
            assert life.inherited in (life.acknowledged, life.acknowledged + life.unanswered)
            life.successor.push(200)
            assert life.open(4).applied == life.successor.applied


@pytest.mark.parametrize("capacity", range(4000, 9000, 250))
def test_a_disk_of_any_size_takes_what_headroom_promised(capacity):
    disk = Disk(capacity)
    toy = Toy(disk.folder("/shard"), 1, fresh=True)
    refused = 0
    for number in range(150):
        promised = toy.log.headroom()
        try:
            toy.push(number)
            if number % 50 == 49:
                promised = 0
                toy.snapshot()
        except LimitError:
            assert promised < sum(map(len, record(number)))
            refused += 1
    assert refused
    disk.capacity = None
    toy.push(150)
    assert Toy(disk.folder("/shard"), 2).applied == toy.applied
