"""Small vectors and matrices: making them, indexing them, and NumPy's broadcasting.

A new array is a `Small`, a tuple of numbers, unless something writes to it. That shows only later,
so a write notes where the array was made, and the kernel is translated again with a local array
there. Aliases and views then behave as in NumPy, and `passes.promote` still finds the registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refluent.compiler.dtypes import BOOL, I64, U64, DType
from refluent.compiler.frontend import sizes, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import (
    NONE,
    ZERO,
    ArrayView,
    Complex,
    Item,
    Slice,
    Small,
    Static,
    class_of,
    is_tuple,
    noun,
    rebuild,
)
from refluent.compiler.frontend.joins import load_all, pick
from refluent.compiler.frontend.numbers import (
    as_integer,
    as_real,
    common_kind,
    constant,
    constant_integer,
    float_type,
    is_real,
)
from refluent.compiler.ir import Array, Const, Space, Value

Shape = tuple[int, ...]


def is_array(item: Item) -> bool:
    return isinstance(item, Small) or (isinstance(item, ArrayView) and bool(item.shape))


def checked_shape(e: Emitter, shape: Sequence[int]) -> Shape:
    if math.prod(shape) > sizes.MOST_ELEMENTS or min(shape, default=1) < 1:
        raise e.error(
            f"This array has the shape {tuple(shape)}, and a thread computes with whole arrays of "
            f"1 to {sizes.MOST_ELEMENTS} elements.",
            "Index it to get one row, as in x[i], or loop over its elements.",
        )
    return tuple(shape)


def shape_of(e: Emitter, item: Item) -> Shape:
    if isinstance(item, Small):
        return item.shape
    if not isinstance(item, ArrayView):
        return values(e, item).shape
    for size in item.shape:
        sizes.ask_for(e, size)
    if None in (known := [constant(size) for size in item.shape]):
        raise e.error(
            f"The shape of {item.name} is not known until the kernel runs.",
            "Slice it with constants, as in x[i, :3], or list its elements in np.array([...]).",
        )
    return checked_shape(e, known)  # type: ignore[arg-type]


def values(e: Emitter, item: Item) -> Small:
    """What an array, a number or nested tuples hold now. For a number the shape is `()`."""
    if isinstance(item, Small):
        return item
    if isinstance(item, ArrayView):
        return Small(shape := shape_of(e, item), load_all(e, item, shape))
    if not (isinstance(item, tuple) and is_tuple(item)):
        return Small((), (item if isinstance(item, Complex) else views.number(e, item),))
    rows = [values(e, x) for x in item]
    if len({row.shape for row in rows}) != 1:
        raise e.error(
            "An array needs at least one row, and all its rows must have one shape.",
            f"These have the shapes {[row.shape for row in rows]}.",
        )
    shape = checked_shape(e, (len(rows), *rows[0].shape))
    return Small(shape, tuple([x for row in rows for x in row.elements]))


def read_once(e: Emitter, view: ArrayView, found: Small) -> Small:
    """For a view that no window can describe. It is refused if it could differ from a copy."""
    origin = "view", e.position
    for window in view.windows:
        e.read_early[window.root].add(origin)
    if origin in e.writable:
        raise e.error(
            f"This view of {view.name} cannot follow the writes to it.",
            "Take it of a copy, as in np.flip(x.copy()), or index with slices.",
        )
    return Small(found.shape, found.elements, frozenset([origin]))


def frozen(e: Emitter, item: Item, change: Callable[[Any], Any] = lambda x: x) -> Any:
    """What a number, an array or a tuple of them holds now, with each number changed."""
    if isinstance(item, tuple):
        return rebuild(class_of(item), [frozen(e, x, change) for x in item])
    if isinstance(item, Static):
        return item
    array = values(e, item)
    changed = [frozen(e, x, change) if isinstance(x, tuple) else change(x) for x in array.elements]
    return Small(array.shape, tuple(changed)) if array.shape else changed[0]


def thawed(e: Emitter, item: Item) -> Any:
    """The result of `frozen`, with arrays that the user's code may write to."""
    if isinstance(item, tuple):
        return rebuild(class_of(item), [thawed(e, x) for x in item])
    return new(e, item.shape, item.elements) if isinstance(item, Small) else item


def parts_of(elements: Sequence[Any]) -> list[Any]:
    return [part for x in elements for part in (x if isinstance(x, Complex) else (x,))]


def dtype_of(e: Emitter, elements: Sequence[Any]) -> DType:
    """Of the real parts, if they are complex."""
    kind = common_kind(*(numbers := parts_of(elements)))
    if is_real(kind) or any(isinstance(x, Complex) for x in elements):
        return float_type(e, *numbers)
    return kind if kind in (BOOL, U64) else I64


