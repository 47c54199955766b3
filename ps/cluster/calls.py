"""Calls actors while a cluster starts and ends."""

import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from ps.errors import Error, LaunchError

CLOSE_SECONDS = 100.0  # This is long because a shard may write a last snapshot.
_PING_SECONDS = 10.0


def call(subject: str, method: Any, deadline: float, *args: Any) -> Any:
    """Calls an actor's method during a launch, and raises an error that it returns.

    Actors return our errors because Ray would wrap raised ones in its own. `subject` names the
    actor in messages.
    """
    return result(subject, method.options(max_task_retries=-1).remote(*args), deadline)


def result(subject: str, pending: Any, deadline: float) -> Any:
    """Does the same as `call` for a call that has been made already."""
    try:
        outcome = ray.get(pending, timeout=max(deadline - time.monotonic(), 0.001))
    except GetTimeoutError:
        raise LaunchError(f"{subject} did not start in time; raise `timeout`") from None
    except RayError as error:
        raise LaunchError(
            f"{subject} cannot start: {str(error).strip().splitlines()[-1]}"
        ) from None
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def close(handles: Sequence[Any], seconds: float, *args: Any, ping: bool = False) -> None:
    """Gives the actors `seconds` to close in good order, and then kills them.

    With `ping`, those that are frozen or cut off get only a few seconds.
    """
    pings = [handle.started.remote() for handle in handles if ping]
    calls = [handle.close.remote(*args) for handle in handles]
    if pings:
        answered, _ = ray.wait(pings, num_returns=len(pings), timeout=_PING_SECONDS)
        calls = [each for each, sent in zip(calls, pings, strict=True) if sent in answered]
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=seconds)
    for handle in handles:
        ray.kill(handle)
