"""What the methods of a named tuple use: `isinstance`, `type`, and the methods that it inherits."""

from __future__ import annotations

import functools
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from refluent.compiler.dtypes import BOOL, DType
from refluent.compiler.frontend import arithmetic, methods, sequences, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.registry import FUNCTIONS, intrinsic
from refluent.compiler.frontend.items import (
    ArrayView,
    Complex,
    Item,
    List,
    ListOrTuple,
    NamedFields,
    NarrowKind,
    Number,
    Range,
    Small,
    Static,
    noun,
    rebuild,
)
from refluent.compiler.frontend.numbers import is_real, number_kind
from refluent.compiler.frontend.objects import field_names
from refluent.compiler.ir import Const


@intrinsic("builtins.isinstance")
def is_instance(e: Emitter, obj: Item, classinfo: Item) -> Item:
    return Const(BOOL, any(issubclass(x, _classes(e, classinfo)) for x in _stands_for(e, obj)))


def _classes(e: Emitter, item: Item) -> Any:
    if isinstance(item, tuple):
        return tuple(_classes(e, x) for x in item)
    if not isinstance(item, Static) or not isinstance(item.value, type):
        raise e.error(f"A class is needed here, not {noun(item)}.", "Give one, or a tuple of them.")
    return np.ndarray if hasattr(item.value, "__dlpack__") else item.value


def _stands_for(e: Emitter, item: Item) -> list[type]:
    """A number counts as both Python's and NumPy's, and an array as any library's."""
    if cls := methods.owner(item):
        return [cls]
    if isinstance(item, Number) or (isinstance(item, ArrayView) and not item.shape):
        x = views.number(e, item)
        kind = number_kind(x)
        dtype = kind.dtype if isinstance(kind, NarrowKind) else kind
        plain = bool if kind is BOOL else float if is_real(kind) else int
        exact = [np.dtype(dtype.value).type] if isinstance(dtype, DType) else []
        return [type(getattr(x, "obj", plain())), *exact]
    if isinstance(item, ListOrTuple):
        raise e.error("This is a list on one path and a tuple on another.", "Use the same on both.")
    for ours, theirs in (
        (Complex, complex),
        (List, list),
        (tuple, tuple),
        (ArrayView, np.ndarray),
        (Small, np.ndarray),
        (Range, range),
    ):
        if isinstance(item, ours):
            return [theirs]
    return [slice if noun(item) == "a slice" else object]


@intrinsic("builtins.type")
def type_of(e: Emitter, obj: Item) -> Item:
    if (cls := methods.owner(obj)) is None:
        raise e.error(f"In a kernel, {noun(obj)} has no type().", "Use isinstance(), or `.dtype`.")
    return Static(cls)


@intrinsic("tuple.__new__", "tuple._make")
def make(e: Emitter, cls: Item, iterable: Item = ()) -> Item:
    record = _classes(e, cls)
    fields = getattr(record, "_fields", None)
    return e.bounded(rebuild(record, sequences.elements(e, iterable, fields and len(fields))))


@intrinsic("tuple._replace", "dataclasses.replace")
def replace(e: Emitter, self: NamedFields, /, **changes: Item) -> Item:
    if not isinstance(self, NamedFields):
        raise e.error(f"{noun(self)} has no fields to replace.", "Pass it as an argument.")
    fields = field_names(self.cls) if is_dataclass(self.cls) else self.cls._fields
    if unknown := sorted(changes.keys() - {*fields}):
        raise e.error(f"{noun(self)} has no field `{unknown[0]}`.", f"It has {', '.join(fields)}.")
    pairs = zip(
        fields,
        sequences.elements(e, tuple(self) if is_dataclass(self.cls) else self, len(fields)),
        strict=True,
    )
    return e.bounded(rebuild(self.cls, [changes.get(name, x) for name, x in pairs]))


def _inherited(write: Any) -> Any:
    """A method of `tuple` itself, which sees the elements whatever a subclass overrides."""

    @functools.wraps(write)
    def method(e: Emitter, self: Item, *others: Item) -> Item:
        if not isinstance(self, tuple):
            raise e.error(f"A tuple is needed here, not {noun(self)}.", "Pass `self` first.")
        return write(e, tuple(self), *others)

    return method


def _between_tuples(write: Any, name: str) -> Any:
    def method(e: Emitter, self: Item, other: Item) -> Item:
        if name != "mul" and not isinstance(other, tuple):
            return Static(NotImplemented)
        return write(e, name, self, tuple(other) if isinstance(other, tuple) else other)

    return _inherited(method)


FUNCTIONS["tuple.__getitem__"] = _inherited(sequences.subscript)
FUNCTIONS["tuple.__iter__"] = _inherited(sequences.series)
FUNCTIONS["tuple.__len__"] = _inherited(sequences.length)
FUNCTIONS["tuple.__contains__"] = _inherited(arithmetic.contains)
for _name in ("add", "mul"):
    FUNCTIONS[f"tuple.__{_name}__"] = _between_tuples(arithmetic.binary, _name)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    FUNCTIONS[f"tuple.__{_name}__"] = _between_tuples(arithmetic.compare, _name)
