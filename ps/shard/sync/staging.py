"""A shard's part in synchronous rounds: keeping gradients, and merging them once decided."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ps.arrays import Bytes, Floats, Ints
from ps.errors import InvalidError
from ps.kernels import wire
from ps.kernels.backend import Backend
from ps.protocol.rounds import exact_terms
from ps.protocol.v1.ps_pb2 import Decision
from ps.storage.chunks import Chunk
from ps.tables.batch import Batch
from ps.tables.duplicates import dedup
from ps.tables.parameter_store import NewRows
from ps.tables.store import Store
from ps.tables.update import square_sums

STAGED = "staged"  # The kind of chunk in which a snapshot keeps a staged push.


class Staged(NamedTuple):
    """One worker's gradients for a round, with the request that a snapshot keeps them as."""

    number: int
    round: int
    batch: Batch
    new_rows: NewRows
    header: bytes
    payload: Bytes


class Staging:
    """Each worker's latest staged push. Only `ShardState` changes it."""

    def __init__(self, round_: int = 0, sums: dict[str, float] | None = None) -> None:
        self.round = round_  # The last round that was applied,
        self.square_sums = sums or {}  # the sums over all shards that it used,
        self.skipped = 0  # and how many rounds just before it a restart made this shard miss.
        self._staged: dict[str, Staged] = {}

    @property
    def bytes(self) -> int:
        """About the size of its `chunks`."""
        return sum(len(staged.payload) for staged in self._staged.values())

    def is_news(self, client: str, number: int, round_: int) -> bool:
        """Returns False for a repeat, and for a push whose round is over."""
        held = self._staged.get(client)
        return round_ > self.round and (held is None or (number, round_) > held[:2])

    def new_rows_of_others(self, client: str) -> NewRows:
        """Returns the most rows that the other clients' pushes could add in their round."""
        total: Counter[Store] = Counter()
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
            Chunk(client, STAGED, {"head": np.frombuffer(s.header, np.uint8), "data": s.payload})
            for client, s in self._staged.items()
        ]

    def of_round(self, decision: Decision) -> list[tuple[str, Staged]]:
        """Returns the decision's pushes that are here, with their clients, in its order."""
        return [
            (client, staged)
            for client, number in zip(decision.clients, decision.numbers, strict=False)
            if (staged := self._staged.get(client)) and staged[:2] == (number, decision.round)
        ]

    def merge(self, backend: Backend, decision: Decision) -> Batch:
        """Returns the mean gradient, added in the decision's order whatever that of arrival."""
        slices: dict[Store, list[tuple[Ints, Floats]]] = {}
        dense: dict[Store, list[Floats]] = {}
        lr: dict[str, float] = {}
        for _, staged in self.of_round(decision):
            lr = {**staged.batch.lr, **lr}
            for store, ids, values in staged.batch.listed():
                slices.setdefault(store, []).append((ids, values))
            for store, values in staged.batch.whole():
                dense.setdefault(store, []).append(values)
        with np.errstate(over="ignore", invalid="ignore"):
            whole = [(p, _add_dense(p, terms, slices.pop(p, []))) for p, terms in dense.items()]
            listed = [_add_slices(backend, store, terms) for store, terms in slices.items()]
        batch = Batch.of(listed, whole)
        batch.values /= np.float32(max(len(decision.clients), 1))
        # A decided round cannot be refused, so a sum that overflowed saturates.
        for (_, values), limit in zip(batch.parts(), batch.plan.limits, strict=True):
            if wire.exceeds(values, limit):
                np.clip(np.nan_to_num(values), -limit, limit, out=values)
        return replace(batch, lr=lr)

    def finish(self, round_: int, sums: dict[str, float]) -> None:
        self.round, self.square_sums, self.skipped = round_, sums, round_ - self.round - 1
        self._staged = {client: s for client, s in self._staged.items() if s.round > round_}

    def restart(self, round_: int) -> None:
        """Drops what is staged. A shard that a move has added also learns the round here."""
        self._staged.clear()
        self.round = max(self.round, round_)


def staged_record(chunk: Chunk) -> tuple[bytes, Bytes]:
    """Returns the header and the payload of the request in one of `Staging.chunks`."""
    return chunk.tensors["head"].tobytes(), chunk.tensors["data"]


def square_sum_terms(backend: Backend, batch: Batch) -> dict[str, list[float]]:
    """Returns this shard's terms of the sums that tables need over all shards."""
    return {
        store.spec.name: exact_terms(square_sums(backend, values))
        for store, _, values in batch.listed()
        if store.spec.name in batch.plan.summed
    }


def _add_dense(store: Store, terms: list[Floats], slices: list[tuple[Ints, Floats]]) -> Floats:
    total = terms[0].copy()
    for term in terms[1:]:
        total += term
    for ids, values in slices:  # These come from workers whose gradient of it was sparse.
        np.add.at(total.reshape(len(store), -1), ids - store.span[0], values)
    return total


def _add_slices(
    backend: Backend, store: Store, terms: list[tuple[Ints, Floats]]
) -> tuple[Store, Ints, Floats]:
    ids, values = (np.concatenate(arrays) for arrays in zip(*terms, strict=True))
    return store, *dedup(backend, store.spec, ids, values)
