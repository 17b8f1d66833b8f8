"""Local arrays that outlive the iteration of a loop that declared them.

A declaration is one piece of memory, but in Python it gives a new array each time that it runs:

    for _ in range(n):
        f = matmul(a, f)  # `matmul` declares its result, and reads the one from last time.

So at the end of an iteration, an array that a variable still refers to is copied to a *keeper*, and
the variable is pointed there. A keeper has a slot for each view that may need one, so variables
that share an array go on sharing it. Where nothing reads the variable again, the copy is dead code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

from refluent.compiler.dtypes import BOOL, I64
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import ONE, ZERO, ArrayView, Item, Window, class_of, rebuild
from refluent.compiler.frontend.joins import pick
from refluent.compiler.ir import FALSE, Array, Const, Hint, Value

_NO_SLOT = Const(I64, -1)


def carry_arrays(
    e: Emitter, loop: Hashable, variables: dict[str, Item], declared: list[Array]
) -> dict[str, Item]:
    """`variables`, with none left referring to an array that this iteration `declared`."""
    for root in declared:
        views = [view for item in variables.values() for view in _views(item)]
        if not any(_may_be_in(view, root) for view in views):
            continue
        fresh = replace(root, shape=(ONE, *root.shape))
        keeper = e.arrays.setdefault((loop, root, root.shape), fresh)
        e.declared.append(keeper)
        holders = [x for x in views if _may_be_in(x, root) or _may_be_in(x, keeper)]
        slot = _free_slot(e, keeper, holders)
        is_wanted = e.term(FALSE)
        for view in holders:
            is_wanted |= _is_in(e, view, root)
        e.branch(is_wanted.value, partial(_copy, e, root, keeper, slot))
        move = partial(_moved, e, root, keeper, slot)
        variables = {name: _map_views(move, item) for name, item in variables.items()}
    return variables


def _views(item: Item) -> Iterator[ArrayView]:
    if isinstance(item, ArrayView):
        yield item
    elif isinstance(item, tuple):
        for element in item:
            yield from _views(element)


def _map_views(change: Callable[[ArrayView], Item], item: Item) -> Item:
    if isinstance(item, tuple):
        return rebuild(class_of(item), [_map_views(change, x) for x in item])
    return change(item) if isinstance(item, ArrayView) else item


def _may_be_in(view: ArrayView, array: Array) -> bool:
    return any(window.root is array for window in view.windows)


def _is_in(e: Emitter, view: ArrayView, array: Array) -> Value:
    windows = view.windows
    return pick(e, view.selector, len(windows), lambda k: Const(BOOL, windows[k].root is array))


def _free_slot(e: Emitter, keeper: Array, holders: list[ArrayView]) -> Value:
    """The first slot that no view lies in. If any needs a slot, the others cannot fill them all."""

    def slot_of(view: ArrayView, k: int) -> Value:
        root, starts = view.windows[k].root, view.windows[k].starts
        if root is not keeper:
            return _NO_SLOT
        is_flat = len(starts) < keeper.ndim
        return (e.term(starts[0]) // e.product(keeper.shape[1:])).value if is_flat else starts[0]

    staying = [view for view in holders if _may_be_in(view, keeper)]
    last = min(len(staying), len(holders) - 1)
    taken = [pick(e, x.selector, len(x.windows), partial(slot_of, x)) for x in staying if last]
    slot: Value = Const(I64, last)
    for k in reversed(range(last)):
        is_taken = e.term(FALSE)
        for other in taken:
            is_taken |= e.term(other).eq(k)
        slot = is_taken.select(slot, k).value
    keeper.shape = (e.apply("max", keeper.shape[0], last + 1), *keeper.shape[1:])
    return slot


def _copy(e: Emitter, root: Array, keeper: Array, slot: Value, *indices: Value) -> None:
    if len(indices) < root.ndim:
        e.repeat(root.shape[len(indices)], partial(_copy, e, root, keeper, slot, *indices))
        return
    attr = Hint.MOVING if e.debug else None
    (value,) = e.emit("load", indices, (root.dtype.computed,), attr, root)
    e.emit("store", (slot, *indices, value), (), attr, keeper)


def _moved(e: Emitter, root: Array, keeper: Array, slot: Value, view: ArrayView) -> Item:
    def in_keeper(window: Window) -> Window:
        if len(window.starts) < root.ndim:
            start = e.product(root.shape) * slot + window.starts[0]
            return replace(window, root=keeper, starts=(start.value,))
        moves = tuple(None if axis is None else axis + 1 for axis in window.moves)
        return replace(window, root=keeper, starts=(slot, *window.starts), moves=moves)

    def alone(k: int) -> ArrayView:
        window = view.windows[k]
        window = in_keeper(window) if window.root is root else window
        return replace(view, windows=(window,), selector=ZERO)

    # Picking joins windows of one layout, so that their number does not grow on the way round.
    return pick(e, view.selector, len(view.windows), alone) if _may_be_in(view, root) else view
