"""Notices when a `state_dict`, which holds no rows, is loaded beside the rows of another step.

Each table puts its step count into the dict's metadata, which a deep copy and `torch.save` keep.
Where that has been lost, as in a safetensors file, the dense values have to tell. They also
reveal a dict whose tensors have been filled in place, as `torch.distributed.checkpoint` does.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from ps.torch.compiling import eager
from ps.torch.reader import Change
from ps.torch.replicas import is_sharded
from ps.torch.structure import tables_of


def watch_loads(model: nn.Module) -> None:
    """Has the model tell its tables what a `state_dict` does to its dense layers."""
    if tables_of(model) and _note_sum not in model._state_dict_hooks.values():
        model._register_state_dict_hook(_note_sum)  # type: ignore[no-untyped-call]
        model._register_load_state_dict_pre_hook(_compare, with_module=True)  # type: ignore[no-untyped-call]


@eager
def _note_sum(model: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    if any(table._gradient for table in tables_of(model)):
        metadata["sum"] = _sum(model)


@eager
def _compare(model: nn.Module, state_dict: Any, prefix: str, metadata: Any, *others: Any) -> None:
    if not (readers := {table._reader for table in tables_of(model) if table._gradient}):
        return
    named = ((prefix + name, p) for name, p in model.named_parameters() if p.numel())
    pairs = [(_local(parameter), _local(state_dict.get(key))) for key, parameter in named]
    change = Change.OTHER
    if pairs and all(own is not None and given is not None for own, given in pairs):
        if all(own.data_ptr() == given.data_ptr() for own, given in pairs):
            change = Change.NONE if metadata.get("sum") == _sum(model) else Change.IN_PLACE
        elif all(torch.equal(own, given.to(own)) for own, given in pairs):
            change = Change.NONE
    for reader in filter(None, readers):
        reader.load_change = others[-1], change


def _sum(model: nn.Module) -> float:
    own = (_local(parameter) for parameter in model.parameters() if parameter.numel())
    return sum(float(values.sum(dtype=torch.float32)) for values in own if values is not None)


def _local(value: Any) -> Any:
    """Returns the values of a tensor that this process holds, or None if it has none."""
    if not isinstance(value, Tensor) or value.is_meta or isinstance(value, FakeTensor):
        return None
    return (value.to_local() if is_sharded(value) else value).detach()  # type: ignore[attr-defined]


def check_optimizer_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> Any:
    """Warns of what `ps.torch.Optimizer` cannot take from a `state_dict`, and returns the rest."""
    groups = state_dict.get("param_groups", [])
    named = any(isinstance(key, str) for group in groups for key in group["params"])
    if named and any("maximize" in group for group in groups):  # Only a stock optimizer has that.
        warnings.warn(
            "torch.distributed.checkpoint has merged the rates of two optimizers that both have the"
            " tables, so check both: give it one optimizer at a time, or make the stock one from"
            " [p for p in model.parameters() if p.numel()]",
            RuntimeWarning,
            stacklevel=4,
        )
        return optimizer.state_dict()
    if any(state_dict.get("state", {}).values()):
        warnings.warn(
            "only the rates are taken from this state_dict: the servers keep their own optimizer"
            " state, which ps.torch.save and ps.torch.load carry over",
            RuntimeWarning,
            stacklevel=4,
        )
    return state_dict


def fill_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Gives each parameter an empty state.

    `torch.distributed.checkpoint` takes an optimizer with no state for a new one, and steps it.
    """
    for group in optimizer.param_groups:
        optimizer.state.update({parameter: {} for parameter in group["params"]})
