"""The interface through which the trainer runs a user's own module. docs/trainer.md shows it."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import ps
from ps.errors import Error, InvalidError
from ps.optim.initializers import Normal
from ps.torch import EmbeddingBag
from ps.train.data import Schema
from ps.train.inputs import Inputs
from ps.train.model_config import EMBEDDING, ModelConfig


class ColumnEmbedding(nn.Module):
    """One table for all categorical columns. It gives a vector for each (row, column)."""

    def __init__(self, table: EmbeddingBag) -> None:
        super().__init__()
        self.table = table

    def forward(self, inputs: Inputs) -> Tensor:
        cells: Tensor = self.table(*inputs.cells)
        return cells.view(-1, len(inputs), self.table.dim).transpose(0, 1).contiguous()


class Setup:
    """The one argument of a user's module: the names of the columns, and ways to make tables."""

    def __init__(self, model_config: ModelConfig, schema: Schema, pool: str) -> None:
        self.categorical, self.numeric = schema.categorical, schema.numeric
        self.labels, self.dim = schema.labels, model_config.dim
        self._model_config, self._pool = model_config, pool
        self._mode = "sum" if schema.weighted else "mean"
        self._has_made_table = False

    def table(self, name: str, dim: int | None = None, *, std: float = 0.01) -> EmbeddingBag:
        """Returns a table with the command's options, to be called with `*inputs[column]`."""
        self._has_made_table = True
        return EmbeddingBag(
            name,
            self.dim if dim is None else dim,
            init=Normal(std=std),
            mode=self._mode,
            pool=self._pool,
            **self._model_config.table_options,
        )

    def embedding(
        self, name: str = EMBEDDING, dim: int | None = None, *, std: float = 0.01
    ) -> ColumnEmbedding:
        """Returns such a table for all columns at once, to be called with `inputs`."""
        return ColumnEmbedding(self.table(name, dim, std=std))


class CustomModel:
    """Calls a user's module, and checks what it returns."""

    def __init__(self, module: nn.Module, schema: Schema) -> None:
        self._module, self._labels = module, schema.labels
        self._embeddings = [one for one in module.modules() if isinstance(one, ColumnEmbedding)]
        self._norms = [one for one in module.modules() if isinstance(one, _BatchNorm)]

    def __call__(self, inputs: Inputs) -> Tensor:
        name = f"{type(self._module).__name__}.forward"
        rows, heads = len(inputs), len(self._labels)
        # An epoch's last batch may be one row, which has no statistics of its own.
        resting = [norm for norm in self._norms if norm.training] if rows == 1 else []
        for norm in resting:
            norm.eval()
        with _users_code(f"{name} failed"):
            odds = self._module(inputs)
        for norm in resting:
            norm.train()
        allowed: list[tuple[int, ...]] = [(rows,), (rows, 1)] if heads == 1 else [(rows, heads)]
        if rows == 1:  # Then a plain `squeeze()` takes that axis too.
            allowed.append(allowed[0][1:])
        if not isinstance(odds, Tensor):
            found = f"a {type(odds).__name__}"
        elif tuple(odds.shape) not in allowed or not odds.is_floating_point():
            found = f"{odds.dtype} of shape {tuple(odds.shape)}"
        else:
            return odds.reshape(allowed[0])
        raise InvalidError(
            f"{name} returned {found} for {rows} rows: it must return the log odds of "
            f"{', '.join(self._labels)} as a float tensor of shape {allowed[0]}"
        )

    def prefetch(self, inputs: Inputs, *, with_step: bool) -> None:
        for embedding in self._embeddings:
            embedding.table.prefetch(*inputs.cells, with_step=with_step)


def build_custom(setup: Setup) -> nn.Module:
    """Imports the class that --model names, from the current folder too, and makes one."""
    model_config, name = setup._model_config, setup._model_config.model
    if (folder := os.getcwd()) not in sys.path:
        sys.path.append(folder)
    with _users_code(f"cannot import --model {name}"):
        kind = pkgutil.resolve_name(name)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InvalidError(f"--model {name} is not a subclass of torch.nn.Module")
    torch.manual_seed(model_config.seed)
    with _users_code(f"{kind.__name__}(setup) failed"):
        module = kind(setup)
    changed = (model_config.table_options | {"seed": 0}) != ModelConfig().table_options
    if (changed or setup._pool != "worker") and not setup._has_made_table:
        raise InvalidError(
            f"{kind.__name__} makes its tables itself, so the flags for tables would do nothing: "
            "leave them out, or use setup.table or setup.embedding"
        )
    return module


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Reports a failure in the user's code with its cause, and with the line of that code."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{what}: {error}") from None
    except Exception as error:
        ours = tuple(os.path.dirname(one.__file__ or "") + os.sep for one in (ps, torch, pkgutil))
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith((*ours, "<"))]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise InvalidError(f"{what}: {type(error).__name__}: {error}{place}") from None
