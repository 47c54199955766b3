"""The code for synchronous rounds that workers and servers share.

The leading shard decides whose pushes count in a round. Anyone who knows that decision may carry it
to the shards, and the first copy to reach a shard applies the round there.
"""

import math
from collections.abc import Callable, Iterable

from ps.layout import Layout
from ps.protocol.caller import Caller
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Answer, Message
from ps.protocol.v1.ps_pb2 import Apply, Decision, Request


def heartbeat_seconds(worker_timeout: float) -> float:
    """Returns the time between a worker's signs of life to the leader of its group."""
    return min(worker_timeout / 5, 2.0)


def finish_round(
    caller: Caller,
    layout: Layout,
    decision: Decision,
    deadline: Deadline,
    extend: Callable[[int, Apply], Message] | None = None,
) -> dict[int, Answer]:
    """Has every shard apply a round, and returns their answers.

    A shard that needs STORM's sums of squares over all shards first answers with its own terms, and
    is then sent the totals. `extend` makes a shard's message out of the plain `Apply`.
    """

    def send(shards: Iterable[int], totals: dict[str, float]) -> dict[int, Answer]:
        make = extend or (lambda _, apply: Message(Request(apply=apply).SerializeToString()))
        messages = {s: make(s, Apply(decision=decision, square_sums=totals)) for s in shards}
        return caller.exchange(layout.version, messages, deadline)

    answers = send(range(layout.shards), {})
    while waiting := [shard for shard, answer in answers.items() if not answer.reply.applied]:
        terms: dict[str, list[float]] = {}
        for shard in waiting:
            for name, partial in answers[shard].reply.square_sums.items():
                terms.setdefault(name, []).extend(partial.terms)
        for reply, _ in answers.values():
            if reply.applied:
                terms.update({name: list(s.terms) for name, s in reply.square_sums.items()})
        answers |= send(waiting, {name: math.fsum(values) for name, values in terms.items()})
    return answers


def exact_terms(values: list[float]) -> list[float]:
    """Returns a few numbers with exactly the same sum, so that no grouping changes a total."""
    terms: list[float] = []
    while rest := math.fsum([*values, *(-term for term in terms)]):
        terms.append(rest)
    return terms
