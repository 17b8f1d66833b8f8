"""Checks of arguments and inputs, whose errors name the layer."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

PICK_FROM_TUPLE = "After a recurrent layer, put rf.outputs or rf.last_state."
_HALVES = (torch.float16, torch.bfloat16)


def integer(layer: str, name: str, value: Any, least: int = 1) -> int:
    """`value` as an int of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{layer} expected an int for {name}, got {value!r}.")
    if value < least:
        raise ValueError(f"{layer} expected {name} to be at least {least}, got {value}.")
    return operator.index(value)


def check_callable(layer: str, name: str, value: Any) -> None:
    if isinstance(value, type) and issubclass(value, nn.Module):
        raise TypeError(
            f"{layer} got the class {value.__name__} for {name}. "
            f"Pass an instance: {value.__name__}(...)."
        )
    if callable(value):
        return
    remedy = ""
    if name == "activation":
        remedy = " Pass one such as torch.relu, and options such as stride and bias by keyword."
    elif isinstance(value, Iterable) and not isinstance(value, str | Tensor):
        remedy = " Unpack it with * or **."
    raise TypeError(
        f"{layer} expected a module or a function for {name}, got {type(value).__name__}.{remedy}"
    )


def can_inspect(layer: nn.Module, x: Any) -> bool:
    """Whether `x` has a shape to check, which it lacks under tracing. Refuses non-tensors."""
    if isinstance(x, Tensor):
        return not (torch.jit.is_tracing() or x.is_nested)
    if isinstance(x, torch.fx.Proxy):
        return False
    remedy = PICK_FROM_TUPLE if isinstance(x, tuple) else "Convert it with torch.as_tensor."
    raise TypeError(f"{signature(layer)} expected a tensor, got {type(x).__name__}. {remedy}")


def check_placement(
    layer: nn.Module, x: Tensor, weight: Tensor, takes_halves: bool = False
) -> None:
    """Refuses an input on another device than `weight`, or of a dtype that cannot meet it.

    `takes_halves` says that the layer accepts half-precision inputs even outside autocast.
    """
    if x.device != weight.device:
        raise ValueError(
            f"{signature(layer)} is on {weight.device}, but its input is on {x.device}. "
            "rf.gpu, rf.cpu and rf.to return a moved copy: use it, for the model and the data."
        )
    if x.dtype == weight.dtype or (takes_halves and x.dtype in _HALVES):
        return
    if not (_autocasts(x) and _autocasts(weight)):
        other_way = ", or the model with rf.f64 and the like" if x.is_floating_point() else ""
        raise TypeError(
            f"{signature(layer)} holds {weight.dtype}, but its input is {x.dtype}. "
            f"Convert the input with x.to({weight.dtype}){other_way}."
        )


def shape_error(layer: nn.Module, expected: str, x: Tensor, remedy: str = "") -> ValueError:
    message = f"{signature(layer)} expected {expected}, got shape {tuple(x.shape)}. {remedy}"
    return ValueError(message.rstrip())


def explain_failure(check: Callable[..., None], *arguments: Any) -> None:
    """Raises what `check` finds in place of the error that PyTorch has just raised."""
    try:
        check(*arguments)
    except (TypeError, ValueError) as error:
        raise error from None


def signature(layer: nn.Module) -> str:
    return f"{type(layer).__name__}({layer.extra_repr()})"


def _autocasts(x: Tensor) -> bool:
    return (
        x.dtype in (*_HALVES, torch.float32)
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )
