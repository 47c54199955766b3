"""Reads a checkpoint's weights with no cluster."""

import os
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ps.arrays import NO_INTS, Floats, Ints
from ps.bags import Bags, Features
from ps.errors import InvalidError, OutOfMemoryError
from ps.kernels.pooling import features_of, pool_from
from ps.protocol.scans import ScanBatch, ScanPlan
from ps.slices import as_flag, as_ids
from ps.storage.checkpoint.attachment import read_attachment
from ps.storage.checkpoint.loaded import Loaded, LoadedParameter, check_mappable, load_weights
from ps.storage.checkpoint.weights import Weights, find_checkpoint, lookup
from ps.storage.fs.paths import as_path


class SavedModel:
    """The weights in a checkpoint, pulled as from a `Client`. It is safe to share among threads.

    A name's files are read and verified when it is first pulled. It is then kept in memory, or
    with `mmap` only its ids are.
    """

    def __init__(self, path: str | os.PathLike[str], *, mmap: bool = False) -> None:
        self._mmap = as_flag(mmap, "mmap")
        if mmap:
            check_mappable(as_path(path))
        self._checkpoint = find_checkpoint(as_path(path))
        # The keys are a name and a source. The process's lock guards adding to it.
        self._loaded: dict[tuple[str, str], Loaded] = {}
        self._ids: dict[str, Ints] = {}  # The sorted ids of each table that `contains` has read.
        # There is one for each process, because a fork may copy a lock while a thread holds it.
        self._locks: dict[int, threading.Lock] = {}

    def __repr__(self) -> str:
        return f"SavedModel({self._checkpoint.path!r})"

    def parameters(self) -> dict[str, dict[str, Any]]:
        """The spec of every table and parameter, as JSON data."""
        saved = self._checkpoint.manifest.state.parameters
        return {name: parameter.spec.declaration() for name, parameter in saved.items()}

    def pull(
        self, name: str, ids: ArrayLike | Bags | Features | None = None, *, source: str = "weights"
    ) -> Floats:
        """Rows, pooled bags or a whole parameter. An unseen id reads as its initial row."""
        try:
            return self._pull(name, ids, source)
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None

    def _pull(self, name: str, ids: ArrayLike | Bags | Features | None, source: str) -> Floats:
        key = str(name), str(source)
        if key not in self._loaded:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if key not in self._loaded:
                    weights = Weights.of(self._checkpoint, name, source)
                    self._loaded[key] = load_weights(weights, mmap=self._mmap)
        loaded = self._loaded[key]
        if isinstance(ids, Bags | Features):
            return pool_from(partial(_rows, loaded), features_of(name, ids, loaded.spec.row_shape))
        return _rows(loaded, None if ids is None else as_ids(ids, name))

    def pull_many(
        self, wanted: Mapping[str, ArrayLike | Bags | None], *, source: str = "weights"
    ) -> dict[str, Floats]:
        """`pull` for each name, with its ids or None."""
        if not isinstance(wanted, Mapping):
            raise InvalidError(f"give a dict of name to ids or None, not {type(wanted).__name__}")
        return {name: self.pull(name, ids, source=source) for name, ids in wanted.items()}

    def scan(
        self,
        name: str,
        *,
        state: bool = False,
        source: str = "weights",
        batch_rows: int | None = None,
    ) -> Iterator[ScanBatch]:
        """Stream a table's stored rows as `Client.scan` does, reading one file at a time."""
        weights = Weights.of(self._checkpoint, name, source)
        return _batches(weights, ScanPlan(weights.spec, state, source, batch_rows))

    def contains(self, name: str, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a stored row. The table's ids, but no rows, are kept in memory."""
        weights = Weights.of(self._checkpoint, name)
        weights.spec.check_table("contains")
        wanted = as_ids(ids, name)
        if (stored := self._ids.get(name)) is None:
            blocks = (block for block, _ in weights.rows(()))
            stored = self._ids[name] = np.sort(np.concatenate([NO_INTS, *blocks]))
        if not len(stored):
            return np.zeros(wanted.shape, np.bool_)
        return lookup(stored, wanted.reshape(-1))[1].reshape(wanted.shape)

    def _steps(self) -> dict[str, int]:
        return {name: one.step for name, one in self._checkpoint.manifest.state.parameters.items()}

    def _attachment(self) -> bytes:
        return read_attachment(self._checkpoint)


def _batches(weights: Weights, plan: ScanPlan) -> Iterator[ScanBatch]:
    for ids, columns in weights.rows(plan.columns):
        for start in range(0, len(ids), plan.batch_rows):
            part = slice(start, start + plan.batch_rows)
            yield plan.batch(ids[part].copy(), [column[part].copy() for column in columns])


def _rows(loaded: Loaded, ids: Ints | None) -> Floats:
    spec = loaded.spec
    if ids is not None:
        out = np.empty(ids.shape + spec.row_shape, np.float32)
        loaded.read(ids.reshape(-1), out.reshape(-1))
    elif isinstance(loaded, LoadedParameter):
        loaded.read_all(out := np.empty(spec.shape, np.float32))
    else:
        raise InvalidError(f"{spec.name!r} is a table: give the ids of the rows to pull")
    return out


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> SavedModel:
    """Open a checkpoint, full or incremental, or the `--out` folder of `shardwell train`.

    With `mmap` the rows stay in their files, which must be local, and are read as they are pulled.
    """
    return SavedModel(path, mmap=mmap)
