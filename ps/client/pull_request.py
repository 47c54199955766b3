"""One pull: its messages, and putting their answers together."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ps.arrays import Bytes, Floats, Ints, aligned_floats
from ps.bags import Feature, Features
from ps.client import pieces
from ps.client.routing import Router, check_size
from ps.client.splitting import Split
from ps.errors import Error
from ps.kernels import copying, wire
from ps.kernels.cpu.sums import sum_addresses
from ps.kernels.pooling import groups_of
from ps.kernels.routing import route as loops
from ps.protocol.messages import Answer, Message
from ps.protocol.payloads import Shape
from ps.protocol.v1.ps_pb2 import Parts, Pull, Request
from ps.protocol.view import View

Wanted: TypeAlias = Mapping[str, Ints | Features | None]
Scratch: TypeAlias = Callable[[int, int], Bytes]  # See `Caller.scratch`.


class _Shared(NamedTuple):
    """A feature that the shards pool."""

    name: str
    feature: Feature
    split: Split


class PullRequest:
    """The ids that are listed are those of plain pulls, then those of features pooled here."""

    def __init__(
        self, router: Router, view: View, wanted: Wanted, encoding: int, column: str = ""
    ) -> None:
        self._wanted, self._encoding, self._column = wanted, encoding, column
        self.version = view.layout.version
        self._ids = {name: ids for name, ids in wanted.items() if isinstance(ids, np.ndarray)}
        whole = tuple([name for name, ids in wanted.items() if ids is None])
        self._local: list[Feature] = []
        self._shared: list[_Shared] = []
        listed = self._ids
        if len(listed) + len(whole) < len(wanted):
            listed = listed | self._place_features(router, view)
        bagged = tuple([shared.name for shared in self._shared])
        self._plan = plan = router.plan(view, tuple(listed), whole, "pull", bagged)
        self._route = route = router.route(plan, list(listed.values()))
        self._rules, self._widths, self._sizes = plan.rules, plan.widths, route.sizes
        self._row_shapes = [spec.row_shape for spec in plan.listed]
        self._shapes = [spec.shape for spec in plan.whole]
        self._shares = plan.shares
        if column:
            self._narrow(column)
        self._whole = [np.empty(shape, np.float32) for shape in self._shapes]
        self._bags = {shard: Parts() for shard in self._shares} if bagged else {}
        self._layouts = {shard: self._lay_out(shard) for shard in self._shares}
        self.shards = [shard for shard, layout in self._layouts.items() if layout.values]
        self.is_huge = 4 * max(self._sizes, default=0) > pieces.PIECE_BYTES
        if column and not self.shards:  # for the step count
            self.shards = [next(iter(self._shares))]

    def describe(self, pull: Pull, shard: int, scratch: Scratch | None = None) -> Bytes:
        """Fill in the request for a shard, and return its payload, which may be in `scratch`."""
        self._route.describe(pull.parts, shard, self._shares[shard])
        if self._encoding:
            pull.encoding = self._encoding  # type: ignore[assignment]
        if self._column:
            pull.column = self._column
        ids = self._route.ids[shard]
        if not self._shared:
            return ids.view(np.uint8)
        pull.parts.MergeFrom(self._bags[shard])
        layout, keys = self._layouts[shard], [shared.split.keys[shard] for shared in self._shared]
        size = layout.key_bytes
        payload = scratch(shard, size) if scratch else np.empty(size, np.uint8)
        return layout.write_keys(payload, ids, keys)

    def landing(self, shard: int) -> Bytes | None:
        """Where a reply that is just one piece of a parameter can be received in place."""
        whole, layout = self._shares[shard].pieces, self._layouts[shard]
        if len(whole) != 1 or layout.values > layout.whole or self._encoding:
            return None
        part, start, stop = whole[0]
        return self._whole[part].reshape(-1)[start:stop].view(np.uint8)

    def messages(self, answered: Mapping[int, Answer], scratch: Scratch) -> dict[int, Message]:
        messages = {}
        for shard in self.shards:
            if shard not in answered:
                request = Request()
                payload = self.describe(request.pull, shard, scratch)
                messages[shard] = Message(request.SerializeToString(), payload, self.landing(shard))
        return messages

    def finish(self, answers: Mapping[int, Answer]) -> dict[str, Floats]:
        """Fresh arrays, in the order asked for."""
        replies = []
        # For each shard, the address of its listed rows and that of its bags' rows.
        bases, cursors = np.zeros((2, len(self._sizes)), np.int64)
        for shard in self.shards:
            layout = self._layouts[shard]
            values = wire.decode(answers[shard].payload, self._encoding)
            if len(values) != layout.values:
                raise Error(f"shard {shard} sent {len(values)} values where it should not have")
            replies.append(values)  # alive until their addresses have been used
            listed, whole, pooled = layout.cut_values(values)
            bases[shard] = loops.address(listed)
            if self._shared:
                cursors[shard] = loops.address(pooled)
            offset = 0
            for part, start, stop in self._shares[shard].pieces:
                # Costs nothing where the reply landed in place.
                place = self._whole[part].reshape(-1)[start:stop]
                copying.copy(whole[offset : (offset := offset + len(place))], place)
        results = self._expand(bases) if self._ids else {}
        if len(results) == len(self._wanted):
            return results
        if self._local:
            self._pool_here(bases)
        for _, (bags, out), split in self._shared:
            split.add_shares(cursors, out)
            if bags.mode == "mean":
                out /= np.maximum(bags.sizes, 1).astype(np.float32)[:, None]
        results.update(zip((spec.name for spec in self._plan.whole), self._whole, strict=True))
        return {
            name: wanted[0].out if isinstance(wanted, Features) else results[name]
            for name, wanted in self._wanted.items()
        }

    def _place_features(self, router: Router, view: View) -> dict[str, Ints]:
        """Choose where each feature is pooled. Returns the ids to list for those pooled here."""
        listed = {}
        for name, features in self._wanted.items():
            if not isinstance(features, Features):
                continue
            spec, ids = view.entries[name].spec, []
            for feature in features:
                bags, split = feature.bags, None
                # A 16-bit encoding would round the shards' sums by far more than float32 does.
                if bags.pool == "shards" and not self._encoding:
                    split = router.split(view, spec, bags, merged=True)
                if split:
                    self._shared.append(_Shared(name, feature, split))
                else:
                    self._local.append(feature)
                    ids.append(bags.ids)
            if ids:
                listed[name] = ids[0] if len(ids) == 1 else np.concatenate(ids)
        return listed

    def _lay_out(self, shard: int) -> Shape:
        pooled = 0
        for name, feature, split in self._shared:
            split.describe(self._bags[shard], name, shard)
            pooled += len(split.keys[shard].sizes) * feature.out.shape[1]
        bags = self._bags[shard].bags if self._shared else ()
        sizes = self._sizes[shard], self._shares[shard].piece_size
        layout = Shape(len(self._route.ids[shard]), *sizes, self._encoding, bags, pooled)
        check_size(shard, max(4 * layout.values, layout.key_bytes))
        return layout

    def _expand(self, bases: Ints) -> dict[str, Floats]:
        """The plain pulls. It moves `bases` past their rows."""
        route, count = self._route, len(self._ids)
        sizes = list(map(int.__mul__, route.count_list[:count], self._widths.tolist()))
        out = aligned_floats(1, sum(sizes))[0]
        counts = route.counts[:count]
        loops.expand(counts, self._rules, route.cells, route.sent, loops.address(out), bases)
        results, start = {}, 0
        for (name, ids), size, row in zip(self._ids.items(), sizes, self._row_shapes, strict=False):
            results[name] = out[start : start + size].reshape(ids.shape + row)
            start += size
        return results

    def _pool_here(self, bases: Ints) -> None:
        """Straight from the distinct rows in the replies, which for these begin at `bases`."""
        route, first = self._route, len(self._ids)
        cells, sent = route.cells[sum(route.count_list[:first]) :], route.sent[:, first:].copy()
        addresses, start = np.empty(len(cells), np.int64), 0
        loops.locate(route.counts[first:], self._rules[first:], cells, sent, bases, addresses)
        for bags, out in self._local:
            sum_addresses(groups_of(bags, addresses[start : (start := start + len(bags.ids))]), out)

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
