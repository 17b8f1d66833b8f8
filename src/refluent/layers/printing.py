"""Prints containers as their constructors, with parameter counts."""

from collections.abc import Iterable
from typing import Any

from torch import nn

Line = tuple[str, str]
"""A line of code and its comment."""


class PrintsAsConstructor(nn.Module):
    """A module that prints one constructor argument a line."""

    def constructor_arguments(self) -> list[tuple[str | None, Any]]:
        """Each argument with its keyword, or with None if it is positional."""
        raise NotImplementedError

    def __repr__(self) -> str:
        lines = _lines(self)
        lines[-1] = (lines[-1][0], _parameter_count(self, "Total: "))
        width = max((len(code) for code, comment in lines if comment), default=0)
        return "\n".join(f"{code:{width}}  # {note}" if note else code for code, note in lines)


def spelling(layer: Any) -> str:
    """A function's name, or a module's `repr`."""
    return repr(layer) if isinstance(layer, nn.Module) else getattr(layer, "__name__", repr(layer))


def _lines(layer: Any) -> list[Line]:
    if not isinstance(layer, PrintsAsConstructor):
        *others, last = spelling(layer).split("\n")
        comment = _parameter_count(layer) if isinstance(layer, nn.Module) else ""
        return [*((code, "") for code in others), (last, comment)]
    body: list[Line] = []
    for keyword, argument in layer.constructor_arguments():
        lines = _lines(argument)
        if keyword:
            lines[0] = (f"{keyword}={lines[0][0]}", lines[0][1])
        lines[-1] = (f"{lines[-1][0]},", lines[-1][1])
        body += [(f"  {code}", comment) for code, comment in lines]
    name = type(layer).__name__
    return [(f"{name}(", ""), *body, (")", "")] if body else [(f"{name}()", "")]


def _parameter_count(module: nn.Module, prefix: str = "") -> str:
    total = _elements(module.parameters())
    frozen = _elements(p for p in module.parameters() if not p.requires_grad)
    if not total:
        return ""
    noun = "parameter" if total == 1 else "parameters"
    return f"{prefix}{total:,} {noun}" + (f", {frozen:,} frozen" if frozen else "")


def _elements(parameters: Iterable[nn.Parameter]) -> int:
    return sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
