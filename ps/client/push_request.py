"""Merges and checks the gradients of one push, and packs them into a message for each shard."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, NO_INTS, Bytes, Floats, Ints
from ps.bags import Bags
from ps.client.bag_sharding import add_bags
from ps.client.pull_request import PullRequest, Scratch
from ps.client.routing import Purpose, Router, check_size, merge_rule
from ps.errors import InvalidError
from ps.kernels import copying, wire
from ps.kernels.routing.bags import safe_magnitude
from ps.kernels.routing.dividing import divide
from ps.kernels.routing.rules import KEEP
from ps.kernels.routing.sharded_bags import ShardedBags
from ps.protocol.messages import Message
from ps.protocol.payloads import BagKeys, Shape
from ps.protocol.v1.ps_pb2 import Parts, Push, Request
from ps.protocol.view import View

_ROUNDING = 1 - 2**-7  # This margin keeps a value below its limit once it is rounded to 16 bits.


class PushPart(NamedTuple):
    """What a push has for one table or parameter: a gradient, or values to assign."""

    name: str
    ids: Ints | None  # It is None for a whole parameter.
    values: Floats  # They are flat.
    resumed: bool = False  # See `Push.resumed` in ps.proto.
    dense: bool = False  # See `Push.dense_rows` in ps.proto.
    bags: Bags | None = None  # If set, `ids` are theirs, and `values` are the gradients of sums.

    def copy(self) -> "PushPart":
        """Returns a part that shares no memory that the user may change. Bags never change."""
        ids = self.ids if self.ids is None or self.bags is not None else self.ids.copy()
        return self._replace(ids=ids, values=self.values.copy())


class PushRequest:
    """One push under one version of the map.

    The methods take a `template` with the fields that are the same for every shard, and any `pull`
    that the shards are to answer straight after the push.
    """

    def __init__(
        self, router: Router, view: View, parts: Sequence[PushPart], purpose: Purpose, encoding: int
    ) -> None:
        self._listed = [part for part in parts if part.ids is not None and part.bags is None]
        self._whole = [part for part in parts if part.ids is None]
        self._sharded: list[tuple[PushPart, ShardedBags]] = []
        # Bags are listed last, as they are in a pull, so that the pull's route can be reused.
        for part in parts:
            if part.bags is not None:
                # A 16-bit encoding has to round each id's merged gradient, not each bag's.
                if not encoding and (bags := _shard_bags(router, view, part, purpose)):
                    self._sharded.append((part, bags))
                else:
                    self._listed.append(part)
        names = tuple([part.name for part in self._listed])
        whole = tuple([part.name for part in self._whole])
        bagged = tuple([part.name for part, _ in self._sharded])
        self.plan = plan = router.plan(view, names, whole, purpose, bagged)
        self._route = router.route(plan, [part.ids for part in self._listed])  # type: ignore[misc]
        self._purpose, self._encoding = purpose, encoding
        self._rows_read = router.reads.of_rows(self._route) if names or bagged else {}
        self._whole_read = router.reads.of_whole() if whole else {}
        self._limits = plan.limits
        if encoding:
            self._limits = np.minimum(plan.limits * _ROUNDING, wire.LARGEST[encoding])
        # These describe the partial bags of each shard, and are empty if the push has none.
        self._bag_parts: dict[int, Parts] = {}
        self._bag_keys: dict[int, list[BagKeys]] = {}
        self._shapes = {shard: self._lay_out(shard) for shard in plan.shards}

    def size(self, shard: int) -> int:
        """Returns the bytes of a shard's payload, without those of a pull."""
        return self._shapes[shard].push_bytes

    def new_row_memory(self, shard: int) -> int:
        """Returns the most memory that the push could add to a shard."""
        ids = len(self._route.ids[shard])
        for keys in self._bag_keys.get(shard, ()):
            ids += len(keys.ids)
        return ids * self.plan.row_memory

    def checks(self, template: Push, pull: PullRequest | None) -> dict[int, Message]:
        """Returns messages that ask the shards whether they would take the push."""
        messages = {}
        for shard, shape in self._shapes.items():
            request, _ = self._request(shard, template, pull)
            request.push.action, request.push.assigning = Push.CHECK, self._purpose == "assign"
            keys = np.empty(shape.key_bytes, np.uint8)
            shape.write_keys(keys, self._route.ids[shard], self._bag_keys.get(shard, ()))
            messages[shard] = Message(request.SerializeToString(), keys)
        return messages

    def pack(
        self, scratch: Scratch, template: Push, pull: PullRequest | None
    ) -> dict[int, tuple[Request, Bytes]]:
        """Returns each shard's request and payload, or raises if any value is out of range."""
        packed, encoded, floats = {}, {}, {}
        for shard, shape in self._shapes.items():
            request, pulled = self._request(shard, template, pull)
            payload = scratch(shard, shape.push_bytes + len(pulled))
            ids, bags = self._route.ids[shard], self._bag_keys.get(shard, ())
            encoded[shard] = shape.write_push(payload, ids, bags, pulled)
            if self._encoding:
                floats[shard] = np.empty(shape.values, np.float32)
            else:
                floats[shard] = encoded[shard].view(np.float32)
            if shape.values > shape.listed:
                self._copy(shard, *shape.cut_values(floats[shard])[1:])
            packed[shard] = request, payload
        if self._listed:
            sources = [(part.values, part.bags) for part in self._listed]
            if (bad := self._route.merge(sources, self._limits, floats)) >= 0:
                raise self._refusal(self._listed[bad], self._limits[bad])
        if self._encoding:
            for shard, values in floats.items():
                wire.encode(values, self._encoding, encoded[shard])
        if self.plan.summed and self._purpose == "push":
            sums = self._square_sums(encoded)
            for request, _ in packed.values():
                request.push.square_sums.update(sums)
        return packed

    def _lay_out(self, shard: int) -> Shape:
        """Returns the sizes of a shard's payload, and notes its partial bags."""
        parts, pooled = None, 0
        if self._sharded:
            parts = self._bag_parts[shard] = Parts()
            keys = self._bag_keys[shard] = []
            for (part, bags), width in zip(self._sharded, self.plan.bag_widths, strict=True):
                keys.append(add_bags(parts, part.name, bags, shard))
                pooled += len(keys[-1].sizes) * width
        route, whole = self._route, self.plan.shards[shard].slice_values
        declared = () if parts is None else parts.bags
        shape = Shape(
            len(route.ids[shard]), route.sizes[shard], whole, self._encoding, declared, pooled
        )
        check_size(shard, shape.push_bytes)
        return shape

    def _request(
        self, shard: int, template: Push, pull: PullRequest | None
    ) -> tuple[Request, Bytes]:
        """Returns a shard's request, and the keys of the pull that it carries."""
        request = Request(push=template)
        self.plan.shards[shard].describe(request.push.parts, self._route.sent[shard])
        if self._purpose == "push":
            rows, whole = self._rows_read.get(shard, 0), self._whole_read.get(shard, 0)
            request.push.read_at = min(rows, whole) or rows or whole
        if self._sharded:
            request.push.parts.MergeFrom(self._bag_parts[shard])
        if pull and shard in pull.shards:
            return request, pull.describe(request.push.then_pull, shard)
        return request, NO_BYTES

    def _copy(self, shard: int, slices: Floats, bag_rows: Floats) -> None:
        """Fills in a shard's values that need no merging: those of whole parts and of bags."""
        for place, first, last in self.plan.shards[shard].slices:
            whole, limit = self._whole[place], self._limits[len(self._listed) + place]
            if copying.copy_exceeds(whole.values[first:last], slices, limit):
                raise self._refusal(whole, limit)
            slices = slices[last - first :]
        for (part, bags), width in zip(self._sharded, self.plan.bag_widths, strict=True):
            bag_rows = bag_rows[bags.copy_rows(part.values.reshape(-1, width), shard, bag_rows) :]

    def _square_sums(self, encoded: dict[int, Bytes]) -> dict[str, float]:
        """Returns STORM's sums of squares, taken of the values as they travel.

        They are added exactly, so that the result does not depend on the shards.
        """
        plan, widths = self.plan, self.plan.rules.widths
        terms: dict[int, list[float]] = {part: [] for part in plan.summed}
        for shard, data in encoded.items():
            values, sent = wire.decode(data, self._encoding), self._route.sent[shard]
            starts = list(accumulate(map(mul, sent, widths), initial=0))
            for part in plan.summed:
                sums = np.empty(sent[part])
                wire.row_square_sums(values[starts[part] :], widths[part], sums)
                terms[part].extend(sums.tolist())
        return {plan.names[part]: math.fsum(sums) for part, sums in terms.items()}

    def _refusal(self, part: PushPart, limit: float) -> InvalidError:
        """Returns the error that explains why a part's values are out of range."""
        what = "values for" if self._purpose == "assign" else "gradient of"
        values, bags = part.values, part.bags
        if bags is not None:  # An empty bag's gradient goes nowhere.
            values = np.where(bags.sizes[:, None] > 0, values.reshape(len(bags), -1), 0).ravel()
            if bags.weights is not None and not math.isfinite(bags.largest_weight):
                what, values, bags = "bags' weights for", bags.weights, None
        unfit = np.flatnonzero(~np.isfinite(values))
        if not len(unfit):
            cause = f"exceeds {limit:.3g} in magnitude, with duplicates added, and would overflow"
            return InvalidError(f"the {what} {part.name!r} {cause}; scale or clip it")
        cause = "NaN" if np.isnan(values[unfit[0]]) else "infinity (or too much for float32)"
        where = ""
        if part.ids is not None:
            row = unfit[0] // (len(values) // (part.ids.size if bags is None else len(bags)))
            first = row if bags is None else bags.bounds[row]
            where = f" at id {part.ids.reshape(-1)[first]}" + (
                "" if bags is None else f" in bag {row}"
            )
        return InvalidError(
            f"{cause} in the {what} {part.name!r}{where}; only finite values are taken, "
            "and nothing was changed"
        )