def new(e: Emitter, shape: Sequence[int], elements: Sequence[Any], writable: bool = False) -> Any:
    """A new array, or a number if it has no axes."""
    if not shape:
        return elements[0]
    shape, is_complex = checked_shape(e, shape), any(isinstance(x, Complex) for x in elements)
    if is_complex:
        elements = [x if isinstance(x, Complex) else Complex(x, ZERO) for x in elements]
    elif is_real(kind := common_kind(*elements)):
        elements = [as_real(e, x) for x in elements]
    elif kind is not BOOL and BOOL in map(common_kind, elements):
        elements = [as_integer(e, x) for x in elements]
    origin = e.site, e.position.line, e.occurrence(("array", e.position.line))
    made = Small(shape, tuple(elements), frozenset([origin]))
    if not (writable or origin in e.writable):
        return made
    dtype, lengths = dtype_of(e, elements), (*shape, 2)[: len(shape) + is_complex]
    fresh = Array(e.array_name, dtype, tuple([Const(I64, n) for n in lengths]), Space.LOCAL)
    e.declared.append(root := e.arrays.setdefault((origin, lengths, dtype), fresh))
    view = views.whole_array(e, root)
    views.store(e, view := views.as_complex(view) if is_complex else view, made)
    return view


def places(array: Small) -> np.ndarray:
    """The place of each element, for NumPy to rearrange."""
    return np.arange(len(array.elements)).reshape(array.shape)


def taken(array: Small, where: np.ndarray) -> Any:
    """A view of the elements at these places, or a number."""
    elements = tuple([array.elements[k] for k in where.flat])
    return Small(where.shape, elements, array.origins) if where.ndim else elements[0]


def rearranged(
    e: Emitter, array: Small, change: Callable[[np.ndarray], Any], source: Small | None = None
) -> Any:
    """The new places are those of the array's own elements, or else of those in `source`."""
    try:
        where = np.asarray(change(places(array)))
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise e.error(
            f"For an array of shape {array.shape}, NumPy says: {error}.", "Check the shapes."
        ) from None
    checked_shape(e, where.shape)
    return taken(source or array, where)


def elementwise(e: Emitter, function: Callable[..., Item], *operands: Item) -> Any:
    """Objects such as None are passed as they are."""
    arrays = [Small((), (x,)) if isinstance(x, Static) else values(e, x) for x in operands]
    try:
        spread = np.broadcast_arrays(*map(places, arrays))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in arrays)
        raise e.error(
            f"Arrays of the shapes {shapes} cannot be broadcast together.",
            "Add an axis with None, as in v[:, None], or use @ for a matrix product.",
        ) from None
    shape, results = checked_shape(e, spread[0].shape), []
    for where in zip(*(x.flat for x in spread), strict=True):
        results.append(function(*(x.elements[k] for x, k in zip(arrays, where, strict=True))))
    if is_tuple(results[0]):  # As from `divmod`.
        return tuple([new(e, shape, column) for column in zip(*results, strict=True)])
    return new(e, shape, results)


def subscript(e: Emitter, array: Small, key: Item) -> Item:
    """An index that is not a constant chooses among the rows."""
    parts: list[Any] = list(key) if isinstance(key, tuple) and is_tuple(key) else [key]
    plain: list[Any] = []
    for place, part in enumerate(parts):
        if isinstance(part, Slice):
            bounds = part.start, part.stop, part.step
            role = "A bound of a small array's slice"
            plain.append(
                slice(*(None if x == NONE else constant_integer(e, x, role) for x in bounds))
            )
        elif part in (NONE, Static(...)):
            plain.append(part.value)
        elif (known := constant(views.integer(e, part, "An index"))) is not None:
            plain.append(known)
        else:
            axis = _axis_of(parts, place, len(array.shape))
            if not 0 <= axis < len(array.shape):
                raise e.error(f"Too many indices for {noun(array)}.", "Give one for each axis.")
            shape = [Const(I64, n) for n in array.shape]

            def with_index(k: int, place: int = place) -> Item:
                return subscript(e, array, (*parts[:place], Const(I64, k), *parts[place + 1 :]))

            index = views.checked_index(e, part, shape, axis, "a small array")
            return pick(e, index, array.shape[axis], with_index)
    return rearranged(e, array, lambda where: where[tuple(plain)])


def _axis_of(parts: list[Item], place: int, ndim: int) -> int:
    if Static(...) in parts[:place]:
        return ndim - sum(part != NONE for part in parts[place:])
    return sum(part != NONE for part in parts[:place])


def gather(e: Emitter, key: Item, element: Callable[[Item], Item]) -> Item | None:
    """NumPy's indexing by arrays of integers, if the key has any. `element` takes a plain key."""
    parts: list[Any] = list(key) if isinstance(key, tuple) and is_tuple(key) else [key]
    if not (advanced := [k for k, part in enumerate(parts) if is_array(part)]):
        return None
    count = advanced[-1] + 1
    is_leading = not any(isinstance(part, Slice | Static) for part in parts[:count])
    indices = [values(e, part) for part in parts[:count]] if is_leading else []
    if not is_leading or any(dtype_of(e, x.elements) is BOOL for x in indices):
        raise e.error(
            "An array used as an index must hold integers, and come before any slice.",
            "Index in two steps, transpose first, or use np.where in place of a mask.",
        )
    rows: list[Small] = []

    def one(*leading: Item) -> Value:
        rows.append(values(e, element((*leading, *parts[count:]))))
        return ZERO

    shape = shape_of(e, elementwise(e, one, *indices))
    return new(e, (*shape, *rows[0].shape), [x for row in rows for x in row.elements])
