"""Replacing the derivative of a device function by the user's own."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from refluent.compiler.frontend.emitter import MAX_NESTING, MAX_OPERATIONS, Emitter
from refluent.compiler.frontend.items import (
    NONE,
    ZERO,
    ArrayView,
    Item,
    Number,
    class_of,
    noun,
    rebuild,
)
from refluent.compiler.frontend.numbers import as_float, detach, float_type
from refluent.compiler.frontend.views import number
from refluent.compiler.ir import Array, Block, Value
from refluent.compiler.operations import WRITES

# A rule may call its own function, whose derivative is the rule again. Each unfolding gives one
# more order of derivative, and the next is refused. Every kernel pays for them when it is compiled.
_LEAST_ORDER, _HIGHEST_ORDER = 3, 8
_MOST_OPERATIONS = 2000

_REMEDY = (
    "Return one partial for each argument, with None for a constant or an array. "
    "To give an array a derivative, use @function.adjoint."
)


def may_unfold(e: Emitter, starts: list[int]) -> bool:
    """Whether to inline a rule within itself again. `starts` has `e.spent` at each time so far."""
    if len(starts) < _LEAST_ORDER:
        return True
    has_room = e.spent < MAX_OPERATIONS // 4 and e.depth < MAX_NESTING // 2
    return has_room and len(starts) < _HIGHEST_ORDER and e.spent - min(starts) < _MOST_OPERATIONS


def attach(
    e: Emitter,
    result: Item,
    arguments: tuple[Item, ...],
    slopes: Item,
    rule: Block,
    own: Collection[Array],
) -> Item:
    """`result`, with `slopes` as its partials in `arguments`.

    `rule` computed the slopes, and declared the local arrays in `own`.
    """
    refuse_writes(e, rule, own)
    return _attach(e, result, arguments, slopes)


def refuse_writes(e: Emitter, rule: Block, own: Collection[Array]) -> None:
    for op in rule.walk():
        if op.name in WRITES and op.array not in own:
            e.position = op.position
            raise e.error(
                f"A derivative rule writes to {op.array.name}.",
                "A rule only computes partials: move the write into the kernel.",
            )


def attach_unknown(e: Emitter, result: Item, arguments: tuple[Item, ...]) -> Item:
    """`result`, whose derivative in any of `arguments` is refused."""

    def everything(item: Item) -> Item:
        if isinstance(item, tuple):
            return tuple(map(everything, item))
        return ZERO if _is_scalar(item) else NONE

    if isinstance(result, tuple):
        return rebuild(class_of(result), [attach_unknown(e, y, arguments) for y in result])
    y, inputs = number(e, result), [x for x, _ in _terms(e, arguments, everything(arguments))]
    if not inputs:
        return detach(e, y)
    precision = float_type(e, y, *inputs)
    value = e.apply("detach", as_float(e, y, precision))
    for x in inputs:
        value = e.apply("unknown_slope", value, e.cast(x, precision))
    return value


def _attach(e: Emitter, result: Item, arguments: tuple[Item, ...], slopes: Item) -> Item:
    if isinstance(result, tuple):
        if not isinstance(slopes, tuple) or len(slopes) != len(result):
            raise e.error(
                f"The function returns {noun(result)}, but its derivative {noun(slopes)}.",
                "Return a tuple of partials for each result.",
            )
        pairs = zip(result, slopes, strict=True)
        return rebuild(class_of(result), [_attach(e, y, arguments, row) for y, row in pairs])
    if not _is_scalar(result):
        raise e.error(
            f"A function with its own derivative must return numbers, not {noun(result)}.",
            "Return a tuple, or give it a rule with @function.adjoint, which takes arrays.",
        )
    if len(arguments) == 1 and not (isinstance(slopes, tuple) and len(slopes) == 1):
        slopes = (slopes,)
    y, terms = number(e, result), list(_terms(e, arguments, slopes))
    if not terms:
        return detach(e, y)
    precision = float_type(e, y, *[x for x, _ in terms])
    value = e.apply("detach", as_float(e, y, precision))
    for x, slope in terms:
        value = e.apply("attach", value, e.cast(x, precision), as_float(e, slope, precision))
    return value


def _terms(e: Emitter, argument: Item, slope: Item) -> Iterator[tuple[Value, Number]]:
    """Each argument that can have a derivative, with its partial."""
    if slope == NONE:
        return
    if isinstance(argument, tuple) and isinstance(slope, tuple) and len(slope) == len(argument):
        for pair in zip(argument, slope, strict=True):
            yield from _terms(e, *pair)
    elif not _is_scalar(argument) or not _is_scalar(slope):
        raise e.error(f"The derivative gives {noun(slope)} for {noun(argument)}.", _REMEDY)
    elif isinstance(x := number(e, argument), Value) and x.type.is_float:
        yield x, number(e, slope)


def _is_scalar(item: Item) -> bool:
    return isinstance(item, Number) or (isinstance(item, ArrayView) and not item.shape)
