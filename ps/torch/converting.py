"""Swaps a model's embedding modules for ours."""

import importlib
import secrets
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, Unpack, cast

import torch
from torch import nn

from ps.errors import InvalidError
from ps.optim.initializers import Initializer, Normal
from ps.torch.modules import Embedding, EmbeddingBag, check_pool
from ps.torch.replicas import is_sharded
from ps.torch.structure import check_model, places
from ps.torch.table import TableModule, TableOptions

Model = TypeVar("Model", bound=nn.Module)
Stock = nn.Embedding | nn.EmbeddingBag

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STOCK_RESETS = nn.Embedding.reset_parameters, nn.EmbeddingBag.reset_parameters
_DEFAULT_INIT = Normal(std=1.0)  # This is PyTorch's.


class _Table(NamedTuple):
    """The modules that share one weight, and the name of the first."""

    name: str
    modules: list[Stock]


def convert(
    model: Model,
    *,
    filter: Callable[[str, Stock], bool] | None = None,
    pool: str = "worker",
    prefix: str = "",
    **options: Unpack[TableOptions],
) -> Model:
    """Swaps each `nn.Embedding` and `nn.EmbeddingBag` for ours, also in TorchRec's collections.

    It changes the model in place and returns it, or returns the new module if the model is itself
    an embedding. If it raises, the model is as it was.

    Args:
        model: Any module, before DDP or FSDP has wrapped it. Its tables may be on the meta device.
        filter: Is given a table's name and its module, and says whether to convert it.
        pool: As for `EmbeddingBag`.
        prefix: Goes before each table's name, which is the module's dotted name in the model.
        options: Those of `Client.create_table`, for every table.
    """
    check_model(model)
    check_pool(pool)
    if "rows" in options:
        raise InvalidError("convert takes no rows=: each table starts from the model's weights")
    tables = [t for t in _tables_in(model, prefix) if not filter or filter(t.name, t.modules[0])]
    _check(model, tables)
    torchrec = importlib.import_module("ps.torch.torchrec") if "torchrec" in sys.modules else None
    inits = torchrec.initializers_in(model) if torchrec else {}
    devices = (p.device for p in model.parameters() if not p.is_meta)
    device = next(devices, torch.device("cpu"))
    swaps: dict[nn.Module, nn.Module] = {}
    for table in tables:
        first = table.modules[0]
        stock = type(first).reset_parameters in _STOCK_RESETS
        init = options.get("init") or inits.get(first, _DEFAULT_INIT if stock else None)
        if init is None and first.weight.is_meta:
            raise InvalidError(
                f"table {table.name!r} is initialised by code that cannot run on the shards:"
                " give convert init=, such as ps.Normal(std=0.01)"
            )
        swaps |= _replacements(table, init or _DEFAULT_INIT, pool, device, options)

    # Nothing can be refused from here on, so the model may be changed.
    for parent in list(model.modules()):
        _swap_in(vars(parent), swaps)
    if torchrec:
        model.apply(torchrec.adopt)
    return cast(Model, swaps.get(model, model))


def _swap_in(value: Any, swaps: dict[nn.Module, nn.Module], depth: int = 5) -> Any:
    """Returns the value with its modules swapped, in place where it is a list or a dict.

    A model may reach its tables through such containers as well as through its attributes.
    """
    if isinstance(value, nn.Module):
        return swaps.get(value, value)
    if not depth or not isinstance(value, dict | list | tuple):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {k: new for k, old in items if (new := _swap_in(old, swaps, depth - 1)) is not old}
    if isinstance(value, tuple):
        swapped = (changed.get(place, old) for place, old in enumerate(value))
        return getattr(value, "_make", tuple)(swapped) if changed else value
    for key, new in changed.items():
        value[key] = new
    return value


def _tables_in(model: nn.Module, prefix: str) -> list[_Table]:
    tables: dict[object, _Table] = {}
    for place, module in places(model):
        if isinstance(module, Stock):
            weight = module._parameters.get("weight")
            name = prefix + (place[:-1] or "table")
            table = tables.setdefault(module if weight is None else weight, _Table(name, []))
            if module not in table.modules:
                table.modules.append(module)
    return list(tables.values())


def _check(model: nn.Module, tables: list[_Table]) -> None:
    """Raises if a module would compute something else once it is converted."""
    others = {
        id(parameter): place + name
        for place, module in places(model)
        if not isinstance(module, Stock)
        for name, parameter in module.named_parameters(recurse=False)
    }
    ddp = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    wrapped = {module for wrapper in ddp for module in wrapper.modules()}
    for name, modules in tables:
        for module in modules:
            if module in wrapped or is_sharded(module.weight):
                raise InvalidError(f"table {name!r}: call convert before DDP or FSDP wraps it")
            tied = others.get(id(module.weight))
            if obstacle := f"its weight is also {tied!r}" if tied else _obstacle(module):
                raise InvalidError(
                    f"table {name!r} cannot be converted, because {obstacle}; to keep it local,"
                    f" give convert filter=lambda name, module: name != {name!r}"
                )


def _obstacle(module: Stock) -> str | None:
    stock = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    if type(module).forward is not stock.forward or "forward" in vars(module):
        return f"{type(module).__name__} has a forward of its own"
    if [*module._parameters, *module._buffers, *module._modules] != ["weight"]:
        return "its weight is computed, or it has more state than that"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "max_norm and scale_grad_by_freq are not supported"
    if any(getattr(module, hooks) for hooks in _HOOKS) or module.weight._backward_hooks:
        return "it has hooks, which you can register after convert"
    return None


def _replacements(
    table: _Table, init: Initializer, pool: str, device: torch.device, options: TableOptions
) -> dict[nn.Module, nn.Module]:
    """Returns our module for each that shares the weight. They share one handle in the same way."""
    weight, paddings = table.modules[0].weight, {module.padding_idx for module in table.modules}
    empty = torch.empty(0, dtype=weight.dtype, device=device if weight.is_meta else weight.device)
    handle = nn.Parameter(empty, requires_grad=weight.requires_grad)
    origin = secrets.token_hex(8)
    new: dict[nn.Module, nn.Module] = {}
    for module in table.modules:
        kind = EmbeddingBag if isinstance(module, nn.EmbeddingBag) else Embedding
        own: dict[str, Any] = {**kind._inherited(module), **options, "init": init}
        own |= {"pool": pool} if kind is EmbeddingBag else {}
        ours: TableModule = kind(
            table.name, weight.shape[1], freeze=not weight.requires_grad, **own
        )
        ours.handle, ours.num_embeddings, ours._origin = handle, len(weight), origin
        ours._shares_padding = len(paddings) > 1
        if not weight.is_meta:
            ours._start_from(weight)
        new[module] = ours.train(module.training)
    return new
