"""Caffe2's optimizers: its argument names, its defaults and its numbers.

Each constructor returns one of Shardwell's own optimizers. Other keyword arguments are `iter_val`
and those of the `policy`. One that Caffe2 would ignore gives a warning; an unknown one is an error.
"""

import dataclasses
import difflib
import inspect
import numbers
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ps.errors import InvalidError
from ps.optim import Adagrad, Adam, DecayAdagrad, Ema, Ftrl, Optimizer, Sgd, Storm, schedules
from ps.optim.fields import BadValue, count
from ps.optim.policies import as_flag, is_policy_argument, take_schedule

if TYPE_CHECKING:
    from torch import nn

    from ps.client.client import Client
    from ps.torch import Optimizer as TorchOptimizer

__all__ = [
    "AdagradOptimizer",
    "AdamOptimizer",
    "DecayAdagradOptimizer",
    "FtrlOptimizer",
    "SgdOptimizer",
    "StormOptimizer",
    "build_adagrad",
    "build_adam",
    "build_ftrl",
    "build_sgd",
]

_Kind = TypeVar("_Kind", bound=Optimizer)

# This has Caffe2's name for each of our fields, where the two differ.
_NAMES = {
    "dedup": "sparse_dedup_aggregator",
    "rowwise": "rowWise",
    "l1": "lambda1",
    "l2": "lambda2",
    "bias_correction": "bias_correction_first",
}
# Shardwell lacks these features of Caffe2. Each comes with the value that switches it off.
_UNSUPPORTED = {
    "counter_halflife": -1,
    "enableRAdam": False,
    "max_gradient_norm": None,
    "pruning_options": None,
    "swa_options": None,
    "use_lr_adaption": False,
    "use_smart_decay": False,
    "weight_scale": None,
}
# These arguments of Caffe2 change no number here, so they give only a warning.
_IGNORED = (
    "ema_teacher_module_name",
    "lr_alpha",
    "normalized_lr_adaption",
    "output_effective_lr",
    "output_effective_lr_and_update",
    "use_dedicated_lr_iteration_counter",
)


def SgdOptimizer(
    base_learning_rate: float = 0.01,
    policy: str = "fixed",
    momentum: float = 0.0,
    nesterov: bool = True,
    sparse_dedup_aggregator: str | None = None,
    lars: float | None = None,
    **kwargs: Any,
) -> Sgd:
    """Returns Caffe2's SGD.

    Nesterov is on by default, the rate is folded into the momentum, and slices ignore `lars`.
    """
    fields: dict[str, Any] = {
        "lr": base_learning_rate,
        "momentum": momentum,
        "nesterov": as_flag(nesterov),
    }
    fields |= {"dedup": sparse_dedup_aggregator, "lars": lars, "fold_rate": True}
    return _make(Sgd, "base_learning_rate", fields | _take_schedule_fields(policy, kwargs), kwargs)


