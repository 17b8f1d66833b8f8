"""Recognising dtypes and functions of NumPy, PyTorch and Numba, without importing the last two."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from refluent.compiler.dtypes import DType

_DTYPES = {dtype.value: dtype for dtype in DType}
_LIBRARIES = frozenset({"numpy", "torch", "numba", "scipy", "cupy", *sys.stdlib_module_names})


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


def qualified_name(obj: Any) -> str:
    """`math.sin`, `numpy.sin` or `builtins.len`. What is in `numba.cuda` counts as `simt`."""
    if isinstance(obj, np.ufunc):
        return f"numpy.{obj.__name__}"
    module, name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return ""
    if module.endswith(".libdevice"):
        return f"simt.libdevice.{name}"
    package = "simt" if module.startswith("numba.cuda") else module.partition(".")[0].lstrip("_")
    return f"{package}.{name}"


def python_function(obj: Any) -> FunctionType | None:
    """The user's function behind `obj`, which may be under a decorator of Numba's."""
    if package_of(obj) == "numba":
        obj = getattr(obj, "py_func", None) or getattr(obj, "__wrapped__", None)
    if not isinstance(obj, FunctionType):
        return None
    package = str(obj.__module__).partition(".")[0]
    file = obj.__code__.co_filename
    is_installed = file.startswith((sys.prefix, sys.base_prefix, "<frozen")) or "-packages" in file
    return None if package in _LIBRARIES and is_installed else obj
