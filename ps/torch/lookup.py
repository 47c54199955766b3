"""The lookup that all the modules go through: a round trip to the shards, and its autograd node.

Everything is a bag here. An `Embedding` has a bag for each id, which is empty for the padding.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ps.arrays import Floats
from ps.bags import Bags, unchecked_bags
from ps.errors import InvalidError
from ps.kernels import copying
from ps.kernels.routing.bags import weight_gradients
from ps.torch.compiling import check_not_transformed, eager
from ps.torch.fetch import Fetch, RowRequest
from ps.torch.gradient import TableGradient
from ps.torch.memory import empty_rows, to_device, to_host
from ps.torch.parts import Part
from ps.torch.reader import RowReader
from ps.torch.table import TableModule


class Lookup(NamedTuple):
    """One module's share of a forward pass: the bags to pool, and how to shape the output."""

    table: TableModule
    bags: Bags
    weights: Tensor | None = None  # These are the bags' weights, if they need a gradient.
    finish: Callable[[Tensor], Tensor] | None = None  # This turns the pooled rows into the output.
    # If only some of the ids learn, this has the same bags with only those.
    learning: Bags | None = None

    def request(self, out: Floats | None = None) -> RowRequest:
        table, by_id = self.table, self.weights is not None
        return RowRequest(table.name, table.dim, table.handle.device, self.bags, by_id, out)


class _OutputColumns(NamedTuple):
    """One lookup's columns of an autograd node's output, and where their gradient goes."""

    span: slice
    bags: Bags
    handle: Tensor
    gradient: TableGradient | None  # This is None if the table is not being trained.
    weights: Tensor | None

    @classmethod
    def of(cls, lookup: Lookup, start: int = 0) -> "_OutputColumns":
        table, bags, weights, _, learning = lookup
        span, handle = slice(start, start + table.dim), table.handle
        bags = bags if learning is None else learning
        return cls(span, bags, handle, table._gradient_through(handle), weights)


def run(lookups: Sequence[Lookup]) -> list[Tensor]:
    """Returns the outputs of the lookups, whose rows come in one request per shard."""
    if not lookups:
        return []
    requests = [lookup.request() for lookup in lookups]
    outputs = []
    for lookup, request, fetch in zip(lookups, requests, _fetch(lookups, requests), strict=True):
        part = _OutputColumns.of(lookup)
        output = _to_graph(fetch.pooled(request), [part], [fetch])
        outputs.append(_cast(lookup.finish(output) if lookup.finish else output, part.handle))
    return outputs


def run_concatenated(lookups: Sequence[Lookup], names: Sequence[str]) -> Tensor:
    """Returns the outputs side by side. Where it can, it pools straight into that one tensor."""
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
    requests = [
        lookup.request(rows[:, start : start + lookup.table.dim]) for lookup, start in placed
    ]
    fetches = _fetch(lookups, requests)
    for request, fetch in zip(requests, fetches, strict=True):
        fetch.pooled(request)
    parts = [_OutputColumns.of(lookup, start) for lookup, start in placed]
    return _cast(_to_graph(rows, parts, fetches), handles[0])


def prefetch_rows(lookups: Sequence[Lookup], *, with_step: bool) -> None:
    if not lookups:
        return
    requests = []
    for lookup in lookups:
        request = lookup.request()
        requests.append(
            request._replace(by_id=True) if lookup.table._weights_may_follow else request
        )
    _reader_of(lookups).prefetch(requests, with_step=with_step)


def _fetch(lookups: Sequence[Lookup], requests: Sequence[RowRequest]) -> list[Fetch]:
    gradient = next((lookup.table._gradient for lookup in lookups if lookup.table._gradient), None)
    if gradient is not None:
        gradient.group.note_forward()
    return _reader_of(lookups).fetch(requests)


def _reader_of(lookups: Sequence[Lookup]) -> RowReader:
    """Returns the reader that the lookups' modules share, and raises if they share none."""
    reader = lookups[0].table._reader
    for table, *_ in lookups:
        if reader is None or table._reader is not reader:
            raise InvalidError(
                f"table {table.name!r} is not bound to its model's client: call"
                " ps.torch.Optimizer(client, model, ...) to train, or"
                " ps.torch.bind(client, model) to evaluate"
            )
    assert reader is not None
    return reader


