"""Shardwell: a parameter server for embedding-heavy recommender models.

    with ps.launch(shards=2) as cluster, ps.connect(cluster.address) as client:
        client.create_table("items", dim=64, optimizer=ps.Adagrad(lr=0.05))
        rows = client.pull("items", ids)
        client.push({"items": ps.GradientSlice(ids, gradients)})

The names in `__all__` are public, as are those of `ps.torch`, `ps.caffe2` and `ps.schedules`.
"""

import importlib
import logging
import sys
from typing import TYPE_CHECKING, Any

from ps.bags import BagGradient, Bags
from ps.errors import (
    AuthError,
    ConflictError,
    DeviceError,
    Error,
    FewReplicasWarning,
    InvalidError,
    LaunchError,
    LimitError,
    LostPushWarning,
    NonFiniteWarning,
    NotFoundError,
    StorageError,
    UnavailableError,
    WarmStartWarning,
)
from ps.optim import (
    Adagrad,
    Adam,
    AdamW,
    DecayAdagrad,
    Ema,
    Ftrl,
    Lars,
    Optimizer,
    Sgd,
    Storm,
    schedules,
)
from ps.optim.initializers import Constant, Normal, Uniform, Zeros
from ps.slices import GradientSlice
from ps.tls import Tls

if TYPE_CHECKING:
    from ps.client.client import Client
    from ps.cluster import Cluster, launch
    from ps.connection import connect
    from ps.serving.server import ModelServer, serve
    from ps.storage.checkpoint.saved import SavedModel, load

__all__ = [
    "Adagrad",
    "Adam",
    "AdamW",
    "AuthError",
    "BagGradient",
    "Bags",
    "Client",
    "Cluster",
    "ConflictError",
    "Constant",
    "DecayAdagrad",
    "DeviceError",
    "Ema",
    "Error",
    "FewReplicasWarning",
    "Ftrl",
    "GradientSlice",
    "InvalidError",
    "Lars",
    "LaunchError",
    "LimitError",
    "LostPushWarning",
    "ModelServer",
    "NonFiniteWarning",
    "Normal",
    "NotFoundError",
    "Optimizer",
    "SavedModel",
    "Sgd",
    "StorageError",
    "Storm",
    "Tls",
    "UnavailableError",
    "Uniform",
    "WarmStartWarning",
    "Zeros",
    "connect",
    "launch",
    "load",
    "schedules",
    "serve",
]

# These are loaded on first use, so that `import ps` does not load numba, gRPC or PyTorch.
_LAZY = {
    "Client": "ps.client.client",
    "Cluster": "ps.cluster",
    "ModelServer": "ps.serving.server",
    "SavedModel": "ps.storage.checkpoint.saved",
    "connect": "ps.connection",
    "launch": "ps.cluster",
    "load": "ps.storage.checkpoint.saved",
    "serve": "ps.serving.server",
}

sys.modules["ps.schedules"] = schedules  # This makes `from ps.schedules import ...` work too.
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in ("caffe2", "torch"):
        return importlib.import_module(f"ps.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'ps' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "caffe2", "torch"]
