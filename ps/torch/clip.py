"""Clips gradients directly, without PyTorch's detour through each handle's `.grad`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ps.errors import InvalidError
from ps.torch.compiling import eager
from ps.torch.gradient import TableGradient, gradient_of
from ps.torch.optimizer import live_optimizers
from ps.torch.replicas import is_sharded

Parameters = nn.Module | Tensor | Iterable[Tensor]


@eager
@torch.no_grad()
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Works like `torch.nn.utils.clip_grad_norm_`, and takes `model.parameters()` or the model.

    A row that was read several times counts once, with the sum of its gradients. Returns the norm
    before clipping. That is this worker's own, unless it includes layers under DDP or FSDP.
    """
    if not max_norm >= 0:
        raise InvalidError(f"max_norm must not be negative, and is {max_norm!r}")
    tables, dense = _divide(parameters)
    served = {p for optimizer in live_optimizers() for p in optimizer._dense.values()}
    under_ddp = any(table.group.replicas.under_ddp for table in tables)
    agreed, order = any(under_ddp or p not in served for p in dense), float(norm_type)
    norms = [_dense_norm(grad, order) for grad in dense.values()]
    norms += [torch.tensor(table.group.norm(table, order, agreed=agreed)) for table in tables]
    total = torch.linalg.vector_norm(torch.stack(norms), order) if norms else torch.tensor(0.0)
    if error_if_nonfinite and not math.isfinite(total):
        raise InvalidError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    factor = float(max_norm / (total + 1e-6))
    if factor < 1:
        for grad in dense.values():
            grad.mul_(factor)
        for table in tables:
            parts = table.parts()
            table.replace(
                parts, [part.mapped(lambda values: values.mul_(factor)) for part in parts]
            )
    return total


@eager
@torch.no_grad()
def clip_grad_value_(parameters: Parameters, clip_value: float) -> None:
    """Works like `torch.nn.utils.clip_grad_value_`, and takes `model.parameters()` or the model.

    A row that was read several times is clipped once, after its gradients have been added.
    """
    if not clip_value >= 0:
        raise InvalidError(f"clip_value must not be negative, and is {clip_value!r}")
    (tables, dense), limit = _divide(parameters), float(clip_value)
    for parameter, grad in dense.items():
        if grad.is_sparse:
            parameter.grad = grad = grad.coalesce()
        (grad.values() if grad.is_sparse else grad).clamp_(-limit, limit)
    for table in tables:
        parts = table.parts()
        table.replace(parts, table.clamped(parts, lambda rows: rows.clamp_(-limit, limit)))


def _divide(parameters: Parameters) -> tuple[list[TableGradient], dict[Tensor, Tensor]]:
    """Returns the tables' gradients, and that of each dense parameter that has one."""
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    given = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    tables = [gradient for gradient in map(gradient_of, given) if gradient is not None]
    return tables, {p: p.grad for p in given if p.grad is not None and p.numel()}


def _dense_norm(grad: Tensor, order: float) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    if not values.numel():
        return torch.tensor(0.0)
    norm = torch.linalg.vector_norm(values.float(), order)
    whole: Tensor = norm.full_tensor() if is_sharded(norm) else norm
    return whole.cpu()