def _check_batch(names: Sequence[str], sizes: list[int]) -> None:
    for name, size in zip(names, sizes, strict=True):
        if size != sizes[0]:
            raise InvalidError(
                f"concat=True needs features of one batch size, but {names[0]!r} has {sizes[0]}"
                f" and {name!r} has {size}"
            )


def _cast(output: Tensor, handle: Tensor) -> Tensor:
    return output if output.dtype == handle.dtype else output.to(handle.dtype)


def _to_graph(rows: Floats, parts: list[_OutputColumns], fetches: list[Fetch]) -> Tensor:
    """Returns the rows on the model's device, in the autograd graph if anything learns there."""
    inputs = [part.gradient.handle for part in parts if part.gradient is not None]
    inputs += [part.weights for part in parts if part.weights is not None]
    if not (inputs and torch.is_grad_enabled()):
        return to_device(rows, parts[0].handle.device)
    check_not_transformed(fetches[0].request.name if fetches else "")
    kept = [fetch for fetch, part in zip(fetches, parts, strict=False) if part.weights is not None]
    tensor: Tensor = _Pooled.apply(*inputs, rows, parts, kept)  # type: ignore[no-untyped-call]
    return tensor


class _Pooled(torch.autograd.Function):
    """The autograd node of pooled rows. Its backward pass records the tables' gradients.

    Nothing is recorded before then, so a forward pass that is thrown away leaves nothing behind.
    The inputs are the trained tables' handles, then the learned weights, and last the rows, the
    `_OutputColumns` and the fetches of the learned weights.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *_, rows, ctx.parts, fetches = inputs
        # They are saved as tensors, so that autograd frees the distinct rows after the backward
        # pass.
        arrays = (array for fetch in fetches for array in (fetch.feature.out, fetch.places))
        ctx.save_for_backward(*map(torch.from_numpy, arrays))
        return to_device(rows, ctx.parts[0].handle.device)

    @staticmethod
    @eager
    def backward(ctx: Any, grad: Tensor) -> Any:
        parts: list[_OutputColumns] = ctx.parts
        # These are copies, because the caller may overwrite its gradient before the step.
        bounds = [0, *(part.span.stop for part in parts)]
        copies = functools.cache(lambda: copying.columns(to_host(grad), bounds))
        trained = [
            (position, part.gradient) for position, part in enumerate(parts) if part.gradient
        ]
        leaves = [leaf for leaf, _ in ctx.next_functions[: len(trained)]]
        # Autograd runs separate lookups from last to first, and sums depend on their order.
        for (position, gradient), leaf in zip(trained[::-1], leaves[::-1], strict=True):
            if _accumulates(leaf):
                bags = parts[position].bags
                gradient.add(Part(bags.summed, bags.gradient_of_sums(copies()[position])))
        weighted = [position for position, part in enumerate(parts) if part.weights is not None]
        saved, learned = iter(ctx.saved_tensors if weighted else ()), []
        for position in weighted:
            part, rows, places = parts[position], next(saved).numpy(), next(saved).numpy()
            if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad):
                found = _weight_gradients_in_torch(part, grad, rows[places])
            else:
                dots = weight_gradients(rows, places, part.bags.bounds, copies()[position])
                found = torch.from_numpy(dots)
            learned.append(found.to(part.weights))
        # A hook on a parameter expects a tensor. The optimizer warns that it has missed the rows.
        empty = [
            torch.zeros_like(g.handle) if g.handle._backward_hooks else None for _, g in trained
        ]
        return *empty, *learned, None, None, None


def _weight_gradients_in_torch(part: _OutputColumns, grad: Tensor, rows: Floats) -> Tensor:
    """Computes the weights' gradient with PyTorch's operations, from a row for each id.

    Unlike the kernel's result, this can be differentiated again, and batched as Jacobians need.
    """
    bags = part.bags
    each = part._replace(span=slice(0, rows.shape[1]), bags=unchecked_bags(bags.ids), weights=None)
    owners = torch.from_numpy(np.repeat(np.arange(len(bags)), bags.sizes)).to(grad.device)
    own = grad.narrow(1, part.span.start, rows.shape[1]).index_select(0, owners)
    return (own * _to_graph(rows, [each], [])).sum(1)


def _accumulates(leaf: Any) -> bool:
    """Says whether this backward pass fills the leaf's `.grad`. `autograd.grad` does not."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError as error:  # This error is PyTorch's only sign of `autograd.grad`.
        return "autograd.grad" not in str(error)
