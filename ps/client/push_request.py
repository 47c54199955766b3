"""One push: merging and checking its gradients, and packing them into a message per shard."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ps import limits
from ps.arrays import NO_BYTES, Bytes, Floats, Ints
from ps.bags import Bags
from ps.client.pull_request import PullRequest, Scratch
from ps.client.routing import Purpose, Router, check_size, merge_rule
from ps.client.splitting import Split
from ps.errors import InvalidError
from ps.kernels import copying, wire
from ps.kernels.routing import route as loops
from ps.kernels.routing.bags import safe_magnitude
from ps.protocol.messages import Message
from ps.protocol.payloads import BagKeys, Shape
from ps.protocol.v1.ps_pb2 import Parts, Push, Request
from ps.protocol.view import View

_ROUNDING = 1 - 2**-7  # keeps a value below its limit once it is rounded to 16 bits


class Part(NamedTuple):
    name: str
    ids: Ints | None  # None for a whole parameter
    values: Floats  # flat
    resumed: bool = False  # see `Push.resumed`
    dense: bool = False  # see `Push.dense_rows`
    bags: Bags | None = None  # If set, `ids` are theirs, and `values` are the gradients of sums.

    def copy(self) -> "Part":
        ids = self.ids if self.ids is None or self.bags is not None else self.ids.copy()
        return self._replace(ids=ids, values=self.values.copy())


class PushRequest:
    def __init__(
        self, router: Router, view: View, parts: Sequence[Part], purpose: Purpose, encoding: int
    ) -> None:
        self._listed = [part for part in parts if part.ids is not None and part.bags is None]
        self._whole = [part for part in parts if part.ids is None]
        self._shared: list[tuple[Part, Split]] = []
        # In the order of a pull's parts, so that its route can be reused.
        for part in parts:
            if part.bags is not None:
                # A 16-bit encoding has to round each id's merged gradient, not each bag's.
                if not encoding and (split := _split(router, view, part, purpose)):
                    self._shared.append((part, split))
                else:
                    self._listed.append(part)
        names = tuple([part.name for part in self._listed])
        whole = tuple([part.name for part in self._whole])
        bagged = tuple([part.name for part, _ in self._shared])
        self.plan = plan = router.plan(view, names, whole, purpose, bagged)
        self._route = router.route(plan, [part.ids for part in self._listed])  # type: ignore[misc]
        self._purpose, self._encoding = purpose, encoding
        self._limits = plan.limits
        if encoding:
            self._limits = np.minimum(plan.limits * _ROUNDING, wire.LARGEST[encoding])
        self._bags = {shard: Parts() for shard in plan.shares} if bagged else {}
        self._layouts = {shard: self._lay_out(shard) for shard in plan.shares}

    def size(self, shard: int) -> int:
        return self._layouts[shard].push_bytes

    def new_row_memory(self, shard: int) -> int:
        """The most that the push could add to a shard."""
        ids = len(self._route.ids[shard]) + sum(len(keys.ids) for keys in self._bag_keys(shard))
        return ids * self.plan.row_memory

    def checks(self, template: Push, reading: PullRequest | None) -> dict[int, Message]:
        messages = {}
        for shard, layout in self._layouts.items():
            request, _ = self._request(shard, template, reading)
            request.push.action, request.push.assigning = Push.CHECK, self._purpose == "assign"
            keys = np.empty(layout.key_bytes, np.uint8)
            layout.write_keys(keys, self._route.ids[shard], self._bag_keys(shard))
            messages[shard] = Message(request.SerializeToString(), keys)
        return messages

    def pack(
        self, scratch: Scratch, template: Push, reading: PullRequest | None
    ) -> dict[int, tuple[Request, Bytes]]:
        """Raises before anything is sent if any value is unfit."""
        packed, encoded, staging = {}, {}, {}
        for shard, layout in self._layouts.items():
            request, pulled = self._request(shard, template, reading)
            payload = scratch(shard, layout.push_bytes + len(pulled))
            keys = self._route.ids[shard], self._bag_keys(shard)
            encoded[shard] = layout.write_push(payload, *keys, pulled)
            if self._encoding:
                staging[shard] = np.empty(layout.values, np.float32)
            else:
                staging[shard] = encoded[shard].view(np.float32)
            if layout.values > layout.listed:
                self._copy(shard, *layout.cut_values(staging[shard])[1:])
            packed[shard] = request, payload
        if self._listed:
            self._merge(staging)
        if self._encoding:
            for shard, values in staging.items():
                wire.encode(values, self._encoding, encoded[shard])
        if self.plan.summed and self._purpose == "push":
            sums = self._square_sums(encoded)
            for request, _ in packed.values():
                request.push.square_sums.update(sums)
        return packed

    def _bag_keys(self, shard: int) -> list[BagKeys]:
        return [split.keys[shard] for _, split in self._shared]

    def _lay_out(self, shard: int) -> Shape:
        pooled = 0
        for (part, split), width in zip(self._shared, self.plan.bag_widths, strict=True):
            split.describe(self._bags[shard], part.name, shard)
            pooled += len(split.keys[shard].sizes) * width
        bags = self._bags[shard].bags if self._shared else ()
        sizes = self._route.sizes[shard], self.plan.shares[shard].piece_size
        layout = Shape(len(self._route.ids[shard]), *sizes, self._encoding, bags, pooled)
        check_size(shard, layout.push_bytes)
        return layout

    def _request(
        self, shard: int, template: Push, reading: PullRequest | None
    ) -> tuple[Request, Bytes]:
        """With the keys of the pull that it carries."""
        request = Request(push=template)
        self._route.describe(request.push.parts, shard, self.plan.shares[shard])
        if self._shared:
            request.push.parts.MergeFrom(self._bags[shard])
        if reading and shard in reading.shards:
            return request, reading.describe(request.push.then_pull, shard)
        return request, NO_BYTES

    def _copy(self, shard: int, pieces: Floats, shares: Floats) -> None:
        """Fill in the values that need no merging."""
        for place, first, last in self.plan.shares[shard].pieces:
            whole, limit = self._whole[place], self._limits[len(self._listed) + place]
            if copying.copy_exceeds(whole.values[first:last], pieces, limit):
                raise self._refusal(whole, limit)
            pieces = pieces[last - first :]
        for (part, split), width in zip(self._shared, self.plan.bag_widths, strict=True):
            shares = shares[split.copy_rows(part.values.reshape(-1, width), shard, shares) :]

    def _merge(self, staging: dict[int, Floats]) -> None:
        plan, route = self.plan, self._route
        sources = np.array([_addresses(part) for part in self._listed])
        bases = np.zeros(plan.layout.shards, np.int64)
        for shard, values in staging.items():
            bases[shard] = loops.address(values)
        most = self._limits
        if not loops.merge(route.counts, plan.rules, route.cells, route.sent, most, sources, bases):
            return
        for shard, values in staging.items():  # only the final sums count
            bad = wire.first_exceeding(values, route.sent[shard], plan.widths, most)
            if bad >= 0:
                raise self._refusal(self._listed[bad], most[bad])

    def _square_sums(self, encoded: dict[int, Bytes]) -> dict[str, float]:
        """Of the values as they travel, added exactly so that no grouping by shard shows."""
        plan, terms = self.plan, {part: [] for part in self.plan.summed}  # type: ignore[var-annotated]
        for shard, data in encoded.items():
            values = wire.decode(data, self._encoding)
            sent = self._route.sent[shard]
            stops = np.cumsum(sent * plan.widths)
            for part in plan.summed:
                sums, width = np.empty(sent[part]), plan.widths[part]
                wire.row_square_sums(values[stops[part] - sent[part] * width :], width, sums)
                terms[part].extend(sums.tolist())
        return {plan.names[part]: math.fsum(sums) for part, sums in terms.items()}

    def _refusal(self, part: Part, limit: float) -> InvalidError:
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


def _split(router: Router, view: View, part: Part, purpose: Purpose) -> Split | None:
    """The shares of a part's bags, if the shards can be left to merge their gradients."""
    spec, bags = view.entries[part.name].spec, part.bags
    assert bags is not None and spec.optimizer
    rule = merge_rule(spec, purpose)
    if spec.initial_sum is not None and purpose == "push":
        return None  # STORM's sum over all shards is of the merged gradient.
    if purpose == "stage" and 4 * spec.width * len(bags.ids) > limits.MESSAGE_BYTES:
        return None  # A shard stages rows, and only listing them shows whether they are too many.
    split = router.split(view, spec, bags, merged=rule != loops.KEEP)
    # A sum that overflows has to be found here, before any shard has applied its part.
    safe = safe_magnitude(spec.optimizer.gradient_limit, len(bags.ids), bags.largest_weight)
    return None if split is None or wire.exceeds(part.values, safe) else split


def _addresses(part: Part) -> tuple[int, int, int]:
    """A row of the `sources` of `loops.merge`."""
    values, bags = loops.address(part.values), part.bags
    if bags is None:
        return values, 0, 0
    weights = 0 if bags.weights is None else loops.address(bags.weights)
    return values, loops.address(bags.bounds), weights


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
            if part.bags is not None:
                bags = part.bags.keeping(left)
                rest.append(Part(part.name, bags.ids, part.values, True, bags=bags))
                continue
            values = part.values.reshape(-1, spec.width)[left].reshape(-1)
            rest.append(Part(part.name, ids[left], values, True, part.dense or part.ids is None))
    return rest
