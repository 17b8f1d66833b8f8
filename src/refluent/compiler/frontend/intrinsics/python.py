"""Python's builtins, and the `operator` module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from refluent.compiler.dtypes import I64, U64
from refluent.compiler.frontend import arithmetic, methods, sequences, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import routines
from refluent.compiler.frontend.intrinsics.registry import FUNCTIONS, intrinsic
from refluent.compiler.frontend.items import (
    NONE,
    ONE,
    ZERO,
    ArrayView,
    Complex,
    Invocation,
    Item,
    List,
    Narrow,
    Range,
    Series,
    Small,
    Static,
    Text,
    WeakFloat,
    Whole,
    is_tuple,
    noun,
)
from refluent.compiler.frontend.joins import select
from refluent.compiler.frontend.numbers import (
    as_integer,
    as_real,
    constant_integer,
    is_real,
    literal,
    number_kind,
    plain,
    rounded,
)
from refluent.compiler.ir import Value

_SPACE = Static(" ")


def _converted(e: Emitter, x: Item, *names: str) -> Item:
    """What the first of these methods that `x` has gives, or else `x`."""
    results = (methods.special(e, x, name) for name in names)
    return next((result for result in results if result is not None), x)


@intrinsic("builtins.int", "operator.index")
def to_int(e: Emitter, x: Item = ZERO) -> Item:
    value = views.number(e, _converted(e, x, "__int__", "__index__"))
    if isinstance(value, Narrow) and value.kind.bits == 64:
        return value
    return as_integer(e, value, U64 if number_kind(value) is U64 else I64)


@intrinsic("builtins.float")
def to_float(e: Emitter, x: Item = ZERO) -> Item:
    if isinstance(x, Static) and isinstance(x.value, str):
        try:
            return literal(e, float(x.value))
        except ValueError:
            raise e.error(f"{x.value!r} is not a number.", 'Did you mean float("inf")?') from None
    return as_real(e, views.number(e, _converted(e, x, "__float__", "__index__")))


@intrinsic("builtins.bool", "operator.truth")
def to_bool(e: Emitter, x: Item = ZERO) -> Item:
    return arithmetic.truth(e, x)


@intrinsic("builtins.complex", "numpy.complex64", "numpy.complex128")
def to_complex(e: Emitter, real: Item = ZERO, imag: Item = NONE) -> Item:
    if imag == NONE:
        return arithmetic.as_complex(e, _converted(e, real, "__complex__", "__float__"))
    return Complex(as_real(e, views.number(e, real)), as_real(e, views.number(e, imag)))


@intrinsic("method.conjugate", "method.conj", "numpy.conjugate")
def conjugate(e: Emitter, z: Item) -> Item:
    if isinstance(z, Complex):
        return Complex(z.real, arithmetic.unary(e, "neg", z.imag))
    return views.number(e, z)


@intrinsic("builtins.tuple")
def to_tuple(e: Emitter, iterable: Item = ()) -> Item:
    return e.bounded(sequences.elements(e, iterable))


@intrinsic("builtins.list")
def to_list(e: Emitter, iterable: Item = ()) -> Item:
    return e.bounded(List(sequences.elements(e, iterable)))


@intrinsic("numba.to_fixed_tuple")
def to_fixed_tuple(e: Emitter, array: Item, length: Item) -> Item:
    count = constant_integer(e, length, "The length")
    e.limit_tuple(count)
    return e.bounded(tuple(sequences.subscript(e, array, literal(e, k)) for k in range(count)))


@intrinsic("builtins.round", "numpy.round", "numpy.around")
def round_(e: Emitter, number: Item, ndigits: Item = NONE) -> Item:
    given = () if ndigits == NONE else (ndigits,)
    if (result := methods.special(e, number, "__round__", *given)) is not None:
        return result
    x = views.number(e, number)
    if ndigits == NONE:
        return rounded(e, "rint", x)
    digits = views.integer(e, ndigits, "The number of digits")
    is_float = is_real(number_kind(x))
    return Invocation(routines.round_float if is_float else routines.round_integer, (x, digits))


@intrinsic("builtins.divmod")
def divmod_(e: Emitter, x: Item, y: Item) -> Item:
    return arithmetic.binary(e, "divmod", x, y)


def _extreme(name: str) -> Callable[..., Item]:
    def extreme(e: Emitter, first: Item, *others: Item) -> Item:
        if not others and not (is_tuple(first) or isinstance(first, Small)):
            return Invocation(routines.extreme, (Static(min if name == "min" else max), first))
        items = (first, *others) if others else sequences.elements(e, first)
        if not items:
            raise e.error(f"{name}() is given an empty tuple.", "Give it at least one number.")
        result = reduce(partial(better, e), items)
        return views.number(e, result) if isinstance(result, ArrayView) else result

    def better(e: Emitter, a: Item, b: Item) -> Item:
        if not any(isinstance(x, tuple | Static) for x in (a, b)):
            return arithmetic.extreme(e, name, views.number(e, a), views.number(e, b))
        takes_b = arithmetic.compare(e, "lt" if name == "min" else "gt", b, a)
        return sequences.usable(e, select(e, takes_b, b, a), f"The result of {name}()")

    return extreme


FUNCTIONS["builtins.min"], FUNCTIONS["builtins.max"] = _extreme("min"), _extreme("max")


@intrinsic("builtins.len")
def length(e: Emitter, sequence: Item) -> Item:
    return sequences.length(e, sequence)


@intrinsic("builtins.range", "numba.prange")
def range_(e: Emitter, start: Item, stop: Item = NONE, step: Item = ONE) -> Item:
    """As in Numba, a float is truncated."""
    given = (ZERO, start, step) if stop == NONE else (start, stop, step)
    first, last, stride = (as_integer(e, views.number(e, x)) for x in given)
    stride = views.checked_step(e, stride)
    return Range(first, stride, views.count_steps(e, first, last, stride))


@intrinsic("builtins.enumerate")
def enumerate_(e: Emitter, iterable: Item, start: Item = ZERO) -> Item:
    source, first = sequences.series(e, iterable), views.integer(e, start, "The start")

    def at(k: Value) -> Item:
        return views.advance(e, first, k, ONE), source.at(k)

    return Series(source.count, at, source.unrolled)


@intrinsic("builtins.zip")
def zip_(e: Emitter, first: Item, *others: Item, strict: Item = NONE) -> Item:
    sources = [sequences.series(e, x) for x in (first, *others)]
    counts = [source.count for source in sources]
    if arithmetic.truth(e, strict) != arithmetic.truth(e, NONE):
        for count in counts[1:]:
            views.require_length(e, e.apply("max", count, 0), e.apply("max", counts[0], 0))
    shortest = reduce(lambda a, b: e.apply("min", a, b), counts)
    unrolled = any(source.unrolled for source in sources)
    return Series(shortest, lambda k: e.bounded(tuple([x.at(k) for x in sources])), unrolled)


@intrinsic("builtins.reversed")
def reversed_(e: Emitter, sequence: Item) -> Item:
    if (result := methods.special(e, sequence, "__reversed__")) is not None:
        return result
    if methods.owner(sequence):  # Python indexes it from the end, and ignores its `__iter__`.
        at = partial(sequences.subscript, e, sequence)
        source = Series(sequences.length(e, sequence), at, unrolled=True)
    else:
        source = sequences.series(e, sequence)
    last = e.apply("sub", source.count, 1)
    return Series(source.count, lambda k: source.at(e.apply("sub", last, k)), source.unrolled)


@intrinsic("numba.literal_unroll", "numba.literally")
def unchanged(e: Emitter, container: Item) -> Item:
    return container


@intrinsic("builtins.print")
def print_(e: Emitter, *values: Item, sep: Item = _SPACE) -> None:
    if not isinstance(sep, Static) or not isinstance(sep.value, str):
        raise e.error(f"`sep` must be a string, not {noun(sep)}.", "Give a string literal.")
    pieces = list(_joined(e, values, sep.value))
    layout = tuple(x if isinstance(x, str) else None for x in pieces)
    e.emit("print", [x for x in pieces if isinstance(x, Value)], attr=layout)


def _joined(e: Emitter, items: tuple[Item, ...], separator: str) -> Iterator[str | Value]:
    for k, item in enumerate(items):
        if k and separator:
            yield separator
        if isinstance(item, Text):
            yield from _joined(e, item, "")
        elif isinstance(item, List):
            yield from ("[", *_joined(e, item, ", "), "]")
        elif isinstance(item, tuple):
            yield from ("(", *_joined(e, item, ", "), ",)" if len(item) == 1 else ")")
        elif isinstance(item, Small):
            yield from ("[", *_joined(e, sequences.elements(e, item), " "), "]")
        elif isinstance(item, Static):
            yield str(getattr(item.value, "value", item.value))
        else:
            x = plain(e, views.number(e, item))
            yield x.double if isinstance(x, WeakFloat) else x.integer if isinstance(x, Whole) else x


def _operator(write: Callable[..., Any], name: str, **options: bool) -> Callable[..., Item]:
    return lambda e, a, b: write(e, name, a, b, **options)


def _ufunc(write: Callable[..., Any], name: str) -> Callable[..., Item]:
    return lambda e, a, b: write(e, name, _scalar(e, a), _scalar(e, b))


def _scalar(e: Emitter, x: Item) -> Item:
    return x if isinstance(x, Complex) else views.number(e, x)


for _name, (_function, _numpy) in {
    "add": ("add", "add"),
    "sub": ("sub", "subtract"),
    "mul": ("mul", "multiply"),
    "div": ("truediv", "divide"),
    "floordiv": ("floordiv", "floor_divide"),
    "mod": ("mod", "remainder"),
    "pow": ("pow", "power"),
    "and": ("and_", "bitwise_and"),
    "or": ("or_", "bitwise_or"),
    "xor": ("xor", "bitwise_xor"),
    "shl": ("lshift", "left_shift"),
    "shr": ("rshift", "right_shift"),
}.items():
    FUNCTIONS[f"operator.{_function}"] = _operator(arithmetic.binary, _name)
    FUNCTIONS[f"operator.i{_function.strip('_')}"] = _operator(
        arithmetic.binary, _name, in_place=True
    )
    FUNCTIONS[f"numpy.{_numpy}"] = _ufunc(arithmetic.binary, _name)
FUNCTIONS["builtins.pow"] = FUNCTIONS["operator.pow"]

for _name, _numpy in {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}.items():  # fmt: skip
    FUNCTIONS[f"operator.{_name}"] = _operator(arithmetic.comparison, _name)
    FUNCTIONS[f"numpy.{_numpy}"] = _ufunc(arithmetic.compare, _name)


def _define_unary(name: str, python: list[str], numpy: str) -> None:
    intrinsic(*python)(lambda e, x: arithmetic.unary(e, name, x))
    intrinsic(numpy)(lambda e, x: arithmetic.unary(e, name, _scalar(e, x)))


_define_unary("neg", ["operator.neg"], "numpy.negative")
_define_unary("pos", ["operator.pos"], "numpy.positive")
_define_unary("not", ["operator.invert"], "numpy.invert")
_define_unary("abs", ["operator.abs", "builtins.abs"], "numpy.absolute")
