"""Works out which shard gets what, and keeps a pull's result for the push that follows it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ps import limits
from ps.arrays import NO_INTS, Ints
from ps.bags import Bags
from ps.client.bag_sharding import shard_if_smaller
from ps.client.read_versions import ReadVersions
from ps.errors import InvalidError, LimitError
from ps.kernels import grouping
from ps.kernels.index.sizing import BYTES_PER_ROW
from ps.kernels.routing.route import Route, RowOutOfRange
from ps.kernels.routing.rules import KEEP, MEAN, SUM, BucketOwners, PartRule, RoutingRules
from ps.kernels.routing.sharded_bags import ShardedBags
from ps.layout import Layout
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Parts
from ps.protocol.view import View

Purpose = Literal["pull", "push", "stage", "assign"]
Names = tuple[str, ...]

_KEPT_PLANS = 256
_KEPT_ROUTES = 4  # This is enough for a pull that runs some batches ahead of its push.
_KEPT_IDS = 1 << 21  # A route with more ids is not kept.
_MOST_IDS = 2**29


class ShardPlan(NamedTuple):
    """What a `RoutingPlan` has for one shard."""

    listed: list[int] | None  # The listed parts that the shard holds, or None if it holds all.
    names: Parts  # What its messages are about, without the counts of ids.
    # For each whole part of which it holds a slice: the part, and from which value up to which.
    slices: list[tuple[int, int, int]]
    slice_values: int  # The total size of those slices.

    def describe(self, parts: Parts, sent: list[int]) -> None:
        """Fills in what a message is about, given how many ids of each part the shard is sent."""
        parts.CopyFrom(self.names)
        parts.counts.extend(sent if self.listed is None else [sent[i] for i in self.listed])


class RoutingPlan:
    """What is the same for every call with the same names and purpose, under one map.

    A call has a *part* for each name. Those in `names` list their ids, those in `whole` are entire
    parameters, and those in `bagged` travel as bags. A pull may ask for a `column` of the
    optimizer's state in place of the weights.
    """

    def __init__(
        self,
        view: View,
        owners: BucketOwners,
        names: Names,
        whole: Names,
        purpose: Purpose,
        bagged: Names,
        column: str,
    ) -> None:
        layout, entries = view.layout, view.entries
        self.names, self.whole_names = names, whole
        self.listed = [entries[name].spec for name in names]
        whole_specs, bag_specs = ([entries[name].spec for name in of] for of in (whole, bagged))
        self.row_shapes = [() if column in s.per_row else s.row_shape for s in self.listed]
        self.whole_shapes = [s.shape[:1] if column in s.per_row else s.shape for s in whole_specs]
        self.bag_widths = [spec.width for spec in bag_specs]
        rules = [
            PartRule(_width(spec, column), spec.rows, home, merge_rule(spec, purpose))
            for spec, home, *_ in map(entries.__getitem__, names)
        ]
        self.rules = RoutingRules(owners, rules)
        # Plans with the same key route the same ids alike.
        self.route_key = layout.version, names, np.array(rules, np.int64).tobytes()
        specs = self.listed + whole_specs + bag_specs
        self.limits = np.array([_limit(spec, purpose) for spec in specs], np.float32)
        tables = [spec for spec in specs if spec.is_table]
        # The most memory that one new row can take on a shard.
        self.row_memory = max((spec.row_bytes + BYTES_PER_ROW for spec in tables), default=0)
        # The listed parts that need STORM's sum of squares over all shards.
        self.summed = [
            i for i, s in enumerate(self.listed) if s.is_table and s.initial_sum is not None
        ]
        # Some optimizer refuses sparse gradients after dense ones, or the reverse.
        self.restricts_gradient_kind = any(s.optimizer and not s.optimizer.mixes for s in specs)
        self.accepted = False  # The shards have taken a push of this plan.
        self.shards: dict[int, ShardPlan] = {}
        for shard in range(layout.shards):
            parts = [i for i, name in enumerate(names) if shard in entries[name].holders(layout)]
            slices = []
            for i, spec in enumerate(whole_specs):
                start, stop = entries[spec.name].span(layout, shard)
                if start < stop:
                    slices.append((i, start * _width(spec, column), stop * _width(spec, column)))
            if parts or slices or bagged:
                held = Parts(names=[names[i] for i in parts], whole=[whole[s[0]] for s in slices])
                size = sum(stop - start for _, start, stop in slices)
                some = None if len(parts) == len(names) else parts
                self.shards[shard] = ShardPlan(some, held, slices, size)


class Router:
    """Makes plans, routes and sharded bags, and keeps the latest. For one thread at a time."""

    def __init__(self, check: Callable[[View, Names], None] = lambda view, names: None) -> None:
        """`check` may refuse the names of a plan that is about to be made."""
        self._check = check
        self.reads = ReadVersions()
        self._owners: BucketOwners | None = None
        self._plans: dict[tuple[object, ...], RoutingPlan] = {}
        # Each route is kept under its ids' bytes, its plan's `route_key` and its counts of ids.
        self._routes: deque[tuple[tuple[bytes, object, list[int]], Route]]
        self._routes = deque(maxlen=_KEPT_ROUTES)
        self._table = np.empty(1, np.int32)  # Scratch memory for finding duplicates.
        self._sharded = WeakKeyDictionary[Bags, tuple[object, ShardedBags | None]]()

    def plan(
        self,
        view: View,
        names: Names,
        whole: Names,
        purpose: Purpose,
        bagged: Names = (),
        column: str = "",
    ) -> RoutingPlan:
        """Returns the plan for these names; `RoutingPlan` explains the arguments."""
        key = view.layout.version, names, whole, purpose, bagged, column
        if plan := self._plans.get(key):
            return plan
        self._check(view, names + whole + bagged)
        if len(self._plans) >= _KEPT_PLANS:
            self._plans.clear()
        owners = self._owners_in(view.layout)
        plan = self._plans[key] = RoutingPlan(view, owners, names, whole, purpose, bagged, column)
        return plan

    def route(self, plan: RoutingPlan, ids: Sequence[Ints]) -> Route:
        """Returns the route of the ids of each listed part."""
        counts = [array.size for array in ids]
        if sum(counts) > _MOST_IDS:
            raise LimitError(f"one call takes at most {_MOST_IDS:,} ids; split it")
        data = b"".join([array if array.size else NO_INTS for array in ids])  # type: ignore[misc]
        key = data, plan.route_key, counts
        for known, route in self._routes:
            if known == key:
                return route
        table, size = self._table, grouping.table_size(max(counts) if counts else 0)
        if size > len(table):
            table = np.empty(size, np.int32)
        try:
            route = Route(plan.rules, np.frombuffer(data, np.int64), counts, table)
        except RowOutOfRange as error:
            spec = plan.listed[error.part]
            raise InvalidError(
                f"index {error.row} is out of range for {spec.name!r}, whose rows are 0 to "
                f"{spec.rows - 1}; a table takes any id"
            ) from None
        if len(data) <= 8 * _KEPT_IDS:
            self._table = table
            self._routes.appendleft((key, route))
        return route

    def shard_bags(self, view: View, spec: Spec, bags: Bags, merged: bool) -> ShardedBags | None:
        """Returns the bags divided among the shards, if `shard_if_smaller` finds that better."""
        if not spec.is_table or not math.isfinite(bags.largest_weight):
            return None
        key = view.layout.version, spec.width, merged
        known = self._sharded.get(bags.summed)
        if known is None or known[0] != key:
            known = key, shard_if_smaller(bags, self._owners_in(view.layout), spec.width, merged)
            self._sharded[bags.summed] = known
        return known[1]

    def _owners_in(self, layout: Layout) -> BucketOwners:
        if self._owners is None or self._owners.layout is not layout:
            self._owners = BucketOwners(layout)
        return self._owners


def check_size(shard: int | None, size: int) -> None:
    """Refuses a message that is too large. A `shard` of None stands for the coordinator."""
    if size > limits.MESSAGE_BYTES:
        peer = "the coordinator" if shard is None else f"shard {shard}"
        raise LimitError(
            f"this call would move {size:,} bytes to or from {peer}, and the limit is "
            f"{limits.MESSAGE_BYTES:,}; split it"
        )


def merge_rule(spec: Spec, purpose: Purpose) -> int:
    """Returns what the client does with duplicate ids: KEEP, SUM or MEAN."""
    if purpose == "pull":
        return SUM
    mode = spec.optimizer.slice_dedup if spec.optimizer and purpose != "assign" else None
    if mode == "mean":
        # A round's mean is over all workers' occurrences, so the shard needs each of them.
        return MEAN if purpose == "push" else KEEP
    return SUM if mode else KEEP


def _width(spec: Spec, column: str) -> int:
    return 1 if column in spec.per_row else spec.width


def _limit(spec: Spec, purpose: Purpose) -> float:
    """Returns the largest magnitude that a pushed value may have."""
    if purpose == "assign" or spec.optimizer is None:
        return spec.largest_weight
    return spec.optimizer.gradient_limit
