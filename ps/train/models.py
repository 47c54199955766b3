"""Logistic regression, DeepFM, DLRM and DCN-V2 over a batch of any schema."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ps.arrays import Floats
from ps.optim.initializers import Normal, Zeros
from ps.torch import EmbeddingBag, EmbeddingBagCollection
from ps.train.custom import CustomModel, Setup, build_custom
from ps.train.data import Batch, Schema
from ps.train.inputs import BagArguments, Inputs
from ps.train.model_config import EMBEDDING, LINEAR, ModelConfig

# What each place along a parameter's last axes stands for, whatever the other columns are.
Axes = tuple[Sequence[Hashable], ...]

_HIDDEN = (64, 32)
_CROSS_LAYERS = 2


class ClickModel(nn.Module):
    """The base of the models, which give each row's log odds of each label.

    Saved models depend on the attributes' names.

    A cell reads as the mean of its ids' rows or, in a libSVM file, as their weighted sum.
    """

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__()
        options = model_config.table_options
        options["mode"] = "sum" if schema.weighted else "mean"
        self._schema, self._dim, self._heads = schema, model_config.dim, len(schema.labels)
        tables = {
            LINEAR: EmbeddingBag(LINEAR, self._heads, init=Zeros(), **options),
            EMBEDDING: EmbeddingBag(
                EMBEDDING, self._dim, init=Normal(std=model_config.initial_std), **options
            ),
        }
        self.tables = EmbeddingBagCollection(
            (tables[name] for name in model_config.tables), pool=pool
        )
        self._names = model_config.tables
        self._columns = len(schema.categorical)

    def forward(self, inputs: Inputs) -> Tensor:
        return self._score(self.tables(self._features(inputs)), inputs).squeeze(1)

    def prefetch(self, inputs: Inputs, *, with_step: bool) -> None:
        self.tables.prefetch(self._features(inputs), with_step=with_step)

    def axes(self) -> dict[str, Axes]:
        """Describes the parameters whose shapes depend on the features."""
        raise NotImplementedError

    def _features(self, inputs: Inputs) -> dict[str, BagArguments]:
        return dict.fromkeys(self._names, inputs.cells)

    def _by_column(self, cells: Tensor, inputs: Inputs) -> Tensor:
        """Reshapes the cells' vectors to (column, row, value)."""
        return cells.view(self._columns, len(inputs), cells.shape[1])

    def _side_by_side(self, fields: Tensor, inputs: Inputs) -> Tensor:
        """Returns each row's embeddings and then its numbers, in the order of `_input_axis`."""
        return _beside(fields.transpose(0, 1).flatten(1), inputs.numeric)

    def _input_axis(self) -> list[Hashable]:
        schema = self._schema
        return [*((c, i) for c in schema.categorical for i in range(self._dim)), *schema.numeric]

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        """Returns the log odds by (row, label), given the pooled rows of each table."""
        raise NotImplementedError


class Logistic(ClickModel):
    """Logistic regression, with a weight for each id and for each numeric column."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        heads, numeric = (self._heads,) if schema.more_labels else (), len(schema.numeric)
        self.bias = nn.Parameter(torch.zeros(heads))
        self.slopes = nn.Parameter(torch.zeros(*heads, numeric)) if numeric else None

    def axes(self) -> dict[str, Axes]:
        return {"slopes": (self._schema.numeric,)}

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        score = self._by_column(rows[LINEAR], inputs).sum(0) + self.bias
        if self.slopes is None:
            return score
        return score + nn.functional.linear(inputs.numeric, self.slopes).view_as(score)


class DeepFM(Logistic):
    """DeepFM (Guo et al., 2017). Numeric columns enter the linear part and the MLP."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        self.mlp = _mlp(len(self._input_axis()), *_HIDDEN, self._heads)
        # Each of several labels weighs the dimensions of the dot products in its own way.
        several = bool(schema.more_labels)
        self.pairs = nn.Parameter(torch.ones(self._dim, self._heads)) if several else None

    def axes(self) -> dict[str, Axes]:
        return super().axes() | {"mlp.0.weight": (self._input_axis(),)}

    def _features(self, inputs: Inputs) -> dict[str, BagArguments]:
        features = super()._features(inputs)
        # In a libSVM row every feature pairs with every other, also within a column.
        if self._schema.weighted:
            features[EMBEDDING] = inputs.by_id().cells
        return features

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        fields, own = rows[EMBEDDING], rows[EMBEDDING].square()
        if self._schema.weighted:
            fields, own = inputs.sum_cells(fields), inputs.sum_cells(own)
        fields, own = self._by_column(fields, inputs), self._by_column(own, inputs)
        total = fields.sum(0)
        pairs = total * total - own.sum(0)
        pairs = pairs.sum(1, keepdim=True) if self.pairs is None else pairs @ self.pairs
        deep: Tensor = self.mlp(self._side_by_side(fields, inputs))
        return torch.add(super()._score(rows, inputs) + deep, pairs, alpha=0.5)


