"""Keeps a shard's memory limit at the share that the coordinator last gave it."""

import threading

from ps.protocol.control import MemoryShare
from ps.tables.parameter_store import ParameterStore


class MemoryBudget:
    """Sets the limit from shares that may arrive out of order, on any thread."""

    def __init__(self, parameters: ParameterStore) -> None:
        self._parameters = parameters
        self._lock = threading.Lock()  # It guards `_stage` and the setting of the limit.
        self._stage = 0

    def accept(self, share: MemoryShare) -> None:
        with self._lock:
            if share.stage >= self._stage:
                self._stage = share.stage
                self._parameters.set_memory_limit(share.replacing(self._parameters.memory_limit))
