"""The attributes of arrays, numbers and named tuples."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refluent.compiler.dtypes import F64, I64, DType
from refluent.compiler.frontend import host, methods, small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.function import DeviceFunction
from refluent.compiler.frontend.intrinsics import FUNCTIONS, Intrinsic, substitute
from refluent.compiler.frontend.items import (
    UNSET,
    ZERO,
    ArrayView,
    Complex,
    Invocation,
    Item,
    Member,
    NamedFields,
    Number,
    Small,
    Static,
    noun,
)
from refluent.compiler.frontend.joins import is_complex, part_of, pick
from refluent.compiler.frontend.numbers import float_type, is_real, number_kind
from refluent.compiler.frontend.objects import MISSING, field_names, is_overridden
from refluent.compiler.ir import Const, Value

_FIELD: Any = type(namedtuple("Example", "field").field)  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Super:
    """`super()` in a method of the class `after`, whose first argument is `item`."""

    after: type
    item: Item


def attribute(e: Emitter, item: Item, name: str) -> Item:
    """`item.name`."""
    if isinstance(item, Static) and isinstance(proxy := item.value, Super):
        return method(e, proxy.item, name, proxy.after)
    if isinstance(item, Static):
        return host.attribute(e, item.value, name)
    if isinstance(item, Member) and hasattr(item.obj, name) and not hasattr(int, name):
        return host.attribute(e, item.obj, name)
    if isinstance(item, NamedFields) and (found := _of_record(e, item, name)) is not None:
        return found
    if isinstance(item, ArrayView | Small) and name in ("real", "imag", "dtype"):
        return _of_numbers(e, item, name)
    if isinstance(item, Small) and name in ("shape", "size", "ndim", "T", "flat"):
        return _of_small(e, item, name)
    if isinstance(item, ArrayView) and name in _OF_ARRAYS:
        return _OF_ARRAYS[name](e, item)
    if isinstance(item, Complex) and name in item._fields:
        return getattr(item, name)
    if (path := f"method.{name}") in FUNCTIONS:
        return Invocation(Intrinsic(path), (item,))
    if isinstance(item, Number) and name in ("real", "imag"):
        return item if name == "real" else ZERO
    if isinstance(item, Number) and name == "dtype":
        kind = number_kind(item)
        is_plain = isinstance(kind, DType)
        return Static(kind if is_plain else float_type(e, item) if is_real(kind) else I64)
    if item is UNSET:
        return item
    remedy = substitute(name) or "Remove it, or compute it before the launch and pass it in."
    if isinstance(item, ArrayView | Small):
        calls = [x.removeprefix("method.") for x in FUNCTIONS if x.startswith("method.")]
        remedy = f"An array has: {', '.join([*_OF_ARRAYS, *calls])}."
    raise e.error(f"In a kernel, {noun(item)} has no attribute `{name}`.", remedy)


def _of_small(e: Emitter, array: Small, name: str) -> Item:
    if name in ("T", "flat"):
        return small.rearranged(e, array, np.transpose if name == "T" else np.ravel)
    if name == "shape":
        return tuple([Const(I64, n) for n in array.shape])
    return Const(I64, array.ndim if name == "ndim" else len(array.elements))


def _of_numbers(e: Emitter, array: ArrayView | Small, name: str) -> Item:
    """The `real`, `imag` or `dtype` of an array that may be complex."""
    is_pair = (
        isinstance(array.elements[0], Complex) if isinstance(array, Small) else is_complex(array)
    )
    if name == "dtype":
        dtype = small.dtype_of(e, array.elements) if isinstance(array, Small) else _dtype(e, array)
        return Static((np.complex128 if dtype is F64 else np.complex64) if is_pair else dtype)
    if not is_pair:
        return array if name == "real" else FUNCTIONS["numpy.zeros_like"](e, array)
    if isinstance(array, ArrayView):
        return part_of(array, name == "imag")
    return replace(array, elements=tuple([getattr(z, name) for z in array.elements]))


def _of_record(e: Emitter, record: NamedFields, name: str) -> Item | None:
    if is_overridden(record.cls, "__getattribute__"):
        raise e.error(
            f"A kernel cannot follow {record.cls.__name__}.__getattribute__.", "Use properties."
        )
    if is_dataclass(record.cls) and name in (names := field_names(record.cls)):
        return record[names.index(name)]
    if name == "__class__":
        return Static(record.cls)
    if methods.lookup(e, record.cls, name) is MISSING:
        return methods.special(e, record, "__getattr__", Static(name))
    return method(e, record, name)


def method(e: Emitter, item: Item, name: str, after: type | None = None) -> Item:
    """What the class of `item` defines as `name`, bound to it. `after` is for `super()`."""
    is_class = after is not None and isinstance(item, Static) and isinstance(item.value, type)
    cls: Any = item.value if is_class else methods.owner(item)  # type: ignore[union-attr]
    found = methods.lookup(e, cls, name, after) if cls else MISSING
    if isinstance(found, _FIELD) and isinstance(item, tuple):
        return found.__get__(item)
    if isinstance(found, property | cached_property):
        getter = found.fget if isinstance(found, property) else found.func
        with e.visiting((name, e.occurrence(name))):
            return e.frame.call(Static(getter), (item,), {})
    if isinstance(found, staticmethod):
        return Static(found.__func__)
    if isinstance(found, classmethod):
        return Invocation(found.__func__, (Static(cls),))
    is_descriptor = hasattr(type(found), "__get__")
    if isinstance(found, DeviceFunction) or (is_descriptor and callable(found)):
        return Invocation(found, (item,))
    if found is MISSING or is_descriptor:
        raise e.error(
            f"A kernel cannot read the attribute `{name}` of {noun(item)}.",
            "Make it a field, a method, a property or a constant of the class.",
        )
    return host.lift(e, found, name)


def _dtype(e: Emitter, view: ArrayView) -> DType:
    dtype, *others = {window.root.dtype for window in view.windows}
    if others:
        raise e.error(
            f"{view.name} has another dtype on each path.", "Ask one of the arrays themselves."
        )
    return dtype


def _strides(e: Emitter, view: ArrayView) -> tuple[Value, ...]:
    """In bytes, as in NumPy."""

    def within(k: int) -> tuple[Value, ...]:
        window = view.windows[k]
        root = window.root
        dense = [e.product(root.shape[axis + 1 :]).value for axis in range(root.ndim)]
        strides = (root.strides or dense)[-len(window.starts) :]
        return tuple(
            ZERO if move is None else (e.term(strides[move]) * step * root.dtype.itemsize).value
            for move, step in zip(window.moves, window.steps, strict=True)
        )

    return pick(e, view.selector, len(view.windows), within)


_OF_ARRAYS: dict[str, Callable[[Emitter, ArrayView], Item]] = {
    "shape": lambda e, view: view.shape,
    "size": lambda e, view: view.shape[0] if view.ndim == 1 else e.product(view.shape).value,
    "ndim": lambda e, view: Const(I64, view.ndim),
    "dtype": lambda e, view: Static(_dtype(e, view)),
    "itemsize": lambda e, view: Const(I64, _dtype(e, view).itemsize),
    "nbytes": lambda e, view: (e.product(view.shape) * _dtype(e, view).itemsize).value,
    "strides": _strides,
    "T": lambda e, view: views.transposed(view),
    "flat": views.flattened,
}
