"""Where paths meet: the kind that holds two items, and items as flat lists of IR values.

A kind is `None` for a variable that is not assigned, a `NumberKind`, a `TupleType`, a `ViewKind`,
a `SmallKind`, or a `Static` or `Conflict` itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from itertools import product, repeat
from typing import Any, TypeAlias

from refluent.compiler.dtypes import BOOL, F32, F64, I64, DType
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import (
    UNSET,
    ZERO,
    ArrayView,
    Complex,
    Conflict,
    Item,
    Narrow,
    NarrowKind,
    Number,
    Small,
    Static,
    WeakFloat,
    Whole,
    Window,
    class_of,
    noun,
    plain_class,
    rebuild,
)
from refluent.compiler.frontend.numbers import (
    WEAK,
    NumberKind,
    WholeKind,
    as_float,
    as_integer,
    as_value,
    element,
    element_kind,
    number_kind,
    promote,
)
from refluent.compiler.frontend.objects import has_own_operators
from refluent.compiler.ir import FALSE, TRUE, Array, Block, Const, Value

Fixed: TypeAlias = tuple[Value | None, ...]  # The values that all paths agree on; None elsewhere.


@dataclass(frozen=True, slots=True)
class TupleType:
    cls: type
    elements: tuple[Kind, ...]


@dataclass(frozen=True, slots=True)
class ViewKind:
    """`windows` maps each layout that the view may have to that window's starts and steps."""

    name: str
    shape: Fixed
    windows: dict[Any, Fixed]


@dataclass(frozen=True, slots=True)
class SmallKind:
    """`roots` are those of the views that it has met, whose elements are read where paths join."""

    shape: tuple[int, ...]
    element: Kind
    origins: frozenset[Hashable]
    roots: frozenset[Array] = frozenset()


Kind: TypeAlias = NumberKind | TupleType | ViewKind | SmallKind | Static | Conflict | None


class Unread(Enum):
    """A variable on a path that has returned, where any value will do."""

    ANY = "any"


Side: TypeAlias = Item | Unread | None


def kind_of(item: Item | None) -> Kind:
    if item is None or item is UNSET:
        return None
    if isinstance(item, Number):
        return number_kind(item)
    if isinstance(item, tuple):
        return TupleType(class_of(item), tuple(map(kind_of, item)))
    if isinstance(item, Small):
        return SmallKind(item.shape, reduce(join, map(kind_of, item.elements)), item.origins)
    if isinstance(item, ArrayView):
        sizes = {size for window in item.windows for size in window.root.shape}

        def fixed(values: tuple[Value, ...]) -> Fixed:
            return tuple(x if isinstance(x, Const) or x in sizes else None for x in values)

        windows = {layout: fixed(w.starts + w.steps) for layout, w in _layouts(item).items()}
        return ViewKind(item.name, fixed(item.shape), windows)
    if isinstance(item, Static | Conflict):
        return item
    return Conflict(f"is {noun(item)} made inside a branch or a loop")


def _layouts(view: ArrayView) -> dict[Hashable, Window]:
    seen: Counter[Hashable] = Counter()
    layouts: dict[Hashable, Window] = {}
    for window in view.windows:
        layout = (window.root, len(window.starts), window.moves, window.is_complex)
        seen[layout] += 1
        layouts[(*layout, seen[layout])] = window
    return layouts


def join(a: Kind, b: Kind) -> Kind:
    """The kind that holds both."""
    if a is None or b is None:
        return _or_unassigned(b if a is None else a)
    if isinstance(a, Conflict) or a == b:
        return a
    if isinstance(b, Conflict):
        return b
    if isinstance(a, ViewKind) and isinstance(b, ViewKind) and len(a.shape) == len(b.shape):
        return _join_views(a, b)
    if joined := _join_small(a, b) or _join_small(b, a):
        return joined
    a, b = _as_scalar(a), _as_scalar(b)
    if isinstance(a, NumberKind) and isinstance(b, NumberKind):
        return promote(a, b)
    a, b = _as_complex(a, like=b), _as_complex(b, like=a)
    if isinstance(a, TupleType) and isinstance(b, TupleType) and _are_alike(a, b):
        cls = a.cls if a.cls is b.cls else plain_class(a.cls, b.cls)
        return TupleType(cls, tuple(map(join, a.elements, b.elements)))
    return Conflict(f"is {_noun(a)} on one path and {_noun(b)} on another")


