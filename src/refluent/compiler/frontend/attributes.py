"""The attributes of arrays, numbers and named tuples."""

from __future__ import annotations

from collections.abc import Callable

from refluent.compiler.dtypes import I64, DType
from refluent.compiler.frontend import host, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import FUNCTIONS, Intrinsic, substitute
from refluent.compiler.frontend.items import (
    UNSET,
    ZERO,
    Call,
    Item,
    Number,
    Static,
    View,
    noun,
)
from refluent.compiler.frontend.joins import pick
from refluent.compiler.frontend.numbers import float_type, is_real, number_kind
from refluent.compiler.ir import Const, Value


def attribute(e: Emitter, item: Item, name: str) -> Item:
    """`item.name`."""
    if isinstance(item, Static):
        return host.attribute(e, item.value, name)
    if isinstance(item, View) and name in _OF_ARRAYS:
        return _OF_ARRAYS[name](e, item)
    if isinstance(item, tuple) and name in (fields := getattr(item, "_fields", ())):
        return item[fields.index(name)]
    if (method := f"method.{name}") in FUNCTIONS:
        return Call(Intrinsic(method), (item,))
    if isinstance(item, Number) and name in ("real", "imag"):
        return item if name == "real" else ZERO
    if isinstance(item, Number) and name == "dtype":
        kind = number_kind(item)
        is_plain = isinstance(kind, DType)
        return Static(kind if is_plain else float_type(e, item) if is_real(kind) else I64)
    if item is UNSET:
        return item
    remedy = substitute(name) or "Remove it, or compute it before the launch and pass it in."
    if isinstance(item, View):
        methods = [x.removeprefix("method.") for x in FUNCTIONS if x.startswith("method.")]
        remedy = f"An array has: {', '.join([*_OF_ARRAYS, *methods])}."
    raise e.error(f"In a kernel, {noun(item)} has no attribute `{name}`.", remedy)


def _dtype(e: Emitter, view: View) -> DType:
    dtype, *others = {window.root.dtype for window in view.windows}
    if others:
        raise e.error(
            f"{view.name} has another dtype on each path.", "Ask one of the arrays themselves."
        )
    return dtype


def _strides(e: Emitter, view: View) -> tuple[Value, ...]:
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


_OF_ARRAYS: dict[str, Callable[[Emitter, View], Item]] = {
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
