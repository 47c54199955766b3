"""The throttle that lets a pre-copy end, however fast workers push."""

from types import SimpleNamespace

from ps.shard.exporting import FLOOR_BYTES, IDLE_SECONDS, Throttle

FIRST, BATCH, PUSH = 1 << 30, 8 << 20, 1 << 20


def stopped_clock():
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    return clock


def test_the_copy_catches_up_with_workers_that_push_whenever_they_may():
    throttle, backlog, pushes = Throttle(FIRST, stopped_clock()), FIRST, []
    while not throttle.caught_up:
        pushes.append(0)
        while not throttle.holds(backlog):
            backlog += PUSH
            pushes[-1] += 1
        backlog -= BATCH
        throttle.note_sent(BATCH, backlog)
    assert backlog <= FLOOR_BYTES
    assert len(pushes) * BATCH <= 2 * FIRST
    assert min(pushes) * PUSH == BATCH // 2


def test_pushes_do_not_wait_for_silent_takers_nor_pay_for_that_later():
    clock = stopped_clock()
    throttle, backlog = Throttle(FIRST, clock), 2 * FIRST
    assert throttle.holds(backlog)
    clock.now += IDLE_SECONDS
    assert not throttle.holds(backlog)
    throttle.note_sent(BATCH, backlog)
    assert not throttle.holds(backlog) and throttle.holds(backlog + BATCH)


def test_takers_too_slow_to_be_waited_for_do_not_copy_for_ever():
    clock = stopped_clock()
    throttle = Throttle(FIRST, clock)
    for _ in range(5 * FIRST // BATCH):
        clock.now += IDLE_SECONDS
        throttle.note_sent(BATCH, FIRST)
    assert throttle.caught_up
