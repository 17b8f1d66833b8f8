"""Replacing the derivative of a device function by the user's own."""

from __future__ import annotations

import math
from collections.abc import Iterator

from refluent.compiler.analysis.memory import WRITES
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import NONE, Item, Number, View, noun, rebuild
from refluent.compiler.frontend.numbers import as_float, detach, float_type, literal
from refluent.compiler.frontend.views import number
from refluent.compiler.ir import Block, Space, Value

# A rule may call its own function, whose derivative is the rule again. Past this order of
# derivative the unfolding stops, with slopes of NaN.
HIGHEST_ORDER = 3

_REMEDY = "Return one partial for each argument, with None for a constant or an array."


def attach(
    e: Emitter, result: Item, arguments: tuple[Item, ...], slopes: Item, rule: Block
) -> Item:
    """`result`, with `slopes` as its partials in `arguments`. `rule` computed the slopes."""
    for op in rule.walk():
        if op.name in WRITES and op.array.space is not Space.LOCAL:
            e.position = op.position
            raise e.error(
                f"A derivative rule writes to {op.array.name}.",
                "A rule only computes partials: move the write into the kernel.",
            )
    return _attach(e, result, arguments, slopes)


def attach_unknown(e: Emitter, result: Item, arguments: tuple[Item, ...]) -> Item:
    def unknown(item: Item) -> Item:
        if isinstance(item, tuple):
            return tuple(map(unknown, item))
        return literal(e, math.nan) if _is_scalar(item) else NONE

    if isinstance(result, tuple):
        return rebuild(type(result), [attach_unknown(e, y, arguments) for y in result])
    return _attach(e, result, arguments, unknown(arguments))


def _attach(e: Emitter, result: Item, arguments: tuple[Item, ...], slopes: Item) -> Item:
    if isinstance(result, tuple):
        if not isinstance(slopes, tuple) or len(slopes) != len(result):
            raise e.error(
                f"The function returns {noun(result)}, but its derivative {noun(slopes)}.",
                "Return a tuple of partials for each result.",
            )
        pairs = zip(result, slopes, strict=True)
        return rebuild(type(result), [_attach(e, y, arguments, row) for y, row in pairs])
    if not _is_scalar(result):
        raise e.error(
            f"A function with its own derivative must return numbers, not {noun(result)}.",
            "Return the values, and store them in the caller.",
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
    return isinstance(item, Number) or (isinstance(item, View) and not item.shape)
