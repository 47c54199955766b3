"""The base class of the modules that read a table."""

from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np
import torch
from torch import nn

from ps.errors import InvalidError
from ps.torch.inputs import integers
from ps.torch.memory import host_floats
from ps.torch.reader import RowReader

if TYPE_CHECKING:
    from ps.optim.initializers import Initializer


class TableOptions(TypedDict, total=False):
    """The options of `Client.create_table`."""

    init: "Initializer"
    seed: int
    dtype: str
    rows: tuple[Any, Any] | None
    min_count: int
    max_age: int | None
    max_rows: int | None
    evict: str
    counters: int


class TableModule(nn.Module):
    """A module that names a table on the servers, and holds none of its rows.

    Its one parameter, `handle`, is empty. It carries the module's device, dtype and
    `requires_grad`, and the table's gradient; see `ps.torch.gradient`.
    """

    # The default is on the class so that modules pickled without this attribute load unbound.
    _reader: RowReader | None = None

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        padding_idx: int | None = None,
        freeze: bool = False,
        **options: Unpack[TableOptions],
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise InvalidError(
                f"the first argument is the table's name, not {name!r}:"
                " a table has a row for every id, so it needs no size"
            )
        if not isinstance(dim, int | np.integer) or dim < 1:
            raise InvalidError(f"table {name!r}: dim must be a positive integer, not {dim!r}")
        if padding_idx is not None:
            padding_idx = int(integers(padding_idx, name, "padding_idx values"))
        if unknown := sorted(options.keys() - TableOptions.__optional_keys__):
            known = ", ".join(sorted(TableOptions.__optional_keys__))
            raise InvalidError(f"table {name!r} has no option {unknown[0]!r}; there are {known}")
        self.name = name
        self.dim = int(dim)
        self.padding_idx = padding_idx
        self.freeze = freeze
        self.handle = nn.Parameter(torch.empty(0), requires_grad=not freeze)
        self._options = options

    @property
    def embedding_dim(self) -> int:
        return self.dim

    @property
    def _weights_may_follow(self) -> bool:
        """Whether prefetched rows must stay unpooled, as the forward pass may bring weights."""
        return False

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        embeddings: Any,
        *,
        ids: Any = None,
        freeze: bool = True,
        **options: Any,
    ) -> Self:
        """Starts a new table from a matrix, an `nn.Embedding` or an `nn.EmbeddingBag`.

        Row `i` goes to `ids[i]`, or to id `i`. As in PyTorch, the table is frozen unless
        `freeze=False`. A table that already exists keeps its rows.
        """
        if isinstance(embeddings, nn.Embedding | nn.EmbeddingBag):
            if embeddings.max_norm is not None or embeddings.scale_grad_by_freq:
                raise InvalidError(
                    f"table {name!r}: max_norm and scale_grad_by_freq are not supported;"
                    " pass the module's .weight to go without them"
                )
            options = cls._inherited(embeddings) | options
            if ids is not None and options["padding_idx"] == embeddings.padding_idx is not None:
                options["padding_idx"] = int(ids[embeddings.padding_idx])
            embeddings = embeddings.weight
        values = host_floats(torch.as_tensor(embeddings))
        ids = np.arange(len(values)) if ids is None else integers(ids, name)
        if values.ndim != 2 or ids.shape != values.shape[:1]:
            raise InvalidError(
                f"table {name!r}: give a 2-D matrix and one id for each of its rows,"
                f" not shapes {values.shape} and {ids.shape}"
            )
        if options.get("padding_idx") is not None:
            real = ids != options["padding_idx"]
            ids, values = ids[real], values[real]
        return cls(name, values.shape[1], freeze=freeze, rows=(ids, values), **options)

    @classmethod
    def _inherited(cls, module: nn.Embedding | nn.EmbeddingBag) -> dict[str, Any]:
        """Returns the options that `from_pretrained` takes over from a PyTorch module."""
        return {"padding_idx": module.padding_idx}

    def extra_repr(self) -> str:
        shown = {"padding_idx": self.padding_idx, "freeze": self.freeze or None, **self._options}
        shown.pop("rows", None)
        extras = "".join(f", {key}={value!r}" for key, value in shown.items() if value is not None)
        return f"{self.name!r}, {self.dim}{extras}"
