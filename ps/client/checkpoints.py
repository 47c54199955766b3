"""A client's saves and restores, with the attachment that a worker may add to a checkpoint."""

import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, Bytes
from ps.client import arguments
from ps.client.call_queue import CallQueue
from ps.client.declarations import CatalogClient, may_still
from ps.client.session import Session
from ps.errors import InvalidError, LimitError, StorageError
from ps.protocol.messages import Answer
from ps.protocol.v1.ps_pb2 import ReadAttachment, Request, Restore, Save
from ps.storage.fs.paths import absolute, as_path

Path: TypeAlias = str | os.PathLike[str]


class Attachment(NamedTuple):
    """The bytes that were saved with a checkpoint, and that checkpoint's id."""

    data: bytes
    checkpoint: str


class CheckpointClient:
    """Asks the coordinator for all that concerns checkpoints, so a worker need not see them."""

    def __init__(self, session: Session, calls: CallQueue, catalog: CatalogClient) -> None:
        self._session, self._calls, self._catalog = session, calls, catalog

    def save(
        self,
        path: Path,
        base: Path | None = None,
        names: Iterable[str] | None = None,
        attachment: bytes = b"",
    ) -> dict[str, Any]:
        """Does `Client.save`, and has the checkpoint keep `attachment` too."""
        if len(attachment) > limits.ATTACHMENT_BYTES:
            raise LimitError(
                f"the worker's part of the checkpoint has {len(attachment):,} bytes, and the limit"
                f" is {limits.ATTACHMENT_BYTES:,}; keep the largest parameters on the shards"
            )
        with self._calls:
            self._session.settle(self._session.deadline())
        save = Save(id=secrets.token_hex(8), path=self._path(path))
        if base is not None:
            save.base = self._path(base)
        if names is not None:
            save.names.extend(arguments.as_names(names))
        with may_still(f"The checkpoint may still be written to {save.path}, with later pushes"):
            answer = self._ask(Request(save=save), np.frombuffer(attachment, np.uint8))
        saved = dict(answer.json())
        if attachment and not answer.reply.pieces:
            raise InvalidError(
                f"{save.path} lacks the worker's part of the model, because this cluster's release"
                " cannot store it; upgrade its servers"
            )
        with self._calls:
            self._session.audit(self._session.deadline())
        return saved

    def attachment(self, path: Path) -> Attachment:
        """Reads a checkpoint's attachment, which is empty if it has none."""
        request = Request(read_attachment=ReadAttachment(path=self._path(path)))
        first = self._ask(request)
        pieces = [first.payload]
        for request.read_attachment.piece in range(1, first.reply.pieces):
            answer = self._ask(request)
            if answer.reply.checkpoint != first.reply.checkpoint:
                raise StorageError(f"a later save replaced {path} while it was read; try again")
            pieces.append(answer.payload)
        return Attachment(b"".join(piece.data for piece in pieces), first.reply.checkpoint)

    def restore(
        self,
        path: Path,
        names: Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        checkpoint: str = "",
    ) -> list[str]:
        """Does `Client.restore`. Given a `checkpoint` id, it refuses any other."""
        restore = Restore(path=self._path(path), checkpoint=checkpoint)
        if names is not None:
            restore.names.extend(arguments.as_names(names))
        if rename is not None:
            restore.rename.update(arguments.renaming(rename))
        return self._catalog.restore(restore)

    def _ask(self, request: Request, payload: Bytes = NO_BYTES) -> Answer:
        self._calls.check()
        directory = self._session.directory
        message = directory.message(request, payload)
        return directory.coordinator.call(message, self._session.deadline())

    def _path(self, path: Path) -> str:
        """Makes a path absolute, unless the cluster has a checkpoint root to resolve it against."""
        text = as_path(path)
        return as_path(absolute(text)) if self._session.directory.any_path else text
