"""Clips gradients by their joint norm, those of the tables included."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ps.arrays import Floats, aligned_floats
from ps.bags import Bags
from ps.errors import InvalidError
from ps.kernels.cpu.sums import sum_rows
from ps.kernels.grouping import distinct, transposed
from ps.kernels.pooling import groups_of
from ps.torch.gradient import by_table, gradient_of
from ps.torch.optimizer import served_parameters


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Works like `torch.nn.utils.clip_grad_norm_`, which cannot see a table's gradient.

    It takes `model.parameters()` or the model. A row that was read several times counts once,
    with the sum of its gradients. Returns this worker's norm before clipping.
    """
    if not max_norm >= 0:
        raise InvalidError(f"max_norm must not be negative, and is {max_norm!r}")
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    tables = [gradient for gradient in map(gradient_of, given) if gradient is not None]
    dense = [p.grad for p in given if p.grad is not None and p.numel()]
    if tables and _has_replicas(given):
        warnings.warn(
            "each worker has its own norm of the tables' gradients, so clipping them together with"
            " dense layers makes DDP's replicas drift apart: clip the two in separate calls",
            RuntimeWarning,
            stacklevel=3,
        )
    pieces = [grad.coalesce().values() if grad.is_sparse else grad for grad in dense]
    pieces += [_summed(*part) for part in by_table(tables).values()]
    order = float(norm_type)
    norms = [torch.linalg.vector_norm(p.float(), order).cpu() for p in pieces if p.numel()]
    total = torch.linalg.vector_norm(torch.stack(norms), order) if norms else torch.tensor(0.0)
    if error_if_nonfinite and not math.isfinite(total):
        raise InvalidError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    factor = float(max_norm / (total + 1e-6))
    if factor < 1:
        for grad in dense:
            grad.mul_(factor)
        for table in tables:
            for _, values in table.parts():
                torch.from_numpy(values).mul_(factor)
    return total


def _has_replicas(parameters: list[Tensor]) -> bool:
    """Says whether other processes may keep their own copies of some of these, as under DDP."""
    group = torch.distributed
    if not (group.is_available() and group.is_initialized() and group.get_world_size() > 1):
        return False
    served = served_parameters()
    return any(p.grad is not None and p.numel() and p not in served for p in parameters)


def _summed(bags: Bags, values: Floats) -> Tensor:
    """Returns the summed gradient of each distinct id."""
    ids, places = distinct(bags.ids)
    sums = aligned_floats(len(ids), values.shape[1])
    sum_rows(values, transposed(groups_of(bags, places), len(ids)), sums)
    return torch.from_numpy(sums)
