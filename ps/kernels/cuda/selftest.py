"""Runs every kernel on a few rows, and compares the results with those of the numpy backend."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats
from ps.errors import DeviceError
from ps.kernels.backend import WEIGHTS, Backend, Groups, Rows, Update
from ps.kernels.numpy_backend import NumpyBackend
from ps.kernels.trace import trace
from ps.optim import Adagrad, Adam, AdamW, DecayAdagrad, Ftrl, Lars, Optimizer, Sgd, Storm
from ps.optim.step import Rule, Step

_ROWS = 8
_WIDTH = 37  # A row is longer than a warp, and not a multiple of one.
_SUM_TOLERANCE = 1e-12  # Only the sums of squares, in float64, are added in another order.

Results = Iterator[tuple[str, NDArray[Any]]]


def check_kernels(backend: Backend) -> None:
    """Raises `DeviceError` at the first result that differs."""
    for (what, found), (_, expected) in zip(_run(backend), _run(NumpyBackend()), strict=True):
        if found.dtype == np.float64:
            wrong = ~np.isclose(found, expected, rtol=_SUM_TOLERANCE, atol=0)
        else:
            wrong = found.view(np.uint32) != expected.view(np.uint32)
        if wrong.any():
            raise DeviceError(
                f"the GPU failed its self-test: {what} differs from numpy's in {wrong.sum()} of "
                f"{wrong.size} numbers, first with {found[wrong][0]!s} for {expected[wrong][0]!s}; "
                'use device="cpu", and report this with the card, the driver and the CUDA version'
            )


def steps() -> dict[Rule, Step]:
    """Returns a step for each rule that a built-in optimizer can ask for."""
    optimizers: list[Optimizer] = [
        Ftrl(0.5, beta=0.5, l1=0.3, l2=0.2),
        Ftrl(0.5, beta=0.5, l1=0.3, l2=0.2, warm_start=True),
        DecayAdagrad(0.1, beta1=0.8, weight_decay=0.1),
    ]
    for rowwise in (False, True):
        optimizers += [
            Adam(0.1, rowwise=rowwise),
            Adam(0.1, rowwise=rowwise, weight_decay=0.1),
            AdamW(0.1, rowwise=rowwise),
        ]
    for lars in (None, Lars(0.5)):
        for decay in (0.0, 0.1):
            optimizers += [
                Sgd(0.1, lars=lars, weight_decay=decay),
                Sgd(0.1, momentum=0.9, lars=lars, weight_decay=decay),
                Sgd(0.1, momentum=0.9, nesterov=True, lars=lars, weight_decay=decay),
            ]
        optimizers += [
            Adagrad(0.1, weight_decay=0.1, lars=lars),
            Adagrad(0.1, weight_decay=0.1, rowwise=True, lars=lars),
            Storm(0.4, lars=lars),
        ]
    found = (
        optimizer.step(2, sparse=sparse, ndim=2, total=1.0)
        for optimizer in optimizers
        for sparse in (True, False)
        if optimizer.refusal(sparse) is None
    )
    return {step.rule: step for step in found if step}


def _run(backend: Backend) -> Results:
    weights, values = np.random.default_rng(0).standard_normal((2, _ROWS, _WIDTH), np.float32)
    # A card that flushes subnormal numbers to zero shows it in this row.
    weights[0] *= np.float32(1e-39)
    values[0] *= np.float32(1e-39)
    for dtype in ("float32", "bfloat16"):
        yield from _fixed_kernels(backend, dtype, weights, values)
        for step in steps().values():
            yield from _update_kernel(backend, dtype, step, weights, values)
    yield "the alarm for weights that are not finite", _alarms(backend, weights)


def _alarms(backend: Backend, weights: Floats) -> Floats:
    step, found = Sgd(0.1).step(1, sparse=False, ndim=2), []
    assert step
    for gradient in (1.0, np.inf, 1.0):
        rows = _filled(backend, "float32", weights, {})
        backend.update_all(Update(rows, step), np.full(weights.size, gradient, np.float32))
        found.append(backend.diverged())
    return np.array(found, np.float32)


def _fixed_kernels(backend: Backend, dtype: str, weights: Floats, values: Floats) -> Results:
    rows, slots = _filled(backend, dtype, weights, {"average": _WIDTH}), np.arange(_ROWS)[::-1]
    out = np.empty((_ROWS, _WIDTH), np.float32)
    backend.gather([rows], np.array([_ROWS]), slots.copy(), out.reshape(-1))
    yield f"a gather of {dtype} rows", out
    rows.blend("average", slots.copy(), np.linspace(0, 1, _ROWS, dtype=np.float32))
    yield f"an average of {dtype} rows", rows.read("average", slice(0, _ROWS))
    # The last group is long enough to be loaded in batches of every size.
    bounds, members = np.array([0, 1, 4, 43]), 3 * np.arange(43) % _ROWS
    groups = Groups(bounds, members, values[1:].ravel()[:43], mean=True)
    pooled = np.empty((3, _WIDTH), np.float32)
    backend.pool(rows, groups, values[:0], pooled)
    yield f"a bag of {dtype} rows", pooled
    yield "a sum of gradients", backend.sum_groups(values, groups)
    yield "a sum of squares", backend.square_sums(values)


def _update_kernel(
    backend: Backend, dtype: str, step: Step, weights: Floats, values: Floats
) -> Results:
    rule = step.rule
    state = {column: 1 if column in rule.per_row else _WIDTH for column in rule.state}
    rows = _filled(backend, dtype, weights, state)
    slots = np.array([0, 5, 2, 5, -1, 7, 2, 5])  # Some rows come repeatedly, and one is skipped.
    noise = np.random.default_rng(1).integers(0, 1 << 62, _ROWS)
    backend.update([Update(rows, step)], np.array([_ROWS]), slots, values.ravel(), noise, False)
    if dtype == "float32" and trace(rule).elementwise:
        backend.update_all(Update(rows, step), values.ravel())
    for column in rows.columns:
        what = f"column {column!r} after the rule {rule.name} on {dtype} rows"
        yield what, rows.read(column, slice(0, _ROWS))


def _filled(backend: Backend, dtype: str, weights: Floats, others: dict[str, int]) -> Rows:
    rows = backend.rows({WEIGHTS: _WIDTH, **others}, dtype)
    rows.resize(_ROWS)
    rows.write(WEIGHTS, slice(0, _ROWS), weights)
    for column in others:
        rows.write(column, slice(0, _ROWS), 0.25)
    return rows
