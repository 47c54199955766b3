"""Keeps a bound model's dense layers fresh, and changes them only between forward passes."""

import copy
import functools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ps.errors import ConflictError
from ps.protocol.locks import ReadWriteLock
from ps.torch.compiling import eager
from ps.torch.reader import RowReader

_REPEATS = 8  # A pass is repeated at most so often because its model was replaced under it.


class Bound(NamedTuple):
    """A model as `bind` has left it."""

    reader: RowReader
    names: list[str]  # Those of its tables and of the dense parameters that the servers hold.
    # It pulls those parameters, and returns the function that copies them into the model.
    pull_dense: Callable[[], Callable[[], None]]
    is_current: Callable[[], bool]  # Whether no optimizer or other client has taken the model over.


class RefreshingForward:
    """Stands in for a model's `forward`, and refreshes the layers before a pass if that is due.

    Hooks would miss a direct call of `forward`, and the end of a pass that Ctrl-C interrupts.
    """

    def __init__(
        self,
        model: nn.Module,
        seconds: float,
        bind: Callable[[nn.Module], Bound],
        bound: Bound | None,
    ) -> None:
        """`bind` binds the model anew, as it must be once a restore has replaced its rows."""
        self._model, self._seconds, self._bind = model, seconds, bind
        self._own = vars(model).get("forward")  # Another library may have put one there.
        self.__wrapped__ = model.forward  # This lets `inspect` see the real signature.
        self._passes = ReadWriteLock()  # Each pass holds it for reading.
        self._refreshing = threading.Lock()  # It guards the two fields below.
        self._bound, self._due = bound, time.monotonic() + seconds
        self._thread = threading.local()  # It has `inside` while the thread is in a pass.
        self._warned = False
        if bound:
            bound.reader.on_lookup = self._check_lookup

    @staticmethod
    def remove_from(model: nn.Module) -> None:
        if isinstance(forward := vars(model).get("forward"), RefreshingForward):
            if forward._bound:
                forward._bound.reader.on_lookup = None
            del model.forward
            if forward._own:
                model.forward = forward._own

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        for _ in range(_REPEATS):
            if not self._enter():
                return self.__wrapped__(*arguments, **keywords)
            try:
                result = self.__wrapped__(*arguments, **keywords)
            finally:
                mixed = self._leave()
            if not mixed:
                return result
        raise ConflictError(f"the model was replaced during each of {_REPEATS} passes in a row")

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A copy of a model refreshes its own layers. It is bound before its first pass."""
        model = copy.deepcopy(self._model, memo)  # It is being made, and has no attributes yet.
        other = type(self)(model, self._seconds, self._bind, None)
        if self._own:
            other._own = other.__wrapped__ = copy.deepcopy(self._own, memo)
        return other if self._bound is None or self._bound.is_current() else other.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model has no client. While it is being loaded, its `forward` is its class's.
        return (
            (functools.partial, (self._own,)) if self._own else (getattr, (self._model, "forward"))
        )

    @eager
    def _enter(self) -> bool:
        """Begins a pass, or returns False if this thread is in one already."""
        if hasattr(self._thread, "inside"):
            return False
        with self._refreshing:
            if self._bound is None or self._bound.is_current():
                self._refresh()
            self._passes.acquire_read()
            self._thread.inside = self._bound
        return True

    @eager
    def _leave(self) -> bool:
        """Ends a pass, and returns whether its rows may have been another model's."""
        bound = vars(self._thread).pop("inside")
        try:
            return bool(bound.is_current() and bound.reader.names.restored(bound.names))
        finally:
            self._passes.release_read()

    def _refresh(self) -> None:
        bound, now = self._bound, time.monotonic()
        if bound and now >= self._due:
            load = bound.pull_dense()
            if not bound.reader.names.restored(bound.names):
                with self._passes.writing():
                    load()
                self._due = now + self._seconds
        if not bound or bound.reader.names.restored(bound.names):
            with self._passes.writing():
                self._bound = self._bind(self._model)
                self._bound.reader.on_lookup = self._check_lookup
            self._due = now + self._seconds

    def _check_lookup(self) -> None:
        """Warns once if the model is used in a way that never refreshes it."""
        overdue = time.monotonic() > self._due + self._seconds
        if overdue and not (self._warned or hasattr(self._thread, "inside")):
            self._warned = True
            warnings.warn(
                "this lookup did not come through the bound model's forward, so refresh= has not"
                " kept its dense layers fresh: call the model itself, or bind that part",
                RuntimeWarning,
                stacklevel=2,
            )
