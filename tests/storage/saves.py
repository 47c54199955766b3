"""Checkpoints written by hand, with no server."""

import numpy as np

from ps.layout import SPREAD, Layout
from ps.optim import Adagrad
from ps.optim.initializers import Constant
from ps.protocol.catalog import StoreRecord
from ps.protocol.spec import Spec
from ps.storage.checkpoint.manifest import Manifest, commit_checkpoint
from ps.storage.checkpoint.state import CheckpointState
from ps.storage.chunks import Chunk, ChunkWriter


def table(name, width=1):
    optimizer = Adagrad(lr=0.1)
    return Spec(name=name, is_table=True, shape=(width,), optimizer=optimizer, init=Constant(0.5))


def parameter(name, *shape):
    return Spec(name=name, is_table=False, shape=shape, optimizer=None)


def rows(name, ids, values):
    ids = np.array(ids, np.int64)
    weights = np.array(values, np.float32).reshape(len(ids), -1)
    return Chunk(
        name, "rows", {"ids": ids, "tags": np.zeros_like(ids), "w": weights, "h": -weights}
    )


def deleted(name, ids):
    return Chunk(name, "deleted", {"ids": np.array(ids, np.int64)})


def span(name, start, values):
    tensors = {"start": np.array([start], np.int64), "w": np.array(values, np.float32)}
    return Chunk(name, "range", tensors)


def save(folder, id, chunks, *, base=None, specs=None, created=1.0, opener=None):
    """Deals the chunks out to two shards. `base` is a (path, id).

    A base in another store needs an `opener`. Without `specs`, the chunks' names are tables.
    """
    writers = [ChunkWriter(folder, id, shard, sync=True) for shard in range(2)]
    for number, chunk in enumerate(chunks):
        writers[number % 2].write(chunk)
    if specs is None:
        specs = [table(chunk.name) for chunk in chunks]
    parameters = {spec.name: StoreRecord(spec, SPREAD, spec.rows, 7, None, None) for spec in specs}
    entries = [entry for writer in writers for entry in writer.finish()]
    state = CheckpointState("cluster", 1, 2, Layout.even(2), parameters)
    commit_checkpoint(folder, Manifest(id, created, state, entries, base), opener or folder.child)
    return folder.path, id


def contents(checkpoint):
    return [(chunk.kind, chunk.tensors["ids"].tolist()) for chunk in checkpoint.chunks()]
