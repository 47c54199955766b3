"""The part of a model that the shards do not hold: its buffers and its local dense layers."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from ps.errors import ConflictError, InvalidError
from ps.storage.fs.failures import parsing
from ps.torch.encoding import decode, encode
from ps.torch.replicas import is_sharded
from ps.torch.structure import plain_key, tables_of
from ps.torch.table import WITH_ROWS


class LocalState(NamedTuple):
    """What `ps.torch.save` attaches to a checkpoint."""

    tables: dict[str, int]  # The width of each table.
    model: dict[str, Any]  # The local entries of the `state_dict`, by their plain keys.
    served: dict[str, str]  # For each of its other keys, the parameter's name on the shards.
    shapes: dict[str, tuple[int, ...]]  # The shapes under those other keys.
    optimizers: list[tuple[str, Any]]  # The class's name and the state of each.
    extra: Any

    def to_bytes(self) -> bytes:
        return encode(self._asdict())

    @classmethod
    def from_bytes(cls, data: bytes, path: object) -> Self:
        origin = f"the attachment of {path}"
        with parsing(origin):
            return cls(**decode(data, origin))

    def check(self, model: nn.Module, *, whole: bool) -> None:
        """Raises unless it has all of the model's tables and entries and, if `whole`, no others."""
        own = {*entries_of(model), *(table.name for table in tables_of(model))}
        saved = {*self.tables, *self.model, *self.served}
        lacking, spare = sorted(own - saved), sorted(saved - own)
        if lacking or (whole and spare):
            has, lacks = ("model", "checkpoint") if lacking else ("checkpoint", "model")
            raise ConflictError(
                f"the {has} has {(lacking or spare)[0]!r} and the {lacks} does not: build the model"
                " that was saved, under the same attribute names"
            )

    def check_shapes(self, model: nn.Module) -> None:
        """Raises unless what it has of the model can be copied into that."""
        shapes = {key: v.shape for key, v in self.model.items() if isinstance(v, Tensor)}
        saved = {name: (width,) for name, width in self.tables.items()} | shapes | self.shapes
        own: dict[str, Any] = {table.name: (table.dim,) for table in tables_of(model)}
        for key, value in entries_of(model).items():
            if isinstance(value, Tensor) and key in saved and not is_lazy(value):
                if value.is_meta:
                    raise InvalidError(f"{key!r} is on the meta device: call model.to_empty first")
                own[key] = value.shape
        for key in sorted(own.keys() & saved.keys()):
            if tuple(own[key]) != tuple(saved[key]):
                raise ConflictError(
                    f"{key!r} has shape {tuple(own[key])} in the model and {tuple(saved[key])} in"
                    " the checkpoint: build the model that was saved"
                )


def entries_of(model: nn.Module) -> dict[str, Any]:
    """Returns the model's own tensors and extra states by plain key, without the handles."""
    handles = {id(table.handle) for table in tables_of(model)}
    state = model.state_dict(keep_vars=True).items()
    return {plain_key(model, key): value for key, value in state if id(value) not in handles}


def is_lazy(value: object) -> bool:
    return isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer)


def load_entries(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Copies values into the model by their plain keys, and passes over those that it lacks."""
    own = model.state_dict(keep_vars=True)
    state: Any = OrderedDict()
    # Modules read their versions from the metadata, and tables whether to check their step.
    metadata = getattr(own, "_metadata", {})
    state._metadata = {prefix: {**one, WITH_ROWS: True} for prefix, one in metadata.items()}
    for key, current in own.items():
        if (plain := plain_key(model, key)) in values:
            state[key] = sharded_like(current, values[plain])
    model.load_state_dict(state, strict=False)


def sharded_like(example: Any, value: Any) -> Any:
    """Returns this rank's share of a whole tensor, if FSDP has sharded one of its shape."""
    fits = is_sharded(example) and isinstance(value, Tensor) and value.shape == example.shape
    if not fits or is_sharded(value):
        return value
    from torch.distributed.tensor import DTensor, Replicate

    mesh = example.device_mesh
    whole = DTensor.from_local(value.to(example.device), mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(mesh, example.placements)
