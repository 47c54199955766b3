"""Has the shards that gain rows in a move fetch them from the shards that lose them."""

from collections import deque

from ps.coordinator.move import Move
from ps.coordinator.registry import ShardRegistry
from ps.coordinator.shard_caller import ShardCaller
from ps.coordinator.state import ClusterState
from ps.errors import UnavailableError
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.moves import FetchBatch, Fetched


class Copier:
    """Sends each taker round its sources, a batch at a time. It serves one phase of one move."""

    def __init__(
        self, state: ClusterState, move: Move, registry: ShardRegistry, caller: ShardCaller
    ) -> None:
        self._state, self._move, self._registry, self._caller = state, move, registry, caller
        self._deadline = caller.deadline()

    def precopy(self) -> None:
        """Copies tables while pushes go on, until every source has caught up with them."""
        sources = _sources(self._state, self._move.target, {})
        givers = {source for some in sources.values() for source in some}
        caught_up: dict[int, int] = {}  # A source has done so under this epoch.
        while True:
            shards = self._registry.view.shards
            behind = {giver for giver in givers if caught_up.get(giver) != shards[giver].epoch}
            if not behind:
                return
            for _, fetch, reply in self._fetch(sources, behind, final=False):
                if reply.done:
                    caught_up[fetch.shard] = fetch.epoch

    def finish(self) -> None:
        """Copies all that is left, from shards that are frozen and prepared."""
        state, move = self._state, self._move
        sources = _sources(state, move.target, move.carried(state.entries))
        everyone = set(range(state.layout.shards))
        while sources:
            for taker, fetch, reply in self._fetch(sources, everyone, final=True):
                if reply.done:
                    sources[taker].remove(fetch.shard)
                    if not sources[taker]:
                        del sources[taker]

    def _fetch(
        self, sources: dict[int, deque[int]], awaited: set[int], *, final: bool
    ) -> list[tuple[int, FetchBatch, Fetched]]:
        """Has every taker fetch from its next source. Only the `awaited` ones count as progress."""
        view, version, fetches = self._registry.view, self._state.layout.version, {}
        for taker, some in sources.items():
            shard = view.shards[some[0]]
            fetches[taker] = FetchBatch(
                version, self._move.attempt, some[0], shard.endpoint, shard.epoch, final
            )
            some.rotate(-1)
        replies = self._caller.tell_each(fetches)
        outcomes = [(taker, fetches[taker], reply) for taker, reply in replies.items()]
        troubles = [(fetch.shard, r.trouble) for _, fetch, r in outcomes if fetch.shard in awaited]
        if any(trouble is None for _, trouble in troubles):
            self._caller.advance()
            self._deadline = self._caller.deadline()
        elif troubles:
            if self._deadline.left() <= 0:
                source, trouble = troubles[-1]
                raise UnavailableError(f"no rows from shard {source}: {trouble}")
            self._deadline.pause()
        return outcomes


def _sources(state: ClusterState, target: Layout, moved: dict[str, Entry]) -> dict[int, deque[int]]:
    """Returns the sources of each shard that gains buckets, or rows of a `moved` parameter."""
    pairs = set(zip(target.owners, state.layout.owners, strict=True))
    for name, new in moved.items():
        if (old := state.entries.get(name)) and not new.spec.is_table:
            spans = {shard: old.span(state.layout, shard) for shard in old.holders(state.layout)}
            for taker in new.holders(target):
                start, stop = new.span(target, taker)
                pairs.update((taker, s) for s, (a, b) in spans.items() if a < stop and start < b)
    sources: dict[int, deque[int]] = {}
    # Takers start from different sources, so that they do not queue up at one.
    for taker, source in sorted(pairs, key=lambda p: (p[0], (p[1] - p[0]) % state.layout.shards)):
        if taker != source:
            sources.setdefault(taker, deque()).append(source)
    return sources
