"""What a write does with an id that it names more than once."""

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.backend import Backend
from ps.protocol.spec import Spec


def last_of_each(ids: Ints) -> Ints | slice:
    """Returns the places of the values that win an assignment, which are each id's last."""
    last: Ints = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
    return last if len(last) < len(ids) else slice(None)


def dedup_mode(spec: Spec) -> str | None:
    """Returns "sum" or "mean", or None if the optimizer runs once for each occurrence."""
    return spec.optimizer.slice_dedup if spec.optimizer else None


def dedup(backend: Backend, spec: Spec, ids: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Merges the gradients of repeated ids, as the optimizer wants."""
    mode = dedup_mode(spec)
    if mode is None or len(ids) < 2:
        return ids, values
    return backend.dedup(ids, values, mode == "mean")
