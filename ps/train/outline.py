"""Finds out what a model is made of, and whether it runs, before there is a cluster."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ps.errors import InvalidError
from ps.storage.checkpoint.attachment import read_attachment
from ps.storage.checkpoint.manifest import Checkpoint
from ps.torch.binding import attach
from ps.torch.encoding import decode, encode
from ps.torch.local import LocalState, entries_of, load_entries
from ps.torch.structure import dense_of, tables_of
from ps.train.data import Batch
from ps.train.models import Model

Shapes = dict[str, tuple[int, ...]]

# No likely number of labels or dimensions is the same, so a transposed output shows.
TRIAL_ROWS = 37


@dataclass(frozen=True)
class Outline:
    """The shapes of a module's parts, by their names."""

    tables: Shapes
    dense: Shapes
    buffers: Shapes

    @classmethod
    def of(cls, module: nn.Module) -> "Outline":
        return cls(
            {table.name: (table.dim,) for table in tables_of(module)},
            {name: tuple(value.shape) for name, value in dense_of(module).items()},
            {k: tuple(v.shape) for k, v in _buffers(module).items() if isinstance(v, Tensor)},
        )

    @property
    def shapes(self) -> Shapes:
        return self.tables | self.dense | self.buffers


class _ZeroRows:
    """Stands in for a cluster."""

    def parameters(self) -> Mapping[str, Any]:
        return {}

    def pull_many(self, wanted: Any, /, *, source: Any = None) -> Mapping[str, Any]:
        for features in wanted.values():
            for feature in features:
                feature.out[:] = 0
        return {name: features[0].out for name, features in wanted.items()}


def try_out(model: Model, batch: Batch) -> None:
    """Scores the batch, which raises if the module fails or returns the wrong shape."""
    tables = tables_of(model.module)
    if not any(parameter.requires_grad for parameter in model.module.parameters()):
        raise InvalidError(f"{type(model.module).__name__} has no parameter or table to train")
    attach(_ZeroRows(), tables, [])
    model.module.eval()
    model.score(batch)


def encode_buffers(module: nn.Module) -> bytes:
    """Returns the state that the shards do not hold, such as a batch norm's statistics."""
    return encode(_buffers(module))


def buffers_in(checkpoint: Path, keys: Container[str] | None = None) -> bytes:
    """Returns the same from a checkpoint, or only the entries with these keys."""
    saved = local_entries(checkpoint)
    return encode({key: value for key, value in saved.items() if keys is None or key in keys})


def local_entries(checkpoint: Path) -> dict[str, Any]:
    saved = _local_state(checkpoint)
    return saved.model if saved else {}


def check_same_parts(module: nn.Module, checkpoint: Path) -> None:
    """Raises unless a user's module has all the parts of the one that was saved, and no others."""
    if saved := _local_state(checkpoint):
        saved.check(module, whole=True)
        saved.check_shapes(module)


def _local_state(checkpoint: Path) -> LocalState | None:
    attachment = read_attachment(Checkpoint.open(str(checkpoint)))
    return LocalState.from_bytes(attachment, checkpoint) if attachment else None


def load_buffers(module: nn.Module, data: bytes) -> None:
    if data and (values := decode(data, "the model's buffers")):
        load_entries(module, values)


def _buffers(module: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in entries_of(module).items() if not isinstance(v, nn.Parameter)}
