"""Logistic regression, DeepFM and DLRM over a batch of any schema."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ps.optim.initializers import Normal, Zeros
from ps.torch import EmbeddingBag, EmbeddingBagCollection
from ps.train.data import Batch, Schema
from ps.train.model_config import EMBEDDING, LINEAR, ModelConfig

_HIDDEN = (64, 32)


@dataclass(frozen=True)
class Inputs:
    """A batch as tensors.

    Each categorical cell is a bag. All of the first column's cells come first, then the second
    column's, so that the batch is one lookup. With no `offsets`, every cell has exactly one id, and
    `ids` and `weights` have a row for each.
    """

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    numeric: Tensor
    labels: Tensor | None

    @classmethod
    def of(cls, batch: Batch) -> "Inputs":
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
            torch.from_numpy(np.array(batch.numeric)),
            None if batch.labels is None else torch.from_numpy(np.array(batch.labels)),
        )

    def __len__(self) -> int:
        return len(self.numeric)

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
        return sums.index_add_(0, torch.repeat_interleave(sizes), rows)


class ClickModel(nn.Module):
    """The base of the models, which give the log odds of a click.

    Saved models depend on the attributes' names.

    A cell reads as the mean of its ids' rows or, in a libSVM file, as their weighted sum.
    """

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__()
        options = model_config.table_options
        options["mode"] = "sum" if schema.weighted else "mean"
        tables = {
            LINEAR: EmbeddingBag(LINEAR, 1, init=Zeros(), **options),
            EMBEDDING: EmbeddingBag(
                EMBEDDING, model_config.dim, init=Normal(std=model_config.initial_std), **options
            ),
        }
        self.tables = EmbeddingBagCollection(
            (tables[name] for name in model_config.tables), pool=pool
        )
        self._names = model_config.tables
        self._columns = len(schema.categorical)

    def forward(self, inputs: Inputs) -> Tensor:
        return self._score(self.tables(self._features(inputs)), inputs)

    def prefetch(self, inputs: Inputs, *, with_step: bool) -> None:
        self.tables.prefetch(self._features(inputs), with_step=with_step)

    def _features(self, inputs: Inputs) -> dict[str, tuple[Tensor | None, ...]]:
        return dict.fromkeys(self._names, (inputs.ids, inputs.offsets, inputs.weights))

    def _by_column(self, cells: Tensor, inputs: Inputs) -> Tensor:
        """Reshapes the cells' vectors to (column, row, value)."""
        return cells.view(self._columns, len(inputs), cells.shape[1])

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        """Returns each row's log odds, given the pooled rows of each table."""
        raise NotImplementedError


class Logistic(ClickModel):
    """Logistic regression, with a weight for each id and for each numeric column."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        self.bias = nn.Parameter(torch.zeros(()))
        self.slopes = nn.Parameter(torch.zeros(len(schema.numeric))) if schema.numeric else None

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        score = self._by_column(rows[LINEAR], inputs).sum((0, 2)) + self.bias
        return score if self.slopes is None else score + inputs.numeric @ self.slopes


class DeepFM(Logistic):
    """DeepFM (Guo et al., 2017). Numeric columns enter the linear part and the MLP."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        self.mlp = _mlp(self._columns * model_config.dim + len(schema.numeric), *_HIDDEN, 1)
        self._weighted = schema.weighted

    def _features(self, inputs: Inputs) -> dict[str, tuple[Tensor | None, ...]]:
        features = super()._features(inputs)
        # In a libSVM row every feature pairs with every other, also within a column.
        if self._weighted:
            features[EMBEDDING] = super()._features(inputs.by_id())[EMBEDDING]
        return features

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        fields, own = rows[EMBEDDING], rows[EMBEDDING].square()
        if self._weighted:
            fields, own = inputs.sum_cells(fields), inputs.sum_cells(own)
        fields, own = self._by_column(fields, inputs), self._by_column(own, inputs)
        total = fields.sum(0)
        pairs = (total * total - own.sum(0)).sum(1)
        deep: Tensor = self.mlp(_beside(fields.transpose(0, 1).flatten(1), inputs.numeric))
        return torch.add(super()._score(rows, inputs) + deep.squeeze(1), pairs, alpha=0.5)


class DLRM(ClickModel):
    """DLRM (Naumov et al., 2019): an MLP on the dot products of all columns' vectors."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        numeric = len(schema.numeric)
        self.bottom = (
            _mlp(numeric, _HIDDEN[0], model_config.dim).append(nn.ReLU()) if numeric else None
        )
        vectors = self._columns + bool(numeric)
        first, second = torch.tril_indices(vectors, vectors, -1)
        self._pairs = first * vectors + second
        self.top = _mlp(len(self._pairs) + (model_config.dim if numeric else 0), *_HIDDEN, 1)

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        vectors = self._by_column(rows[EMBEDDING], inputs).transpose(0, 1)
        dense = inputs.numeric
        if self.bottom is not None:
            dense = self.bottom(dense)
            vectors = torch.cat([dense.unsqueeze(1), vectors], 1)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self._pairs)
        score: Tensor = self.top(_beside(dots, dense))
        return score.squeeze(1)


def build(model_config: ModelConfig, schema: Schema, pool: str = "worker") -> ClickModel:
    """Builds the model, with the same initial values in every process."""
    torch.manual_seed(model_config.seed)
    return {"lr": Logistic, "deepfm": DeepFM, "dlrm": DLRM}[model_config.model](
        model_config, schema, pool
    )


def _mlp(*widths: int) -> nn.Sequential:
    layers = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for before, after in pairwise(widths[1:]):
        layers.extend(nn.Sequential(nn.ReLU(), nn.Linear(before, after)))
    return layers


def _beside(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], 1) if right.shape[1] else left
