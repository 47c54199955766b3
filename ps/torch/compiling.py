"""Keeps PyTorch's compilers and tracers out of the client, which is no part of any graph."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._subclasses import FakeTensor

from ps.errors import InvalidError

Function = TypeVar("Function", bound=Callable[..., Any])

MATERIALIZE = (
    "its rows are on the shards and cannot become part of a graph; trace, script or export"
    " ps.torch.materialize(model, source) instead"
)
_REASON = "Shardwell's tables need a graph break; for one graph, use ps.torch.materialize"
# PyTorch quotes the reason where it cannot break the graph. Releases before 2.7 take none.
_OPTIONS = (
    {"reason": _REASON} if "reason" in inspect.signature(torch.compiler.disable).parameters else {}
)


def eager(function: Function) -> Function:
    """Makes `torch.compile` break its graph around the function, and leave all it calls alone."""
    return cast(Function, torch.compiler.disable(function, **_OPTIONS))  # type: ignore[no-untyped-call]


def check_not_traced(table: str, input: object) -> None:
    """Raises if a lookup is being recorded, since the record would hold the example's rows."""
    symbolic = isinstance(input, FakeTensor | torch.fx.Proxy)
    if symbolic or torch._C._get_tracing_state() or _builds_a_graph():
        raise InvalidError(f"table {table!r}: {MATERIALIZE}")


def check_not_transformed(table: str) -> None:
    """Raises inside `torch.func`'s transforms. Call it only where they would fail anyway."""
    if torch._C._are_functorch_transforms_active():
        raise InvalidError(
            f"table {table!r}: torch.func cannot transform a lookup; look the rows up outside the"
            " function and pass them in, or use ps.torch.materialize(model, source)"
        )


def _builds_a_graph() -> bool:
    """Says whether `make_fx` is at work, which `torch.export` uses too."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))
