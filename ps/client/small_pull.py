"""A short cut for a small pull of rows from a model server.

With one server there is nothing to route, and a few ids are quicker to send as they are than to
search for repeats. The reply then is the result.
"""

from typing import NamedTuple

import numpy as np

from ps.arrays import Floats
from ps.client.directory import Directory
from ps.client.pull_request import Selection
from ps.errors import Error
from ps.protocol.caller import Caller
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message
from ps.protocol.v1.ps_pb2 import Parts, Pull, Request
from ps.protocol.view import View

_MOST_VALUES = 1 << 16
_KEPT = 1024


class _Template(NamedTuple):
    """What is the same for all pulls with the same names and counts of ids."""

    body: bytes
    widths: list[int]
    values: int


class SmallPuller:
    """It is for one thread at a time, and for a view with a single shard."""

    def __init__(self, caller: Caller, directory: Directory) -> None:
        self._caller, self._directory = caller, directory
        self._templates: dict[tuple[object, ...], _Template | None] = {}

    def pull(self, wanted: Selection, deadline: Deadline) -> dict[str, Floats] | None:
        """Returns None for a pull that has to go the usual way. It may raise `MapChanged`."""
        view, arrays = self._directory.view, [a for a in wanted.values() if type(a) is np.ndarray]
        if len(arrays) < len(wanted):
            return None
        counts = [array.size for array in arrays]
        if (key := (view.layout.version, *wanted, *counts)) not in self._templates:
            if len(self._templates) >= _KEPT:
                self._templates.clear()
            self._templates[key] = self._template(view, list(wanted), counts)
        if (template := self._templates[key]) is None:
            return None
        out = np.empty(template.values, np.float32)
        into, ids = out.view(np.uint8), np.frombuffer(b"".join(arrays), np.uint8)  # type: ignore[arg-type]
        messages = {0: Message(template.body, ids, into)}
        payload = self._caller.exchange(view.layout.version, messages, deadline)[0].payload
        if len(payload) != len(into):
            raise Error(f"the server sent {len(payload):,} bytes in place of {len(into):,}")
        if payload is not into:
            into[:] = payload
        results, at = {}, 0
        for name, array, width in zip(wanted, arrays, template.widths, strict=True):
            results[name] = out[at : (at := at + array.size * width)].reshape(*array.shape, width)
        return results

    def _template(self, view: View, names: list[str], counts: list[int]) -> _Template | None:
        self._directory.check(view, names)
        specs = [view.entries[name].spec for name in names]
        widths = [spec.width for spec in specs]
        values = sum(map(int.__mul__, counts, widths))
        if not (0 < values <= _MOST_VALUES and all(counts) and all(s.is_table for s in specs)):
            return None
        request = Request(pull=Pull(parts=Parts(names=names, counts=counts)))
        return _Template(request.SerializeToString(), widths, values)
