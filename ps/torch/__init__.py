"""PyTorch modules whose rows live on the servers, and the optimizer that trains them."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "ps.torch needs PyTorch: pip install 'shardwell[torch]'", name="torch"
    ) from None

from ps.torch import accelerate as accelerate
from ps.torch import lightning as lightning
from ps.torch.binding import bind
from ps.torch.clip import clip_grad_norm_, clip_grad_value_
from ps.torch.converting import convert
from ps.torch.materializing import materialize
from ps.torch.modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from ps.torch.optimizer import Optimizer
from ps.torch.saving import load, save

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Optimizer",
    "bind",
    "clip_grad_norm_",
    "clip_grad_value_",
    "convert",
    "load",
    "materialize",
    "save",
]
