"""Routes the ids of one call to their shards, and moves rows to and from the shards' messages."""

from collections.abc import Mapping, Sequence
from operator import mul

import numpy as np

from ps.arrays import Floats, Ints, aligned_floats
from ps.bags import Bags, Feature
from ps.kernels import wire
from ps.kernels.checks import check_groups
from ps.kernels.cpu.sums import sum_addresses
from ps.kernels.grouping import Words
from ps.kernels.pooling import groups_of
from ps.kernels.routing import route_loops
from ps.kernels.routing.buffers import ShardBuffers, floats_address, ints_address
from ps.kernels.routing.rules import RoutingRules


class RowOutOfRange(IndexError):
    """An id names a row that its fixed-shape parameter does not have."""

    def __init__(self, part: int, row: int) -> None:
        super().__init__(f"part {part} has no row {row}")
        self.part, self.row = part, row


class Route:
    """Says where in which shard's message the row of each id of a call lies.

    A call has a *part* for each table or parameter, and `ids` has `counts[p]` ids for part p, end
    to end. A message has its rows part by part, with one for each distinct id unless the part's
    rule is KEEP. `table` is scratch memory of at least `grouping.table_size(max(counts))`.

    The methods take a flat float32 array for each shard, whose start holds those rows. They raise
    `TypeError` for an array of another type or one that is not contiguous, and `ValueError` for
    one of the wrong size, before they touch any. No array may change while a method runs.
    """

    __slots__ = ("_cells", "_count_array", "_counts", "_rules", "_sent", "ids", "sent", "sizes")

    def __init__(self, rules: RoutingRules, ids: Ints, counts: Sequence[int], table: Words) -> None:
        self._rules, self._counts = rules, tuple(counts)
        self._count_array = count_array = np.array(counts, np.int64)
        self._cells = cells = np.empty((len(ids), 3), np.int32)
        self._sent = sent = np.empty((rules.owners.layout.shards, len(counts)), np.int64)
        starts, ordered = np.empty(sent.shape, np.int64), np.empty(len(ids), np.int64)
        bad = route_loops.route(
            ids, count_array, rules.matrix, rules.owners.array, table, cells, sent, starts, ordered
        )
        if bad >= 0:
            raise RowOutOfRange(int(count_array.cumsum().searchsorted(bad, "right")), int(ids[bad]))
        # For each shard: how many ids of each part it is sent, the values in their rows, the ids.
        self.sent: list[list[int]] = sent.tolist()
        self.sizes: tuple[int, ...] = tuple(sent.dot(rules.width_array).tolist())
        self.ids: list[Ints] = []
        start = 0
        for own in self.sent:
            self.ids.append(ordered[start : (start := start + sum(own))])

    def merge(
        self,
        sources: Sequence[tuple[Floats, Bags | None]],
        limits: Floats,
        messages: Mapping[int, Floats],
    ) -> int:
        """Writes each part's rows to the shards' `messages`, merging those of duplicate ids.

        A source is flat values with a row for each id, or with a row for each of its bags. Returns
        a part in which a merged value is NaN or beyond the part's item of `limits`, or else -1.
        """
        rules = self._rules
        addresses: list[int] = []
        for (values, bags), count, width in zip(sources, self._counts, rules.widths, strict=True):
            rows, bounds, weights = count, 0, 0
            if bags is not None:
                check_groups(bags.bounds, count, bags.weights)
                rows, bounds = len(bags), ints_address(bags.bounds)
                weights = 0 if bags.weights is None else floats_address(bags.weights)
            addresses += floats_address(values), bounds, weights
            if len(values) != rows * width:
                raise ValueError(f"{len(values):,} values are not {rows:,} rows of {width:,}")
        targets = ShardBuffers(messages, self.sizes, True)
        if route_loops.merge(
            self._count_array, rules.matrix, self._cells, self._sent,
            limits, np.array(addresses, np.int64), targets.cursors,
        ):  # fmt: skip
            # Some partial sum was out of range, but only the final ones count.
            for shard, size in enumerate(self.sizes):
                if size:
                    sent = self._sent[shard]
                    bad = wire.first_exceeding(messages[shard], sent, rules.width_array, limits)
                    if bad >= 0:
                        return bad
        return -1

    def expand(self, replies: Mapping[int, Floats], parts: int) -> list[Floats]:
        """Returns a row for each id of the first `parts` parts, as a flat array for each part."""
        if not 0 <= parts <= len(self._counts):
            raise ValueError(f"there are {len(self._counts)} parts, not {parts}")
        rules, sources = self._rules, ShardBuffers(replies, self.sizes, False)
        sizes = list(map(mul, self._counts[:parts], rules.widths))
        out = aligned_floats(1, sum(sizes))[0]
        route_loops.expand(
            self._count_array, parts, rules.matrix, self._cells, self._sent, sources.cursors, out
        )
        rows, start = [], 0
        for size in sizes:
            rows.append(out[start : (start := start + size)])
        return rows

    def pool(self, replies: Mapping[int, Floats], features: Sequence[Sequence[Feature]]) -> None:
        """Pools the bags of the last parts, straight from the distinct rows in the replies.

        `features` has a list for each of those parts, whose bags have the part's ids end to end.
        """
        rules, first = self._rules, len(self._counts) - len(features)
        if first < 0:
            raise ValueError(f"there are {len(self._counts)} parts, not {len(features)}")
        for part, own in enumerate(features, first):
            if sum([len(bags.ids) for bags, _ in own]) != self._counts[part]:
                raise ValueError(f"the bags of part {part} must have {self._counts[part]:,} ids")
            for bags, out in own:
                check_groups(bags.bounds, len(bags.ids), bags.weights)
                if out.shape != (len(bags), rules.widths[part]):
                    raise ValueError(f"the bags of part {part} do not fill a shape {out.shape}")
        sources = ShardBuffers(replies, self.sizes, False)
        addresses, start = np.empty(sum(self._counts[first:]), np.int64), 0
        route_loops.locate(
            self._count_array, first, rules.matrix, self._cells, self._sent,
            sources.cursors, addresses,
        )  # fmt: skip
        for own in features:
            for bags, out in own:
                members = addresses[start : (start := start + len(bags.ids))]
                sum_addresses(groups_of(bags, members), out)
