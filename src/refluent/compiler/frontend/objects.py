"""Telling the user's functions and classes from libraries', without importing PyTorch or Numba."""

from __future__ import annotations

import dataclasses
import sys
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from refluent.compiler.dtypes import DType
from refluent.compiler.errors import CompileError

MISSING: Any = object()

_DTYPES = {dtype.value: dtype for dtype in DType}
_LIBRARIES = frozenset({"numpy", "torch", "numba", "scipy", "cupy", *sys.stdlib_module_names})

# Special methods with no bearing on what an expression means.
_INERT = frozenset(
    "__new__ __init__ __repr__ __str__ __format__ __hash__ __reduce__ __reduce_ex__ __copy__ "  # noqa: SIM905
    "__deepcopy__ __getnewargs__ __getstate__ __setstate__ __init_subclass__ __class_getitem__ "
    "__dir__ __annotate_func__".split()
)


class ScalarType:
    """A dtype, as Numba spells one: `float32(x)` casts, and `float32[:]` goes in a signature."""

    def __init__(self, dtype: DType | None) -> None:
        self.element = dtype
        self.name = self.__name__ = dtype.value if dtype else "void"
        self.return_type = self  # What marks a signature, such as `void(float32[:])`.

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != 1 or isinstance(arguments[0], ScalarType):
            return self
        if self.element is DType.BF16:
            raise TypeError("NumPy has no bfloat16 scalars: cast inside the kernel instead.")
        return np.dtype(self.name).type(arguments[0])

    def __getitem__(self, axes: Any) -> ScalarType:
        return self

    def __repr__(self) -> str:
        return self.name


def package_of(obj: Any) -> str:
    """The top-level package that defines the type of `obj`."""
    return str(type(obj).__module__).partition(".")[0]


def as_dtype(obj: Any) -> DType | None:
    """The dtype that `obj` names in any library's spelling, if it is one of ours."""
    if isinstance(obj, DType):
        return obj
    if isinstance(obj, ScalarType):
        return obj.element
    if package_of(obj) == "torch" and type(obj).__name__ == "dtype":
        return _DTYPES.get(str(obj).removeprefix("torch."))
    if package_of(obj) == "numba" and ".types" in type(obj).__module__:
        return _DTYPES.get(str(obj).removeprefix("__nv_"))
    if isinstance(obj, str) and obj in _DTYPES:
        return _DTYPES[obj]
    is_scalar_class = isinstance(obj, type) and issubclass(obj, np.generic)
    is_type_code = isinstance(obj, str) and obj.isalnum()
    if is_scalar_class or is_type_code or isinstance(obj, np.dtype):
        with suppress(TypeError, ValueError, Warning):
            return _DTYPES.get(np.dtype(obj).name)
    return None


def is_complex_type(obj: Any) -> Any:
    """The type of the parts, if `obj` names a complex dtype in any library's spelling."""
    name = str(getattr(obj, "__name__", obj)).rpartition(".")[2]
    return {"complex": float, "complex64": DType.F32, "complex128": DType.F64}.get(name)


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def qualified_name(obj: Any) -> str:
    """`math.sin`, `numpy.sin` or `builtins.len`. What is in `numba.cuda` counts as `simt`."""
    if isinstance(obj, np.ufunc):
        return f"numpy.{obj.__name__}"
    if isinstance(obj, FunctionType) and hasattr(obj, "__wrapped__") and python_function(obj):
        return ""  # The user's wrapper has only borrowed the name.
    module, name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    is_tuples = getattr(obj, "__objclass__", None) is tuple or obj is tuple.__new__
    if is_tuples or (module == "collections" and str(name).endswith(("._make", "._replace"))):
        return f"tuple.{obj.__name__}"
    if not isinstance(module, str) or not isinstance(name, str):
        return ""
    if module.endswith(".libdevice"):
        return f"simt.libdevice.{name}"
    if module.startswith("numpy.linalg"):
        return f"numpy.linalg.{name}"
    package = "simt" if module.startswith("numba.cuda") else module.partition(".")[0].lstrip("_")
    return f"{package}.{name}"


def python_function(obj: Any) -> FunctionType | None:
    """The user's function behind `obj`, which may be under a decorator of Numba's."""
    if package_of(obj) == "numba":
        obj = getattr(obj, "py_func", None) or getattr(obj, "__wrapped__", None)
    if not isinstance(obj, FunctionType) or "__create_fn__" in obj.__code__.co_qualname:
        return None  # The second is a method that `dataclass` wrote.
    package = str(obj.__module__).partition(".")[0]
    file = obj.__code__.co_filename
    is_installed = file.startswith((sys.prefix, sys.base_prefix, "<frozen")) or "-packages" in file
    return None if package in _LIBRARIES and is_installed else obj


def class_attribute(cls: type, name: str, after: type | None = None) -> Any:
    """`name` as the first base of `cls` defines it, or the first `after` that one, or `MISSING`."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


def is_overridden(cls: type, name: str) -> bool:
    """Whether the `name` of `cls` comes from one of the user's classes."""
    base = next((base for base in cls.__mro__ if name in vars(base)), object)
    found = vars(base).get(name)
    if isinstance(found, FunctionType):  # Enums and dataclasses copy a library's into the class.
        return python_function(found) is not None
    return str(base.__module__).partition(".")[0] not in _LIBRARIES


def has_own_operators(cls: type) -> bool:
    """Whether `cls` changes the meaning of some operator, or of a builtin such as `len`."""
    return any(
        name.startswith("__")
        and callable(value)
        and name not in _INERT
        and is_overridden(cls, name)
        for base in cls.__mro__
        if str(base.__module__).partition(".")[0] not in ("builtins", "numpy", "enum", "refluent")
        for name, value in vars(base).items()
    )


def sequence_class(cls: type) -> type:
    """The class that a tuple or a list keeps inside a kernel: its own, if it has more to offer."""
    is_plain = str(cls.__module__).partition(".")[0] in _LIBRARIES and not hasattr(cls, "_fields")
    return (list if issubclass(cls, list) else tuple) if is_plain else cls


def contents(sequence: Any) -> tuple[Any, ...]:
    """What a tuple, a list or a range holds, whatever methods its class overrides."""
    cls = type(sequence)
    for name in getattr(sequence, "__dict__", ()):
        hidden = class_attribute(cls, name)
        if hidden is not MISSING and not isinstance(hidden, cached_property):
            raise CompileError(
                f"This {cls.__name__} has its own `{name}`, and a kernel sees only its elements.",
                remedy=f"Make `{name}` one of its fields.",
            )
    base: Any = next((x for x in (tuple, list) if isinstance(sequence, x)), range)
    return tuple(base.__iter__(sequence))
