"""What a Python expression stands for while a kernel is being translated.

A bool, a 64-bit integer or a float of known precision is an IR `Value`, and a tuple is a Python
tuple of items. Everything else is one of the classes here, and none of them reaches the IR.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from refluent.compiler.dtypes import BOOL, I64, DType
from refluent.compiler.ir import Array, Const, Value

ZERO, ONE = Const(I64, 0), Const(I64, 1)

# What a variable reads as before any assignment. It is known by identity, because within a loop it
# may stand for a tuple that a later line assigns.
UNSET = Const(I64, 0)


@dataclass(frozen=True, slots=True)
class WeakFloat:
    """A float that has met no tensor data, computed in both precisions until one is chosen."""

    single: Value
    double: Value


@dataclass(frozen=True, slots=True)
class Whole:
    """A rounded float. It indexes as `integer`, and keeps infinities and NaN in `real`."""

    integer: Value
    real: Value | WeakFloat


@dataclass(frozen=True, slots=True)
class NarrowKind:
    """An integer type of up to 32 bits, or the uint64 that arithmetic on unsigned ones gives.

    An unsigned value is below `2**bits`. A warp's mask keeps its width through `~ & | ^`.
    """

    dtype: DType
    bits: int
    is_mask: bool = False


@dataclass(frozen=True, slots=True)
class Narrow:
    """An int64 with the type that Numba would give it. That decides shifts, `~` and bit counts."""

    value: Value
    kind: NarrowKind


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    """An int that is also an object with attributes, as a member of an `IntEnum` is."""

    value: Value
    obj: Any


class NamedFields(tuple[Any, ...]):
    """A tuple of the user's class `cls`. It is no instance, so their methods never run here."""

    cls: Any


class List(tuple[Any, ...]):
    """A list. It acts as a tuple, except that as an index it means an array."""


class ListOrTuple(tuple[Any, ...]):
    """A list on one path and a tuple on another."""


class Complex(NamedTuple):
    """A complex number, as two numbers."""

    real: Any
    imag: Any


class Text(tuple[Any, ...]):
    """The parts of an f-string that is being printed."""


@dataclass(frozen=True, slots=True)
class Window:
    """Where a view's elements lie in `root`.

    Element 0 is at the coordinates `starts`, and the view's axis `k` advances coordinate `moves[k]`
    by `steps[k]`. There is a coordinate for each axis of `root`, or one that counts through it all.
    """

    root: Array
    starts: tuple[Value, ...]
    moves: tuple[int | None, ...]
    steps: tuple[Value, ...]
    is_complex: bool = False  # If so, the last coordinate chooses the real or the imaginary part.


@dataclass(frozen=True, slots=True)
class ArrayView:
    """An array, a row, a slice or one element. It lies in `windows[selector]`."""

    name: str
    shape: tuple[Value, ...]
    windows: tuple[Window, ...]
    selector: Value = ZERO

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, slots=True)
class Small:
    """A vector or a matrix as numbers, row by row. `origins` say where it may have been made."""

    shape: tuple[int, ...]
    elements: tuple[Any, ...]
    origins: frozenset[Hashable] = frozenset()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def row(self, k: int) -> Any:
        size = len(self.elements) // self.shape[0]
        elements = self.elements[k * size : (k + 1) * size]
        return Small(self.shape[1:], elements, self.origins) if self.ndim > 1 else elements[0]


@dataclass(frozen=True, slots=True, eq=False)
class Static:
    """A Python object known at compile time: None, a string, a dtype, a function or a module."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        if isinstance(self.value, str) and isinstance(other.value, str):
            return self.value == other.value
        return self.value is other.value

    def __hash__(self) -> int:
        return hash(self.value) if isinstance(self.value, str) else id(self.value)


NONE = Static(None)


@dataclass(frozen=True, slots=True)
class Range:
    """`range(...)`. An empty one may have a negative count."""

    start: Value
    step: Value
    count: Value


@dataclass(frozen=True, slots=True)
class Series:
    """Something to loop over. `at(k)` emits element `k`. A loop over a tuple is `unrolled`."""

    count: Value
    at: Callable[[Value], Item]
    unrolled: bool = False


@dataclass(frozen=True, slots=True)
class Slice:
    """`start:stop:step` within a subscript."""

    start: Item = NONE
    stop: Item = NONE
    step: Item = NONE


@dataclass(frozen=True, slots=True)
class Invocation:
    """A function with its first arguments: a method, or a call that an intrinsic hands on."""

    function: Any
    arguments: tuple[Item, ...]


@dataclass(frozen=True, slots=True)
class Conflict:
    """Things that no one variable can hold, on paths that met. Only reading it is an error."""

    reason: str


Number: TypeAlias = Value | Narrow | Member | WeakFloat | Whole
Item: TypeAlias = (
    Number
    | ArrayView
    | Small
    | Static
    | Range
    | Series
    | Slice
    | Invocation
    | Conflict
    | tuple[Any, ...]
)


def is_tuple(item: object) -> bool:
    return isinstance(item, tuple) and not isinstance(item, Complex)


def rebuild(cls: Any, elements: Any) -> tuple[Any, ...]:
    """A tuple that stands for one of class `cls`."""
    if cls is list:
        return List(elements)
    if cls in (tuple, List, ListOrTuple, Complex):
        return tuple.__new__(cls, elements)
    record = NamedFields(elements)
    record.cls = cls
    return record


def class_of(item: tuple[Any, ...]) -> type:
    return item.cls if isinstance(item, NamedFields) else type(item)


def plain_class(*classes: type) -> type:
    """What sequences of these classes are as one, without the user's methods."""
    lists = {issubclass(cls, List | list) for cls in classes}
    if ListOrTuple in classes or len(lists) > 1:
        return ListOrTuple
    return List if True in lists else tuple


def noun(item: Item) -> str:
    """What to call `item` in a message."""
    match item:
        case Value():
            return "a float" if item.type.is_float else "a bool" if item.type is BOOL else "an int"
        case WeakFloat():
            return "a float"
        case Whole() | Narrow() | Member():
            return "an int"
        case Complex():
            return "a complex number"
        case NamedFields():
            return f"a {item.cls.__name__}"
        case List():
            return f"a list of {len(item)}"
        case tuple():
            return f"a tuple of {len(item)}"
        case ArrayView():
            return f"a {item.ndim}-d array"
        case Small():
            return f"an array of shape {item.shape}"
        case Static(None):
            return "None"
        case Static(value):
            name = getattr(value, "__name__", None)
            return f"`{name}`" if isinstance(name, str) else f"a Python {type(value).__name__}"
    return {Range: "a range", Series: "an iterator", Slice: "a slice"}.get(type(item), "a method")
