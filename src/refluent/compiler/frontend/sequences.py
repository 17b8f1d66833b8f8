"""Tuples, ranges and arrays as things to index, loop over and unpack."""

from __future__ import annotations

from functools import partial

from refluent.compiler.dtypes import I64
from refluent.compiler.frontend import methods, sizes, small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import (
    NONE,
    UNSET,
    ArrayView,
    Conflict,
    Item,
    List,
    ListOrTuple,
    NamedFields,
    Range,
    Series,
    Slice,
    Small,
    class_of,
    is_tuple,
    noun,
    plain_class,
)
from refluent.compiler.frontend.joins import pick
from refluent.compiler.frontend.numbers import constant, constant_integer
from refluent.compiler.ir import Const, Value


def usable(e: Emitter, item: Item, subject: str) -> Item:
    """`item`, unless paths that disagree about its type have met."""
    if isinstance(item, Conflict):
        raise e.error(
            f"{subject} {item.reason}.",
            "Give it one type on every path, or use a separate variable for each.",
        )
    if isinstance(item, tuple):
        for element in item:
            usable(e, element, f"{subject} has an element that")
    return item


def series(e: Emitter, item: Item) -> Series:
    if isinstance(item, Series):
        return item
    if (iterator := methods.special(e, item, "__iter__")) is not None:
        return series(e, iterator)
    if isinstance(item, Range):
        return Series(item.count, lambda k: views.advance(e, item.start, k, item.step))
    if isinstance(item, ArrayView) and item.shape:
        return Series(item.shape[0], lambda k: views.element_or_row(e, views.row(e, item, k)))
    if isinstance(item, Small):
        return series(e, tuple(map(item.row, range(item.shape[0]))))
    if isinstance(item, tuple) and is_tuple(item):
        return Series(Const(I64, len(item)), lambda k: _element(e, item, k), unrolled=True)
    raise e.error(
        f"A sequence is needed here, not {noun(item)}.", "Give a range, an array or a tuple."
    )


def length(e: Emitter, item: Item) -> Value:
    """`len(item)`."""
    if known := methods.evaluated(e, len, item):
        return known
    if (result := methods.special(e, item, "__len__")) is not None:
        return views.integer(e, result, "A length")
    count = series(e, tuple(item) if isinstance(item, NamedFields) else item).count
    return count if isinstance(item, ArrayView) else e.apply("max", count, 0)


def elements(e: Emitter, item: Item, expected: int | None = None) -> tuple[Item, ...]:
    """All of a sequence whose length is known now, or is `expected`."""
    if item is UNSET and expected is not None:
        return (UNSET,) * expected
    source = series(e, item)
    known = constant(source.count)
    if expected is None and known is None:
        sizes.ask_for(e, source.count)
        raise e.error(
            f"The length of {noun(item)} is not known until the kernel runs.",
            "Loop over it, or unpack it into a fixed number of variables.",
        )
    if expected is not None and source.unrolled and known not in (None, expected):
        raise e.error(
            f"{known} values cannot be unpacked into {expected} variables.",
            "Give one variable for each value.",
        )
    if expected is not None:
        views.require_length(e, source.count, Const(I64, expected))
    count = int(known or 0) if expected is None else expected
    e.limit_tuple(count)
    return tuple([source.at(Const(I64, k)) for k in range(count)])


def array_key(e: Emitter, key: Item) -> Item:
    """In an array's index, a list means an array."""

    def part(item: Item) -> Item:
        if isinstance(item, ListOrTuple):
            raise e.error(
                "This index is a list on one path and a tuple on another.",
                "A list selects rows, and a tuple one element: use the same on every path.",
            )
        is_list = isinstance(item, tuple) and plain_class(class_of(item)) is List
        return small.values(e, item) if is_list else item

    key = part(key)
    return tuple(map(part, key)) if isinstance(key, tuple) and is_tuple(key) else key


def subscript(e: Emitter, item: Item, key: Item) -> Item:
    """`item[key]`."""
    if small.is_array(item):
        key = array_key(e, key)
        if found := small.gather(e, key, partial(subscript, e, item)):
            return found
    if isinstance(item, Small):
        return small.subscript(e, item, key)
    if isinstance(item, ArrayView):
        return views.element_or_row(e, views.subscript(e, item, key))
    if item is UNSET:
        return item
    if (result := methods.special(e, item, "__getitem__", key)) is not None:
        return result
    cls = plain_class(class_of(item)) if isinstance(item, tuple) else tuple
    item = tuple(item) if isinstance(item, NamedFields) else item
    if not is_tuple(item) and not isinstance(item, Range):
        raise e.error(
            f"Only arrays and tuples can be indexed, and this is {noun(item)}.",
            "Remove the index, or check the number of axes of the array.",
        )
    if isinstance(key, Slice):
        bounds = [
            None if x == NONE else constant_integer(e, x, "A bound of a tuple's slice")
            for x in (key.start, key.stop, key.step)
        ]
        if bounds[2] == 0:
            raise e.error("The step of a slice is zero.", "Give another step.")
        return cls(elements(e, item)[slice(*bounds)])
    source, index = series(e, item), views.integer(e, key, "An index")
    if isinstance(item, tuple) and isinstance(index, Const):
        if not -len(item) <= index.value < len(item):
            raise e.error(
                f"Index {index.value} is out of range for {noun(item)}.",
                "If this is a shape, check the number of axes of the tensor that was passed.",
            )
        return item[index.value]
    count = e.apply("max", source.count, 0)
    return source.at(views.checked_index(e, index, [count], 0, noun(item)))


def _element(e: Emitter, item: tuple[Item, ...], index: Value) -> Item:
    if not item:
        return UNSET
    if isinstance(index, Const):
        return item[index.value % len(item)]
    return usable(e, pick(e, index, len(item), item.__getitem__), "The tuple's element")
