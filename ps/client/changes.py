"""Asks the shards which rows have changed, for a follower."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ps.arrays import Ints
from ps.client.directory import Directory
from ps.errors import ConflictError, InvalidError
from ps.protocol.caller import Caller, MapChanged
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.v1.ps_pb2 import ListChanges, Request


class Changed(NamedTuple):
    """Some rows of one name that have changed on one shard."""

    name: str
    shard: int
    step: int  # The name's step count there.
    ids: Ints | None  # They may repeat. None stands for all that the shard holds of a parameter.


class Gap(NamedTuple):
    """A shard cannot tell what has changed, so all that it holds must be read again."""

    buckets: list[int]


class ChangeReader:
    """Holds a place in each shard's journal. It is for one thread at a time."""

    def __init__(self, caller: Caller, directory: Directory) -> None:
        self._caller, self._directory = caller, directory
        self._places: dict[int, ListChanges] = {}

    def poll(self, deadline: Deadline) -> Iterator[Changed | Gap]:
        """Yields all that has changed since the last poll. After an error, the next one resumes."""
        view, behind = None, set[int]()
        while view is not self._directory.view or behind:
            if view is not self._directory.view:
                view = self._directory.view
                behind = set(range(view.layout.shards))
            with contextlib.suppress(MapChanged):
                answers = self._ask(view.layout.version, behind, deadline)
                behind = {shard for shard, (reply, _) in answers.items() if reply.changes.more}
                for shard, answer in answers.items():
                    changes = answer.reply.changes
                    if changes.gap:
                        yield Gap(np.flatnonzero(view.layout.owner_array == shard).tolist())
                    yield from _by_name(shard, answer)
                    place = ListChanges(journal=changes.journal, position=changes.position)
                    self._places[shard] = place

    def _ask(self, version: int, shards: set[int], deadline: Deadline) -> dict[int, Answer]:
        requests = {s: Request(list_changes=self._places.get(s, ListChanges())) for s in shards}
        messages = {shard: Message(one.SerializeToString()) for shard, one in requests.items()}
        try:
            return self._caller.exchange(version, messages, deadline)
        except ConflictError:  # Another cluster has the address.
            raise
        except InvalidError as error:
            raise InvalidError(
                f"this cluster's release cannot be followed; upgrade its servers ({error})"
            ) from None


def _by_name(shard: int, answer: Answer) -> Iterator[Changed]:
    """Gathers each name's runs. The results share no memory with a link."""
    changes, ids = answer.reply.changes, answer.payload.view(np.int64)
    parts, counts = np.array(changes.parts, np.uint16), np.array(changes.counts, np.int64)
    whole, sizes = set(parts[counts < 0].tolist()), np.maximum(counts, 0)
    if len(changes.names) > 1:
        ids = ids[np.argsort(np.repeat(parts, sizes), kind="stable")]
    ends = np.cumsum(np.bincount(parts, sizes, len(changes.names))).astype(np.int64)
    for part, (name, step) in enumerate(zip(changes.names, changes.steps, strict=True)):
        own = ids[ends[part - 1] if part else 0 : ends[part]]
        yield Changed(name, shard, step, None if part in whole else own.copy())
