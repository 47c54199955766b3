"""Works out which shard gets what. A pull's result is kept for the push that follows it."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ps import limits
from ps.arrays import NO_INTS, Ints
from ps.bags import Bags
from ps.client.splitting import Split, split_if_smaller
from ps.errors import InvalidError, LimitError
from ps.kernels.routing import grouping
from ps.kernels.routing import route as loops
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Parts
from ps.protocol.view import View

Purpose = Literal["pull", "push", "stage", "assign"]
Names = tuple[str, ...]

_PLANS = 256
_ROUTES = 4  # enough for a pull that runs some batches ahead of its push
_KEPT_IDS = 1 << 21
_MOST_IDS = 2**29
_INDEX_BYTES = 48


class Share(NamedTuple):
    """What one shard holds of a plan."""

    parts: list[int] | None  # which of the listed parts; None for all
    names: Parts  # with no counts
    pieces: list[tuple[int, int, int]]  # of the whole parts: which, and from and to which value
    piece_size: int


class Plan:
    """What is the same for every call with the same names: listed, whole, and sent as bags."""

    def __init__(
        self, view: View, names: Names, whole: Names, purpose: Purpose, bagged: Names
    ) -> None:
        self.layout = layout = view.layout
        self.names = names
        listed = [view.entries[name] for name in names]
        self.listed = [entry.spec for entry in listed]
        self.whole = [view.entries[name].spec for name in whole]
        rules = [(s.width, s.rows, home, merge_rule(s, purpose)) for s, home in listed]
        self.rules = np.array(rules, np.int64).reshape(-1, 4)
        self.widths = self.rules[:, loops.WIDTH].copy()
        self.bag_widths = [view.entries[name].spec.width for name in bagged]
        self.key = layout.version, names, self.rules.tobytes()  # of routes
        specs = self.listed + self.whole + [view.entries[name].spec for name in bagged]
        self.limits = np.array([_limit(spec, purpose) for spec in specs], np.float32)
        tables = [spec for spec in specs if spec.is_table]
        self.row_memory = max((spec.row_bytes + _INDEX_BYTES for spec in tables), default=0)
        self.summed = [
            i for i, s in enumerate(self.listed) if s.is_table and s.initial_sum is not None
        ]
        self.one_kind = any(spec.optimizer and not spec.optimizer.mixes for spec in specs)
        self.accepted = False  # shards have taken a push of this plan
        self.shares: dict[int, Share] = {}
        for shard in range(layout.shards):
            parts = [i for i, entry in enumerate(listed) if shard in entry.holders(layout)]
            pieces = []
            for i, spec in enumerate(self.whole):
                start, stop = view.entries[spec.name].span(layout, shard)
                if start < stop:
                    pieces.append((i, start * spec.width, stop * spec.width))
            if parts or pieces or bagged:
                held = Parts(names=[names[i] for i in parts], whole=[whole[p[0]] for p in pieces])
                size = sum(stop - start for _, start, stop in pieces)
                some = None if len(parts) == len(names) else parts
                self.shares[shard] = Share(some, held, pieces, size)


class Route:
    """Where each id of a call goes; see `ps.kernels.routing.route`."""

    def __init__(self, plan: Plan, data: bytes, counts: list[int], table: np.ndarray) -> None:
        self.key, self.data, self.count_list = plan.key, data, counts
        ids = np.frombuffer(data, np.int64)
        self.counts = np.array(counts, np.int64)
        self.cells = np.empty((len(ids), 3), np.int32)
        self.sent, starts = np.empty((2, plan.layout.shards, len(counts)), np.int64)
        ordered = np.empty(len(ids), np.int64)
        owners = plan.layout.owner_array
        bad = loops.route(
            ids, self.counts, plan.rules, owners, table, self.cells, self.sent, starts, ordered
        )
        if bad >= 0:
            spec = plan.listed[int(np.searchsorted(np.cumsum(counts), bad, "right"))]
            raise InvalidError(
                f"index {ids[bad]} is out of range for {spec.name!r}, whose rows are 0 to "
                f"{spec.rows - 1}; a table takes any id"
            )
        self.sent_lists: list[list[int]] = self.sent.tolist()
        self.sizes: list[int] = self.sent.dot(plan.widths).tolist()  # values, by shard
        self.ids: list[Ints] = []
        start = 0
        for sent in self.sent_lists:
            self.ids.append(ordered[start : (start := start + sum(sent))])

    def describe(self, parts: Parts, shard: int, share: Share) -> None:
        """Fill in what a message to that shard is about."""
        parts.CopyFrom(share.names)
        sent = self.sent_lists[shard]
        parts.counts.extend(sent if share.parts is None else [sent[i] for i in share.parts])


class Router:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._routes: deque[Route] = deque(maxlen=_ROUTES)
        self._table = np.empty(1, np.int32)
        self._splits = WeakKeyDictionary[Bags, tuple[object, Split | None]]()

    def plan(
        self, view: View, names: Names, whole: Names, purpose: Purpose, bagged: Names = ()
    ) -> Plan:
        key = view.layout.version, names, whole, purpose, bagged
        if plan := self._plans.get(key):
            return plan
        if len(self._plans) >= _PLANS:
            self._plans.clear()
        plan = self._plans[key] = Plan(view, names, whole, purpose, bagged)
        return plan

    def route(self, plan: Plan, ids: Sequence[Ints]) -> Route:
        counts = [array.size for array in ids]
        if sum(counts) > _MOST_IDS:
            raise LimitError(f"one call takes at most {_MOST_IDS:,} ids; split it")
        data = b"".join([array if array.size else NO_INTS for array in ids])  # type: ignore[misc]
        for route in self._routes:
            if route.data == data and route.key == plan.key and route.count_list == counts:
                return route
        table, size = self._table, grouping.table_size(max(counts, default=0))
        if size > len(table):
            table = np.empty(size, np.int32)
        route = Route(plan, data, counts, table)
        if len(data) <= 8 * _KEPT_IDS:
            self._table = table
            self._routes.appendleft(route)
        return route

    def split(self, view: View, spec: Spec, bags: Bags, merged: bool) -> Split | None:
        """The bags' shares, if they are fewer bytes than rows; see `split_if_smaller`."""
        if not spec.is_table or not math.isfinite(bags.largest_weight):
            return None
        key = view.layout.version, spec.width, merged
        known = self._splits.get(bags.summed)
        if known is None or known[0] != key:
            known = key, split_if_smaller(bags, view.layout, spec.width, merged)
            self._splits[bags.summed] = known
        return known[1]


def check_size(shard: int | None, size: int) -> None:
    """Of a message to or from a shard, or for None the coordinator."""
    if size > limits.MESSAGE_BYTES:
        peer = "the coordinator" if shard is None else f"shard {shard}"
        raise LimitError(
            f"this call would move {size:,} bytes to or from {peer}, and the limit is "
            f"{limits.MESSAGE_BYTES:,}; split it"
        )


def merge_rule(spec: Spec, purpose: Purpose) -> int:
    if purpose == "pull":
        return loops.SUM
    mode = spec.optimizer.slice_dedup if spec.optimizer and purpose != "assign" else None
    if mode == "mean":  # a round's mean is over all workers' occurrences, so it needs each of them
        return loops.MEAN if purpose == "push" else loops.KEEP
    return loops.SUM if mode else loops.KEEP


def _limit(spec: Spec, purpose: Purpose) -> float:
    if purpose == "assign" or spec.optimizer is None:
        return spec.largest_weight
    return spec.optimizer.gradient_limit
