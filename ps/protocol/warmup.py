"""The schedule by which the workers of `mode="warmup"` come in."""

import math

MODES = ("async", "warmup", "sync")
LONGEST_TURN = 10.0  # In seconds.


def workers_at(step: int) -> int:
    """Returns how many workers may compute at once on a model that has had so many steps.

    The harm of a stale gradient grows with how far the weights have moved meanwhile. Under Adagrad
    and its kin a step shrinks with the root of the count, so this holds that distance level.
    """
    return 1 + math.isqrt(step) // 5
