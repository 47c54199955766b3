"""Catches a model whose tables are bound to trained rows, and whose dense layers are not theirs."""

import gc
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ps.errors import InvalidError
from ps.torch.reader import ParameterProvider, RowReader
from ps.torch.table import TableModule


class UnsourcedLayers:
    """The dense parameters that `bind` has found no values for, as after `dense=False`.

    A program may load them just after `bind`, or be about to train them. So `bind` only warns, and
    the first lookup raises if neither has happened.
    """

    def __init__(
        self, model: nn.Module, tables: Sequence[TableModule], dense: Mapping[str, nn.Parameter]
    ) -> None:
        """It must be made while the tables still have their earlier reader."""
        self._tables = tables
        # A frozen layer among others was never trained, but a whole model is frozen to be served.
        served = not any(parameter.requires_grad for parameter in model.parameters())
        self._dense = {
            n: p for n, p in dense.items() if (served or p.requires_grad) and not p.is_meta
        }
        self._call = object()
        self._steps = [table._step_of_layers(self._call) for table in tables] if self._dense else []
        self._sums = [] if self._accounted_for() else self._fingerprint()
        # A stock layer writes each parameter once as it is built, and loading writes it again.
        self._look_new = any(
            parameter._version == 1
            for module in model.modules()
            if hasattr(module, "reset_parameters")
            for parameter in module.parameters(recurse=False)
            if not parameter.is_inference() and any(parameter is p for p in self._dense.values())
        )

    def watch(self, reader: RowReader, stacklevel: int = 5) -> None:
        """Warns now, and has the reader check again before its first lookup."""
        if self._accounted_for():
            pairs = zip(self._tables, self._steps, strict=False)
            any(reader.warn_if_other_step(table.name, step, pairs) for table, step in pairs)
        else:
            warnings.warn(self._message(), RuntimeWarning, stacklevel=stacklevel)
            reader.doubts["layers"] = self.check

    def check_now(self, source: ParameterProvider) -> None:
        """Does both at once, for a model that nothing will load or train."""
        self.check()
        self.watch(RowReader(source), stacklevel=4)

    def check(self) -> None:
        """Raises if the layers are plainly as they were built, and no optimizer has them."""
        if self._accounted_for() or not self._look_new or self._fingerprint() != self._sums:
            return
        own = set(self._dense.values())
        optimizers = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
        groups = (group for one in optimizers for group in getattr(one, "param_groups", ()))
        if not any(parameter in own for group in groups for parameter in group["params"]):
            raise InvalidError(self._message())

    def _accounted_for(self) -> bool:
        unknown = self._tables and all(table._layers_step is None for table in self._tables)
        return not (self._dense and unknown)

    def _fingerprint(self) -> list[str]:
        return [repr(float(parameter.detach().sum())) for parameter in self._dense.values()]

    def _message(self) -> str:
        return (
            f"{next(iter(self._dense))!r} is not stored with the rows, as after dense=False, so it"
            " would keep its random first value. Save with ps.torch.save, and bind to that"
            " checkpoint or use ps.torch.load; or load the trained model's state_dict before bind."
            " To keep the layers as they are, give bind strict=False"
        )
