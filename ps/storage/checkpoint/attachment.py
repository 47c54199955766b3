"""Bytes that a worker has a checkpoint keep for it, such as the state of its local layers.

They are stored as chunks of the checkpoint, and so are committed, verified and removed with it.
"""

from collections.abc import Callable

import numpy as np

from ps import limits
from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.protocol.catalog import ChunkEntry
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.chunks import ATTACHMENT, Chunk, ChunkWriter, read_chunk
from ps.storage.fs.failures import damaged
from ps.storage.fs.folder import Folder


def write_attachment(
    folder: Folder, save_id: str, data: Bytes, progress: Callable[[], None]
) -> list[ChunkEntry]:
    """Writes the bytes durably, and returns their entries for the manifest."""
    writer = ChunkWriter(folder, f"{save_id}.{ATTACHMENT}", shard=0, sync=True)
    for start in range(0, len(data), limits.PIECE_BYTES):
        writer.write(Chunk("", ATTACHMENT, {"bytes": data[start : start + limits.PIECE_BYTES]}))
        progress()
    return writer.finish(progress)


def read_piece(checkpoint: Checkpoint, piece: int) -> Bytes:
    """Returns one piece of the attachment, verified."""
    entries = checkpoint.manifest.attachment
    if piece >= len(entries):
        raise InvalidError(f"the attachment of {checkpoint.path} has only {len(entries)} pieces")
    with checkpoint.reading():
        data = read_chunk(checkpoint.folder, entries[piece]).tensors.get("bytes")
    if data is None or data.dtype != np.uint8 or data.ndim != 1:
        raise damaged(f"{checkpoint.path}/{entries[piece].file}", "it is no part of an attachment")
    return data


def read_attachment(checkpoint: Checkpoint) -> bytes:
    """Returns the whole attachment, which is empty if the checkpoint has none."""
    pieces = range(len(checkpoint.manifest.attachment))
    return b"".join(read_piece(checkpoint, piece).data for piece in pieces)
