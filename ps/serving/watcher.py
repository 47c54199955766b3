"""Serves a checkpoint, or the newest good one in a folder."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ps.errors import Error, InvalidError, NotFoundError, OutOfMemoryError, StorageError
from ps.protocol.clock import Clock
from ps.protocol.namespaces import DEFAULT
from ps.serving.model import Catalog, Model, Served
from ps.storage.checkpoint.attachment import read_attachment
from ps.storage.checkpoint.loaded import load_weights
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.weights import Weights, checkpoint_in, find_checkpoint
from ps.storage.chunks import prefix_of
from ps.storage.fs.folder import Folder
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import NAMESPACE_FOLDER

# After listing the folder, or failing to load a checkpoint, it waits this many times as long as
# that took before it does so again.
_IDLE_RATIO = 20

_log = logging.getLogger(__name__)


class _Refusal(NamedTuple):
    """Why a checkpoint is not served. It may be one that is still being copied into place."""

    error: Error
    checkpoint: str = ""  # Its id, if it has a manifest.
    retry_at: float = 0.0


class Watcher:
    """The `Source` that reads checkpoints. It loads and verifies one whole before it serves it."""

    def __init__(
        self,
        path: str,
        model: Model,
        clock: Clock,
        *,
        namespace: str | None = None,
        names: Sequence[str] | None = None,
        dtype: str = "float32",
        mmap: bool = False,
        source: str = "weights",
        interval: float = 0.5,
    ) -> None:
        """With no `namespace`, a folder's is the default one, or else the only one that it has."""
        self._path, self._model, self._clock, self._interval = path, model, clock, interval
        self._names, self._dtype, self._mmap, self._source = names, dtype, mmap, source
        self._namespace = namespace
        self.namespaces = {"", namespace or ""}
        self._current: Checkpoint | None = None
        self._refused: dict[str, _Refusal] = {}  # By path. It is replaced, and never changed.
        self._passed: set[str] = set()  # A later checkpoint has been served since these failed.
        self._error: Error | None = None
        self._loads = 0

    def start(self) -> None:
        self._look()
        if self._current is None:
            if self._refused:
                raise self._error or next(iter(self._refused.values())).error
            names = open_folder(self._path).names()
            if inner := [name for name in names if name.startswith(NAMESPACE_FOLDER)]:
                raise NotFoundError(f"{self._path} has only {', '.join(inner)}; choose a namespace")
            find_checkpoint(self._path)  # This says why there is none.
            raise NotFoundError(f"{self._path} has only just got a checkpoint; try again")

    def step(self) -> float:
        try:
            return max(self._interval, _IDLE_RATIO * self._look())
        except Error as error:
            if str(error) != str(self._error):
                _log.warning("keeps its model: %s", error)
            self._error = error
            return self._interval

    def status(self) -> dict[str, Any]:
        current = self._current
        return {
            "path": self._path,
            "checkpoint": current and current.path,
            "age_seconds": current and time.time() - current.manifest.created,
            "loads": self._loads,
            "refused": {path: str(one.error) for path, one in self._refused.items()},
            "error": self._error and str(self._error),
        }

    def close(self) -> None:
        """It holds nothing open."""

    def _look(self) -> float:
        """Serves the newest checkpoint that loads. Returns how long it took to list them."""
        began, refused = self._clock.monotonic(), dict[str, _Refusal]()
        found = self._list(refused)
        seconds, failures = self._clock.monotonic() - began, []
        for checkpoint in found:
            if self._current and checkpoint.manifest.id == self._current.manifest.id:
                break
            if (refusal := self._try(checkpoint)) is None:
                self._passed = set(self._refused)
                break
            refused[checkpoint.path] = refusal
            failures.append(refusal.error)
        # A save that has no manifest yet is most likely under way, and so is no error.
        failures += [
            one.error
            for path, one in refused.items()
            if isinstance(one.error, StorageError) and path not in self._passed
        ]
        for path, (error, *_) in refused.items():
            known = self._refused.get(path)
            if error in failures and not (known and str(known.error) == str(error)):
                _log.warning("refuses the checkpoint %s: %s", path, error)
        self._refused, self._error = refused, next(iter(failures), None)
        return seconds

    def _list(self, refused: dict[str, _Refusal]) -> list[Checkpoint]:
        """Returns those that may follow the current one, newest first."""
        top = open_folder(self._path)  # A symbolic link may lead elsewhere by now.
        if path := checkpoint_in(top):
            return [Checkpoint(open_folder(path), None, open_folder)]
        names, found = top.names(), []
        if self._namespace and (own := NAMESPACE_FOLDER + self._namespace) in names:
            names = (top := top.child(own)).names()
        for folder in (top.child(name) for name in names if not prefix_of(name)):
            try:
                found += _open(folder)
            except (NotFoundError, StorageError) as error:
                refused[folder.path] = _Refusal(error)
        found = self._of_namespace(found)
        since = self._current.manifest.created if self._current else 0.0
        found = [one for one in found if one.manifest.created >= since]
        found.sort(key=lambda one: (one.manifest.created, one.path), reverse=True)
        if not (self._current or self._names):  # It starts with the whole model, if that is there.
            found.sort(key=lambda one: one.manifest.state.partial)
        return found

    def _of_namespace(self, found: list[Checkpoint]) -> list[Checkpoint]:
        """Keeps another job's checkpoints from being taken for newer ones of the same model."""
        present = sorted({one.manifest.state.namespace for one in found})
        listing = ", ".join(repr(namespace or DEFAULT) for namespace in present)
        if self._namespace is None and present:
            if present[0] and len(present) > 1:
                raise InvalidError(f"{self._path} has the namespaces {listing}; choose one")
            self._namespace = present[0]
        if self._current is None and present and self._namespace not in present:
            wanted = self._namespace or DEFAULT
            raise NotFoundError(f"{self._path} has no checkpoint of {wanted!r}, only of {listing}")
        return [one for one in found if one.manifest.state.namespace == self._namespace]

    def _try(self, checkpoint: Checkpoint) -> _Refusal | None:
        began, id_ = self._clock.monotonic(), checkpoint.manifest.id
        known = self._refused.get(checkpoint.path)
        if known and known.checkpoint == id_ and began < known.retry_at:
            return known
        try:
            catalog = self._load(checkpoint)
        except (Error, MemoryError) as error:
            # A new error keeps no traceback, which would hold on to the rows read so far.
            kind = type(error) if isinstance(error, Error) else OutOfMemoryError
            text = str(error) if isinstance(error, Error) else f"no memory for {checkpoint.path}"
            now = self._clock.monotonic()
            return _Refusal(kind(text), id_, now + _IDLE_RATIO * (now - began))
        self.namespaces = self.namespaces | {checkpoint.manifest.state.namespace}
        self._model.publish(catalog)
        self._current, self._loads = checkpoint, self._loads + 1
        _log.info("serves %s, after %.1f s", checkpoint.path, self._clock.monotonic() - began)
        return None

    def _load(self, checkpoint: Checkpoint) -> Catalog:
        id_, served = checkpoint.manifest.id, {}
        state, current = checkpoint.manifest.state, self._model.catalog
        names = list(self._names or state.parameters)
        if state.partial and current:  # The names that it lacks have not been dropped.
            names += [name for name in current.served if name not in names]
        for one in [Weights.of(checkpoint, name, self._source) for name in names]:
            store = load_weights(one, mmap=self._mmap, dtype=self._dtype)
            served[one.spec.name] = Served(one.spec, f"{id_} {self._source}", store, one.step)
        return Catalog(served, id_, read_attachment(checkpoint))


def _open(folder: Folder) -> list[Checkpoint]:
    """Returns the checkpoint in a folder, or nothing if it shows no sign of one."""
    path = checkpoint_in(folder)
    if path is None and not any(map(prefix_of, folder.names())):
        return []
    return [Checkpoint(open_folder(path or folder.path), None, open_folder)]
