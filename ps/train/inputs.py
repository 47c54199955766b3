"""A batch as the tensors that a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Floats
from ps.errors import InvalidError
from ps.train.data import Batch

BagArguments = tuple[Tensor, Tensor | None, Tensor | None]  # Those of an `EmbeddingBag`.


@dataclass(frozen=True)
class Inputs:
    """A batch as tensors.

    Each categorical cell is a bag. All of the first column's cells come first, then the second
    column's, so that the batch is one lookup. With no `offsets`, every cell has exactly one id, and
    `ids` and `weights` have a row for each. Those three stay in main memory, for the lookup.
    """

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    numeric: Tensor
    labels: Tensor | None
    row_weights: Tensor | None
    batch: Batch
    columns: Sequence[str]  # The names of the categorical ones.

    @classmethod
    def of(cls, batch: Batch, columns: Sequence[str] = (), device: str = "cpu") -> "Inputs":
        def copied(array: Floats) -> Tensor:
            return torch.from_numpy(np.array(array)).to(device)

        offsets, shape = None, [-1, 1]
        if any(column is not None for column in batch.offsets):
            ones = np.ones(len(batch), np.int64)
            sizes = np.concatenate([ones if o is None else o[1:] - o[:-1] for o in batch.offsets])
            offsets, shape = torch.from_numpy(sizes.cumsum() - sizes), [-1]
        weights = [column for column in batch.weights if column is not None]
        return cls(
            torch.from_numpy(np.concatenate(batch.ids)).view(shape),
            offsets,
            torch.from_numpy(np.concatenate(weights)).view(shape) if weights else None,
            copied(batch.numeric),
            None if batch.labels is None else copied(batch.labels),
            None if batch.row_weights is None else copied(batch.row_weights),
            batch,
            columns,
        )

    def __len__(self) -> int:
        return len(self.numeric)

    def __getitem__(self, column: str) -> BagArguments:
        """Returns one categorical column's ids, offsets and weights, with a bag for each row."""
        if column not in self.columns:
            known = ", ".join(map(repr, self.columns))
            raise InvalidError(f"there is no categorical column {column!r}, only {known}")
        batch, place = self.batch, self.columns.index(column)
        offsets, weights = batch.offsets[place], batch.weights[place]
        return (
            torch.tensor(batch.ids[place]),
            torch.arange(len(self)) if offsets is None else torch.tensor(offsets[:-1]),
            None if weights is None else torch.tensor(weights),
        )

    @property
    def cells(self) -> BagArguments:
        return self.ids, self.offsets, self.weights

    def by_id(self) -> "Inputs":
        """Returns the same batch with a bag for each id."""
        weights = None if self.weights is None else self.weights.view(-1, 1)
        return replace(self, ids=self.ids.view(-1, 1), offsets=None, weights=weights)

    def sum_cells(self, rows: Tensor) -> Tensor:
        """Sums a row for each id into a row for each cell."""
        if self.offsets is None:
            return rows
        sizes = self.offsets.diff(append=torch.tensor([len(rows)]))
        sums = rows.new_zeros(len(sizes), rows.shape[1])
        return sums.index_add_(0, torch.repeat_interleave(sizes).to(rows.device), rows)
