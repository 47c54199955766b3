"""PyTorch modules whose rows live on the servers, and the optimizer that trains them."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "ps.torch needs PyTorch: pip install 'shardwell[torch]'", name="torch"
    ) from None

from ps.torch.binding import bind
from ps.torch.clip import clip_grad_norm_
from ps.torch.modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from ps.torch.optimizer import Optimizer

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Optimizer",
    "bind",
    "clip_grad_norm_",
]
