"""Finds a model's tables, parameters and buffers, under names that no wrapper changes."""

from collections.abc import Iterable, Iterator

from torch import nn

from ps.errors import ConflictError, InvalidError
from ps.torch.table import TableModule


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Returns the module inside DDP, `nn.DataParallel` or `torch.compile`, and else None."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module._modules["module"]
    return module._modules.get("_orig_mod")


def places(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields each module with the prefix of its parameters' names, once for each place it has."""
    inner = wrapped_by(module)
    if inner is not None:
        yield from places(inner, prefix)
        return
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from places(child, f"{prefix}{name}.")


def plain_key(model: nn.Module, key: str) -> str:
    """Returns a key of the model's `state_dict` without the parts that wrappers have added."""
    module: nn.Module | None = model
    kept = []
    for part in key.split("."):
        child = None if module is None else module._modules.get(part)
        if module is None or child is None or child is not wrapped_by(module):
            kept.append(part)
        module = child
    return ".".join(kept)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidError(f"give the model itself, an nn.Module, not {type(model).__name__}")


def tables_of(model: nn.Module) -> list[TableModule]:
    check_model(model)
    return [module for module in model.modules() if isinstance(module, TableModule)]


def clash(origin: str | None, other: str | None) -> bool:
    """Says whether two tables of one name were converted from different weights."""
    return None not in (origin, other) and origin != other


def check_origins(tables: Iterable[TableModule]) -> None:
    origins: dict[str, str] = {}
    for table in tables:
        if table._origin and clash(table._origin, origins.setdefault(table.name, table._origin)):
            raise ConflictError(
                f"two tables were converted apart and are both named {table.name!r}: convert the"
                " whole model in one call, or give each part its own prefix="
            )


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters by name. A tied one is there under each of its names."""
    return {
        prefix + name: parameter
        for prefix, module in places(model)
        for name, parameter in module.named_parameters(recurse=False)
    }


def dense_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that servers can hold. A tied one has only its first name."""
    first: dict[nn.Parameter, str] = {}
    for name, parameter in named_parameters(model).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InvalidError(f"parameter {name!r} is lazy and has no shape yet: give it one")
        if parameter.is_complex():
            raise InvalidError(f"parameter {name!r} is complex: store it as two real ones")
        if parameter.numel() and parameter.is_floating_point():
            first.setdefault(parameter, name)
    return {name: parameter for parameter, name in first.items()}
