"""Answers a follower's ListChanges."""

import numpy as np

from ps.arrays import NO_INTS, Bytes
from ps.protocol.namespaces import check_namespace, qualify
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Changes, ListChanges, Reply
from ps.tables.journal import Place
from ps.tables.parameter_store import ParameterStore

MOST_RUNS = 4096  # This bounds a reply's header, and how long a push can wait for the journal.


class ChangeList:
    """One reply. Make it with the shard's rows locked for reading, and `answer` with no lock."""

    def __init__(self, parameters: ParameterStore, namespace: str, request: ListChanges) -> None:
        check_namespace(namespace)
        place = Place(request.journal, request.position)
        changes, place, more = parameters.context.journal.read(place, MOST_RUNS)
        self._changes = [change for change in changes or () if change.namespace == namespace]
        self._header = Changes(**place._asdict(), gap=changes is None, more=more)
        self._steps = {}
        for names in dict.fromkeys(change.names for change in self._changes):
            for name in names:
                store = parameters.stores.get(qualify(namespace, name))
                self._steps[name] = 0 if store is None else store.step

    def answer(self, allocate: Allocate) -> tuple[Reply, Bytes]:
        header, changes = self._header, self._changes
        parts = {name: part for part, name in enumerate(self._steps)}
        header.names.extend(self._steps)
        header.steps.extend(self._steps.values())
        header.parts.extend([parts[name] for change in changes for name in change.names])
        header.counts.extend([count for change in changes for count in change.counts])
        out = allocate(sum(change.ids.nbytes for change in changes))
        np.concatenate([NO_INTS, *(change.ids for change in changes)], out=out.view(np.int64))
        return Reply(changes=header), out