def _join_small(a: Kind, b: Kind) -> Kind:
    if isinstance(a, SmallKind) and isinstance(b, ViewKind) and len(b.shape) == len(a.shape):
        if any(
            isinstance(n, Const) and n.value != m for n, m in zip(b.shape, a.shape, strict=True)
        ):
            return None
        roots = frozenset(root for root, *_ in b.windows)
        b = SmallKind(a.shape, _as_scalar(replace(b, shape=())), frozenset(), roots)
    if not (isinstance(a, SmallKind) and isinstance(b, SmallKind) and a.shape == b.shape):
        return None
    return SmallKind(a.shape, join(a.element, b.element), a.origins | b.origins, a.roots | b.roots)


def _are_alike(a: TupleType, b: TupleType) -> bool:
    """Tuples of two classes can meet as a plain one, unless an operator would tell."""
    is_plain = (cls is not Complex and not has_own_operators(cls) for cls in (a.cls, b.cls))
    return len(a.elements) == len(b.elements) and (a.cls is b.cls or all(is_plain))


def _or_unassigned(kind: Kind) -> Kind:
    """An array that is not assigned has size 0, so that indexing it is an error."""
    if isinstance(kind, TupleType):
        return replace(kind, elements=tuple(map(_or_unassigned, kind.elements)))
    if isinstance(kind, ViewKind) and kind.shape:
        return replace(kind, shape=(None,) * len(kind.shape))
    return _as_scalar(kind)


def _join_views(a: ViewKind, b: ViewKind) -> ViewKind:
    def agreed(first: Fixed, second: Fixed) -> Fixed:
        return tuple(x if x == y else None for x, y in zip(first, second, strict=True))

    windows = {
        layout: agreed(fixed, a.windows.get(layout, fixed))
        for layout, fixed in (a.windows | b.windows).items()
    }
    roots = dict.fromkeys(root.name for root, *_ in windows)
    name = a.name if a.name == b.name else " or ".join(roots)
    return ViewKind(name, agreed(a.shape, b.shape), windows)


def _as_scalar(kind: Kind) -> Kind:
    if not isinstance(kind, ViewKind) or kind.shape:
        return kind
    scalar: NumberKind = BOOL
    for root, *_ in kind.windows:
        is_weak = root.data is not None and root.dtype is F64
        scalar = promote(scalar, WEAK if is_weak else element_kind(root.dtype))
    is_pair = any(layout[3] for layout in kind.windows)
    return TupleType(Complex, (scalar, scalar)) if is_pair else scalar


def _as_complex(kind: Kind, like: Kind) -> Kind:
    if isinstance(kind, NumberKind) and isinstance(like, TupleType) and like.cls is Complex:
        return TupleType(Complex, (kind, I64))
    return kind


def _noun(kind: Kind) -> str:
    return "a number" if isinstance(kind, NumberKind) else noun(build(kind, repeat(ZERO)))


def flatten(e: Emitter, item: Any, kind: Kind) -> list[Value]:
    """The IR values of `item` as a `kind`. One that is not assigned gives zeros."""
    if isinstance(kind, SmallKind):
        elements = item.elements if isinstance(item, Small) else [None] * math.prod(kind.shape)
        if isinstance(item, ArrayView):
            for size, n in zip(item.shape, kind.shape, strict=True):
                message = f"an axis has {{}} elements on one path, and {n} on another"
                e.require(e.apply("eq", size, n), ValueError, message, size)
            elements = load_all(e, item, kind.shape)
        for root in kind.roots:
            e.read_early[root] |= kind.origins
        return [value for x in elements for value in flatten(e, x, kind.element)]
    if isinstance(kind, TupleType):
        item = load(e, item) if isinstance(item, ArrayView) else item
        if not isinstance(item, tuple):
            item = (item, *[None] * len(kind.elements))[: len(kind.elements)]
        pairs = zip(item, kind.elements, strict=True)
        return [value for pair in pairs for value in flatten(e, *pair)]
    if isinstance(kind, ViewKind):
        return _flatten_view(e, item if isinstance(item, ArrayView) else None, kind)
    if not isinstance(kind, NumberKind):
        return []
    x = load(e, item) if isinstance(item, ArrayView) else item or ZERO
    if isinstance(kind, WholeKind):
        return [as_integer(e, x), *flatten(e, x, kind.real)]
    if isinstance(kind, NarrowKind):
        return [as_integer(e, x)]
    if isinstance(kind, DType):
        return [as_value(e, x, kind)]
    return [as_float(e, x, F32), as_float(e, x, F64)]


