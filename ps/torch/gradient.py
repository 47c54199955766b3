"""The tables' gradients between `backward()` and `step()`.

PyTorch finds gradients through parameters, so every table module has an empty one, its *handle*,
whose `.grad` is a `GradProxy`. The gradient belongs to the module and not to that parameter, so it
is found too where FSDP or `nn.DataParallel` has put a stand-in in the handle's place.
"""

import threading
import traceback
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ps.bags import BagGradient
from ps.torch.parts import Elementwise, Part, are_finite, by_row, concatenated, norm
from ps.torch.proxy import GradProxy
from ps.torch.replicas import Replicas, has_other_ranks, is_sharded, warn_of_drift

_ATTRIBUTE = "table_gradient"


class TableGradient:
    """Holds what each backward pass left for one handle, in order and with duplicate ids."""

    def __init__(self, name: str, handle: Tensor) -> None:
        self.name = name
        self.handle = handle
        self.sharded = is_sharded(handle)
        self.group = GradientGroup([], local_layers=False)  # An optimizer replaces this.
        # If this is False, the optimizer has to see every occurrence of an id, so they cannot be
        # summed beforehand.
        self.adds_duplicates = True
        self.awaits_push = False  # A stock optimizer has stepped on it, and ours has not.
        self._parts: list[Part] = []  # The proxy in `handle.grad` has this same list.
        self._pushed = False
        self._lost = False  # It was cleared while it awaited a push.
        setattr(handle, _ATTRIBUTE, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # It is copied and pickled as None, as no optimizer trains a copy.

    def add(self, part: Part) -> None:
        """Records a part. Only a backward pass calls this, on any of its threads."""
        with self.group.lock:
            self.group.note_backward()
            self.parts().append(part)
            self._pushed = self._lost = False
            self.publish()

    def parts(self) -> list[Part]:
        """Returns the gradient so far, which is empty if the handle's `.grad` has been cleared."""
        grad = self.handle.grad
        if isinstance(grad, GradProxy):
            self._parts = grad.parts
        elif self._parts and (grad is None or self._pushed):
            self._lost = self.awaits_push
            self.clear()  # DDP may have put a tensor of its own there since.
        return self._parts

    def publish(self, parts: list[Part] | None = None) -> None:
        """Makes the handle's `.grad` stand for these parts, or for the present ones."""
        self._parts = self._parts if parts is None else parts
        grad = self.handle.grad
        if isinstance(grad, GradProxy):
            grad.parts = self._parts
            return
        empty = torch.zeros_like(self.handle) if grad is None else grad
        self.handle.grad = GradProxy.of(empty, self, self._parts)

    def clear(self) -> None:
        self._parts, self.awaits_push = [], False
        if isinstance(grad := self.handle.grad, GradProxy):
            grad.parts = self._parts

    def warn_if_missed(self) -> None:
        """Warns before a push of what the script has done to `.grad` and the table has missed."""
        problem = None
        if self.parts() and not isinstance(self.handle.grad, GradProxy):
            problem = "a tensor that is assigned to .grad does not reach it; change .grad in place"
        elif self._lost:
            problem = "its gradient was cleared after a stock optimizer's step, and before ours"
        elif self.parts() and self.handle._backward_hooks:
            problem = "a hook on its parameter does not see its gradient; hook the module's output"
        self._lost = False
        if problem:
            warnings.warn(f"table {self.name!r}: {problem}", RuntimeWarning, stacklevel=2)

    def mark_stock_step(self) -> None:
        self.awaits_push = bool(self.parts()) and not self._pushed

    def mark_pushed(self) -> None:
        self._pushed, self.awaits_push = True, False

    def norm(self, parts: list[Part], order: float) -> float:
        """Returns the norm of a proxy's parts.

        Clipping gets that of the mean over the ranks, so that they all scale alike. That takes a
        collective, which would hang a script that logs a norm on one rank. So others get their own.
        """
        if parts is not self.parts():
            return norm(parts, order)
        agreed = has_other_ranks() and _called_by_clipping()
        self.group.gave_own_norm |= not agreed
        return self.group.norm(self, order, agreed=agreed)

    def clamped(self, parts: list[Part], clamp: Elementwise) -> list[Part]:
        """Returns a proxy's parts with `clamp` applied to the gradient that each row will get."""
        self.group.gather(self.name)
        if not parts:
            return []
        return [by_row(parts, add_duplicates=self.adds_duplicates).mapped(clamp)]

    def replace(self, parts: list[Part], new: list[Part]) -> None:
        """Changes a proxy's parts in place."""
        self.group.note_change(any(a is not b for a, b in zip(parts, new, strict=False)))
        parts[:] = new

    def averages_by_hand(self, factor: float) -> bool:
        """Says whether a factor is the script's averaging over ranks, which a round does too."""
        replicas = self.group.replicas
        if not has_other_ranks() or replicas.group() is not None or not 0 < factor < 1:
            return False
        ranks = round(1 / factor)
        if torch.distributed.get_world_size() % ranks or abs(ranks * factor - 1) > 1e-6:
            return False
        warnings.warn(
            f"dividing .grad by {ranks} is taken for an average over the ranks, and does not reach"
            " the tables, whose rounds average already; for any other purpose, scale the loss",
            RuntimeWarning,
            stacklevel=2,
        )
        return True

    def unscale(self, parts: list[Part], factor: float) -> bool:
        """Takes a GradScaler's factor out, and returns whether the step may be taken.

        It acts only once, because a stock optimizer beside ours may have the handle too. A factor
        of 1 is how the scaler asks for the check alone.
        """
        if factor != 1:
            scaled = (p if p.unscaled else p.mapped(lambda v: v * factor) for p in parts)
            self.replace(parts, [part._replace(unscaled=True) for part in scaled])
        return not self.group.overflowed()


class GradientGroup:
    """The gradients of all the tables of one optimizer, and what they have to decide together."""

    def __init__(self, gradients: Iterable[TableGradient], *, local_layers: bool) -> None:
        self.gradients = list(dict.fromkeys(gradients))
        self.replicas = Replicas([each.handle for each in self.gradients], local_layers)
        self.lock = threading.Lock()  # It keeps the threads of a backward pass apart.
        self._by_name: dict[str, list[TableGradient]] = {}
        for gradient in self.gradients:
            gradient.group = self
            self._by_name.setdefault(gradient.name, []).append(gradient)
        self._backward = -1  # The last backward pass that has added a part.
        # These take a collective under DDP, which each rank must enter equally often.
        self._means: dict[str, list[Part]] | None = None
        self._overflowed: bool | None = None
        self._stepped = False  # A step has used `_overflowed`.
        self.gave_own_norm = False  # The script has read a norm that other ranks do not share.

    def by_table(self) -> dict[str, list[Part]]:
        """Returns the parts of each table, from all the modules that read it."""
        return {
            name: [part for gradient in sharing for part in gradient.parts()]
            for name, sharing in self._by_name.items()
        }

    def to_push(self) -> dict[str, BagGradient]:
        for gradient in self.gradients:
            gradient.warn_if_missed()
        found = self.by_table().items()
        return {name: BagGradient(*concatenated(parts)[:2]) for name, parts in found if parts}

    def gather(self, name: str) -> TableGradient | None:
        """Moves a shared table's parts to the first module that has a `.grad`, and returns it."""
        sharing = [each for each in self._by_name.get(name, ()) if each.handle.grad is not None]
        for other in sharing[1:]:
            sharing[0].parts().extend(other.parts())
            other.parts().clear()
        return sharing[0] if sharing else None

    def norm(self, gradient: TableGradient, order: float, *, agreed: bool) -> float:
        """Returns a table's norm for the first module that reads it, and 0 for the others."""
        if self.gather(gradient.name) is not gradient:
            return 0.0
        if not agreed or self.replicas.group("a joint norm") is None:
            return norm(gradient.parts(), order)
        if self._means is None:
            self._means = self.replicas.mean(self.by_table())
        return norm(self._means[gradient.name], order)

    def overflowed(self) -> bool:
        """Says whether a table's gradient is not finite, here or on any other rank of DDP."""
        if self._overflowed is None:
            finite = all(are_finite(parts) for parts in self.by_table().values())
            self._overflowed = self.replicas.any(not finite)
        return self._overflowed

    def overflowed_in_step(self) -> bool:
        """Does the same for our optimizer's step, which never takes an earlier step's answer."""
        if self._stepped:
            self.forget()
        overflowed, self._stepped = self.overflowed(), True
        return overflowed

    def note_forward(self) -> None:
        if self._stepped and torch.is_grad_enabled():
            self.forget()
        self.replicas.note(DistributedDataParallel._get_active_ddp_module())  # type: ignore[no-untyped-call]

    def note_backward(self) -> None:
        self.forget()
        if self.replicas.under_ddp and self._backward != torch._C._current_graph_task_id():
            self._backward = torch._C._current_graph_task_id()
            self.by_table()  # This notices what has been cleared, before DDP fills it again.
            # DDP's own callback, which may be queued later than ours, has to come first.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._publish_again))

    def note_change(self, rescaled: bool) -> None:
        self._means = None
        if rescaled and self.gave_own_norm and self.replicas.may_drift:
            self.gave_own_norm = False
            warn_of_drift("clipping by their norm", "use clip_grad_norm_ under DDP")

    def forget(self) -> None:
        self._means = self._overflowed = None
        self.gave_own_norm = self._stepped = False

    def _publish_again(self) -> None:
        """Wraps the tensors that DDP has put in the proxies' place."""
        for gradient in self.gradients:
            if gradient.handle.grad is not None:
                gradient.publish(gradient.parts())


def _called_by_clipping() -> bool:
    return any("clip_grad_norm" in frame.f_code.co_name for frame, _ in traceback.walk_stack(None))


def gradient_of(parameter: Tensor) -> TableGradient | None:
    """Returns the gradient on a trained table's handle, and None for any other parameter."""
    return getattr(parameter, _ATTRIBUTE, None)


def drop_gradient(handle: Tensor) -> None:
    setattr(handle, _ATTRIBUTE, None)
