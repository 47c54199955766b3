"""The options that define a model and its updates. A run cannot be resumed with others."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from ps.errors import ConflictError, InvalidError
from ps.optim import Adagrad, Adam, AdamW, DecayAdagrad, Ftrl, Lars, Optimizer, Sgd, Storm
from ps.protocol.spec import Spec
from ps.slices import as_choice
from ps.train.data import Schema

MODELS = ("deepfm", "dcn", "dlrm", "lr")
# These name the two tables, each of which is shared by all columns.
LINEAR, EMBEDDING = "linear", "embedding"
_NAME_THE_CLASS = "the model is a user's class, which is imported only if you name it: add --model"

# Each optimizer comes with its default learning rate.
_OPTIMIZERS: dict[str, tuple[Callable[..., Optimizer], float]] = {
    "adagrad": (Adagrad, 0.05),
    "rowwise-adagrad": (Adagrad, 0.05),
    "ftrl": (Ftrl, 0.05),
    "adam": (Adam, 0.001),
    "adamw": (AdamW, 0.001),
    "sgd": (Sgd, 0.5),
    "storm": (Storm, 0.1),
    "decay-adagrad": (DecayAdagrad, 0.05),
}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model, its tables' options and its optimizer.

    The fields are flags of `shardwell train`, and keys under "recipe" in model.json.
    """

    model: str = "deepfm"
    dim: int = 16
    optimizer: str = ""  # The default is Ftrl for the model "lr", and Adagrad for the others.
    lr: float | None = None
    l1: float = 0.0
    l2: float = 0.0
    seed: int = 0
    dtype: str = "float32"
    min_count: int = 1
    max_age: int | None = None
    max_rows: int | None = None
    evict: str = "lru"
    table_seed: int | None = None  # It is no flag. After --init-from, the tables keep their seed.

    def __post_init__(self) -> None:
        model = self.model if self.is_custom else self.model.lower()
        if model not in MODELS and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", model):
            raise InvalidError(
                f"--model must be one of {', '.join(MODELS)}, or package.module:Class, not "
                f"{self.model!r}"
            )
        name = self.optimizer.lower() or ("ftrl" if model == "lr" else "adagrad")
        as_choice(name, "--optimizer", tuple(_OPTIMIZERS))
        lr = _OPTIMIZERS[name][1] if self.lr is None else self.lr
        if not 0 < lr < math.inf:
            raise InvalidError(f"--lr must be a positive number, not {lr}")
        if (self.l1 or self.l2) and name != "ftrl":
            raise InvalidError("--l1 and --l2 belong to Ftrl: add --optimizer ftrl")
        for option, value in (("model", model), ("optimizer", name), ("lr", lr)):
            object.__setattr__(self, option, value)
        # This refuses what the servers would refuse, before any process is started.
        optimizer = self.make_optimizer(EMBEDDING)
        Spec(
            name=EMBEDDING,
            is_table=True,
            shape=(self.dim,),
            optimizer=optimizer,
            **self.table_options,
        )

    @property
    def is_custom(self) -> bool:
        """Whether the model is a class of the user's."""
        return ":" in self.model

    @property
    def tables(self) -> tuple[str, ...]:
        """Those of a built-in model."""
        return {"lr": (LINEAR,), "deepfm": (LINEAR, EMBEDDING)}.get(self.model, (EMBEDDING,))

    @property
    def table_options(self) -> dict[str, Any]:
        names = ("dtype", "min_count", "max_age", "max_rows", "evict")
        seed = self.seed if self.table_seed is None else self.table_seed
        return {"seed": seed} | {name: getattr(self, name) for name in names}

    @property
    def initial_std(self) -> float:
        """The standard deviation of new embeddings.

        DLRM's is larger, because it sees only their products, which must not start near zero.
        """
        return 0.1 if self.model == "dlrm" else 0.01

    def make_optimizer(self, table: str | None = None) -> Optimizer:
        """Returns the optimizer for that table, or with None for the dense layers.

        Few rows of a batch name any one id, so its share of the mean loss's gradient is tiny.
        Optimizers that do not scale each weight's step need a far higher rate for the tables.
        """
        assert self.lr is not None
        scale, options = 1.0, dict[str, Any]()
        if self.optimizer == "ftrl":
            # Plain Ftrl would discard an earlier model's weights, or those that a user has chosen.
            keeps = self.table_seed is not None or self.is_custom
            options = {"l1": self.l1, "l2": self.l2, "warm_start": keeps}
        elif self.optimizer == "rowwise-adagrad":
            options = {"rowwise": table is not None}
        elif self.optimizer == "storm" and table is not None:
            scale = 100.0
            # STORM multiplies its momentum by the square of the rate.
            options = {"momentum": Storm().momentum / scale**2}
        elif self.optimizer == "sgd" and table is None:
            scale = 0.2
        elif self.optimizer == "sgd" and table == EMBEDDING:
            # One rate that is high enough for rare ids makes the frequent ones diverge.
            options = {"lars": Lars(trust=0.2, lr_max=100)}
        if self.model == "dlrm" and self.optimizer in ("adagrad", "rowwise-adagrad"):
            # Adagrad's first steps move every weight by the whole rate, which can switch off the
            # MLP's units for good, and lets the noise of rare ids drown the products that matter.
            scale = 0.2 if table is None else 4.0
            options |= {} if table is None else {"epsilon": 1e-4}
        return _OPTIMIZERS[self.optimizer][0](self.lr * scale, **options)

    def check_columns(self, schema: Schema) -> None:
        if not schema.categorical:
            raise InvalidError(
                "no categorical column is left to learn from: name fewer in --numeric or --ignore"
            )
        if self.model == "dlrm" and len(schema.categorical) == 1 and not schema.numeric:
            raise InvalidError(
                "DLRM learns from pairs of columns, and there is only one: use --model deepfm"
            )

    def named(self, model: str | None) -> "ModelConfig":
        """Returns the configuration to score with. A saved class's name is never trusted."""
        if model is None and self.is_custom:
            raise InvalidError(f"{_NAME_THE_CLASS} {self.model}")
        new = replace(self, model=model or self.model)
        if new.model != self.model and not (self.is_custom and new.is_custom):
            raise ConflictError(f"the saved model is {self.model}, not {new.model}: change --model")
        return new

    def continued(self, given: dict[str, Any]) -> "ModelConfig":
        """Returns the configuration of a run that starts from this model, with these flags."""
        own = asdict(self.named(given.get("model"))) | {"table_seed": self.table_options["seed"]}
        if given.get("optimizer", self.optimizer).lower() != self.optimizer:
            own |= {"lr": None, "l1": 0.0, "l2": 0.0}
        new = ModelConfig(**own | given)
        for option in ("dim", "dtype"):
            if getattr(new, option) != own[option]:
                raise ConflictError(
                    f"the model of --init-from has {flag(option)} {own[option]}, and its rows fit "
                    "no other: leave that flag out, or train a new model"
                )
        return new

    def differences(self, other: "ModelConfig") -> list[str]:
        """Returns this configuration's flags, with their values, wherever `other` differs."""
        theirs = asdict(other)
        return [
            f"{flag(option)} {'unset' if value is None else value}"
            for option, value in asdict(self).items()
            if value != theirs[option] and option != "table_seed"
        ]
