"""One push: merging and checking its gradients, and packing them into a message per shard."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ps.arrays import NO_BYTES, Bytes, Floats, Ints
from ps.client.reading import Reading
from ps.client.routing import Purpose, Router, check_size
from ps.errors import InvalidError
from ps.kernels import copying, wire
from ps.kernels import route as loops
from ps.protocol.messages import Message, ids_offset
from ps.protocol.v1.ps_pb2 import Push, Request
from ps.protocol.view import View

_ROUNDING = 1 - 2**-7  # keeps a value below its limit once it is rounded to 16 bits


class Part(NamedTuple):
    name: str
    ids: Ints | None  # None for a whole parameter
    values: Floats  # flat
    resumed: bool = False  # see `Push.resumed`
    dense: bool = False  # see `Push.dense_rows`

    def copy(self) -> "Part":
        ids = None if self.ids is None else self.ids.copy()
        return self._replace(ids=ids, values=self.values.copy())


class Writing:
    def __init__(
        self, router: Router, view: View, parts: Sequence[Part], purpose: Purpose, encoding: int
    ) -> None:
        self._listed = [part for part in parts if part.ids is not None]
        self._whole = [part for part in parts if part.ids is None]
        names = tuple([part.name for part in self._listed])
        whole = tuple([part.name for part in self._whole])
        self.plan = plan = router.plan(view, names, whole, purpose)
        self._route = router.route(plan, [part.ids for part in self._listed])  # type: ignore[misc]
        self._purpose, self._encoding = purpose, encoding
        self._limits = plan.limits
        if encoding:
            self._limits = np.minimum(plan.limits * _ROUNDING, wire.LARGEST[encoding])
        for shard in plan.shares:
            check_size(shard, self.size(shard))

    def size(self, shard: int) -> int:
        return ids_offset(self._value_bytes(shard)) + self._route.ids[shard].nbytes

    def new_row_memory(self, shard: int) -> int:
        """The most that the push could add to a shard."""
        return len(self._route.ids[shard]) * self.plan.row_memory

    def checks(self, template: Push, reading: Reading | None) -> dict[int, Message]:
        messages = {}
        for shard, share in self.plan.shares.items():
            request = Request(push=template)
            push = request.push
            push.action, push.assigning = Push.CHECK, self._purpose == "assign"
            self._route.describe(push.parts, shard, share)
            if reading and shard in reading.shards:
                reading.describe(push.then_pull, shard)
            ids = self._route.ids[shard].view(np.uint8)
            messages[shard] = Message(request.SerializeToString(), ids)
        return messages

    def pack(
        self, scratch: Callable[[int, int], Bytes], template: Push, reading: Reading | None
    ) -> dict[int, tuple[Request, Bytes]]:
        """Raises before anything is sent if any value is unfit."""
        packed, staging = {}, {}
        for shard, share in self.plan.shares.items():
            request = Request(push=template)
            self._route.describe(request.push.parts, shard, share)
            pulled = NO_BYTES
            if reading and shard in reading.shards:
                pulled = reading.describe(request.push.then_pull, shard)
            payload, staging[shard] = self._lay_out(shard, scratch, pulled)
            packed[shard] = request, payload
        if self._listed:
            self._merge(staging)
        if self._encoding:
            for shard, (_, payload) in packed.items():
                wire.encode(staging[shard], self._encoding, payload[: self._value_bytes(shard)])
        if self.plan.summed and self._purpose == "push":
            sums = self._square_sums({shard: payload for shard, (_, payload) in packed.items()})
            for request, _ in packed.values():
                request.push.square_sums.update(sums)
        return packed

    def _value_bytes(self, shard: int) -> int:
        size = self._route.sizes[shard] + self.plan.shares[shard].piece_size
        return size * wire.ITEM_BYTES[self._encoding]

    def _lay_out(
        self, shard: int, scratch: Callable[[int, int], Bytes], pulled: Bytes
    ) -> tuple[Bytes, Floats]:
        """The payload, complete but for the listed rows, and where to put its float32 values."""
        share, ids = self.plan.shares[shard], self._route.ids[shard]
        value_bytes, offset = self._value_bytes(shard), self._route.sizes[shard]
        start = ids_offset(value_bytes)
        stop = start + ids.nbytes
        payload = scratch(shard, stop + len(pulled))
        if start > value_bytes:
            payload[value_bytes:start] = 0
        payload[start:stop] = ids.view(np.uint8)
        if len(pulled):
            payload[stop:] = pulled
        if self._encoding:
            values = np.empty(offset + share.piece_size, np.float32)
        else:
            values = payload[:value_bytes].view(np.float32)
        for part, first, last in share.pieces:
            whole, limit = self._whole[part], self._limits[len(self._listed) + part]
            if copying.copy_exceeds(whole.values[first:last], values[offset:], limit):
                raise self._refusal(whole, limit)
            offset += last - first
        return payload, values

    def _merge(self, staging: dict[int, Floats]) -> None:
        plan, route = self.plan, self._route
        sources = np.array([loops.address(part.values) for part in self._listed])
        bases = np.zeros(plan.layout.shards, np.int64)
        for shard, values in staging.items():
            bases[shard] = loops.address(values)
        limits = self._limits
        if not loops.merge(
            route.counts, plan.rules, route.cells, route.sent, limits, sources, bases
        ):
            return
        for shard, values in staging.items():  # only the final sums count
            bad = wire.first_exceeding(values, route.sent[shard], plan.widths, limits)
            if bad >= 0:
                raise self._refusal(self._listed[bad], limits[bad])

    def _square_sums(self, payloads: dict[int, Bytes]) -> dict[str, float]:
        """Of the values as they travel, added exactly so that no grouping by shard shows."""
        plan, terms = self.plan, {part: [] for part in self.plan.summed}  # type: ignore[var-annotated]
        for shard, payload in payloads.items():
            values = wire.decode(payload[: self._value_bytes(shard)], self._encoding)
            sent = self._route.sent[shard]
            stops = np.cumsum(sent * plan.widths)
            for part in plan.summed:
                sums, width = np.empty(sent[part]), plan.widths[part]
                wire.row_square_sums(values[stops[part] - sent[part] * width :], width, sums)
                terms[part].extend(sums.tolist())
        return {plan.names[part]: math.fsum(sums) for part, sums in terms.items()}

    def _refusal(self, part: Part, limit: float) -> InvalidError:
        what = "values for" if self._purpose == "assign" else "gradient of"
        unfit = np.flatnonzero(~np.isfinite(part.values))
        if not len(unfit):
            cause = f"exceeds {limit:.3g} in magnitude, with duplicates added, and would overflow"
            return InvalidError(f"the {what} {part.name!r} {cause}; scale or clip it")
        cause = "NaN" if np.isnan(part.values[unfit[0]]) else "infinity (or too much for float32)"
        where = ""
        if part.ids is not None:
            row = unfit[0] // (len(part.values) // part.ids.size)
            where = f" at id {part.ids.reshape(-1)[row]}"
        return InvalidError(
            f"{cause} in the {what} {part.name!r}{where}; only finite values are taken, "
            "and nothing was changed"
        )


def remainder(parts: Sequence[Part], view: View, applied: set[int]) -> list[Part]:
    """What is left of a push that those shards of an earlier map have applied."""
    layout, rest = view.layout, []
    for part in parts:
        entry = view.entries[part.name]
        holders = set(entry.holders(layout))
        if not holders & applied:
            rest.append(part)
        elif holders - applied:
            spec = entry.spec
            ids = np.arange(spec.rows) if part.ids is None else part.ids.reshape(-1)
            if spec.is_table:
                owners = layout.owners_of(ids)
            else:
                stops = [entry.span(layout, shard)[1] for shard in range(layout.shards)]
                owners = np.searchsorted(stops, ids, "right").astype(np.int32)
            left = ~np.isin(owners, list(applied))
            values = part.values.reshape(-1, spec.width)[left].reshape(-1)
            rest.append(Part(part.name, ids[left], values, True, part.dense or part.ids is None))
    return rest
