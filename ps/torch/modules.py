"""The modules that read a table."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack, cast

import numpy as np
import torch
from torch import Tensor, nn

from ps.bags import POOLS, Bags, unchecked_bags
from ps.errors import InvalidError
from ps.kernels.grouping import distinct
from ps.torch.compiling import eager
from ps.torch.inputs import MODES, arguments_of, has_tangent, is_nested, read_bags, read_ids
from ps.torch.lookup import Lookup, prefetch_rows, run, run_concatenated
from ps.torch.memory import crosses_bus
from ps.torch.table import TableModule, TableOptions


def check_pool(pool: object, place: str = "") -> None:
    if pool not in POOLS:
        raise InvalidError(f"{place}pool must be worker or shards, not {pool!r}")


def _sends_distinct(table: TableModule) -> bool:
    """Says whether to send each id's row to the device once, and add up its gradients there."""
    gradient = table._gradient
    return crosses_bus(table.handle.device) and (gradient is None or gradient.adds_duplicates)


class Embedding(TableModule):
    """Like `nn.Embedding`, over the table `name`, which has a row for every int64 id.

    `padding_idx` is a literal id that reads as zeros and makes no row. `freeze=True` makes a table
    with no optimizer. The other options are those of `Client.create_table`.
    """

    @eager
    def forward(self, input: Tensor) -> Tensor:
        return run([self._lookup(input)])[0]

    @eager
    def prefetch(self, input: Tensor, *, with_step: bool = False) -> None:
        """Fetches rows for a later forward pass on the same ids.

        They are requested at once, and miss at most one of this worker's steps. With
        `with_step=True` they come back in the reply to the next step, and miss none.
        """
        prefetch_rows([self._lookup(input)], with_step=with_step)

    def _lookup(self, input: object) -> Lookup:
        ids = read_ids(input, self.name)
        shape, bags = (*ids.shape, self.dim), unchecked_bags(ids.reshape(-1))
        reads_padding = self._reads_padding()
        if not reads_padding:
            bags = self._without_padding(bags)

        def shaped(rows: Tensor) -> Tensor:
            return _nested_like(input, rows.view(shape)) if is_nested(input) else rows.view(shape)

        if _sends_distinct(self):
            found, places = distinct(bags.ids)
            rows = np.full(ids.size, len(found))  # The padding reads the one empty bag, at the end.
            rows[bags.sizes > 0] = places

            def spread(sent: Tensor) -> Tensor:
                return shaped(nn.functional.embedding(torch.from_numpy(rows).to(sent.device), sent))

            bags = unchecked_bags(found, np.append(np.arange(len(found) + 1), len(found)))
            finish: Callable[[Tensor], Tensor] | None = spread
        else:
            finish = None if ids.ndim == 1 and not is_nested(input) else shaped
        return Lookup(
            self, bags, None, finish, self._without_padding(bags) if reads_padding else None
        )

    def _reads_padding(self) -> bool:
        """Says whether the padding reads a stored row, as that of `nn.Embedding` need not be 0."""
        if self.num_embeddings is None or self.padding_idx is None or self._reader is None:
            return False
        return self._reader.has_row(self.name, self.padding_idx)

    def _without_padding(self, bags: Bags) -> Bags:
        return bags if self.padding_idx is None else bags.keeping(bags.ids != self.padding_idx)


