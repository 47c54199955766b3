"""The one lookup that all the modules go through: a trip to the shards, and its autograd node.

Everything is a bag here. An `Embedding` has a bag for each id, which is empty for the padding.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Floats
from ps.bags import Bags
from ps.errors import InvalidError
from ps.kernels import copying
from ps.kernels.bags import weight_gradients
from ps.torch.fetch import Fetch, Need
from ps.torch.gradient import TableGradient, gradient_of
from ps.torch.link import Link
from ps.torch.memory import empty_rows, to_device, to_host
from ps.torch.table import Table


class Lookup(NamedTuple):
    table: Table
    bags: Bags
    weights: Tensor | None = None  # The bags' weights, if they need a gradient.
    finish: Callable[[Tensor], Tensor] | None = None  # From the pooled rows to the output.

    def need(self, out: Floats | None = None) -> Need:
        table, by_id = self.table, self.weights is not None
        return Need(table.name, table.dim, table.handle.device, self.bags, by_id, out)


class _Columns(NamedTuple):
    """One lookup's part of a node's output, and where its gradient goes."""

    span: slice
    bags: Bags
    handle: Tensor
    gradient: TableGradient | None  # None if the table is not being trained.
    weights: Tensor | None
    fetch: Fetch | None  # Kept only for the weights' gradient.

    @classmethod
    def of(cls, lookup: Lookup, fetch: Fetch, start: int = 0) -> "_Columns":
        table, bags, weights, _ = lookup
        handle = table.handle
        gradient = gradient_of(handle) if handle.requires_grad else None
        kept = None if weights is None else fetch
        return cls(slice(start, start + table.dim), bags, handle, gradient, weights, kept)


def run(lookups: Sequence[Lookup]) -> list[Tensor]:
    """The outputs of the lookups, whose rows come in one request per shard."""
    if not lookups:
        return []
    needs = [lookup.need() for lookup in lookups]
    outputs = []
    for lookup, need, fetch in zip(lookups, needs, _link_of(lookups).fetch(needs), strict=True):
        part = _Columns.of(lookup, fetch)
        output = _attached(fetch.pooled(need), [part])
        outputs.append(_cast(lookup.finish(output) if lookup.finish else output, part.handle))
    return outputs


def run_joined(lookups: Sequence[Lookup], names: Sequence[str]) -> Tensor:
    """Those outputs side by side. Where it can, it pools straight into that one tensor."""
    if not lookups:
        raise InvalidError("concat=True needs at least one feature")
    handles = [lookup.table.handle for lookup in lookups]
    alike = len({(handle.device, handle.dtype) for handle in handles}) == 1
    if not alike or any(lookup.finish for lookup in lookups):
        outputs = [each.flatten(1) if each.ndim > 1 else each[None] for each in run(lookups)]
        _check_batch(names, [len(output) for output in outputs])
        return torch.cat(outputs, 1)
    _check_batch(names, [len(lookup.bags) for lookup in lookups])
    *starts, width = itertools.accumulate((lookup.table.dim for lookup in lookups), initial=0)
    rows = empty_rows(len(lookups[0].bags), width, handles[0].device)
    placed = list(zip(lookups, starts, strict=True))
    needs = [lookup.need(rows[:, start : start + lookup.table.dim]) for lookup, start in placed]
    parts = []
    for (lookup, start), need, fetch in zip(
        placed, needs, _link_of(lookups).fetch(needs), strict=True
    ):
        fetch.pooled(need)
        parts.append(_Columns.of(lookup, fetch, start))
    return _cast(_attached(rows, parts), handles[0])


def run_ahead(lookups: Sequence[Lookup], *, with_step: bool) -> None:
    if not lookups:
        return
    needs = []
    for lookup in lookups:
        need = lookup.need()
        needs.append(need._replace(by_id=True) if lookup.table._weights_may_follow else need)
    _link_of(lookups).prefetch(needs, with_step=with_step)


def _link_of(lookups: Sequence[Lookup]) -> Link:
    link = lookups[0].table._link
    for table, *_ in lookups:
        if link is None or table._link is not link:
            raise InvalidError(
                f"table {table.name!r} is not bound to its model's client: call"
                " ps.torch.Optimizer(client, model, ...) to train, or"
                " ps.torch.bind(client, model) to evaluate"
            )
    assert link is not None
    return link


def _check_batch(names: Sequence[str], sizes: list[int]) -> None:
    for name, size in zip(names, sizes, strict=True):
        if size != sizes[0]:
            raise InvalidError(
                f"concat=True needs features of one batch size, but {names[0]!r} has {sizes[0]}"
                f" and {name!r} has {size}"
            )


def _cast(output: Tensor, handle: Tensor) -> Tensor:
    return output if output.dtype == handle.dtype else output.to(handle.dtype)


def _attached(rows: Floats, parts: list[_Columns]) -> Tensor:
    """The rows on the model's device, in the autograd graph if anything learns from them."""
    inputs = [part.handle for part in parts if part.gradient is not None]
    inputs += [part.weights for part in parts if part.weights is not None]
    if not (inputs and torch.is_grad_enabled()):
        return to_device(rows, parts[0].handle.device)
    tensor: Tensor = _Pooled.apply(*inputs, rows, parts)  # type: ignore[no-untyped-call]
    return tensor


class _Pooled(torch.autograd.Function):
    """Records at backward time, so a forward pass that is thrown away leaves nothing behind."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *_, rows, ctx.parts = inputs
        return to_device(rows, ctx.parts[0].handle.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        parts: list[_Columns] = ctx.parts
        # These are copies, because the caller may overwrite its gradient before the step.
        copies = copying.columns(to_host(grad), [0, *(part.span.stop for part in parts)])
        placed = list(zip(parts, copies, strict=True))
        trained = [(part.gradient, part.bags, own) for part, own in placed if part.gradient]
        # Autograd runs separate lookups from last to first, and sums depend on their order.
        for (gradient, bags, own), (leaf, _) in [*zip(trained, ctx.next_functions, strict=False)][
            ::-1
        ]:
            if _accumulates(leaf):
                gradient.add(bags.summed, bags.gradient_of_sums(own))
        learned = [_of_weights(part, grad, own) for part, own in placed if part.weights is not None]
        return *[None] * len(trained), *learned, None, None


def _of_weights(part: _Columns, grad: Tensor, own: Floats) -> Tensor:
    """The gradient of a lookup's weights, given the node's `grad` and a copy of its own columns."""
    assert part.fetch is not None and part.weights is not None
    rows, places, bags = part.fetch.feature.out, part.fetch.places, part.bags
    if not torch.is_grad_enabled():
        return torch.from_numpy(weight_gradients(rows, places, bags.bounds, own)).to(part.weights)
    # Under create_graph=True the result has to be differentiable, which takes a row for each id.
    each = _Columns(
        slice(0, rows.shape[1]), Bags.of(bags.ids), part.handle, part.gradient, None, None
    )
    owners = torch.from_numpy(np.repeat(np.arange(len(bags)), bags.sizes)).to(grad.device)
    return (grad[owners, part.span] * _attached(rows[places], [each])).sum(1).to(part.weights)


def _accumulates(leaf: Any) -> bool:
    """False under `torch.autograd.grad`, which must leave every `.grad` alone."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError as error:  # PyTorch has no other sign of it.
        return "autograd.grad" not in str(error)
