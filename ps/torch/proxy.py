"""The tensor in a handle's `.grad`, through which PyTorch's tools reach a table's gradient."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from ps.torch.compiling import eager
from ps.torch.parts import Elementwise, Part
from ps.torch.replicas import is_sharded

# These are the operations that are passed on, by their names without underscores. A linear one can
# be applied to each part, while the others have to see a row's whole gradient.
_LINEAR = {
    **dict.fromkeys(("mul", "imul", "rmul", "multiply"), "mul"),
    **dict.fromkeys(("div", "idiv", "divide", "truediv", "itruediv", "true_divide"), "div"),
    **dict.fromkeys(("neg", "negative"), "neg"),
}
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clip", "nan_to_num")
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_IN_PLACE_OPERATORS = ("imul", "idiv", "itruediv")
_UNSCALE = "amp_foreach_non_finite_check_and_unscale"


class GradientOwner(Protocol):
    """What a proxy needs of the table. Each method is given that proxy's own parts."""

    def norm(self, parts: list[Part], order: float) -> float: ...

    def clamped(self, parts: list[Part], clamp: Elementwise) -> list[Part]: ...

    def replace(self, parts: list[Part], new: list[Part]) -> None: ...

    def averages_by_hand(self, factor: float) -> bool: ...

    def unscale(self, parts: list[Part], factor: float) -> bool: ...


class GradProxy(Tensor):
    """An empty tensor that stands for a table's gradient.

    Zeroing, scaling, clamping and norms apply to that gradient. To everything else, such as a stock
    optimizer, it is a plain tensor with no elements.
    """

    owner: GradientOwner
    parts: list[Part]

    @classmethod
    def of(cls, empty: Tensor, owner: GradientOwner, parts: list[Part]) -> "GradProxy":
        """Returns a view of `empty`, because DDP insists that a gradient stays in its bucket."""
        if is_sharded(empty):
            proxy: Any = torch.detach(empty)
            proxy.__class__ = _sharded_proxy(proxy.__class__)
        else:
            proxy = empty.as_subclass(cls)
        proxy.owner, proxy.parts = owner, parts
        return cast(GradProxy, proxy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.as_subclass(Tensor).clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})


@functools.cache
def _sharded_proxy(dtensor: type) -> type:
    """Returns the proxy that is a DTensor too, as all gradients under FSDP have to be."""
    return type("ShardedGradProxy", (GradProxy, dtensor), {})


@eager
def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__") and getattr(func, "__self__", 0) is torch._C.TensorBase.data:
        name = name.replace("et__", "et_data")
    operation = name.removeprefix("_foreach").strip("_")
    if operation in ("get_data", "detach") and args:
        return args[0]
    with torch._C.DisableTorchFunctionSubclass():
        if operation in _NORMS and args:
            return _norm(func, args, kwargs)
        result = func(*args, **kwargs)
        if operation == _UNSCALE:
            _unscale(*args, **kwargs)
        elif operation == "fill" and isinstance(args[0], GradProxy) and _number(args[-1]) == 0:
            args[0].owner.replace(args[0].parts, [])
        elif operation in ("set_data", "copy") and all(isinstance(a, GradProxy) for a in args[:2]):
            args[0].owner.replace(args[0].parts, args[1].parts[:])
        elif args and (operation in _LINEAR or operation in _CLAMPS or operation == "zero"):
            in_place = operation in _IN_PLACE_OPERATORS or name[-2:].count("_") == 1
            if not name.startswith("_foreach"):
                return _elementwise(operation, in_place, result, args, kwargs)
            results = [
                _elementwise(operation, in_place, own, _arguments_at(args, index), kwargs)
                for index, own in enumerate(args[0] if in_place else result)
            ]
            return result if in_place else tuple(results)
        return result


def _elementwise(
    operation: str, in_place: bool, result: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Repeats on the table's gradient what has just been done to its proxy."""
    if _LINEAR.get(operation) == "mul" and not in_place and not isinstance(args[0], GradProxy):
        args = args[::-1]
    proxy, *rest = args
    kwargs = dict(kwargs)
    target = proxy if in_place else kwargs.pop("out", None)
    operands = [*rest, *kwargs.values()]
    if not isinstance(proxy, GradProxy) or not isinstance(result, Tensor):
        return result
    if any(isinstance(value, Tensor) and value.numel() != 1 for value in operands):
        return result  # This is arithmetic with another empty tensor, as in a stock optimizer.
    rest, options = [_number(value) for value in rest], {k: _number(v) for k, v in kwargs.items()}

    def function(values: Tensor) -> Any:
        return getattr(values, _LINEAR.get(operation, operation))(*rest, **options)

    if operation == "zero":
        parts = []
    elif operation in _CLAMPS:
        parts = proxy.owner.clamped(proxy.parts, function)
    elif (factor := float(function(torch.ones(())))) == 1 or proxy.owner.averages_by_hand(factor):
        parts = proxy.parts[:]  # Clipping multiplies by 1 in most steps.
    else:
        parts = [part.mapped(function) for part in proxy.parts]
    if target is None:
        return GradProxy.of(result, proxy.owner, parts)
    if isinstance(target, GradProxy):
        target.owner.replace(target.parts, parts)
    return result


def _norm(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
    order = 2.0 if order in (None, "fro") else float(order)

    def norm_of(tensor: Tensor) -> Any:
        if not isinstance(tensor, GradProxy):
            return torch.linalg.vector_norm(tensor, order, dtype=kwargs.get("dtype"))
        value = tensor.owner.norm(tensor.parts, order)
        return tensor.new_full((), value, dtype=kwargs.get("dtype"))

    if isinstance(args[0], Tensor):
        norm = norm_of(args[0])
        return norm[None] if kwargs.get("keepdim") else norm
    return tuple(map(norm_of, args[0]))


def _unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    proxies = [grad for grad in grads if isinstance(grad, GradProxy)]
    finite = [proxy.owner.unscale(proxy.parts, float(inv_scale)) for proxy in proxies]
    if not all(finite):
        found_inf.fill_(1.0)


def _arguments_at(args: Any, index: int) -> list[Any]:
    """Returns what a `_foreach` function applies to one of its tensors."""
    return [value[index] if isinstance(value, list | tuple) else value for value in args]


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
