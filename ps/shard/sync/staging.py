"""A shard's part in synchronous rounds: keeping gradients, and merging them once decided."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ps.arrays import Bytes, Floats, Ints
from ps.errors import InvalidError
from ps.kernels import wire
from ps.protocol.rounds import exact_terms
from ps.protocol.v1.ps_pb2 import Decision
from ps.storage.chunks import Chunk
from ps.tables import update
from ps.tables.batch import Batch
from ps.tables.dense_slice import DenseSlice
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.parameter_store import ParameterStore
from ps.tables.store import Store


class Staged(NamedTuple):
    number: int
    round: int
    batch: Batch
    new_rows: dict[EmbeddingTable, int]
    head: bytes  # the request, for snapshots
    payload: Bytes


class Staging:
    def __init__(self) -> None:
        self.round = 0  # the last one applied
        self.square_sums: dict[str, float] = {}  # that it used
        self.skipped = 0  # the rounds just before it that a restart made this shard miss
        self._staged: dict[str, Staged] = {}

    def is_news(self, client: str, number: int, round_: int) -> bool:
        held = self._staged.get(client)
        return round_ > self.round and (held is None or (number, round_) > held[:2])

    def new_rows(self, client: str, more: dict[EmbeddingTable, int]) -> Counter[EmbeddingTable]:
        """The most rows that the round could add, with `more` as this client's share."""
        total = Counter(more)
        for other, staged in self._staged.items():
            if other != client:
                total.update(staged.new_rows)
        return total

    def check_kinds(self, client: str, batch: Batch) -> None:
        """A round cannot merge the two kinds of gradient where they have different state."""
        for store, sparse in batch.plan.restricts_gradient_kind:
            others = (s.batch.plan for other, s in self._staged.items() if other != client)
            if any((store, not sparse) in plan.restricts_gradient_kind for plan in others):
                raise InvalidError(
                    f"{store.spec.name!r} got dense and sparse gradients from different workers, "
                    "and its optimizer keeps other state for each; keep to one kind"
                )

    def keep(self, client: str, staged: Staged) -> None:
        self._staged[client] = staged

    def chunks(self) -> list[Chunk]:
        return [
            Chunk(client, "staged", {"head": np.frombuffer(s.head, np.uint8), "data": s.payload})
            for client, s in self._staged.items()
        ]

    def of_round(self, decision: Decision) -> list[tuple[str, Staged]]:
        """The decision's pushes that are here, with their clients, in its order."""
        return [
            (client, staged)
            for client, number in zip(decision.clients, decision.numbers, strict=False)
            if (staged := self._staged.get(client)) and staged[:2] == (number, decision.round)
        ]

    def merge(self, model: ParameterStore, decision: Decision) -> Batch:
        """The mean gradient. It adds in the decision's order, whatever the order of arrival."""
        slices: dict[Store, list[tuple[Ints, Floats]]] = {}
        dense: dict[DenseSlice, list[Floats]] = {}
        lr: dict[str, float] = {}
        for _, staged in self.of_round(decision):
            lr = {**staged.batch.lr, **lr}
            for store, ids, values in staged.batch.listed():
                slices.setdefault(store, []).append((ids, values))
            for piece, values in staged.batch.whole():
                dense.setdefault(piece, []).append(values)
        with np.errstate(over="ignore", invalid="ignore"):
            whole = [(p, _add_dense(p, terms, slices.pop(p, []))) for p, terms in dense.items()]
            listed = [_add_slices(model, store, terms) for store, terms in slices.items()]
        batch = Batch.of(listed, whole)
        batch.values /= np.float32(max(len(decision.clients), 1))
        # A decided round cannot be refused, so a sum that overflowed saturates.
        for (_, values), limit in zip(batch.parts(), batch.plan.limits, strict=True):
            if wire.exceeds(values, limit):
                np.clip(np.nan_to_num(values), -limit, limit, out=values)
        return replace(batch, lr=lr)

    def finish(self, round_: int, square_sums: dict[str, float]) -> None:
        self.round, self.square_sums = round_, square_sums
        self._staged = {client: s for client, s in self._staged.items() if s.round > round_}

    def clear(self) -> None:
        self._staged.clear()


def shares(model: ParameterStore, batch: Batch) -> dict[str, list[float]]:
    """This shard's terms of the sums that tables need over all shards."""
    return {
        store.spec.name: exact_terms(update.square_sums(model.context.backend, values))
        for store, _, values in batch.listed()
        if store.spec.name in batch.plan.summed
    }


def _add_dense(piece: DenseSlice, terms: list[Floats], slices: list[tuple[Ints, Floats]]) -> Floats:
    total = terms[0].copy()
    for term in terms[1:]:
        total += term
    for ids, values in slices:  # from workers whose gradient of it was sparse
        np.add.at(total.reshape(len(piece), -1), ids - piece.span[0], values)
    return total


def _add_slices(
    model: ParameterStore, store: Store, terms: list[tuple[Ints, Floats]]
) -> tuple[Store, Ints, Floats]:
    ids, values = (np.concatenate(arrays) for arrays in zip(*terms, strict=True))
    return update.dedup(model.context.backend, store, ids, values)
