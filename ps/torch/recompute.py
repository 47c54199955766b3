"""Keeps the rows of lookups under activation checkpointing, so that backward sees the same ones."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ps.torch.fetch import Fetch, RowRequest

# These bound what is kept of forward passes that no backward pass follows.
_MAX_LOOKUPS, _MAX_BYTES = 1024, 512 << 20


@dataclass(eq=False)
class _Kept:
    """A copy of one lookup's rows."""

    fetches: list[Fetch]
    size: int
    recomputed: bool = False


class KeptRows:
    """The rows of the forward passes that a backward pass may run again.

    Other workers push meanwhile, so a second pull would give gradients of another model.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # It guards `_kept`.
        self._kept: list[_Kept] = []

    def fetch(self, requests: Sequence[RowRequest], pull: Callable[[], list[Fetch]]) -> list[Fetch]:
        """Returns what `pull` does, or in a backward pass a copy of what it did for the forward.

        Of several passes over the same ids, the backward pass meets the last one first.
        """
        in_backward = torch._C._current_graph_task_id() != -1
        if not (in_backward or _may_be_recomputed()):
            return pull()
        if in_backward:
            with self._lock:
                found = [k for k in self._kept[::-1] if Fetch.all_serve(k.fetches, requests)]
                if found:
                    kept = min(found, key=lambda kept: kept.recomputed)
                    kept.recomputed = True
                    return [fetch.copy() for fetch in kept.fetches]
        fetches = pull()
        if in_backward:
            warnings.warn(
                f"table {requests[0].name!r} is read in a backward pass, and its rows may differ"
                " from those of the forward pass: call backward() before the optimizer's step",
                RuntimeWarning,
                stacklevel=2,
            )
            return fetches
        with self._lock:
            self._kept = [kept for kept in self._kept[-_MAX_LOOKUPS:] if not kept.recomputed]
            while sum(kept.size for kept in self._kept) > _MAX_BYTES:
                del self._kept[0]
            size = sum(fetch.feature.out.nbytes for fetch in fetches)
            self._kept.append(_Kept([fetch.copy() for fetch in fetches], size))
        return fetches

    def clear(self) -> None:
        with self._lock:
            self._kept = []


def _may_be_recomputed() -> bool:
    """Says whether this may be the forward pass of either kind of `torch.utils.checkpoint`."""
    if not torch.is_grad_enabled():
        # The reentrant kind runs inside an `autograd.Function`, which also turns this mode off.
        return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    try:  # The other kind sets hooks for saved tensors, and only this error reveals them.
        with torch.autograd.graph.disable_saved_tensors_hooks("a hook is set"):
            return False
    except RuntimeError:
        return True
