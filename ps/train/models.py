"""Logistic regression, DeepFM and DLRM over a batch of any schema."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ps.optim.initializers import Normal, Zeros
from ps.torch import Embedding, EmbeddingBagCollection
from ps.train.data import Batch, Schema
from ps.train.recipe import EMBEDDING, LINEAR, Recipe

_HIDDEN = (64, 32)


@dataclass(frozen=True)
class Inputs:
    """A batch as tensors. The ids of all columns lie end to end, so that they cost one lookup."""

    ids: Tensor
    cells: Tensor | None  # column * rows + row of each id; None if every cell has exactly one
    weights: Tensor | None
    numeric: Tensor
    labels: Tensor | None

    @classmethod
    def of(cls, batch: Batch) -> "Inputs":
        ids = np.concatenate(batch.ids)
        cells = weights = None
        if any(offsets is not None for offsets in batch.offsets):
            ones = np.ones(len(batch), np.int64)
            sizes = np.concatenate([ones if o is None else o[1:] - o[:-1] for o in batch.offsets])
            cells = np.repeat(np.arange(len(sizes)), sizes)
            weights = np.reciprocal(sizes[cells], dtype=np.float32)  # which takes a cell's mean
        if given := [column for column in batch.weights if column is not None]:
            weights = np.concatenate(given)
        return cls(
            torch.from_numpy(ids),
            None if cells is None else torch.from_numpy(cells),
            None if weights is None else torch.from_numpy(weights).unsqueeze(1),
            torch.from_numpy(np.array(batch.numeric)),
            None if batch.labels is None else torch.from_numpy(np.array(batch.labels)),
        )

    def __len__(self) -> int:
        return len(self.numeric)

    def weighted(self, rows: Tensor) -> Tensor:
        return rows if self.weights is None else rows * self.weights

    def pooled(self, values: Tensor, columns: int) -> Tensor:
        """The sum over each cell's ids, shaped (column, row, value)."""
        if self.cells is not None:
            sums = values.new_zeros(columns * len(self), values.shape[1])
            values = sums.index_add_(0, self.cells, values)
        return values.view(columns, len(self), values.shape[1])


class ClickModel(nn.Module):
    """Gives the log odds of a click. Saved models depend on the attributes' names."""

    def __init__(self, recipe: Recipe, schema: Schema) -> None:
        super().__init__()
        options = recipe.table_options
        tables = {
            LINEAR: Embedding(LINEAR, 1, init=Zeros(), **options),
            EMBEDDING: Embedding(
                EMBEDDING, recipe.dim, init=Normal(std=recipe.first_std), **options
            ),
        }
        self.tables = EmbeddingBagCollection(tables[name] for name in recipe.tables)
        self._names = recipe.tables
        self._columns = len(schema.categorical)

    def forward(self, inputs: Inputs) -> Tensor:
        rows = self.tables(dict.fromkeys(self._names, inputs.ids))
        return self._score({name: inputs.weighted(each) for name, each in rows.items()}, inputs)

    def prefetch(self, inputs: Inputs, *, with_step: bool) -> None:
        self.tables.prefetch(dict.fromkeys(self._names, inputs.ids), with_step=with_step)

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        raise NotImplementedError


class Logistic(ClickModel):
    def __init__(self, recipe: Recipe, schema: Schema) -> None:
        super().__init__(recipe, schema)
        self.bias = nn.Parameter(torch.zeros(()))
        self.slopes = nn.Parameter(torch.zeros(len(schema.numeric))) if schema.numeric else None

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        score = inputs.pooled(rows[LINEAR], self._columns).sum((0, 2)) + self.bias
        return score if self.slopes is None else score + inputs.numeric @ self.slopes


class DeepFM(Logistic):
    """Guo et al., 2017. Numeric columns enter the linear part and the MLP."""

    def __init__(self, recipe: Recipe, schema: Schema) -> None:
        super().__init__(recipe, schema)
        self.mlp = _mlp(self._columns * recipe.dim + len(schema.numeric), *_HIDDEN, 1)
        self._weighted = schema.weighted

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        fields = inputs.pooled(rows[EMBEDDING], self._columns)
        # In a libSVM row every feature pairs with every other, also within a column.
        own = (
            inputs.pooled(rows[EMBEDDING].square(), self._columns)
            if self._weighted
            else fields * fields
        )
        total = fields.sum(0)
        pairs = (total * total - own.sum(0)).sum(1)
        deep: Tensor = self.mlp(_beside(fields.transpose(0, 1).flatten(1), inputs.numeric))
        return torch.add(super()._score(rows, inputs) + deep.squeeze(1), pairs, alpha=0.5)


class DLRM(ClickModel):
    """Naumov et al., 2019: an MLP on the dot products of all columns' vectors."""

    def __init__(self, recipe: Recipe, schema: Schema) -> None:
        super().__init__(recipe, schema)
        numeric = len(schema.numeric)
        self.bottom = _mlp(numeric, _HIDDEN[0], recipe.dim).append(nn.ReLU()) if numeric else None
        vectors = self._columns + bool(numeric)
        first, second = torch.tril_indices(vectors, vectors, -1)
        self._pairs = first * vectors + second
        self.top = _mlp(len(self._pairs) + (recipe.dim if numeric else 0), *_HIDDEN, 1)

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        vectors = inputs.pooled(rows[EMBEDDING], self._columns).transpose(0, 1)
        dense = inputs.numeric
        if self.bottom is not None:
            dense = self.bottom(dense)
            vectors = torch.cat([dense.unsqueeze(1), vectors], 1)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self._pairs)
        score: Tensor = self.top(_beside(dots, dense))
        return score.squeeze(1)


def build(recipe: Recipe, schema: Schema) -> ClickModel:
    """The same first values in every process."""
    torch.manual_seed(recipe.seed)
    return {"lr": Logistic, "deepfm": DeepFM, "dlrm": DLRM}[recipe.model](recipe, schema)


def _mlp(*widths: int) -> nn.Sequential:
    layers = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for before, after in pairwise(widths[1:]):
        layers.extend(nn.Sequential(nn.ReLU(), nn.Linear(before, after)))
    return layers


def _beside(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], 1) if right.shape[1] else left
