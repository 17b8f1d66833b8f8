"""Python's own objects as items: globals, closure variables, and their attributes."""

from __future__ import annotations

import difflib
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from refluent.compiler.dtypes import F64, I64, U64
from refluent.compiler.errors import CompileError, Position
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import VALUES, Intrinsic, is_intrinsic, substitute
from refluent.compiler.frontend.items import ArrayView, Complex, Item, Member, Static, noun, rebuild
from refluent.compiler.frontend.numbers import as_integer, constant, element, literal
from refluent.compiler.frontend.objects import (
    as_dtype,
    contents,
    has_own_operators,
    qualified_name,
    sequence_class,
)
from refluent.compiler.frontend.views import whole_array
from refluent.compiler.ir import Array, Const, Space

MAX_CONSTANT_ARRAY = 65_536

# Nobody rebinds what is in these, so a launch need not look.
_STABLE_PACKAGES = frozenset({"math", "numpy", "torch", "numba", "operator", "refluent"})


class ArrayCaptured(CompileError):
    """The kernel reads a device array by name. A launch answers by passing it as an argument."""

    def __init__(self, array: Any, name: str, position: Position | None) -> None:
        reason = f"{name} is a device array that is not one of the kernel's arguments."
        super().__init__(reason, position, "Pass it as an argument.")
        self.array = array


def lift(e: Emitter, obj: Any, name: str) -> Item:
    """`obj` as an item. `name` is what the kernel calls it."""
    if isinstance(obj, int | float | complex | np.generic | np.ndarray) and has_own_operators(
        type(obj)
    ):
        return Static(obj)
    if isinstance(obj, bool | np.bool_):
        return literal(e, bool(obj))
    if isinstance(obj, np.number) and (dtype := as_dtype(obj.dtype)) and dtype is not F64:
        return element(Const(dtype.computed, obj.item()), dtype)
    if isinstance(obj, int) and type(obj) is not int:
        return Member(as_integer(e, literal(e, int(obj)), U64 if obj >= 2**63 else I64), obj)
    if isinstance(obj, int | float):  # NumPy's float64 is a float, and as weak as one.
        return literal(e, int(obj) if isinstance(obj, int) else float(obj))
    if isinstance(obj, complex | np.complexfloating):
        return Complex(literal(e, float(obj.real)), literal(e, float(obj.imag)))
    if isinstance(obj, tuple | list | range) and not hasattr(obj, "n_fields"):  # sys.float_info
        return _lift_sequence(e, obj, name)
    if isinstance(obj, np.ndarray):
        return _constant_array(e, obj, name)
    if id(obj) in e.captured:
        return e.captured[id(obj)]
    if hasattr(type(obj), "copy_to_host"):  # Ours, or one of Numba's.
        raise ArrayCaptured(obj, name, e.position)
    if hasattr(type(obj), "__dlpack__") or hasattr(type(obj), "__cuda_array_interface__"):
        raise e.error(
            f"{name} is a tensor that is not one of the kernel's arguments.",
            "Pass it as an argument. A NumPy array can be read as a constant.",
        )
    if (known := qualified_name(obj)).startswith("simt.") and is_intrinsic(known):
        obj = Intrinsic(known)
    if isinstance(obj, Intrinsic) and obj.path in VALUES:
        return VALUES[obj.path](e)
    return Static(obj)


def _lift_sequence(e: Emitter, obj: tuple[Any, ...] | list[Any] | range, name: str) -> Item:
    e.limit_tuple(len(obj[: 2**62] if isinstance(obj, range) else contents(obj)))
    if isinstance(obj, list):
        e.bindings.watch(obj, "elements", partial(tuple if type(obj) is list else contents, obj))
    elements = [lift(e, x, name) for x in contents(obj)]
    return e.bounded(rebuild(sequence_class(type(obj)), elements))


def _constant_array(e: Emitter, data: np.ndarray, name: str) -> ArrayView:
    dtype = as_dtype(data.dtype)
    if isinstance(data, np.matrix) or hasattr(data, "mask"):
        raise e.error(
            f"{name} is a {type(data).__name__}, which is not indexed as a plain array is.",
            "Convert it with np.asarray(), or a masked array with filled().",
        )
    if dtype is None:
        raise e.error(
            f"{name} is an array of {data.dtype}, which kernels cannot read.",
            "Convert it to bools, integers or floats.",
        )
    if data.size > MAX_CONSTANT_ARRAY:
        raise e.error(
            f"{name} has {data.size:,} elements, and a constant array may have "
            f"{MAX_CONSTANT_ARRAY:,}.",
            "Pass it to the kernel as a tensor.",
        )
    held = e.bindings.watch(data, "contents", lambda: (data.shape, data.tobytes()))
    if (key := (dtype, held)) not in e.arrays:
        shape = tuple(Const(I64, size) for size in data.shape)
        copy = np.array(data, dtype=dtype.value, order="C")
        e.arrays[key] = Array(name, dtype, shape, Space.CONSTANT, data=copy)
    return whole_array(e, e.arrays[key])


def attribute(e: Emitter, owner: Any, name: str) -> Item:
    """`owner.name`."""
    module = owner.__name__ if isinstance(owner, ModuleType) else ""
    if module == "numba.cuda" and is_intrinsic(f"simt.{name}"):
        return lift(e, Intrinsic(f"simt.{name}"), name)
    if not isinstance(owner, str) and (dtype := as_dtype(owner)):
        if name == "type":
            return Static(dtype)
        if name == "itemsize":
            return Const(I64, dtype.itemsize)
    is_stable = isinstance(owner, Intrinsic) or module.partition(".")[0] in _STABLE_PACKAGES
    try:
        if is_stable:
            found = getattr(owner, name)
        else:
            found = e.bindings.watch(owner, name, lambda: getattr(owner, name))
    except Exception as error:
        reason = f"{noun(Static(owner))} has no attribute `{name}`."
        own = getattr(error, "remedy", None) if module == "refluent.simt" else None
        raise e.error(reason, own or substitute(name) or suggestion(name, dir(owner))) from error
    return lift(e, found, name)


def entry(e: Emitter, table: dict[Any, Any], key: Item) -> Item:
    """`table[key]`, for a dict of settings."""
    name = key.value if isinstance(key, Static) else constant(key)
    if not isinstance(name, str | int) or name not in table:
        raise e.error(
            "This is not a constant key of the dict.",
            "Index it with one of its keys, as a literal.",
        )
    return lift(e, e.bindings.watch(table, ("entry", name), lambda: table[name]), str(name))


def suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean `{close[0]}`?" if close else "Check its spelling, and that it is defined."
