"""The other ranks of DDP or FSDP, whose dense layers stay equal only if all ranks step alike."""

import sys
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ps.bags import unchecked_bags
from ps.torch.parts import Part, by_row


class Replicas:
    """Finds the process group in which a model's tables run, and has its ranks agree."""

    def __init__(self, handles: Sequence[Tensor], local_layers: bool) -> None:
        self._handles, self._local_layers = handles, local_layers
        self._ddp: weakref.ref[nn.Module] | None = None
        self._compared = False  # `mismatch` has had a group to look at.

    @property
    def under_ddp(self) -> bool:
        return self._ddp is not None

    @property
    def may_drift(self) -> bool:
        """Whether other ranks may have their own copies of the dense layers."""
        return self._local_layers and has_other_ranks()

    def note(self, ddp: nn.Module | None) -> None:
        """Takes the wrapper in whose forward pass a lookup runs, if any."""
        if ddp is not None:
            self._ddp = weakref.ref(ddp)

    def group(self, purpose: str = "") -> Any:
        """Returns the process group, or None if there is no other rank that is known to be in step.

        Given a `purpose`, it warns if there may be replicas that it cannot reach.
        """
        if not has_other_ranks():
            return None
        if ddp := self._ddp and self._ddp():
            return ddp.process_group
        for handle in filter(is_sharded, self._handles):
            mesh = handle.device_mesh  # type: ignore[attr-defined]
            return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
        if purpose and self.may_drift:
            warn_of_drift(purpose, "wrap the whole model in DDP, with its tables")
        return None

    def mismatch(self, mode: str, workers: int) -> str | None:
        """Says, only once, if the shards do not average over the ranks as DDP or FSDP does."""
        if self._compared or (group := self.group()) is None:
            return None
        self._compared, ranks = True, dist.get_world_size(group)
        if ranks == 1 or (mode == "sync" and workers % ranks == 0):
            return None
        return (
            f"the {ranks} ranks average their dense gradients, but the shards take a whole step for"
            f" each: to train as one model, connect with mode='sync' and workers={ranks}"
        )

    def any(self, flag: bool) -> bool:
        """Says whether any rank has the flag set."""
        if (group := self.group("a skipped step" if flag else "")) is None:
            return flag
        flags = torch.tensor([int(flag)], device=self._handles[0].device)
        dist.all_reduce(flags, group=group)
        return bool(flags)

    def mean(self, tables: Mapping[str, list[Part]]) -> dict[str, list[Part]]:
        """Returns each table's gradient averaged over the ranks, as a synchronous round will."""
        arrays: dict[str, Any] = {}
        for name, parts in tables.items():
            if parts:
                bags, values, _ = by_row(parts)
                arrays |= {f"ids {name}": bags.ids, f"rows {name}": values}
        ranks = [
            safetensors.numpy.load(one) for one in self._gather(safetensors.numpy.save(arrays))
        ]
        return {
            name: [
                Part(unchecked_bags(one[f"ids {name}"]), one[f"rows {name}"] / len(ranks))
                for one in ranks
                if f"ids {name}" in one
            ]
            for name in tables
        }

    def _gather(self, data: bytes) -> list[bytes]:
        """Returns every rank's bytes. The collective needs tensors of one size."""
        group, device = self.group(), self._handles[0].device
        sizes = list(torch.zeros(dist.get_world_size(group), 1, dtype=torch.int64, device=device))
        dist.all_gather(sizes, torch.tensor([len(data)], device=device), group)
        own = np.frombuffer(bytearray(data).ljust(max(map(int, sizes))), np.uint8)
        everyone = list(torch.empty(len(sizes), len(own), dtype=torch.uint8, device=device))
        dist.all_gather(everyone, torch.from_numpy(own).to(device), group)
        pairs = zip(everyone, sizes, strict=True)
        return [row[: int(size)].numpy(force=True).tobytes() for row, size in pairs]


def warn_of_drift(cause: str, remedy: str) -> None:
    warnings.warn(
        f"each worker has its own gradient of the tables, so {cause} makes replicas of the dense"
        f" layers drift apart: {remedy}",
        RuntimeWarning,
        stacklevel=2,
    )


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_sharded(tensor: object) -> bool:
    """Says whether it is a DTensor, without importing what is slow to load."""
    names = ("torch.distributed.tensor", "torch.distributed._tensor")
    return any(isinstance(tensor, getattr(sys.modules.get(n), "DTensor", ())) for n in names)
