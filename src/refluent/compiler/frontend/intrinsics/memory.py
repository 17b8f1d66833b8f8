"""Declaring arrays, atomic operations on them, and their methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from refluent.compiler.dtypes import BOOL, I64, DType
from refluent.compiler.frontend import arithmetic, small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.registry import FUNCTIONS, intrinsic
from refluent.compiler.frontend.items import (
    NONE,
    ZERO,
    ArrayView,
    Complex,
    Item,
    Small,
    Static,
    is_tuple,
    noun,
)
from refluent.compiler.frontend.joins import access, is_complex, part_of
from refluent.compiler.frontend.numbers import as_element, constant_integer, element
from refluent.compiler.frontend.objects import as_dtype, is_complex_type
from refluent.compiler.ir import FOREVER, Array, Const, Space, Value

MAX_LOCAL_BYTES = 512 * 1024  # What CUDA allows a thread.
MAX_SHARED_BYTES = 2**31 - 1  # The device's own limit is checked at the launch.

_INTEGER_ATOMICS = frozenset({"and", "or", "xor", "inc", "dec"})


def element_type(e: Emitter, item: Item) -> DType:
    obj = item.value if isinstance(item, Static) else None
    if obj is float or obj is int or obj is bool:
        return e.default_float if obj is float else I64 if obj is int else BOOL
    if (dtype := as_dtype(obj)) is None:
        raise e.error(
            f"A dtype is needed here, not {noun(item)}.",
            "Give one such as simt.float32, np.int32 or torch.float16, or an array's `.dtype`.",
        )
    return dtype


def several(item: Item) -> tuple[Item, ...]:
    return item if isinstance(item, tuple) and is_tuple(item) else (item,)


def _sizes(e: Emitter, shape: Item) -> tuple[int, ...]:
    return tuple(constant_integer(e, size, "The size of an array") for size in several(shape))


def _declare(
    e: Emitter, place: Hashable, space: Space, sizes: tuple[int, ...], dtype: DType, limit: int
) -> ArrayView:
    if not sizes or min(sizes) < 1:
        raise e.error(f"An array cannot have the shape {sizes}.", "Make every size at least 1.")
    if (size := math.prod(sizes) * dtype.itemsize) > limit:
        raise e.error(
            f"This {space.value} array takes {size:,} bytes, and the limit is {limit:,}.",
            "Make it smaller, or pass a tensor as a workspace.",
        )
    array = Array(e.array_name, dtype, tuple(Const(I64, n) for n in sizes), space)
    return views.whole_array(e, e.arrays.setdefault((place, sizes, dtype), array))


@intrinsic("simt.local.array")
def local_array(e: Emitter, shape: Item, dtype: Item, alignment: Item = NONE) -> ArrayView:
    """`local.array(shape, dtype)`: an array for this thread alone. Its shape is constant."""
    if isinstance(dtype, Static) and (real := is_complex_type(dtype.value)):
        return views.as_complex(local_array(e, (*several(shape), Const(I64, 2)), Static(real)))
    sizes = _sizes(e, shape)
    view = _declare(e, e.site, Space.LOCAL, sizes, element_type(e, dtype), MAX_LOCAL_BYTES)
    e.declared.append(view.windows[0].root)
    return view


@intrinsic("simt.shared.array")
def shared_array(e: Emitter, shape: Item, dtype: Item, alignment: Item = NONE) -> ArrayView:
    """`shared.array(shape, dtype)`: an array for the block. Shape 0 takes the launch's bytes."""
    if isinstance(dtype, Static) and (real := is_complex_type(dtype.value)):
        return views.as_complex(shared_array(e, (*several(shape), Const(I64, 2)), Static(real)))
    sizes, stored = _sizes(e, shape), element_type(e, dtype)
    if sizes == (0,):
        array = Array(e.array_name, stored, (FOREVER,), Space.SHARED)
        return views.whole_array(e, e.arrays.setdefault(("dynamic", stored), array))
    # As in CUDA, a declaration is one array however many times its function is called.
    return _declare(e, e.site[-1], Space.SHARED, sizes, stored, MAX_SHARED_BYTES)


def _array(e: Emitter, item: Item) -> ArrayView:
    if not isinstance(item, ArrayView):
        raise e.error(
            f"An array is needed here, not {noun(item)}.",
            "Pass the array, not one of its elements.",
        )
    return item


@intrinsic("simt.const.array_like")
def constant_array(e: Emitter, ndarray: Item) -> Item:
    """`const.array_like(ndarray)`: a global NumPy array, which a kernel can also read directly."""
    return _array(e, ndarray)