def _flatten_view(e: Emitter, view: ArrayView | None, kind: ViewKind) -> list[Value]:
    def varying(values: Sequence[Value] | None, fixed: Fixed) -> list[Value]:
        return [values[k] if values else ZERO for k, x in enumerate(fixed) if x is None]

    own = _layouts(view) if view else {}
    values = varying(view.shape if view else None, kind.shape)
    for layout, fixed in kind.windows.items():
        window = own.get(layout)
        values += varying(window.starts + window.steps if window else None, fixed)
    if len(kind.windows) > 1:
        places = [list(kind.windows).index(layout) for layout in own]
        selector = view.selector if view else ZERO
        if places != list(range(len(places))):
            selector = pick(e, selector, len(places), lambda k: Const(I64, places[k]))
        values.append(selector)
    return values


def build(kind: Kind, values: Iterator[Value]) -> Any:
    """The inverse of `flatten`."""

    def filled(fixed: Fixed) -> tuple[Value, ...]:
        return tuple([x or next(values) for x in fixed])

    match kind:
        case None:
            return UNSET
        case DType():
            return next(values)
        case NarrowKind():
            return Narrow(next(values), kind)
        case WholeKind(real):
            return Whole(next(values), build(real, values))
        case TupleType(cls, elements):
            return rebuild(cls, [build(x, values) for x in elements])
        case SmallKind(sizes, each, origins):
            return Small(
                sizes, tuple([build(each, values) for _ in range(math.prod(sizes))]), origins
            )
        case ViewKind():
            shape, windows = filled(kind.shape), []
            for (root, rank, moves, is_pair, _), fixed in kind.windows.items():
                numbers = filled(fixed)
                windows.append(Window(root, numbers[:rank], moves, numbers[rank:], is_pair))
            selector = next(values) if len(windows) > 1 else ZERO
            return ArrayView(kind.name, shape, tuple(windows), selector)
    return WeakFloat(next(values), next(values)) if kind is WEAK else kind


def merge(
    e: Emitter, condition: Value, blocks: Sequence[Block], pairs: Sequence[Sequence[Side]]
) -> list[Any]:
    """Emits the `if` that runs one of `blocks`, and gives one item for each pair of outcomes."""
    inner = {op for block in blocks for op in block.ops}
    plans: list[tuple[Kind, list[tuple[Value, Value]]]] = []
    for pair in pairs:
        kinds = [kind_of(item) for item in pair if not isinstance(item, Unread)]
        kind, sides = kinds[0] if len(kinds) == 1 else join(*kinds), []
        for item, block in zip(pair, blocks, strict=True):
            if not isinstance(item, Unread):
                with e.inside(block):
                    sides.append(flatten(e, item, kind))
        if len(sides) == 1:
            filler = [Const(x.type, 0) if x.op in inner else x for x in sides[0]]
            sides.insert(0 if isinstance(pair[0], Unread) else 1, filler)
        plans.append((kind, list(zip(*sides, strict=True))))
    chosen = _emit_choice(e, condition, blocks, [both for _, leaves in plans for both in leaves])
    return [build(kind, map(chosen.__getitem__, leaves)) for kind, leaves in plans]


