"""Arrays: indexing, slicing, reshaping and storing, all as views on the IR's whole arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from refluent.compiler.dtypes import I64, U64
from refluent.compiler.frontend import methods
from refluent.compiler.frontend.emitter import Emitter, verbatim
from refluent.compiler.frontend.items import (
    NONE,
    ONE,
    ZERO,
    ArrayView,
    Complex,
    Item,
    Number,
    Slice,
    Small,
    Static,
    Window,
    is_tuple,
    noun,
)
from refluent.compiler.frontend.joins import access, is_complex, load, part_of, select
from refluent.compiler.frontend.numbers import (
    as_element,
    as_integer,
    is_real,
    literal,
    number_kind,
    plain,
)
from refluent.compiler.frontend.sizes import MOST_ELEMENTS
from refluent.compiler.ir import SHARED_BYTES, Array, Const, Fault, Space, Value

_ELLIPSIS = Static(...)

Axes = Callable[[Window], Sequence[tuple[int | None, Value]]]


def whole_array(e: Emitter, root: Array) -> ArrayView:
    shape = tuple([Const(I64, e.fixed_sizes[n]) if n in e.fixed_sizes else n for n in root.shape])
    if root.is_dynamic:
        shape = (e.apply("floordiv", SHARED_BYTES, root.dtype.itemsize),)
    window = Window(root, (ZERO,) * root.ndim, tuple(range(root.ndim)), (ONE,) * root.ndim)
    return ArrayView(root.name, shape, (window,))


def as_complex(pairs: ArrayView) -> ArrayView:
    """From a view whose last axis has the real and the imaginary part."""
    windows = (
        replace(x, moves=x.moves[:-1], steps=x.steps[:-1], is_complex=True) for x in pairs.windows
    )
    return replace(pairs, shape=pairs.shape[:-1], windows=tuple(windows))


def number(e: Emitter, item: Item) -> Number:
    """`item` where a number is needed. A 0-d array is read."""
    if isinstance(item, Number):
        return item
    if isinstance(item, ArrayView) and not item.shape:
        return number(e, load(e, item))
    if isinstance(item, Static) and isinstance(x := item.value, int | float):
        return literal(e, int.__int__(x) if isinstance(x, int) else float.__float__(x))
    remedy = "Give an int, a float or a bool here."
    if isinstance(item, ArrayView | Small) or is_tuple(item):
        remedy = "Index it, reduce it, or use NumPy's function in place of math's."
    raise e.error(f"A number is needed here, not {noun(item)}.", remedy)


def integer(e: Emitter, item: Item, role: str) -> Value:
    """`item` where only an integer will do."""
    x = number(e, _as_index(e, item))
    if is_real(number_kind(x)):
        raise e.error(
            f"{role} must be an integer, and here it is a float.",
            "Convert it with int() or math.floor(), or divide with //. A variable is a float "
            "if it holds one on any path.",
        )
    return as_integer(e, x)


def _as_index(e: Emitter, item: Item) -> Item:
    is_int = isinstance(item, Static) and isinstance(item.value, int)
    index = None if is_int else methods.special(e, item, "__index__")
    return item if index is None else index


def checked_index(e: Emitter, item: Item, shape: Sequence[Value], axis: int, name: str) -> Value:
    """An index in `[0, shape[axis])`, from one that may count from the end."""
    x = plain(e, number(e, _as_index(e, item)))
    given = integer(e, x, "An index")
    index = given if number_kind(x) is U64 else e.apply("wrap", given, shape[axis])
    if not e.boundscheck:
        return index
    sizes = ", ".join(["{}"] * len(shape)) + "," * (len(shape) == 1)
    fault = Fault(
        IndexError,
        f"index {{}} is out of bounds for axis {axis} of {verbatim(name)}, with shape ({sizes})",
        "Guard the access with a test of the index, or launch fewer threads."
        + " For grid(2) or grid(3), give forall a shape." * (len(shape) > 1),
    )
    return e.check(index, e.apply("below", index, shape[axis]), fault, given, *shape)


def count_steps(e: Emitter, start: Value, stop: Value, step: Value) -> Value:
    """The length of `range(start, stop, step)`, or a negative number if it is empty."""

    def upwards(low: Value, high: Value, stride: Value) -> Value:
        span = e.term(high) if low == ZERO else e.term(high) - low
        return (span if stride == ONE else (span + stride - 1) // stride).value

    if isinstance(step, Const):
        low, high = (start, stop) if step.value > 0 else (stop, start)
        return upwards(low, high, e.apply("abs", step))
    counts = upwards(start, stop, step), upwards(stop, start, e.apply("neg", step))
    return e.apply("select", e.apply("lt", 0, step), *counts)


def checked_step(e: Emitter, item: Item) -> Value:
    step = integer(e, item, "A step")
    return e.check(step, e.apply("ne", step, 0), Fault(ValueError, "a step must not be zero"))


def advance(e: Emitter, start: Value, count: Value, step: Value) -> Value:
    """`start + count * step`."""
    if count == ZERO:
        return start
    distance = count if step == ONE else e.apply("mul", count, step)
    return distance if start == ZERO else e.apply("add", start, distance)


def subscript(e: Emitter, view: ArrayView, key: Item) -> ArrayView:
    """`view[key]`. Indexing every axis gives a 0-d view, which can be loaded or stored to."""
    result, axis = view, 0
    for part in _spell_out(e, view, key):
        place = result.ndim - (view.ndim - axis)
        if part == NONE:
            result = _with_axes(result, place, 0, [ONE], lambda _: [(None, ZERO)])
            continue
        if not isinstance(part, Slice):
            result = row(e, result, checked_index(e, part, view.shape, axis, view.name), place)
        elif part != Slice():
            result = _sliced(e, result, place, part)
        axis += 1
    is_named = result is view or view.name.startswith("a view of ")
    return result if is_named else replace(result, name=f"a view of {view.name}")


def _spell_out(e: Emitter, view: ArrayView, key: Item) -> list[Item]:
    parts = list(key) if isinstance(key, tuple) and is_tuple(key) else [key]
    used = sum(part != NONE and part != _ELLIPSIS for part in parts)
    if used > view.ndim:
        raise e.error(
            f"Too many indices: {view.name} is {view.ndim}-d, and is given {used}.",
            "Give at most one index for each axis. A 0-d array is `a`, or `a[()]`.",
        )
    if _ELLIPSIS in parts:
        place = parts.index(_ELLIPSIS)
        parts[place : place + 1] = [Slice()] * (view.ndim - used)
    return parts


def _with_axes(
    view: ArrayView, axis: int, removed: int, sizes: Sequence[Value], axes: Axes
) -> ArrayView:
    """Replaces `removed` axes by ones of `sizes`, whose moves and steps are `axes(window)`."""
    windows = []
    for window in view.windows:
        pairs = list(zip(window.moves, window.steps, strict=True))
        pairs[axis : axis + removed] = axes(window)
        moves, steps = tuple([move for move, _ in pairs]), tuple([step for _, step in pairs])
        windows.append(replace(window, moves=moves, steps=steps))
    shape = (*view.shape[:axis], *sizes, *view.shape[axis + removed :])
    return ArrayView(view.name, shape, tuple(windows), view.selector)


def _shifted(e: Emitter, view: ArrayView, axis: int, index: Value) -> ArrayView:
    windows = []
    for window in view.windows:
        starts, move = list(window.starts), window.moves[axis]
        if move is not None:
            starts[move] = advance(e, starts[move], index, window.steps[axis])
        windows.append(replace(window, starts=tuple(starts)))
    return ArrayView(view.name, view.shape, tuple(windows), view.selector)


def row(e: Emitter, view: ArrayView, index: Value, axis: int = 0) -> ArrayView:
    """Drops an axis at an index that is known to be in bounds."""
    return _with_axes(_shifted(e, view, axis, index), axis, 1, (), lambda _: ())


def element_or_row(e: Emitter, view: ArrayView) -> Item:
    return view if view.shape else load(e, view)


def _sliced(e: Emitter, view: ArrayView, axis: int, part: Slice) -> ArrayView:
    size = view.shape[axis]
    step = ONE if part.step == NONE else checked_step(e, part.step)
    forward = e.apply("lt", 0, step)
    low = select(e, forward, ZERO, Const(I64, -1))
    high = size if step == ONE else e.apply("add", size, low)

    def bound(item: Item, default: Value) -> Value:
        if item == NONE:
            return default
        index = e.term(integer(e, item, "The bound of a slice"))
        return index.apply("wrap", size).apply("max", low).apply("min", high).value

    start = bound(part.start, select(e, forward, low, high))
    stop = bound(part.stop, select(e, forward, high, low))
    length = e.apply("max", count_steps(e, start, stop, step), 0)

    def stretched(window: Window) -> list[tuple[int | None, Value]]:
        return [(window.moves[axis], advance(e, ZERO, window.steps[axis], step))]

    return _with_axes(_shifted(e, view, axis, start), axis, 1, [length], stretched)


def transposed(view: ArrayView) -> ArrayView:
    windows = tuple(replace(w, moves=w.moves[::-1], steps=w.steps[::-1]) for w in view.windows)
    return replace(view, shape=view.shape[::-1], windows=windows)


def flattened(e: Emitter, view: ArrayView) -> ArrayView:
    """`view.ravel()`, for a whole array or a part of one that has its last axes whole."""
    if view.ndim <= 1:
        return view if view.shape else subscript(e, view, NONE)
    windows = []
    for window in view.windows:
        root, skipped = window.root, window.root.ndim - view.ndim
        in_order = window.moves == tuple(range(skipped, root.ndim)) and set(window.steps) == {ONE}
        if not in_order or view.shape[1:] != whole_array(e, root).shape[skipped + 1 :]:
            raise e.error(
                f"The elements of {view.name} may not be evenly spaced, so it cannot be reshaped.",
                "Reshape the whole array first, or index this one axis by axis.",
            )
        windows.append(Window(root, (e.flat_index(window.starts, root.shape).value,), (0,), (ONE,)))
    return replace(view, shape=(e.product(view.shape).value,), windows=tuple(windows))


def reshaped(e: Emitter, view: ArrayView, sizes: list[Value]) -> ArrayView:
    flat = flattened(e, view)
    (total,) = flat.shape
    if (unknown := Const(I64, -1)) in sizes:
        place = sizes.index(unknown)
        known = e.product(sizes[:place] + sizes[place + 1 :])
        sizes[place] = (e.term(total) // known.apply("max", 1)).value
    fits = e.product(sizes).eq(total)
    for size in sizes:
        fits &= e.term(size) >= 0
    message = f"the {{}} elements of {verbatim(view.name)} do not fit this shape"
    e.require(fits.value, ValueError, message, total)

    def axes(window: Window) -> list[tuple[int | None, Value]]:
        steps = [e.product([*window.steps, *sizes[k + 1 :]]).value for k in range(len(sizes))]
        return [(window.moves[0], step) for step in steps]

    return _with_axes(flat, 0, 1, sizes, axes)


def require_writable(e: Emitter, view: ArrayView) -> None:
    if any(window.root.space is Space.CONSTANT for window in view.windows):
        raise e.error(
            f"{view.name} is a constant array, and cannot be written.",
            "Pass it to the kernel as a tensor, or copy it into a simt.local.array.",
        )


def require_length(e: Emitter, size: Value, expected: Value) -> None:
    message = "{} elements are given where {} are expected"
    e.require(e.apply("eq", size, expected), ValueError, message, size, expected)


def store(e: Emitter, target: ArrayView, item: Item) -> None:
    """`target[...] = item`: a number fills it, and a tuple or an array is copied."""
    require_writable(e, target)
    if any(methods.overrides(e, item, name) for name in ("__iter__", "__array__")):
        raise e.error(
            f"This is {noun(item)}, which lists its elements in its own way.", "Store tuple(it)."
        )
    if is_complex(target) and not target.shape:
        z = load(e, item) if isinstance(item, ArrayView) and not item.shape else item
        for k, x in enumerate(z if isinstance(z, Complex) else (z, ZERO)):
            store(e, part_of(target, k), x)
    elif not target.shape:
        x = number(e, item)
        access(e, target, lambda root, at: e.store(root, at, as_element(e, x, root.dtype)))
    elif isinstance(item, Small) and item.ndim >= target.ndim:
        rows = tuple([item.row(k) for k in range(item.shape[0])])
        if len(rows) == 1 and (item.ndim > target.ndim or target.shape[0] != ONE):
            return store(e, target, rows[0])
        store(e, target, rows)
    elif isinstance(item, tuple) and is_tuple(item) and _depth(item) >= target.ndim:
        require_length(e, Const(I64, len(item)), target.shape[0])
        for k, element in enumerate(item):
            store(e, row(e, target, Const(I64, k)), element)
    elif isinstance(item, ArrayView) and item.ndim == target.ndim:
        if _may_overlap(target, item):
            return store(e, target, _read_first(e, item))
        require_length(e, item.shape[0], target.shape[0])
        count = item.shape[0] if isinstance(item.shape[0], Const) else target.shape[0]
        e.repeat(count, lambda k: store(e, row(e, target, k), row(e, item, k)))
    else:
        source = element_or_row(e, item) if isinstance(item, ArrayView) else item
        e.repeat(target.shape[0], lambda k: store(e, row(e, target, k), source))


def _depth(item: Item) -> int:
    if isinstance(item, tuple) and is_tuple(item):
        return 1 + max(map(_depth, item), default=0)
    return item.ndim if isinstance(item, ArrayView | Small) else 0


def _may_overlap(target: ArrayView, source: ArrayView) -> bool:
    """Copying in order is right between two rows of one array, but not between shifted slices."""
    for to in target.windows:
        for of in source.windows:
            aligned = (to.moves, to.steps, len(to.starts)) == (of.moves, of.steps, len(of.starts))
            aligned = aligned and all(k is None or to.starts[k] == of.starts[k] for k in to.moves)
            if to.root is of.root and not aligned:
                return True
    return False


def _read_first(e: Emitter, source: ArrayView) -> Item:
    """All its elements, as nested tuples. NumPy too reads them before it writes any."""
    shape = [size.value for size in source.shape if isinstance(size, Const)]
    if len(shape) < source.ndim or not 0 < math.prod(shape) <= MOST_ELEMENTS:
        raise e.error(
            f"These two parts of {source.name} may overlap.",
            "Copy the elements in a loop, in the order that you mean.",
        )
    if not shape:
        return load(e, source)
    return tuple([_read_first(e, row(e, source, Const(I64, k))) for k in range(int(shape[0]))])