def _atomic(e: Emitter, kind: str, array: Item, index: Item, *operands: Item) -> Item:
    if isinstance(array, Small):
        e.written |= array.origins
        return ZERO
    view = _array(e, array)
    views.require_writable(e, view)
    if small.is_array(index):
        raise e.error(
            "An array cannot be an atomic's index.", "Write tuple(index), or loop over it."
        )
    place = view if not view.shape and index == ZERO else views.subscript(e, view, index)
    return _atomic_at(e, kind, place, *operands)


def _atomic_at(e: Emitter, kind: str, place: ArrayView, *operands: Any) -> Item:
    """On a row or a complex number, each part is an atomic of its own."""
    if place.shape:
        if not any(small.is_array(x) or is_tuple(x) for x in operands):
            raise e.error(
                f"An atomic operation with a number needs one element, and {place.name} is "
                f"{place.ndim}-d.",
                "Give a tuple with an index for each axis, or a vector to update a row.",
            )
        shape = small.shape_of(e, place)

        def at(number: Const, *values: Item) -> Item:
            point = np.unravel_index(number.value, shape)
            key = tuple([Const(I64, int(k)) for k in point])
            return _atomic_at(e, kind, views.subscript(e, place, key), *values)

        numbers = Small(shape, tuple([Const(I64, k) for k in range(math.prod(shape))]))
        given = [small.values(e, x) for x in operands]
        spread = [
            small.rearranged(e, x, lambda where: np.broadcast_to(where, shape)) for x in given
        ]
        return small.elementwise(e, at, numbers, *spread)
    if is_complex(place):
        if kind not in ("add", "sub"):
            raise e.error(f"Complex numbers have no atomic `{kind}`.", "Use add or sub.")
        z = arithmetic.as_complex(e, arithmetic.scalar(e, operands[0]))
        return Complex(*(_atomic_at(e, kind, part_of(place, k), x) for k, x in enumerate(z)))
    return _atomic_on_element(e, kind, place, *operands)


def _atomic_on_element(e: Emitter, kind: str, place: ArrayView, *operands: Item) -> Item:
    numbers = [views.number(e, x) for x in operands]

    def update(root: Array, indices: Sequence[Value]) -> Value:
        if root.dtype is BOOL or (root.dtype.is_float and kind in _INTEGER_ATOMICS):
            raise e.error(
                f"The atomic `{kind}` does not work on {root.name}, which is {root.dtype.value}.",
                "Use an array of integers.",
            )
        values = [as_element(e, x, root.dtype) for x in numbers]
        if kind == "sub":
            return e.atomic("add", root, indices, e.apply("neg", *values))
        is_plain = kind.startswith("nan") and not root.dtype.is_float
        return e.atomic(kind.removeprefix("nan") if is_plain else kind, root, indices, *values)

    return access(e, place, lambda root, at: element(update(root, at), root.dtype))


def _updating(kind: str) -> Callable[..., Item]:
    def update(e: Emitter, ary: Item, idx: Item, val: Item) -> Item:
        """`(ary, idx, val)`: updates `ary[idx]` in one step, and gives what it held before."""
        return _atomic(e, kind, ary, idx, val)

    return update


for _name in (
    "add",
    "sub",
    "max",
    "min",
    "nanmax",
    "nanmin",
    "and_",
    "or_",
    "xor",
    "inc",
    "dec",
    "exch",
):
    FUNCTIONS[f"simt.atomic.{_name}"] = _updating(_name.rstrip("_"))


@intrinsic("simt.atomic.cas")
def cas(e: Emitter, ary: Item, idx: Item, old: Item, val: Item) -> Item:
    """`cas(ary, idx, old, val)`: stores `val` if `ary[idx]` is `old`, and gives what it held."""
    return _atomic(e, "cas", ary, idx, old, val)


@intrinsic("simt.atomic.compare_and_swap")
def compare_and_swap(e: Emitter, ary: Item, old: Item, val: Item) -> Item:
    """`compare_and_swap(ary, old, val)`: `cas` on the first element."""
    return _atomic(e, "cas", ary, (ZERO,) * _array(e, ary).ndim, old, val)


@intrinsic("method.fill")
def fill(e: Emitter, array: Item, value: Item) -> None:
    if isinstance(array, Small):
        e.written |= array.origins
    else:
        views.store(e, _array(e, array), views.number(e, value))


@intrinsic("method.item")
def item(e: Emitter, array: Item) -> Item:
    return (
        array.elements[0]
        if isinstance(array, Small) and len(array.elements) == 1
        else views.number(e, array)
    )
