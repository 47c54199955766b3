"""The base class of the modules that read a table."""

from typing import TYPE_CHECKING, Any, NoReturn, Self, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from ps.errors import InvalidError
from ps.torch.compiling import MATERIALIZE, eager
from ps.torch.gradient import TableGradient
from ps.torch.inputs import integers
from ps.torch.memory import host_floats
from ps.torch.reader import UNKNOWN_STEP, Change, RowReader

if TYPE_CHECKING:
    from ps.optim.initializers import Initializer

WITH_ROWS = "with_rows"  # In the metadata of a `state_dict`, it says that the rows come along.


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


class _NoWeightError(InvalidError, AttributeError):
    """Code has asked a table for its `.weight`. It is an `AttributeError` for `hasattr`."""


class TableModule(nn.Module):
    """A module that names a table on the servers, and holds none of its rows.

    Its one parameter, `handle`, is empty. It carries the module's device, dtype and
    `requires_grad`, and the table's gradient; see `ps.torch.gradient`.
    """

    # The defaults are on the class, so that modules that were pickled without these still load.
    num_embeddings: int | None = None  # Only a module from `convert` has that of the original.
    _reader: RowReader | None = None
    _gradient: TableGradient | None = None
    # This is the step of the rows that the model's layers were loaded with. It is `UNKNOWN_STEP`
    # once they keep pace with its reader, and None while they are as they were built.
    _layers_step: int | None = None
    _origin: str | None = None  # Modules that were converted from one weight have the same.
    _shares_padding = False  # Another module may train the row of this one's padding.
    _rows_released = False  # It has let go of the weights that it was converted from.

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

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise _NoWeightError(
                f"table {self.name!r} has no .weight, because its rows are on the shards: call the"
                " module or client.pull to read them, and client.assign to write them; or keep it"
                " local with the filter of ps.torch.convert"
            )
        if name == "reset_parameters" and self.num_embeddings is not None:
            return self._reset_parameters
        return super().__getattr__(name)

    def __prepare_scriptable__(self) -> NoReturn:
        raise InvalidError(f"table {self.name!r}: {MATERIALIZE}")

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

    def _start_from(self, weight: Tensor) -> None:
        """Makes a converted module's weight the first rows. On a CPU it is not copied."""
        values, padding = weight.detach().to("cpu", torch.float32).numpy(), self.padding_idx
        ids = np.arange(len(values))
        if padding is not None and (self._shares_padding or values[padding].any()):
            if self._options.get("max_age") or self._options.get("max_rows"):
                raise InvalidError(
                    f"table {self.name!r} would evict the row of its padding, which is not zero:"
                    " zero that row before convert"
                )
        elif padding is not None:
            ids, values = (ids[1:], values[1:]) if padding == 0 else _without(padding, ids, values)
        self._options["rows"] = ids, values

    def _reset_parameters(self) -> None:
        """Stands in for the original's `reset_parameters`, so that the rows start from `init`."""
        if self._reader is not None:
            raise InvalidError(
                f"table {self.name!r} is on the shards already: reset the model before making the"
                " optimizer, or start the table afresh with client.drop"
            )
        self._options.pop("rows", None)

    def _gradient_through(self, handle: Tensor) -> TableGradient | None:
        """Returns the gradient to record, given the handle or what stands in for it in a pass."""
        gradient = self._gradient
        if gradient is None or not (handle.requires_grad and gradient.handle.requires_grad):
            return None
        # A leaf that is no parameter is a detached copy, as `functional_call` may be given.
        return gradient if isinstance(handle, nn.Parameter) or not handle.is_leaf else None

    def _step_of_layers(self, call: object) -> int:
        """Returns the table's step count that the model's dense layers belong to."""
        if self._reader is not None:
            return self._reader.step_of(self.name, call)
        return UNKNOWN_STEP if self._layers_step is None else self._layers_step

    def _note_layers(self) -> None:
        self._layers_step = UNKNOWN_STEP

    @eager
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (metadata := getattr(destination, "_metadata", None)) is not None:
            metadata.setdefault(prefix[:-1], {})["step"] = self._step_of_layers(call=metadata)

    @eager
    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        key, own = f"{prefix}handle", self.handle.detach()
        given = state.get(key)
        if self.num_embeddings is not None and f"{prefix}weight" in state:
            self._load_weight(state.pop(f"{prefix}weight"))
        # `ps.torch.lightning` binds a model through the entries that it loads.
        offered = getattr(given, "reader", None)
        if offered and not (self._reader and self._reader.client is offered.client):
            self._reader, self._gradient = offered, None
        if WITH_ROWS not in metadata:
            # The list of errors is the same one for all the modules of one call.
            self._check_step(metadata.get("step"), call=others[-1])
        # The key may be missing, because Accelerate takes all empty tensors for one and keeps that.
        if given is None or not own.is_meta:
            state[key] = own
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def _load_weight(self, weight: Tensor) -> None:
        """Takes the entry of a `state_dict` that was made before the model was converted."""
        if self._reader is not None:
            raise InvalidError(
                f"table {self.name!r} is on the shards already, so a state_dict cannot set its"
                " rows: load it before making the optimizer, or write them with client.assign"
            )
        if weight.ndim != 2 or weight.shape[1] != self.dim:
            raise InvalidError(
                f"table {self.name!r} has dim {self.dim}, and the state_dict has a weight of shape"
                f" {tuple(weight.shape)} for it"
            )
        self._start_from(weight.detach().clone())

    def _check_step(self, step: int | None, call: object) -> None:
        """Warns, once for each call of `load_state_dict`, if the rows are not those of the dict."""
        reader = self._reader
        self._layers_step = UNKNOWN_STEP if reader or step is None else step
        if reader is None or reader.warned_of_load is call:
            return
        reader.note_current()
        change = reader.load_change[1] if reader.load_change[0] is call else Change.OTHER
        if step is not None and step != UNKNOWN_STEP and change is not Change.IN_PLACE:
            warned = reader.warn_if_other_step(self.name, step, call)
        else:
            doubtful = self._gradient is not None and change is not Change.NONE
            warned = doubtful and reader.warn_if_trained(self.name, call)
        if warned:
            reader.warned_of_load = call

    def extra_repr(self) -> str:
        shown = {"padding_idx": self.padding_idx, "freeze": self.freeze or None, **self._options}
        shown.pop("rows", None)
        extras = "".join(f", {key}={value!r}" for key, value in shown.items() if value is not None)
        return f"{self.name!r}, {self.dim}{extras}"


def _without(index: int, ids: Any, values: Any) -> tuple[Any, Any]:
    return np.delete(ids, index), np.delete(values, index, axis=0)
