"""Moves rows between main memory and a model's device. To and from a GPU, the memory is pinned."""

import torch
from torch import Tensor

from ps.arrays import Floats, aligned_floats

_CPU = torch.device("cpu")


def crosses_bus(device: torch.device) -> bool:
    """Says whether rows have to be copied to reach that device."""
    return device != _CPU


def empty_rows(count: int, width: int, device: torch.device) -> Floats:
    """Returns uninitialised main memory for rows that will go to `device`."""
    if not _pins(device):
        return aligned_floats(count, width)
    return _pinned(count, width).numpy()


def to_device(rows: Floats, device: torch.device) -> Tensor:
    """Returns the rows as a tensor on `device`. On the CPU, it shares the memory of `rows`."""
    tensor = torch.from_numpy(rows)
    # The copy blocks, because PyTorch cannot tell for how long a view through numpy is in use.
    return tensor.to(device) if crosses_bus(device) else tensor


def to_host(tensor: Tensor) -> Floats:
    """Returns float32 in main memory. It may have any strides, and share the tensor's memory."""
    if _pins(tensor.device):
        return _pinned(*tensor.shape).copy_(tensor.detach()).numpy()
    return (tensor if tensor.dtype == torch.float32 else tensor.float()).numpy(force=True)


def host_floats(tensor: Tensor) -> Floats:
    """Returns a contiguous float32 copy in main memory."""
    layout = torch.contiguous_format
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=layout).numpy()


def _pins(device: torch.device) -> bool:
    return device != _CPU and device.type == "cuda"


def _pinned(*shape: int) -> Tensor:
    """Allocates pinned memory. PyTorch reuses freed blocks, so only the first steps are slow."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
