"""Builds the messages of one pull, and puts their answers together."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ps.arrays import Bytes, Floats, Ints
from ps.bags import Feature, Features
from ps.client import pieces
from ps.client.bag_sharding import add_bags
from ps.client.routing import Names, Router, check_size
from ps.errors import Error
from ps.kernels import copying, wire
from ps.kernels.routing.sharded_bags import ShardedBags
from ps.protocol.messages import Answer, Message
from ps.protocol.payloads import BagKeys, Shape
from ps.protocol.v1.ps_pb2 import Parts, Pull, Request
from ps.protocol.view import View

# What a pull asks of each name, once checked: a row for each id, pooled bags, or all of it.
Selection: TypeAlias = Mapping[str, Ints | Features | None]
Scratch: TypeAlias = Callable[[int, int], Bytes]  # See `Caller.scratch`.


class _ShardedFeature(NamedTuple):
    """A feature that the shards pool."""

    name: str
    feature: Feature
    bags: ShardedBags


class PullRequest:
    """One pull under one version of the map.

    Its messages list the ids of plain pulls first, and then those of the features that the worker
    pools. With a `column`, it reads that part of the optimizer's state in place of the weights.
    """

    def __init__(
        self, router: Router, view: View, wanted: Selection, encoding: int, column: str = ""
    ) -> None:
        self._wanted, self._encoding, self._column = wanted, encoding, column
        self.version, self._reads = view.layout.version, router.reads
        self._ids = {name: ids for name, ids in wanted.items() if isinstance(ids, np.ndarray)}
        whole = tuple([name for name, ids in wanted.items() if ids is None])
        self._local: list[list[Feature]] = []  # The features that the worker pools, by name.
        self._sharded: list[_ShardedFeature] = []
        listed = self._ids
        bagged: Names = ()
        if len(listed) + len(whole) < len(wanted):
            listed = listed | self._place_features(router, view)
            bagged = tuple([sharded.name for sharded in self._sharded])
        self._plan = plan = router.plan(view, tuple(listed), whole, "pull", bagged, column)
        self._route = route = router.route(plan, list(listed.values()))
        self._whole = [np.empty(shape, np.float32) for shape in plan.whole_shapes]
        self._bags: dict[int, tuple[Parts, list[BagKeys]]] = {}  # Each shard's partial bags.
        self._shapes = {shard: self._lay_out(shard) for shard in plan.shards}
        self.shards = [shard for shard, shape in self._shapes.items() if shape.values]
        self.is_huge = 4 * max(route.sizes) > pieces.PIECE_BYTES
        if column and not self.shards:  # Even with no rows, a shard has to tell the step count.
            self.shards = [next(iter(plan.shards))]

    def describe(self, pull: Pull, shard: int, scratch: Scratch | None = None) -> Bytes:
        """Fills in the request for a shard, and returns its payload, which may be in `scratch`."""
        self._plan.shards[shard].describe(pull.parts, self._route.sent[shard])
        if self._encoding:
            pull.encoding = self._encoding  # type: ignore[assignment]
        if self._column:
            pull.column = self._column
        ids = self._route.ids[shard]
        if not self._sharded:
            return ids.view(np.uint8)
        shape, (parts, keys) = self._shapes[shard], self._bags[shard]
        pull.parts.MergeFrom(parts)
        size = shape.key_bytes
        payload = scratch(shard, size) if scratch else np.empty(size, np.uint8)
        return shape.write_keys(payload, ids, keys)

    def reply_buffer(self, shard: int) -> Bytes | None:
        """Returns where in the result to receive a reply that is just one slice of a parameter."""
        slices, shape = self._plan.shards[shard].slices, self._shapes[shard]
        if len(slices) != 1 or shape.values > shape.whole or self._encoding:
            return None
        part, start, stop = slices[0]
        return self._whole[part].reshape(-1)[start:stop].view(np.uint8)

    def messages(self, answered: Mapping[int, Answer], scratch: Scratch) -> dict[int, Message]:
        """Returns a message for each shard that has not answered yet."""
        messages = {}
        for shard in self.shards:
            if shard not in answered:
                request = Request()
                payload = self.describe(request.pull, shard, scratch)
                into = self.reply_buffer(shard)
                messages[shard] = Message(request.SerializeToString(), payload, into)
        return messages

    def finish(self, answers: Mapping[int, Answer]) -> dict[str, Floats]:
        """Returns the result in the order asked for. It shares no memory with a link."""
        plan, replies, pooled = self._plan, {}, {}
        for shard in self.shards:
            shape = self._shapes[shard]
            replies[shard] = values = wire.decode(answers[shard].payload, self._encoding)
            if len(values) != shape.values:
                raise Error(f"shard {shard} sent {len(values)} values where it should not have")
            if shape.values > shape.listed:
                _, whole, pooled[shard] = shape.cut_values(values)
                offset = 0
                for part, start, stop in plan.shards[shard].slices:
                    # The copy costs nothing where the reply was received in place.
                    place = self._whole[part].reshape(-1)[start:stop]
                    copying.copy(whole[offset : (offset := offset + len(place))], place)
        if not self._column:
            versions = {shard: answers[shard].reply.version for shard in self.shards}
            if plan.names or self._sharded:
                self._reads.note_rows(self._route if plan.names else None, versions)
            if self._whole:
                self._reads.note_whole(versions)
        results: dict[str, Floats] = {}
        if self._ids:
            rows = self._route.expand(replies, len(self._ids))
            for part, (name, ids) in enumerate(self._ids.items()):
                results[name] = rows[part].reshape(ids.shape + plan.row_shapes[part])
        if len(results) == len(self._wanted):
            return results
        if self._local:
            self._route.pool(replies, self._local)
        if self._sharded:
            self._add_partial_bags(pooled)
        results.update(zip(plan.whole_names, self._whole, strict=True))
        return {
            name: wanted[0].out if isinstance(wanted, Features) else results[name]
            for name, wanted in self._wanted.items()
        }

    def _place_features(self, router: Router, view: View) -> dict[str, Ints]:
        """Chooses where each feature is pooled. Returns the ids to list for those pooled here."""
        listed = {}
        for name, features in self._wanted.items():
            if not isinstance(features, Features):
                continue
            spec, local = view.entries[name].spec, []
            for feature in features:
                sharded = None
                # A 16-bit encoding would round the shards' sums by far more than float32 does.
                if feature.bags.pool == "shards" and not self._encoding:
                    sharded = router.shard_bags(view, spec, feature.bags, merged=True)
                if sharded:
                    self._sharded.append(_ShardedFeature(name, feature, sharded))
                else:
                    local.append(feature)
            if local:
                self._local.append(local)
                ids = [feature.bags.ids for feature in local]
                listed[name] = ids[0] if len(ids) == 1 else np.concatenate(ids)
        return listed

    def _lay_out(self, shard: int) -> Shape:
        """Returns the sizes of a shard's request and reply, and notes its partial bags."""
        parts, pooled = None, 0
        if self._sharded:
            parts, keys = self._bags[shard] = Parts(), []
            for name, feature, bags in self._sharded:
                keys.append(add_bags(parts, name, bags, shard))
                pooled += len(keys[-1].sizes) * feature.out.shape[1]
        route, whole = self._route, self._plan.shards[shard].slice_values
        declared = () if parts is None else parts.bags
        shape = Shape(
            len(route.ids[shard]), route.sizes[shard], whole, self._encoding, declared, pooled
        )
        check_size(shard, max(4 * shape.values, shape.key_bytes))
        return shape

    def _add_partial_bags(self, pooled: Mapping[int, Floats]) -> None:
        """Fills the features that the shards have pooled, from each shard's sums."""
        ShardedBags.add_up([(bags, feature.out) for _, feature, bags in self._sharded], pooled)
        for _, (bags, out), _ in self._sharded:
            if bags.mode == "mean":
                out /= np.maximum(bags.sizes, 1).astype(np.float32)[:, None]