def AdagradOptimizer(
    alpha: float = 0.01,
    epsilon: float = 1e-4,
    decay: float = 1,
    weight_decay: float = 0.0,
    policy: str = "fixed",
    sparse_dedup_aggregator: str | None = None,
    rowWise: bool = False,
    engine: str | None = "",
    lars: float | None = None,
    *,
    ema_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Adagrad:
    """Returns Caffe2's Adagrad. A 1-D parameter gets no weight decay; slices ignore `lars`."""
    if _is_negative(weight_decay):
        _warn("AdagradOptimizer: a negative weight_decay counts as 0, as in Caffe2")
    fields: dict[str, Any] = {
        "lr": _or_zero(alpha),
        "epsilon": epsilon,
        "decay": decay,
        "decay_vectors": False,
    }
    fields |= {"weight_decay": _or_zero(weight_decay), "rowwise": as_flag(rowWise), "lars": lars}
    fields |= {"dedup": sparse_dedup_aggregator, "ema": _ema(ema_options, sparse=True)}
    return _make(Adagrad, "alpha", fields | _take_schedule_fields(policy, kwargs), kwargs, engine)


def FtrlOptimizer(
    alpha: float = 0.01,
    beta: float = 1e-4,
    lambda1: float = 0,
    lambda2: float = 0,
    sparse_dedup_aggregator: str | None = None,
    engine: str | None = "",
    **kwargs: Any,
) -> Ftrl:
    """Returns Caffe2's FTRL. It has no policy and no `iter_val`, so other arguments are errors."""
    if kwargs:
        takes = "alpha, beta, lambda1, lambda2, sparse_dedup_aggregator and engine"
        raise InvalidError(f"FtrlOptimizer has no argument {min(kwargs)!r}; it takes {takes}")
    fields: dict[str, Any] = {"lr": _or_zero(alpha), "beta": beta, "l1": lambda1, "l2": lambda2}
    return _make(Ftrl, "alpha", fields | {"dedup": sparse_dedup_aggregator}, {}, engine)


def AdamOptimizer(
    alpha: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    policy: str = "fixed",
    *,
    sparse_dedup_aggregator: str | None = None,
    rowWise: bool = False,
    engine: str | None = "",
    **kwargs: Any,
) -> Adam:
    """Returns Caffe2's Adam.

    Its bias correction counts the first step as step 2, and epsilon is added to the uncorrected
    root.
    """
    fields: dict[str, Any] = {
        "lr": _or_zero(alpha),
        "beta1": beta1,
        "beta2": beta2,
        "epsilon": epsilon,
    }
    fields |= {"dedup": sparse_dedup_aggregator, "rowwise": as_flag(rowWise)}
    fields |= {"bias_offset": 1, "correct_epsilon": False}
    return _make(Adam, "alpha", fields | _take_schedule_fields(policy, kwargs), kwargs, engine)


def StormOptimizer(
    lr: float = 0.1,
    momentum: float = 10.0,
    beta: float = 0.1,
    grad_sq_init: float = 0.01,
    policy: str = "fixed",
    sparse_dedup_aggregator: str | None = None,
    lars: float | None = None,
    **kwargs: Any,
) -> Storm:
    """Returns Caffe2's STORM. Slices ignore `lars`."""
    fields: dict[str, Any] = {"lr": _or_zero(lr), "momentum": momentum, "beta": beta, "lars": lars}
    fields |= {"grad_sq_init": grad_sq_init, "dedup": sparse_dedup_aggregator}
    return _make(Storm, "lr", fields | _take_schedule_fields(policy, kwargs), kwargs)


def DecayAdagradOptimizer(
    alpha: float = 0.01,
    beta1: float = 0.0,
    beta2: float = 0.999,
    epsilon: float = 0.1,
    weight_decay: float = 0.0,
    ema_options: Mapping[str, Any] | None = None,
    bias_correction_first: bool = True,
    policy: str = "fixed",
    engine: str | None = "",
    **kwargs: Any,
) -> DecayAdagrad:
    """Returns Caffe2's DecayAdagrad.

    `beta2` is never used. The duplicates in a slice are not merged, and slices keep no average.
    """
    if beta2 != 0.999:
        kwargs["beta2"] = beta2
    fields: dict[str, Any] = {
        "lr": _or_zero(alpha),
        "beta1": beta1,
        "epsilon": epsilon,
        "dedup": None,
    }
    fields |= {"weight_decay": weight_decay, "ema": _ema(ema_options, sparse=False)}
    fields |= {"bias_correction": as_flag(bias_correction_first), "bias_offset": 1}
    return _make(
        DecayAdagrad, "alpha", fields | _take_schedule_fields(policy, kwargs), kwargs, engine
    )


def build_sgd(
    client: "Client", model: "nn.Module", base_learning_rate: float, **kwargs: Any
) -> "TorchOptimizer":
    """Puts `model` on the servers under a `SgdOptimizer`."""
    return _bind(client, model, SgdOptimizer(base_learning_rate, **_without_lr_injection(kwargs)))


def build_adagrad(
    client: "Client",
    model: "nn.Module",
    base_learning_rate: float,
    parameters: Iterable[Any] | None = None,
    **kwargs: Any,
) -> "TorchOptimizer":
    """Puts `model`, or only those `parameters`, on the servers under an `AdagradOptimizer`."""
    optimizer = AdagradOptimizer(base_learning_rate, **_without_lr_injection(kwargs))
    return _bind(client, model, optimizer, parameters)


def build_ftrl(
    client: "Client", model: "nn.Module", engine: str | None = "SIMD", **kwargs: Any
) -> "TorchOptimizer":
    """Puts `model` on the servers under an `FtrlOptimizer`."""
    return _bind(client, model, FtrlOptimizer(engine=engine, **kwargs))


def build_adam(
    client: "Client", model: "nn.Module", base_learning_rate: float, **kwargs: Any
) -> "TorchOptimizer":
    """Puts `model` on the servers under an `AdamOptimizer`."""
    return _bind(client, model, AdamOptimizer(base_learning_rate, **_without_lr_injection(kwargs)))


def _bind(
    client: "Client",
    model: "nn.Module",
    optimizer: Optimizer,
    parameters: Iterable[Any] | None = None,
) -> "TorchOptimizer":
    from ps.torch import Optimizer as TorchOptimizer

    return TorchOptimizer(client, model, optimizer, parameters=parameters)


def _without_lr_injection(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Drops `allow_lr_injection`, since `param_groups` can always change the rate."""
    return {name: value for name, value in kwargs.items() if name != "allow_lr_injection"}


def _is_negative(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value < 0


def _or_zero(value: Any) -> Any:
    return 0.0 if _is_negative(value) else value


def _take_schedule_fields(policy: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Takes the policy's arguments and `iter_val` out of `kwargs`, and returns our fields."""
    schedule, done = take_schedule(policy, kwargs), kwargs.pop("iter_val", 0)
    try:
        first_step = count(done) + 1
    except BadValue as expected:
        raise InvalidError(f"iter_val must be {expected}, not {done!r}") from None
    return {
        "schedule": None if schedule == schedules.Fixed() else schedule,
        "first_step": first_step,
    }


def _ema(options: Mapping[str, Any] | None, sparse: bool) -> Ema | None:
    """Translates Caffe2's `ema_options`."""
    names = {"alpha": "ema_alpha", "teacher": "ema_teacher_alpha"}
    names |= {"start": "ema_start", "end": "ema_end", "step": "ema_step"}
    if not isinstance(options, Mapping | None):
        raise InvalidError(f"ema_options must be a dict of {', '.join(names.values())}")
    rest = dict(options or {})
    given = {ours: rest.pop(theirs, None) for ours, theirs in names.items()}
    fields = {name: value for name, value in given.items() if value is not None}
    for name in rest:
        if name not in _IGNORED:
            raise InvalidError(f"ema_options has no key {name!r}, only {', '.join(names.values())}")
        _warn(f"ema_options: {name} has no effect")
    if fields.get("end") == -1:
        del fields["end"]
    if "alpha" not in fields and "teacher" not in fields:
        if fields:
            _warn("ema_options has no effect without ema_alpha or ema_teacher_alpha")
        return None
    try:
        return Ema(**fields, sparse=sparse)
    except InvalidError as error:
        raise _reworded(error, "ema_options", names) from None


def _make(
    kind: type[_Kind], rate: str, fields: dict[str, Any], rest: dict[str, Any], engine: Any = ""
) -> _Kind:
    """Builds `kind(**fields)`, and reports any problem under Caffe2's names.

    `rate` is Caffe2's name for `lr` in this optimizer, and `rest` has the arguments that nothing
    has taken.
    """
    title = f"{kind.__name__}Optimizer"
    if not isinstance(engine, str | None) or "FP16" in (engine or ""):
        raise InvalidError(f'{title}: engine must be "", "SIMD" or None, not {engine!r}')
    if engine not in ("", "SIMD", None):
        _warn(f"{title}: engine={engine!r} has no effect; the shard's device picks the kernels")
    for name, value in rest.items():
        if name in ("lr", "alpha", "base_learning_rate"):
            raise InvalidError(f"{title} has no argument {name!r}; its rate is called {rate}")
        _handle_unused_argument(title, name, value)
    if fields["dedup"] == "":
        fields["dedup"] = None
    try:
        optimizer = kind(**fields)
    except InvalidError as error:
        raise _reworded(error, title, {**_NAMES, "lr": rate}) from None
    if optimizer._lars is None:
        return optimizer
    dense_only: dict[str, Any] = {"lars": dataclasses.replace(optimizer._lars, sparse=False)}
    return dataclasses.replace(optimizer, **dense_only)


def _handle_unused_argument(title: str, name: str, value: Any) -> None:
    """Warns of or refuses an argument that neither the optimizer nor its policy took."""
    if name in _UNSUPPORTED:
        if value not in (_UNSUPPORTED[name], {}):
            raise InvalidError(f"{title}: Shardwell does not implement {name}; leave it out")
        return
    constructors = [globals()[each] for each in __all__ if each.endswith("Optimizer")]
    known = {each for made in constructors for each in inspect.signature(made).parameters}
    if name in known or name in _IGNORED or is_policy_argument(name):
        _warn(f"{title}: {name} has no effect with this optimizer and policy, as in Caffe2")
        return
    near = difflib.get_close_matches(name, known, 1)
    hint = f"did you mean {near[0]!r}?" if near else "Caffe2's argument names apply here"
    raise InvalidError(f"{title} has no argument {name!r}; {hint}")


def _reworded(error: InvalidError, title: str, names: Mapping[str, str]) -> InvalidError:
    """Returns the same error with Caffe2's names in place of ours."""
    problem = str(error).partition(": ")[2]
    return InvalidError(f"{title}: " + re.sub(r"\w+", lambda m: names.get(m[0], m[0]), problem))


def _warn(message: str) -> None:
    """Gives a warning that points at the first caller outside this file."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals is globals():
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
