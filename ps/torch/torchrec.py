"""TorchRec's collections, with all their tables looked up in one trip.

TorchRec is no dependency: `convert` imports this only in a process that has imported it. A
collection keeps its attributes and only changes its class, so it is still TorchRec's to its model.
"""

import abc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torchrec
from torch import Tensor, nn

from ps.errors import InvalidError
from ps.optim.initializers import Initializer, Uniform
from ps.torch.compiling import check_not_traced, eager
from ps.torch.lookup import Lookup, prefetch_rows, run, run_concatenated
from ps.torch.plain import bag_of_each
from ps.torch.table import TableModule


class _Feature(NamedTuple):
    """One key of a `KeyedJaggedTensor`."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None


class _Call(NamedTuple):
    """A table, and the arguments that it takes from a feature."""

    table: Any
    arguments: tuple[Any, ...]
    feature: _Feature


class _Collection(abc.ABC, nn.Module):
    """What the two kinds of collection have in common. Some of their tables may be local."""

    _feature_names: list[list[str]]

    @property
    def device(self) -> torch.device:
        return next(iter([*self.parameters(), *self.buffers()])).device

    def reset_parameters(self) -> None:
        for table, config in _configured(self):
            if isinstance(table, TableModule):
                table._reset_parameters()
            elif isinstance(table, nn.Embedding | nn.EmbeddingBag) and not table.weight.is_meta:
                config.init_fn(table.weight)

    @eager
    def prefetch(self, features: Any, *, with_step: bool = False) -> None:
        """Works like `ps.torch.Embedding.prefetch`, for the features of a later forward pass."""
        prefetch_rows(_lookups(self._calls(self._as_kjt(features))), with_step=with_step)

    @abc.abstractmethod
    def _arguments(self, feature: _Feature) -> tuple[Any, ...]:
        """Returns what a table takes of its feature."""

    def _as_kjt(self, features: Any) -> Any:
        if not isinstance(features, torchrec.KeyedJaggedTensor):
            from torchrec.sparse.tensor_dict import maybe_td_to_kjt

            features = maybe_td_to_kjt(features, None)
        if not isinstance(features, torchrec.KeyedJaggedTensor):
            raise InvalidError(f"give a KeyedJaggedTensor, not {type(features).__name__}")
        return features

    def _calls(self, kjt: Any) -> list[_Call]:
        """Returns the call that gives each output, in TorchRec's order."""
        places = {key: place for place, key in enumerate(kjt.keys())}
        feature_at, calls = self._splitter(kjt), []
        for (table, config), names in zip(_configured(self), self._feature_names, strict=True):
            for name in names:
                if name not in places:
                    raise InvalidError(
                        f"table {config.name!r} reads the feature {name!r}, which the"
                        f" KeyedJaggedTensor lacks; it has {', '.join(map(repr, places))}"
                    )
                feature = feature_at(places[name])
                calls.append(_Call(table, self._arguments(feature), feature))
        return calls

    def _splitter(self, kjt: Any) -> Callable[[int], _Feature]:
        """Returns the function that gives the feature at a place among the keys."""
        ids, weights = kjt.values(), kjt.weights_or_none()
        check_not_traced(next(_configured(self))[1].name, ids)
        offsets = kjt.offsets()
        starts = list(accumulate(kjt.stride_per_key(), initial=0))
        ends = offsets[starts].tolist()

        def feature_at(place: int) -> _Feature:
            span = slice(ends[place], ends[place + 1])
            own = offsets[starts[place] : starts[place + 1] + 1] - span.start
            return _Feature(ids[span], own, None if weights is None else weights[span])

        return feature_at


class EmbeddingBagCollection(_Collection, torchrec.EmbeddingBagCollection):  # type: ignore[misc]
    """Takes a `KeyedJaggedTensor`, and returns a `KeyedTensor` of pooled rows."""

    _embedding_names: list[str]

    @eager
    def forward(self, features: Any) -> Any:
        return self._pool(self._as_kjt(features))

    def _pool(self, kjt: Any) -> Any:
        calls, names = self._calls(kjt), self._embedding_names
        inverse = kjt.inverse_indices_or_none()
        if inverse is None and all(map(_is_ours, calls)):
            pooled = run_concatenated(_lookups(calls), names)
        else:
            outputs = _outputs(calls)
            if inverse is not None:  # Features have their own batch sizes, without duplicates.
                keys = [inverse[0].index(name) for own in self._feature_names for name in own]
                outputs = [out[inverse[1][key]] for out, key in zip(outputs, keys, strict=True)]
            pooled = torch.cat(outputs, 1)
        return torchrec.KeyedTensor(names, self._lengths_per_embedding, pooled.float())

    def _arguments(self, feature: _Feature) -> tuple[Any, ...]:
        if self._is_weighted and feature.weights is None:
            raise InvalidError(
                "the collection is weighted, and the KeyedJaggedTensor has no weights"
            )
        return feature if self._is_weighted else feature[:2]