class DLRM(ClickModel):
    """DLRM (Naumov et al., 2019): an MLP on the dot products of all columns' vectors."""

    _pairs: Tensor

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        numeric = len(schema.numeric)
        self.bottom = _mlp(numeric, _HIDDEN[0], self._dim).append(nn.ReLU()) if numeric else None
        vectors = self._columns + bool(numeric)
        first, second = torch.tril_indices(vectors, vectors, -1)
        self.register_buffer("_pairs", first * vectors + second, persistent=False)
        self.top = _mlp(len(self._pairs) + (self._dim if numeric else 0), *_HIDDEN, self._heads)

    def axes(self) -> dict[str, Axes]:
        numeric = self._schema.numeric
        vectors = [""] * bool(numeric) + [*self._schema.categorical]
        pairs = [(one, other) for i, one in enumerate(vectors) for other in vectors[:i]]
        top = [*pairs, *range(self._dim if numeric else 0)]
        return {"bottom.0.weight": (numeric,), "top.0.weight": (top,)}

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        vectors = self._by_column(rows[EMBEDDING], inputs).transpose(0, 1)
        dense = inputs.numeric
        if self.bottom is not None:
            dense = self.bottom(dense)
            vectors = torch.cat([dense.unsqueeze(1), vectors], 1)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self._pairs)
        score: Tensor = self.top(_beside(dots, dense))
        return score


class DCN(ClickModel):
    """DCN-V2 (Wang et al., 2021), with a cross network of full rank beside the MLP."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        super().__init__(model_config, schema, pool)
        width = len(self._input_axis())
        self.cross = nn.ModuleList(nn.Linear(width, width) for _ in range(_CROSS_LAYERS))
        self.mlp = _mlp(width, *_HIDDEN).append(nn.ReLU())
        self.head = nn.Linear(width + _HIDDEN[-1], self._heads)

    def axes(self) -> dict[str, Axes]:
        own = self._input_axis()
        axes: dict[str, Axes] = {"mlp.0.weight": (own,)}
        for layer in range(_CROSS_LAYERS):
            axes |= {f"cross.{layer}.weight": (own, own), f"cross.{layer}.bias": (own,)}
        return axes | {"head.weight": ([*own, *range(_HIDDEN[-1])],)}

    def _score(self, rows: dict[str, Tensor], inputs: Inputs) -> Tensor:
        crossed = first = self._side_by_side(self._by_column(rows[EMBEDDING], inputs), inputs)
        for layer in self.cross:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        score: Tensor = self.head(torch.cat([crossed, self.mlp(first)], 1))
        return score


class Model:
    """A module of ours or of the user's, with what the trainer asks of both."""

    def __init__(
        self, model_config: ModelConfig, schema: Schema, pool: str = "worker", device: str = "cpu"
    ) -> None:
        self.module = build(model_config, schema, pool).to(device)
        self._columns, self._device = schema.categorical, device
        custom = model_config.is_custom
        self._runner: Any = CustomModel(self.module, schema) if custom else self.module

    def inputs(self, batch: Batch) -> Inputs:
        return Inputs.of(batch, self._columns, self._device)

    def __call__(self, inputs: Inputs) -> Tensor:
        """Returns the log odds, in the shape of the labels."""
        odds: Tensor = self._runner(inputs)
        return odds

    def prefetch(self, inputs: Inputs, *, with_step: bool) -> None:
        self._runner.prefetch(inputs, with_step=with_step)

    def score(self, batch: Batch) -> Floats:
        with torch.no_grad():
            return self(self.inputs(batch)).float().numpy(force=True)


def build(model_config: ModelConfig, schema: Schema, pool: str = "worker") -> nn.Module:
    """Builds the module, with the same initial values in every process."""
    if model_config.is_custom:
        return build_custom(Setup(model_config, schema, pool))
    torch.manual_seed(model_config.seed)
    kinds = {"lr": Logistic, "deepfm": DeepFM, "dlrm": DLRM, "dcn": DCN}
    return kinds[model_config.model](model_config, schema, pool)


def _mlp(*widths: int) -> nn.Sequential:
    layers = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for before, after in pairwise(widths[1:]):
        layers.extend(nn.Sequential(nn.ReLU(), nn.Linear(before, after)))
    return layers


def _beside(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], 1) if right.shape[1] else left
