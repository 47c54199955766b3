"""The coordinator's queue of slow work: creating, saving and scaling, one at a time."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.upload import Upload
from ps.errors import Error
from ps.protocol.clock import Clock
from ps.protocol.messages import Answer, Retry, Wait
from ps.protocol.v1.ps_pb2 import Reply

_FINISHED = 256  # jobs whose outcome is kept

_log = logging.getLogger(__name__)


@dataclass
class Job:
    run: Callable[[], Any] | None  # None once it has finished
    upload: Upload | None = None
    result: Any = None
    error: Exception | None = None


class Jobs:
    def __init__(self, lock: threading.Condition, fleet: ShardCaller, clock: Clock) -> None:
        self._lock, self._fleet, self._clock = lock, fleet, clock
        self._jobs: dict[str, Job] = {}

    @property
    def idle(self) -> bool:
        return not any(job.run for job in self._jobs.values())

    def add(self, key: str, make: Callable[[], Job]) -> Job:
        """Queue a job, unless a repeat of the same request did."""
        with self._lock:
            if key not in self._jobs:
                self._jobs[key] = make()
                self._lock.notify_all()
            return self._jobs[key]

    def outcome(self, key: str, job: Job, seconds: float, *, keep: bool = False) -> Answer:
        """Waits for at most `seconds`. With `keep`, a repeat of the request gets the same."""
        until = self._clock.monotonic() + seconds
        with self._lock:
            while job.run:
                if job.upload and job.upload.wanted is not None:
                    return Answer(Reply(next_row=job.upload.wanted))
                left = until - self._clock.monotonic()
                if left <= 0:
                    raise Wait(self._waiting_for(), self._fleet.progress)
                self._lock.wait(left)
            if not keep and self._jobs.get(key) is job:
                del self._jobs[key]
        if job.error:
            raise job.error
        return Answer.of_json(job.result)

    def _waiting_for(self) -> str:
        if any(job.upload and job.upload.wanted is not None for job in self._jobs.values()):
            return "the work is waiting for another client to send a large first value"
        return self._fleet.waiting_for()

    def run_next(self) -> bool:
        with self._lock:
            job = next((job for job in self._jobs.values() if job.run), None)
        if job is None or job.run is None:
            return False
        try:
            job.result = job.run()
        except Exception as error:
            if not isinstance(error, Error | Retry):
                _log.exception("a job failed")
            job.error = error.with_traceback(None)
        self._fleet.advance()
        with self._lock:
            job.run = None
            for key in [key for key, job in self._jobs.items() if not job.run][:-_FINISHED]:
                del self._jobs[key]
            self._lock.notify_all()
        return True