class EmbeddingCollection(_Collection, torchrec.EmbeddingCollection):  # type: ignore[misc]
    """Takes a `KeyedJaggedTensor`, and returns a `JaggedTensor` of rows for each feature."""

    _embedding_names_by_table: list[list[str]]

    @eager
    def forward(self, features: Any) -> Any:
        return self._look_up(self._as_kjt(features))

    def _look_up(self, kjt: Any) -> Any:
        calls = self._calls(kjt)
        names = [name for own in self._embedding_names_by_table for name in own]
        found = {}
        for name, rows, call in zip(names, _outputs(calls), calls, strict=True):
            ids, offsets, _ = call.feature
            lengths = (offsets[1:] - offsets[:-1]).to(kjt.lengths().dtype)
            weights = ids if self._need_indices else None
            found[name] = torchrec.JaggedTensor(rows.float(), weights=weights, lengths=lengths)
        return found

    def _arguments(self, feature: _Feature) -> tuple[Any, ...]:
        return feature[:1]


class _Plain(_Collection):
    """Splits the features with tensor operations alone, so that a trace serves any input."""

    def _splitter(self, kjt: Any) -> Callable[[int], _Feature]:
        if kjt.variable_stride_per_key():
            return super()._splitter(kjt)
        ids, weights = kjt.values(), kjt.weights_or_none()
        lengths = kjt.lengths().long().view(len(kjt.keys()), -1)
        offsets = nn.functional.pad(lengths, (1, 0)).cumsum(1)
        owners = bag_of_each(ids, offsets[:, -1].cumsum(0) - offsets[:, -1])

        def feature_at(place: int) -> _Feature:
            own = (owners == place).nonzero()[:, 0]
            return _Feature(ids[own], offsets[place], None if weights is None else weights[own])

        return feature_at


class PlainEmbeddingBagCollection(_Plain, EmbeddingBagCollection):
    """An `EmbeddingBagCollection` of a materialized model."""

    def forward(self, features: Any) -> Any:
        return self._pool(self._as_kjt(features))


class PlainEmbeddingCollection(_Plain, EmbeddingCollection):
    """An `EmbeddingCollection` of a materialized model."""

    def forward(self, features: Any) -> Any:
        return self._look_up(self._as_kjt(features))


_OURS = {
    torchrec.EmbeddingBagCollection: EmbeddingBagCollection,
    torchrec.EmbeddingCollection: EmbeddingCollection,
}
_PLAIN: dict[type, type] = {
    EmbeddingBagCollection: PlainEmbeddingBagCollection,
    EmbeddingCollection: PlainEmbeddingCollection,
}


def initializers_in(model: nn.Module) -> dict[nn.Module, Initializer | None]:
    """Returns the initializer of each table in a collection, or None if it is the user's code."""
    found: dict[nn.Module, Initializer | None] = {}
    for module in model.modules():
        for table, config in _configured(module) if isinstance(module, tuple(_OURS)) else ():
            function = config.init_fn
            stock = isinstance(function, partial) and function.func is nn.init.uniform_
            limits = function.keywords if stock and not function.args else None
            found[table] = (
                None if limits is None else Uniform(limits.get("a", 0), limits.get("b", 1))
            )
    return found


def adopt(module: nn.Module) -> None:
    """Makes a collection ours if any of its tables is. A subclass looks them up one by one."""
    if type(module) in _OURS and any(isinstance(t, TableModule) for t, _ in _configured(module)):
        module.__class__ = _OURS[type(module)]


def make_plain(module: nn.Module) -> None:
    if type(module) in _PLAIN:
        module.__class__ = _PLAIN[type(module)]


def _configured(collection: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Pairs each of a collection's tables with its configuration."""
    if isinstance(collection, torchrec.EmbeddingBagCollection):
        tables, configs = collection.embedding_bags, collection.embedding_bag_configs()
    else:
        tables, configs = collection.embeddings, collection.embedding_configs()
    return zip(tables.values(), configs, strict=True)


def _lookups(calls: list[_Call]) -> list[Lookup]:
    return [call.table._lookup(*call.arguments) for call in calls if _is_ours(call)]


def _outputs(calls: list[_Call]) -> list[Tensor]:
    """Returns the output of each call. Those of the tables on the shards come in one trip."""
    pulled = iter(run(_lookups(calls)))
    return [next(pulled) if _is_ours(call) else call.table(*call.arguments) for call in calls]


def _is_ours(call: _Call) -> bool:
    return isinstance(call.table, TableModule)
