"""The tables of what kernels can use, and the objects that name their entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from refluent.compiler.errors import RefluentError
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.function import DeviceFunction
from refluent.compiler.frontend.items import Item

F = TypeVar("F", bound=Callable[..., Any])

# A function is a `Routine`, or takes the emitter and its arguments as items. It gives an item,
# None, or a `Call` to be made in its place.
FUNCTIONS: dict[str, Any] = {}
VALUES: dict[str, Callable[[Emitter], Item]] = {}

_ELEMENTWISE = frozenset(
    {"numpy.where", "numpy.clip", "numpy.round", "numpy.around", "numpy.angle"}
)


class Routine(DeviceFunction):
    """A part of the language that is written in the language."""


def intrinsic(*names: str) -> Callable[[F], F]:
    def register(write: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, write))
        return write

    return register


def routine(*names: str) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Routine:
        FUNCTIONS.update(dict.fromkeys(names, result := Routine(function)))
        return result

    return register


def _members(path: str) -> list[str]:
    inner = [x.removeprefix(f"{path}.") for x in (*FUNCTIONS, *VALUES) if x.startswith(f"{path}.")]
    return sorted({x.partition(".")[0] for x in inner})


def is_elementwise(name: str) -> bool:
    """Whether NumPy would apply this function to each element of arrays."""
    package, _, last = name.partition(".")
    is_ufunc = package == "numpy" and isinstance(getattr(np, last, None), np.ufunc)
    return (is_ufunc and last != "matmul") or name in (
        *_ELEMENTWISE,
        "numpy.expit",
        "method.conjugate",
        "method.conj",
    )


def is_intrinsic(path: str) -> bool:
    return path in FUNCTIONS or path in VALUES or bool(_members(path))


class Intrinsic:
    """A name that has a meaning only inside a kernel, such as `simt.atomic.add`."""

    _made: ClassVar[dict[str, Intrinsic]] = {}
    path: str
    __name__: str

    def __new__(cls, path: str) -> Intrinsic:
        if path not in cls._made:
            self = cls._made[path] = super().__new__(cls)
            self.path = self.__name__ = path
            self.__doc__ = FUNCTIONS[path].__doc__ if path in FUNCTIONS else cls.__doc__
            vars(self).update({x: Intrinsic(f"{path}.{x}") for x in _members(path)})
        return cls._made[path]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.path} has no attribute {name!r}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise RefluentError(
            f"{self.path} can only be used inside a kernel.",
            remedy="Decorate the function with @simt.jit, and launch it with [blocks, threads].",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Intrinsic, (self.path,)

    def __repr__(self) -> str:
        return self.path


def substitute(name: str) -> str | None:
    """What to use in place of a function that is not in the language."""
    last = name.rpartition(".")[2]
    if last in ("rand", "random", "randn", "uniform", "normal"):
        return "Use simt.random.uniform(seed, index) or simt.random.normal(seed, index)."
    if last == "fp16":
        return "Use the ordinary operators, which compute float16 data in float32."
    options = (f"{package}.{last}" for package in ("builtins", "math", "numpy", "simt"))
    return next((f"Use {_spelt(x)}." for x in options if x in FUNCTIONS), None)


def _spelt(name: str) -> str:
    return name.replace("builtins.", "Python's own ")
