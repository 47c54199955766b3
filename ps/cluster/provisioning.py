"""The coordinator's `Provisioner` on Ray, which leaves all the work to the driver."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple

from ps.coordinator.provisioner import Host
from ps.errors import Error, LaunchError
from ps.protocol.copies import CopyId

_ANSWER_SECONDS = 120.0

Outcome = str | Error | None  # A copy that has been started has the id of its host here.


class ProvisionRequest(NamedTuple):
    """The coordinator's request that the driver start or stop a copy of a shard."""

    action: Literal["start", "stop"]
    copy: CopyId
    hosts: tuple[str, ...] = ()  # These are the ids of the hosts on which it may start.


class DriverProvisioner:
    """Passes the coordinator's requests to start and stop copies on to the driver.

    A Ray actor ends with the process that created it, so copies that the coordinator created itself
    would not survive its restart. The driver polls `exchange` for the requests, and calls
    `set_hosts` to say which hosts there are.
    """

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[ProvisionRequest, Future[Outcome]]] = (
            queue.SimpleQueue()
        )
        self._pending: Future[Outcome] | None = None
        self._hosts: Sequence[Host] = ()
        self.knows_hosts = threading.Event()

    def hosts(self) -> Sequence[Host]:
        return self._hosts

    def start(self, copy: CopyId, coordinator_address: str, hosts: Sequence[str]) -> str:
        if (host := self._ask(ProvisionRequest("start", copy, tuple(hosts)))) is None:
            raise LaunchError(f"Ray has lost the request to start {copy}")
        return host

    def stop(self, copy: CopyId) -> None:
        self._ask(ProvisionRequest("stop", copy))

    def set_hosts(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self.knows_hosts.set()

    def exchange(self, outcome: Outcome) -> ProvisionRequest | None:
        """Takes the outcome of the last request, and returns the next, or None after 30 s."""
        if self._pending is not None:
            self._pending.set_result(outcome)
            self._pending = None
        try:
            request, self._pending = self._requests.get(timeout=30)
        except queue.Empty:
            return None
        return request

    def _ask(self, request: ProvisionRequest) -> str | None:
        answer: Future[Outcome] = Future()
        self._requests.put((request, answer))
        try:
            outcome = answer.result(_ANSWER_SECONDS)
        except TimeoutError:
            raise LaunchError(f"Ray did not {request.action} {request.copy} in time") from None
        if isinstance(outcome, Error):
            raise outcome
        return outcome
