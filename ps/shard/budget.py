"""Keeps a shard's memory limit at the share that the coordinator last gave it."""

import threading

from ps.protocol.control import MemoryShare
from ps.tables.parameter_store import ParameterStore


class Budget:
    """Keeps a shard's limit at its latest share. Rows beyond a lower limit stay where they are."""

    def __init__(self, model: ParameterStore) -> None:
        self._model = model
        self._lock = threading.Lock()  # It guards `_stage` and the writing of the model's limit.
        self._stage = 0

    def accept(self, share: MemoryShare) -> None:
        with self._lock:
            if share.stage >= self._stage:
                self._stage = share.stage
                self._model.memory_limit = share.replacing(self._model.memory_limit)