class DeleteRequest:
    """The ids of one deletion, divided among the shards of one version of the map."""

    def __init__(self, view: View, parts: Sequence[PushPart]) -> None:
        self._names = [part.name for part in parts]
        # For each shard that has any of the ids, they are listed for each part in turn.
        self._ids: dict[int, list[Ints]] = {}
        for place, part in enumerate(parts):
            assert part.ids is not None
            for shard, own in divide(view.layout, part.ids).items():
                self._ids.setdefault(shard, [NO_INTS] * len(parts))[place] = part.ids.take(own)
        self.sizes = {shard: 8 * sum(map(len, ids)) for shard, ids in self._ids.items()}
        for shard, size in self.sizes.items():
            check_size(shard, size)

    def pack(self, template: Push) -> dict[int, tuple[Request, Bytes]]:
        packed = {}
        for shard, ids in self._ids.items():
            request = Request(push=template)
            request.push.parts.names.extend(self._names)
            request.push.parts.counts.extend(map(len, ids))
            packed[shard] = (
                request,
                (ids[0] if len(ids) == 1 else np.concatenate(ids)).view(np.uint8),
            )
        return packed


def _shard_bags(router: Router, view: View, part: PushPart, purpose: Purpose) -> ShardedBags | None:
    """Returns a part's partial bags, if the shards can be left to merge their gradients."""
    spec, bags = view.entries[part.name].spec, part.bags
    assert bags is not None and spec.optimizer
    rule = merge_rule(spec, purpose)
    if spec.initial_sum is not None and purpose == "push":
        return None  # STORM's sum over all shards is of the merged gradient.
    if purpose == "stage" and 4 * spec.width * len(bags.ids) > limits.MESSAGE_BYTES:
        return None  # A shard stages rows, and only listing them shows whether they are too many.
    sharded = router.shard_bags(view, spec, bags, merged=rule != KEEP)
    # A sum that overflows has to be found here, before any shard has applied its part.
    safe = safe_magnitude(spec.optimizer.gradient_limit, len(bags.ids), bags.largest_weight)
    return None if sharded is None or wire.exceeds(part.values, safe) else sharded