def _emit_choice(
    e: Emitter, condition: Value, blocks: Sequence[Block], leaves: list[tuple[Value, Value]]
) -> dict[tuple[Value, Value], Value]:
    chosen = {(a, b): a for a, b in leaves if a == b}
    chosen[TRUE, FALSE] = condition
    if (FALSE, TRUE) in leaves:
        chosen[FALSE, TRUE] = e.apply("not", condition)
    differing = [both for both in dict.fromkeys(leaves) if both not in chosen]
    if not any(block.ops for block in blocks):
        return chosen | {both: e.apply("select", condition, *both) for both in differing}
    for side, block in enumerate(blocks):
        block.results = tuple(both[side] for both in differing)
    results = e.emit("if", (condition,), [a.type for a, _ in differing], blocks=tuple(blocks))
    return chosen | dict(zip(differing, results, strict=True))


def choose(
    e: Emitter, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """What one of two functions emits. Neither may assign to a variable."""
    if isinstance(condition, Const):
        return then() if condition.value else otherwise()
    blocks, outcomes = (Block(), Block()), []
    for block, write in zip(blocks, (then, otherwise), strict=True):
        with e.inside(block):
            outcomes.append(write())
    return merge(e, condition, blocks, [outcomes])[0]


def select(e: Emitter, condition: Value, a: Item, b: Item) -> Any:
    return choose(e, condition, lambda: a, lambda: b)


def pick(e: Emitter, index: Value, count: int, option: Callable[[int], Any], first: int = 0) -> Any:
    """`option(index)` for an index known only at run time, by bisection."""
    if count == 1:
        return option(first)
    half = count // 2
    return choose(
        e,
        e.apply("lt", index, first + half),
        lambda: pick(e, index, half, option, first),
        lambda: pick(e, index, count - half, option, first + half),
    )


def access(e: Emitter, view: ArrayView, action: Callable[[Any, Sequence[Value]], Any]) -> Any:
    """`action(root, indices)` for whichever array holds a 0-d view."""

    def within(k: int) -> Any:
        root, indices = view.windows[k].root, view.windows[k].starts
        if len(indices) < root.ndim:
            flat, trailing = indices[0], []
            for size in root.shape[:0:-1]:
                trailing.append(e.apply("rem", flat, size))
                flat = e.apply("quot", flat, size)
            indices = (flat, *reversed(trailing))
        return action(root, indices)

    return pick(e, view.selector, len(view.windows), within)


def is_complex(view: ArrayView) -> bool:
    return any(window.is_complex for window in view.windows)


def part_of(view: ArrayView, part: int) -> ArrayView:
    """The real part of a complex view, or with 1 the imaginary part."""
    windows = (
        replace(x, starts=(*x.starts[:-1], Const(I64, part)), is_complex=False)
        for x in view.windows
    )
    return replace(view, windows=tuple(windows))


def load_all(e: Emitter, view: ArrayView, shape: Sequence[int]) -> tuple[Any, ...]:
    """Row by row, of a view that has this shape."""

    def moved(window: Window, point: Sequence[int]) -> Window:
        starts = list(window.starts)
        for move, step, index in zip(window.moves, window.steps, point, strict=True):
            if move is not None and index:
                starts[move] = e.apply("add", starts[move], e.apply("mul", step, index))
        return replace(window, starts=tuple(starts), moves=(), steps=())

    return tuple(
        load(e, replace(view, shape=(), windows=tuple([moved(x, point) for x in view.windows])))
        for point in product(*map(range, shape))
    )


def load(e: Emitter, view: ArrayView) -> Any:
    if is_complex(view):
        if not all(window.is_complex for window in view.windows):
            raise e.error(f"{view.name} is complex on only some paths.", "Use two variables.")
        return Complex(load(e, part_of(view, 0)), load(e, part_of(view, 1)))

    def read(root: Any, indices: Sequence[Value]) -> Number:
        if root.data is None:
            return element(e.load(root, indices), root.dtype)
        known = tuple(x.value for x in indices if isinstance(x, Const))
        if len(known) == root.ndim and all(map(_is_index, known, root.data.shape)):
            value: Value = Const(root.dtype.computed, root.data[known].item())
        else:
            value = e.load(root, indices) if root.data.size else Const(root.dtype.computed, 0)
        # NumPy makes tables of doubles by default, which must not widen float32 data.
        return (
            WeakFloat(e.cast(value, F32), value)
            if value.type is F64
            else element(value, root.dtype)
        )

    return access(e, view, read)


def _is_index(index: int, size: int) -> bool:
    return 0 <= index < size