def _nested_like(nested: Any, values: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(values, nested.offsets().to(values.device))


class EmbeddingBag(TableModule):
    """Like `nn.EmbeddingBag`, over the table `name`. An empty bag gives zeros.

    `padding_idx` is a literal id that makes no row and does not count in a mean. With
    `pool="shards"`, each shard adds up its own rows of a bag wherever that moves fewer bytes; the
    result then differs from the default's by rounding. The other options are those of `Embedding`.
    """

    pool = "worker"  # This default is for modules that were pickled without the attribute.

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: str = "mean",
        pool: str = "worker",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
        **options: Unpack[TableOptions],
    ) -> None:
        super().__init__(name, dim, padding_idx=padding_idx, freeze=freeze, **options)
        if mode not in MODES:
            raise InvalidError(f"table {name!r}: mode must be sum, mean or max, not {mode!r}")
        check_pool(pool, f"table {name!r}: ")
        self.mode = mode
        self.pool = pool
        self.include_last_offset = include_last_offset

    @eager
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return run([self._lookup(input, offsets, per_sample_weights)])[0]

    @eager
    def prefetch(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        with_step: bool = False,
    ) -> None:
        """Works like `Embedding.prefetch`. Only `pool="shards"` needs the weights in advance."""
        prefetch_rows([self._lookup(input, offsets, per_sample_weights)], with_step=with_step)

    def extra_repr(self) -> str:
        pool = "" if self.pool == "worker" else f", pool={self.pool!r}"
        return f"{super().extra_repr()}, mode={self.mode!r}{pool}"

    @property
    def _weights_may_follow(self) -> bool:
        return self.mode == "sum" and self.pool == "worker"

    @classmethod
    def _inherited(cls, module: nn.Embedding | nn.EmbeddingBag) -> dict[str, Any]:
        names = ("mode", "include_last_offset") if isinstance(module, nn.EmbeddingBag) else ()
        return super()._inherited(module) | {name: getattr(module, name) for name in names}

    def _lookup(
        self, input: object, offsets: object | None = None, weights: Tensor | None = None
    ) -> Lookup:
        if weights is not None and self.mode != "sum":
            raise InvalidError(f"table {self.name!r}: per_sample_weights needs mode='sum'")
        bags, learned = read_bags(
            self.name,
            input,
            offsets,
            weights,
            mode="mean" if self.mode == "mean" else "sum",
            pool=self.pool,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
        if learned is not None and has_tangent(learned):
            return self._weighted_in_torch(bags, learned)
        if self.mode != "max":
            return Lookup(self, bags, learned)
        ids, places = bags.ids, np.arange(len(bags.ids))
        if _sends_distinct(self):
            ids, places = distinct(ids)

        def largest(rows: Tensor) -> Tensor:
            members, starts = (torch.tensor(a, device=rows.device) for a in (places, bags.bounds))
            return nn.functional.embedding_bag(members, rows, starts[:-1], mode="max")

        return Lookup(self, unchecked_bags(ids), finish=largest)

    def _weighted_in_torch(self, bags: Bags, weights: Tensor) -> Lookup:
        """Pools with PyTorch's operations, as the fused path has no forward-mode derivative."""

        def pooled(rows: Tensor) -> Tensor:
            owners = torch.repeat_interleave(torch.tensor(bags.sizes, device=rows.device))
            terms = rows * weights.to(rows)[:, None]
            return rows.new_zeros(len(bags), self.dim).index_add(0, owners, terms)

        return Lookup(self, unchecked_bags(bags.ids), finish=pooled)


class EmbeddingBagCollection(nn.Module):
    """Looks up any number of tables in one request per shard.

    `tables` maps each feature to an `EmbeddingBag` or `Embedding`, and features may share one.
    Given a list, each feature is named after its table. The forward pass takes, for any of the
    features, that module's ids or a tuple of its arguments, and returns each one's output.
    With `concat=True` it returns them side by side in one tensor. Sums and means of one dtype and
    device are pooled straight into it.

    `pool`, if given, is set on every `EmbeddingBag` among the modules.
    """

    def __init__(
        self,
        tables: Mapping[str, Embedding | EmbeddingBag] | Iterable[Embedding | EmbeddingBag],
        *,
        pool: str | None = None,
    ) -> None:
        super().__init__()
        if pool is not None:
            check_pool(pool)
        modules = list(tables.values() if isinstance(tables, Mapping) else tables)
        for module in modules:
            if not isinstance(module, Embedding | EmbeddingBag):
                raise InvalidError(
                    f"a collection holds ps.torch.EmbeddingBag and Embedding, not {module!r}"
                )
        features = list(tables) if isinstance(tables, Mapping) else [m.name for m in modules]
        # It has places and not modules, because `nn.DataParallel` replaces those in its replicas.
        self._features = {feature: place for place, feature in enumerate(features)}
        if len(self._features) < len(modules):
            raise InvalidError("a table is in the list twice: give a dict that names the features")
        for module in modules:
            if pool is not None and isinstance(module, EmbeddingBag):
                module.pool = pool
        # This is a list because nn.ModuleDict refuses keys such as "items" and "user.id".
        self.tables = nn.ModuleList(modules)

    def __getitem__(self, feature: str) -> Embedding | EmbeddingBag:
        if feature not in self._features:
            known = ", ".join(map(repr, self._features))
            raise InvalidError(f"the collection has no feature {feature!r}; it has {known}")
        return cast(Embedding | EmbeddingBag, self.tables._modules[str(self._features[feature])])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # A pickle of the first release has the modules here.
        self._features = {feature: place for place, feature in enumerate(self._features)}

    @eager
    def forward(self, features: Mapping[str, Any], *, concat: bool = False) -> Any:
        if concat:
            return run_concatenated(self._lookups(features), list(features))
        return dict(zip(features, run(self._lookups(features)), strict=True))

    @eager
    def prefetch(self, features: Mapping[str, Any], *, with_step: bool = False) -> None:
        """Works like `Embedding.prefetch`, for the features of a later forward pass."""
        prefetch_rows(self._lookups(features), with_step=with_step)

    def _lookups(self, features: Mapping[str, Any]) -> list[Lookup]:
        lookups = []
        for feature, given in features.items():
            module = self[feature]
            arguments = arguments_of(given)
            if not 1 <= len(arguments) <= (3 if isinstance(module, EmbeddingBag) else 1):
                raise InvalidError(
                    f"feature {feature!r} has {len(arguments)} arguments: give ids, or for a bag"
                    " (ids, offsets) or (ids, offsets, per_sample_weights)"
                )
            lookups.append(module._lookup(*arguments))
        return lookups
