"""The rows and values that one call reads or writes, across all the stores that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ps.arrays import NO_FLOATS, Floats, Ints
from ps.kernels import wire
from ps.kernels.index.index_set import IndexSet
from ps.tables.bags import BagPart
from ps.tables.store import Store


class BatchPlan:
    """What is the same for every batch with the same names, worked out once.

    A store is either *listed* with ids, or a dense slice that is named *whole*, or a table that
    comes as bags. Those last are in `bagged` alone, and have a plan of their own in `of_bags`.
    """

    def __init__(
        self, listed: Sequence[Store], whole: Sequence[Store], bagged: Sequence[Store] = ()
    ) -> None:
        self.listed, self.whole, self.bagged = tuple(listed), whole, bagged
        self.stores = [*listed, *whole]
        self.names = tuple(store.spec.name for store in self.stores)
        self.qualified_names = tuple(store.spec.qualified_name for store in self.stores)
        self.rows = [store.rows for store in listed]
        self.indexes = IndexSet([store.index for store in listed])
        self.width_list = [store.spec.width for store in listed]
        self.bag_widths = [store.spec.width for store in bagged]
        self.widths = np.array(self.width_list, np.int64)
        self.whole_sizes = [len(store) * store.spec.width for store in whole]
        self.whole_size = sum(self.whole_sizes)
        self.has_bfloat16 = any(store.spec.dtype == "bfloat16" for store in listed)

    @cached_property
    def of_bags(self) -> "BatchPlan":
        """A plan that lists the tables of the bags."""
        return BatchPlan(self.bagged, [])

    @property
    def of_all(self) -> "BatchPlan":
        """A plan that lists the tables of the bags after the other listed stores."""
        # A plan that kept itself would keep the rows of dropped stores until a collection.
        return self._with_bags if self.bagged else self

    @cached_property
    def _with_bags(self) -> "BatchPlan":
        return BatchPlan([*self.listed, *self.bagged], self.whole)

    @cached_property
    def limits(self) -> Floats:
        """The largest magnitude that each store's gradient may have."""
        optimizers = (store.spec.optimizer for store in self.stores)
        largest = wire.LARGEST[wire.FLOAT32]
        return np.array([o.gradient_limit if o else largest for o in optimizers], np.float32)

    @cached_property
    def restricts_gradient_kind(self) -> list[tuple[Store, bool]]:
        """The stores that may refuse their kind of gradient, each with whether that is sparse."""
        kinds = [(store, part < len(self.listed)) for part, store in enumerate(self.stores)]
        return [
            (store, sparse)
            for store, sparse in kinds
            if not (o := store.spec.optimizer) or o.refusal(sparse) or not o.mixes
        ]

    @cached_property
    def summed(self) -> list[str]:
        """The names of the tables whose optimizer needs a sum over all shards."""
        specs = (store.spec for store in self.listed)
        return [spec.name for spec in specs if spec.is_table and spec.initial_sum is not None]


@dataclass(slots=True)
class Batch:
    """The ids and values of all the stores of a plan, laid end to end in its order."""

    plan: BatchPlan
    counts: Ints  # How many of `ids` each listed store has.
    ids: Ints
    size: int  # The number of the listed rows' values, which those of the whole slices follow.
    values: Floats = field(default_factory=lambda: NO_FLOATS)
    # The next four are the fields of a `Push` with the same names.
    lr: Mapping[str, float] = field(default_factory=dict)
    square_sums: Mapping[str, float] = field(default_factory=dict)
    resumed: Sequence[str] = ()
    dense_rows: Sequence[str] = ()
    bags: Sequence[BagPart] = ()

    @classmethod
    def of(
        cls, listed: Sequence[tuple[Store, Ints, Floats]], whole: Sequence[tuple[Store, Floats]]
    ) -> "Batch":
        """The inverse of the methods `listed` and `whole`."""
        plan = BatchPlan([part[0] for part in listed], [part[0] for part in whole])
        counts = np.array([len(part[1]) for part in listed], np.int64)
        ids = np.concatenate([counts[:0], *(part[1] for part in listed)])
        arrays = [part[2] for part in listed] + [part[1] for part in whole]
        values = np.concatenate([NO_FLOATS, *(array.reshape(-1) for array in arrays)])
        return cls(plan, counts, ids, len(values) - plan.whole_size, values)

    def of_bags(self, ids: Sequence[Ints]) -> "Batch":
        """Returns a batch that lists these ids, with no values, for each of the bags' tables."""
        counts = np.array([len(own) for own in ids], np.int64)
        options = self.lr, self.square_sums, self.resumed
        return Batch(self.plan.of_bags, counts, np.concatenate(ids), 0, NO_FLOATS, *options)

    def spans(self) -> list[tuple[Store, slice, slice]]:
        """Returns each listed store, with the place of its ids and of its values."""
        spans, row, value = [], 0, 0
        for store, count in zip(self.plan.listed, self.counts.tolist(), strict=True):
            size = count * store.spec.width
            spans.append((store, slice(row, row + count), slice(value, value + size)))
            row, value = row + count, value + size
        return spans

    def listed(self) -> list[tuple[Store, Ints, Floats]]:
        """Returns each listed store, with its ids and a row of values for each."""
        return [
            (store, self.ids[ids], self.values[values].reshape(-1, store.spec.width))
            for store, ids, values in self.spans()
        ]

    def whole(self) -> list[tuple[Store, Floats]]:
        """Returns each slice that is named whole, with its flat values."""
        parts, start = [], self.size
        for store, size in zip(self.plan.whole, self.plan.whole_sizes, strict=True):
            parts.append((store, self.values[start : start + size]))
            start += size
        return parts

    def parts(self) -> list[tuple[Store, Floats]]:
        """Returns every store, with its flat values."""
        return [(store, self.values[values]) for store, _, values in self.spans()] + [*self.whole()]
