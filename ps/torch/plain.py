"""Tables in local memory, read with only such operations as every exporter knows.

Nothing here depends on a tensor's values or its batch size, so one trace serves all inputs.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ps.torch.inputs import arguments_of


class Rows(nn.Module):
    """A table's stored rows in the order of their ids, and last the row that all other ids read."""

    ids: Tensor
    values: Tensor
    halves: list[int]  # These are the strides of a binary search.

    def __init__(self, ids: Tensor, values: Tensor) -> None:
        super().__init__()
        self.count = count = len(ids)
        self.consecutive = not count or (int(ids[0]), int(ids[-1])) == (0, count - 1)
        self.halves = []
        while count > 1 and not self.consecutive:
            self.halves.append(count // 2)
            count -= count // 2
        self.register_buffer("ids", ids[:0].clone() if self.consecutive else ids)
        self.register_buffer("values", values)

    def forward(self, ids: Tensor) -> Tensor:
        if self.consecutive:
            places, stored = ids, (ids >= 0) & (ids < self.count)
        else:  # ONNX has no `searchsorted`.
            places = torch.zeros_like(ids)
            for half in self.halves:
                places = torch.where(self.ids[places + half] <= ids, places + half, places)
            stored = self.ids[places] == ids
        places = torch.where(stored, places, torch.full_like(places, self.count))
        return nn.functional.embedding(places, self.values)

    def extra_repr(self) -> str:
        return f"{self.count}, {self.values.shape[1]}"


class Embedding(nn.Module):
    """Gives the row of each id, and zeros for `padding_idx`."""

    def __init__(self, rows: Rows, padding_idx: int | None) -> None:
        super().__init__()
        self.rows, self.embedding_dim = rows, rows.values.shape[1]
        self.padded, self.padding = padding_idx is not None, padding_idx or 0

    def forward(self, input: Tensor) -> Tensor:
        ids = input.long()
        rows: Tensor = self.rows(ids)
        return rows.masked_fill((ids == self.padding).unsqueeze(-1), 0) if self.padded else rows


class EmbeddingBag(nn.Module):
    """Pools the rows of each bag, as `nn.EmbeddingBag` does."""

    def __init__(
        self, rows: Rows, padding_idx: int | None, mode: str, include_last_offset: bool
    ) -> None:
        super().__init__()
        self.rows, self.embedding_dim = rows, rows.values.shape[1]
        self.padded, self.padding = padding_idx is not None, padding_idx or 0
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        include_last_offset = self.include_last_offset
        # TorchScript passes over this branch, and `torch.fx` gives something that is no tensor.
        if not torch.jit.is_scripting() and isinstance(input, Tensor) and input.is_nested:  # type: ignore[attr-defined]
            input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            if per_sample_weights is not None:
                per_sample_weights = per_sample_weights.values()
        ids = input.long()
        rows: Tensor = self.rows(ids).float()
        if per_sample_weights is not None:
            rows = rows * per_sample_weights.unsqueeze(-1)
        counted = torch.ones_like(ids, dtype=torch.float32).unsqueeze(-1)
        if self.padded:
            padding = (ids == self.padding).unsqueeze(-1)
            rows = rows.masked_fill(padding, float("-inf") if self.mode == "max" else 0.0)
            counted = counted.masked_fill(padding, 0.0)
        if offsets is None:
            pooled, sizes = rows.amax(1) if self.mode == "max" else rows.sum(1), counted.sum(1)
        else:
            bags = bag_of_each(ids, offsets).unsqueeze(-1)
            sizes = counted.new_zeros([offsets.size(0), 1]).scatter_add(0, bags, counted)
            pooled = rows.new_zeros([offsets.size(0), self.embedding_dim])
            if self.mode == "max":
                pooled = (pooled - float("inf")).scatter_reduce(
                    0, bags.expand_as(rows), rows, "amax"
                )
            else:
                pooled = pooled.scatter_add(0, bags.expand_as(rows), rows)
            if include_last_offset:
                pooled, sizes = pooled[:-1], sizes[:-1]
        if self.mode == "mean":
            pooled = pooled / sizes.clamp(min=1.0)
        elif self.mode == "max":
            pooled = pooled.masked_fill(sizes == 0, 0.0)
        return pooled.to(self.rows.values.dtype)


class EmbeddingBagCollection(nn.Module):
    """Takes and returns what `ps.torch.EmbeddingBagCollection` does."""

    def __init__(self, tables: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._features = {feature: place for place, feature in enumerate(tables)}
        self.tables = nn.ModuleList(tables.values())

    def __getitem__(self, feature: str) -> nn.Module:
        return self.tables[self._features[feature]]

    def forward(self, features: Mapping[str, Any], *, concat: bool = False) -> Any:
        outputs = {name: self[name](*arguments_of(given)) for name, given in features.items()}
        return torch.cat([each.flatten(1) for each in outputs.values()], 1) if concat else outputs


def bag_of_each(ids: Tensor, offsets: Tensor) -> Tensor:
    """Returns for each of the flat ids the number of the last offset that is not beyond it."""
    offsets = offsets.long()
    starts = offsets.new_zeros([ids.size(0) + 1]).scatter_add(0, offsets, torch.ones_like(offsets))
    return starts.cumsum(0)[:-1] - 1
