"""One pull: its messages, and putting their answers together."""

from collections.abc import Mapping

import numpy as np

from ps.arrays import Bytes, Floats, Ints, aligned_bytes
from ps.client.routing import Router, check_size
from ps.errors import Error
from ps.kernels import copying, wire
from ps.kernels import route as loops
from ps.protocol.messages import Answer, Message
from ps.protocol.v1.ps_pb2 import Pull, Request
from ps.protocol.view import View

_ALIGN_FROM = 1 << 16  # values; below this, aligning costs more than it saves


class Reading:
    def __init__(
        self,
        router: Router,
        view: View,
        wanted: Mapping[str, Ints | None],
        encoding: int,
        column: str = "",
    ) -> None:
        self._wanted, self._encoding, self._column = wanted, encoding, column
        self.version = view.layout.version
        self._ids = {name: ids for name, ids in wanted.items() if ids is not None}
        whole = tuple([name for name in wanted if name not in self._ids])
        self._plan = plan = router.plan(view, tuple(self._ids), whole, "pull")
        self._route = route = router.route(plan, list(self._ids.values()))
        self._rules, self._widths, self._sizes = plan.rules, plan.widths, route.sizes
        self._row_shapes = [spec.row_shape for spec in plan.listed]
        self._shapes = [spec.shape for spec in plan.whole]
        self._shares = plan.shares
        if column:
            self._narrow(column)
        self._whole = [np.empty(shape, np.float32) for shape in self._shapes]
        self.shards = [s for s, share in self._shares.items() if share.pieces or self._sizes[s]]
        if column and not self.shards:  # for the step count
            self.shards = [next(iter(self._shares))]
        for shard in self.shards:
            check_size(shard, 4 * (self._sizes[shard] + self._shares[shard].piece_size))

    def describe(self, pull: Pull, shard: int) -> Bytes:
        """Fill in the request for a shard, and return its payload."""
        self._route.describe(pull.parts, shard, self._shares[shard])
        if self._encoding:
            pull.encoding = self._encoding  # type: ignore[assignment]
        if self._column:
            pull.column = self._column
        return self._route.ids[shard].view(np.uint8)

    def landing(self, shard: int) -> Bytes | None:
        """Where a reply that is just one piece of a parameter can be received in place."""
        pieces = self._shares[shard].pieces
        if len(pieces) != 1 or self._sizes[shard] or self._encoding:
            return None
        part, start, stop = pieces[0]
        return self._whole[part].reshape(-1)[start:stop].view(np.uint8)

    def messages(self, answered: Mapping[int, Answer]) -> dict[int, Message]:
        messages = {}
        for shard in self.shards:
            if shard not in answered:
                request = Request()
                payload = self.describe(request.pull, shard)
                messages[shard] = Message(request.SerializeToString(), payload, self.landing(shard))
        return messages

    def finish(self, answers: Mapping[int, Answer]) -> dict[str, Floats]:
        """Fresh arrays, in the order asked for."""
        replies, bases = [], np.zeros(len(self._sizes), np.int64)
        for shard in self.shards:
            values, share = wire.decode(answers[shard].payload, self._encoding), self._shares[shard]
            offset = self._sizes[shard]
            if len(values) != offset + share.piece_size:
                raise Error(f"shard {shard} sent {len(values)} values where it should not have")
            replies.append(values)  # alive until their addresses have been used
            bases[shard] = loops.address(values)
            for part, start, stop in share.pieces:
                # Costs nothing where the reply landed in place.
                place = self._whole[part].reshape(-1)[start:stop]
                copying.copy(values[offset : offset + len(place)], place)
                offset += stop - start
        results = self._expand(bases) if self._ids else {}
        if not self._whole:
            return results
        results.update(zip((spec.name for spec in self._plan.whole), self._whole, strict=True))
        return {name: results[name] for name in self._wanted}

    def _expand(self, bases: Ints) -> dict[str, Floats]:
        route = self._route
        sizes = list(map(int.__mul__, route.count_list, self._widths.tolist()))
        total = sum(sizes)
        if total < _ALIGN_FROM:
            out = np.empty(total, np.float32)
        else:
            out = aligned_bytes(4 * total).view(np.float32)
        loops.expand(route.counts, self._rules, route.cells, route.sent, loops.address(out), bases)
        results, start = {}, 0
        for (name, ids), size, row in zip(self._ids.items(), sizes, self._row_shapes, strict=True):
            results[name] = out[start : start + size].reshape(ids.shape + row)
            start += size
        return results

    def _narrow(self, column: str) -> None:
        """For the one name of this pull, a row-wise state has a single number per row."""
        plan = self._plan
        spec = (plan.listed + plan.whole)[0]
        if column not in spec.per_row:
            return
        self._rules = plan.rules.copy()
        self._rules[:, loops.WIDTH] = self._widths = np.ones_like(plan.widths)
        self._sizes = [size // spec.width for size in self._sizes]
        self._row_shapes = [() for _ in plan.listed]
        self._shapes = [spec.shape[:1] for _ in plan.whole]
        self._shares = {
            shard: share._replace(
                pieces=[(i, a // spec.width, b // spec.width) for i, a, b in share.pieces],
                piece_size=share.piece_size // spec.width,
            )
            for shard, share in plan.shares.items()
        }
