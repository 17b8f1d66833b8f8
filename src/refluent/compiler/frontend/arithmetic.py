"""Python's operators. Each goes by the name of the IR primitive nearest to it."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial, reduce
from typing import Any, TypeGuard

import numpy as np

from refluent.compiler.dtypes import BOOL, F64, I64, U64, DType
from refluent.compiler.frontend import methods, small
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.extremes import is_never_nan
from refluent.compiler.frontend.items import (
    ONE,
    ZERO,
    ArrayView,
    Complex,
    Item,
    Narrow,
    NarrowKind,
    Number,
    Range,
    Small,
    Static,
    Whole,
    class_of,
    is_tuple,
    noun,
    plain_class,
)
from refluent.compiler.frontend.joins import load, select
from refluent.compiler.frontend.numbers import (
    WEAK,
    WholeKind,
    as_bool,
    as_integer,
    as_real,
    as_value,
    common_kind,
    constant,
    constant_integer,
    floating,
    is_exact,
    is_real,
    is_unsigned,
    literal,
    number_kind,
    plain,
)
from refluent.compiler.frontend.objects import as_dtype, class_attribute
from refluent.compiler.frontend.views import integer, number
from refluent.compiler.ir import FALSE, TRUE, Const, Fault, Value

_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}

# What is unsigned if both operands are, and the most bits of its result from those of theirs. A
# difference is not: it can be negative.
_BITS_OF_RESULT: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: max(a, b) + 1,
    "mul": lambda a, b: a + b,
    "floordiv": lambda a, b: a,
    "mod": min,
    "pow": lambda a, b: 64,
    "and": min,
    "or": max,
    "xor": max,
}
_MOST_PRODUCTS = 16  # A constant exponent up to this is multiplied out.

_ZERO_DIVISION = Fault(
    ZeroDivisionError, "integer division or modulo by zero", "Test the divisor first."
)
_NEGATIVE_POWER = Fault(
    ValueError, "an integer cannot be raised to the negative power {}", "Make the base a float."
)


def truth(e: Emitter, item: Item) -> Value:
    if isinstance(item, Complex):
        return compare(e, "ne", item, ZERO)
    if isinstance(item, Small):
        if len(item.elements) > 1:
            raise e.error(
                f"The truth of {noun(item)} is ambiguous.", "Use its any() or all(), or np.where."
            )
        return truth(e, item.elements[0])
    if isinstance(item, Static):
        return methods.evaluated(e, bool, item) or TRUE
    for name in ("__bool__", "__len__"):
        if (result := methods.special(e, item, name)) is not None:
            return as_bool(e, number(e, result))
    if isinstance(item, tuple):
        return Const(BOOL, bool(item))
    return as_bool(e, number(e, item))


def unary(e: Emitter, name: str, item: Item) -> Any:
    """`neg`, `pos`, `abs` or `not`, which is `~`."""
    method = "__invert__" if name == "not" else f"__{name}__"
    if (result := methods.special(e, item, method)) is not None:
        return result
    if small.is_array(item):
        return small.elementwise(e, partial(unary, e, name), item)
    item = scalar(e, item)
    if name == "not" and (flags := methods.of_flags(e, method, item)):
        return flags
    if isinstance(item, Complex) and name != "not":
        if name == "abs":
            return floating(e, "hypot", *item)
        return item if name == "pos" else binary(e, "sub", ZERO, item)
    x = number(e, item)
    if is_unsigned(x) or (name == "not" and _is_mask(x)):
        return _narrow_unary(e, name, x)
    kind = number_kind(x)
    if name == "not":
        if isinstance(x, Value) and not is_real(kind):
            return e.apply("not", x)
        return e.apply("not", integer(e, x, "The operand of ~"))
    if name == "pos":
        return binary(e, "sub", x, ZERO)
    if isinstance(x, Whole):
        return Whole(e.apply(name, x.integer), floating(e, name, x.real))
    if is_real(kind):
        return floating(e, name, x)
    return e.apply(name, as_integer(e, x, U64 if kind is U64 else I64))


def _is_mask(x: Number) -> TypeGuard[Narrow]:
    return isinstance(x, Narrow) and x.kind.is_mask


def _narrow_unary(e: Emitter, name: str, x: Narrow) -> Narrow:
    """As in Numba, `-` and `~` wrap within an unsigned operand's type, and give a uint64."""
    if name in ("abs", "pos"):
        return x if name == "abs" else Narrow(x.value, NarrowKind(U64, x.kind.bits))
    dtype, value = x.kind.dtype, e.apply(name, x.value)
    if dtype.is_unsigned and dtype.bits < 64:
        value = e.apply("and", value, dtype.limits[1])
    return Narrow(
        value, x.kind if name == "not" and x.kind.is_mask else NarrowKind(U64, dtype.bits)
    )


def binary(e: Emitter, name: str, left: Item, right: Item, in_place: bool = False) -> Any:
    if (result := methods.arithmetic(e, name, left, right, in_place)) is not None:
        return result
    if name == "matmul":
        return matrix_product(e, small.values(e, left), small.values(e, right))
    if small.is_array(left) or small.is_array(right):
        return small.elementwise(e, partial(_of_elements, e, name), left, right)
    left, right = scalar(e, left), scalar(e, right)
    if name == "divmod":
        left, right = number(e, left), number(e, right)
        return binary(e, "floordiv", left, right), binary(e, "mod", left, right)
    if isinstance(left, Complex) or isinstance(right, Complex):
        return _complex(e, name, as_complex(e, left), right)
    if isinstance(left, tuple) and isinstance(right, tuple) and name == "add":
        return e.bounded(plain_class(class_of(left), class_of(right))((*left, *right)))
    if isinstance(left, tuple) and name == "mul":
        times = max(0, constant_integer(e, right, "The count that repeats a tuple"))
        e.limit_tuple(max(times, times * len(left)))
        return e.bounded(plain_class(class_of(left))(tuple(left) * times))
    a, b = number(e, left), number(e, right)
    if name in ("and", "or", "xor") and _is_mask(a) and _is_mask(b):
        kind: Any = a.kind if a.kind.dtype.is_unsigned == (name == "and") else b.kind
        return Narrow(e.apply(name, a.value, b.value), kind)
    if is_unsigned(a) and (name in ("shl", "shr") or (is_unsigned(b) and name in _BITS_OF_RESULT)):
        return _unsigned(e, name, a, b)
    if name in _BITWISE:
        return _bitwise(e, name, a, b)
    if name == "pow":
        return _power(e, a, b)
    kind = common_kind(a, b, at_least=I64)
    if is_real(kind) or name == "div":
        return floating(e, name, a, b)
    if isinstance(a, Whole) and name in ("add", "sub") and _is_small(b):
        return _neighbour(e, name, a, b)
    if isinstance(b, Whole) and name == "add" and _is_small(a):
        return _neighbour(e, name, b, a)
    type = U64 if kind is U64 else I64
    x, y = as_integer(e, a, type), as_integer(e, b, type)
    if name in ("floordiv", "mod"):
        y = e.check(y, e.apply("ne", y, 0), _ZERO_DIVISION)
    result = e.apply(name, x, y)
    return _whole(e, name, result, a, b) if isinstance(kind, WholeKind) else result


def scalar(e: Emitter, item: Item) -> Item:
    """A 0-d array is read."""
    return load(e, item) if isinstance(item, ArrayView) and not item.shape else item


def _of_elements(e: Emitter, name: str, a: Item, b: Item) -> Item:
    """Unlike Python's, NumPy's booleans stay booleans."""
    are_bools = all(isinstance(x, Value) and x.type is BOOL for x in (a, b))
    return binary(e, {"add": "or", "mul": "and"}.get(name, name) if are_bools else name, a, b)


def matrix_product(e: Emitter, left: Small, right: Small) -> Item:
    """`left @ right`."""
    rows, columns = small.places(left), small.places(right)
    try:
        shape = small.checked_shape(e, np.matmul(rows, columns).shape)
    except ValueError:
        raise e.error(
            f"Arrays of the shapes {left.shape} and {right.shape} have no matrix product.",
            "The last axis of the first must match the rows of the second. For numbers use *.",
        ) from None
    columns = columns[:, None] if columns.ndim == 1 else columns
    spread = np.broadcast_arrays(
        np.atleast_2d(rows)[..., None, :], columns.swapaxes(-1, -2)[..., None, :, :]
    )
    sums = []
    for row, column in zip(*(x.reshape(-1, left.shape[-1]) for x in spread), strict=True):
        pairs = zip(row, column, strict=True)
        terms = [_of_elements(e, "mul", left.elements[i], right.elements[j]) for i, j in pairs]
        sums.append(reduce(partial(_of_elements, e, "add"), terms))
    return small.new(e, shape, sums)


def _unsigned(e: Emitter, name: str, a: Narrow, b: Number) -> Narrow:
    """Numba's uint64 arithmetic. It is done in int64 wherever the sign bit cannot matter."""
    if name in ("shl", "shr"):
        count = constant(b)
        more = 0 if name == "shr" else 64 if count is None else max(int(count), 0)
        bits = a.kind.bits + more
    else:
        assert isinstance(b, Narrow)
        bits = _BITS_OF_RESULT[name](a.kind.bits, b.kind.bits)
    if name in ("shr", "floordiv", "mod"):
        result = binary(e, name, plain(e, a), plain(e, b))
    else:
        result = binary(e, name, a.value, b.value if isinstance(b, Narrow) else b)
    return Narrow(as_integer(e, result), NarrowKind(U64, min(bits, 64)))


def extreme(e: Emitter, name: str, a: Number, b: Number) -> Number:
    """`min` or `max`. As in Numba's CUDA, a NaN is ignored."""
    kind = common_kind(a, b, at_least=I64)
    if is_real(kind):
        return floating(e, f"f{name}", a, b)
    if any(number_kind(plain(e, x)) is U64 for x in (a, b)):
        return _unsigned_extreme(e, name, a, b)
    x, y = as_integer(e, a), as_integer(e, b)
    if not isinstance(kind, WholeKind):
        result, narrow = e.apply(name, x, y), common_kind(a, b)
        return Narrow(result, narrow) if isinstance(narrow, NarrowKind) else result
    if name == "min":  # A rounded NaN's integer is the least, which only `max` ignores.
        x = _unless_nan(e, a, x, y)
        y = _unless_nan(e, b, y, x)
    return Whole(e.apply(name, x, y), floating(e, f"f{name}", a, b))


def _unsigned_extreme(e: Emitter, name: str, a: Number, b: Number) -> Number:
    """The result is unsigned, unless it is the lesser of the two and may be negative."""
    takes_b = compare(e, "lt" if name == "min" else "gt", b, a)
    result = e.apply("select", takes_b, as_integer(e, b), as_integer(e, a))
    signed = [x for x in (a, b) if not is_unsigned(x) and number_kind(x) is not U64]
    if U64 in (number_kind(a), number_kind(b)):
        may_be_negative = any((known := constant(x)) is None or known < 0 for x in signed)
        return result if name == "min" and may_be_negative else e.cast(result, U64)
    return result if name == "min" and signed else Narrow(result, NarrowKind(U64, 64))


def _unless_nan(e: Emitter, x: Number, integer: Value, otherwise: Value) -> Value:
    if not isinstance(x, Whole):
        return integer
    real = x.real if isinstance(x.real, Value) else x.real.double
    if is_never_nan(real):
        return integer
    return e.apply("select", e.apply("eq", real, real), integer, otherwise)


def _is_small(x: Number) -> bool:
    return (value := constant(x)) is not None and abs(value) < 256


def _neighbour(e: Emitter, name: str, k: Number, offset: Number) -> Whole:
    """`k + 1` and the like, which must not wrap round where a huge float has saturated `k`."""
    step = int(constant(offset) or 0) * (1 if name == "add" else -1)
    bound, limit = ("min", I64.limits[1]) if step > 0 else ("max", I64.limits[0])
    moved = e.term(as_integer(e, k)).apply(bound, limit - step) + step
    return Whole(moved.value, floating(e, name, k, offset))


def _whole(e: Emitter, name: str, result: Value, a: Number, b: Number) -> Whole:
    """Arithmetic on rounded floats is exact while they are small, and floating beyond."""
    real = floating(e, name, a, b)
    reals = [real, *[x.real for x in (a, b) if isinstance(x, Whole)]]
    exact = _every(e, [is_exact(e, x) for x in reals])
    return Whole(result, select(e, exact, result, real))


def _every(e: Emitter, conditions: list[Value]) -> Value:
    return reduce(lambda a, b: e.apply("and", a, b), conditions) if conditions else TRUE


def _bitwise(e: Emitter, name: str, a: Number, b: Number) -> Value:
    is_shift = name in ("shl", "shr")
    kind = number_kind(a) if is_shift else common_kind(a, b)
    if kind is BOOL and not is_shift:
        return e.apply(name, as_bool(e, a), as_bool(e, b))
    type = U64 if kind is U64 else I64
    x, y = (e.cast(integer(e, v, f"An operand of {_BITWISE[name]}"), type) for v in (a, b))
    if not is_shift or (isinstance(y, Const) and 0 <= y.value < 64):
        return e.apply(name, x, y)
    emptied = e.apply("shr", x, 63) if name == "shr" and type is I64 else Const(type, 0)
    shifted = e.apply(name, x, e.apply("and", y, 63))
    return select(e, e.apply("below", y, 64), shifted, emptied)


def _power(e: Emitter, base: Number, exponent: Number) -> Item:
    kind, known = common_kind(base, exponent, at_least=I64), constant(exponent)
    if is_real(kind) or (known is not None and known < 0):
        precision = common_kind(base, exponent, at_least=WEAK)
        base = as_value(e, base, precision) if isinstance(precision, DType) else as_real(e, base)
    if known == 0.5:
        return floating(e, "sqrt", base)
    if known is not None and abs(known) <= _MOST_PRODUCTS and known == int(known):
        return _multiply_out(e, base, int(known))
    if is_real(number_kind(base)):
        return floating(e, "pow", base, exponent)
    type = U64 if kind is U64 else I64
    result = _integer_power(e, as_integer(e, base, type), as_integer(e, exponent))
    return _whole(e, "pow", result, base, exponent) if isinstance(kind, WholeKind) else result


def _multiply_out(e: Emitter, base: Number | Complex, n: int) -> Item:
    if n < 0:
        return _multiply_out(e, binary(e, "div", ONE, base), -n)
    if n == 0:  # A 1 of the base's own kind.
        return ONE if isinstance(base, Complex) else like(e, 1, base)
    if n == 1:
        return base
    half = _multiply_out(e, base, n // 2)
    square = binary(e, "mul", half, half)
    return binary(e, "mul", square, base) if n % 2 else square


def like(e: Emitter, value: int, x: Number) -> Number:
    kind = common_kind(x, at_least=I64)
    if isinstance(kind, DType):
        return Const(kind, value)
    return literal(e, float(value) if kind is WEAK else value)


def _integer_power(e: Emitter, base: Value, exponent: Value) -> Value:
    if isinstance(base, Const) and isinstance(exponent, Const):
        return Const(base.type, pow(base.value, abs(exponent.value), 2**64))
    allowed = (e.term(exponent) >= 0) | e.term(base).apply("abs").eq(1)
    exponent = e.check(exponent, allowed.value, _NEGATIVE_POWER, exponent)
    if constant(base) == 2:
        return _bitwise(e, "shl", Const(base.type, 1), exponent)

    def square_and_multiply(_: Value, *carried: Value) -> list[Value]:
        result, square, bits = map(e.term, carried)
        result = (bits & 1).ne(0).select(result * square, result)
        bits = bits >> 1
        return [x.value for x in (bits.ne(0), result, square * square, bits)]

    initial = (Const(base.type, 1), base, e.apply("abs", exponent))
    return e.loop(Const(I64, 64), initial, square_and_multiply)[0]


def as_complex(e: Emitter, item: Item) -> Complex:
    return item if isinstance(item, Complex) else Complex(number(e, item), ZERO)


def _complex(e: Emitter, name: str, z: Complex, right: Item) -> Item:
    if name == "pow":
        n = constant_integer(e, right, "The power of a complex number")
        return as_complex(e, _multiply_out(e, z, n))
    w = as_complex(e, right)

    def products(combine: str, a: Number, b: Number, c: Number, d: Number) -> Number:
        return floating(e, combine, floating(e, "mul", a, b), floating(e, "mul", c, d))

    if name in ("add", "sub"):
        return Complex(floating(e, name, z.real, w.real), floating(e, name, z.imag, w.imag))
    if name in ("mul", "div") and not isinstance(right, Complex):
        return Complex(floating(e, name, z.real, w.real), floating(e, name, z.imag, w.real))
    if name == "mul":
        real = products("sub", z.real, w.real, z.imag, w.imag)
        return Complex(real, products("add", z.real, w.imag, z.imag, w.real))
    if name == "div":
        size = floating(e, "hypot", *w)
        turn = Complex(floating(e, "div", w.real, size), floating(e, "div", w.imag, size))
        turned = binary(e, "mul", z, turn._replace(imag=floating(e, "neg", turn.imag)))
        return binary(e, "div", turned, size)
    raise e.error("Complex numbers only have + - * / and **.", "Use .real, .imag or abs().")


def comparison(e: Emitter, name: str, left: Item, right: Item) -> Item:
    """`lt`, `le`, `gt`, `ge`, `eq` or `ne`. One of the user's methods may give anything."""
    result = methods.comparison(e, name, left, right)
    is_numeric = not isinstance(left, Static) and not isinstance(right, Static)
    if result is None and is_numeric and (small.is_array(left) or small.is_array(right)):
        return small.elementwise(e, partial(_compare, e, name), left, right)
    return _compare(e, name, left, right) if result is None else result


def compare(e: Emitter, name: str, left: Item, right: Item) -> Value:
    """Whether that comparison is true."""
    return truth(e, comparison(e, name, left, right))


def _compare(e: Emitter, name: str, left: Item, right: Item) -> Value:
    if name in ("eq", "ne") and (equal := _equal_objects(e, left, right)):
        return equal if name == "eq" else e.apply("not", equal)
    if isinstance(left, tuple) and is_tuple(left) and isinstance(right, tuple):
        return _ordered_tuples(e, name, left, right)
    if name in ("gt", "ge"):
        name, left, right = "lt" if name == "gt" else "le", right, left
    a, b = plain(e, number(e, left)), plain(e, number(e, right))
    kind = common_kind(a, b, at_least=I64)
    type = kind if isinstance(kind, DType) else F64 if kind is WEAK else I64
    result = e.apply(name, as_value(e, a, type), as_value(e, b, type))
    if type is U64 and number_kind(a) is not number_kind(b):
        # A negative integer is less than any unsigned one, whatever its bits.
        signed_first = number_kind(b) is U64
        negative = e.apply("lt", as_integer(e, a if signed_first else b), 0)
        outcome = name == "ne" or (name != "eq" and signed_first)
        return select(e, negative, Const(BOOL, outcome), result)
    return result


def _equal_objects(e: Emitter, a: Item, b: Item) -> Value | None:
    """Equality where a side is not a number."""
    objects = [x.value for x in (a, b) if isinstance(x, Static)]
    if len(objects) == 1 and isinstance(objects[0], int | float):
        return None
    for x in objects:
        is_builtin = hasattr(class_attribute(type(x), "__eq__"), "__objclass__")
        if isinstance(x, numbers.Number) or not (is_builtin or any(map(as_dtype, objects))):
            raise e.error(
                f"A kernel cannot compare {noun(a)} with {noun(b)}.",
                "Compare their attributes, or convert them to ints or floats outside the kernel.",
            )
    if objects:
        return identical(e, a, b)
    if isinstance(a, Complex) or isinstance(b, Complex):
        a, b = as_complex(e, a), as_complex(e, b)
    if not isinstance(a, tuple) or not isinstance(b, tuple):
        return None
    if any(map(is_dataclass, classes := {class_of(a), class_of(b)})) and len(classes) > 1:
        return FALSE
    if len(a) != len(b):
        return FALSE
    return _every(e, [compare(e, "eq", x, y) for x, y in zip(a, b, strict=True)])


def _ordered_tuples(e: Emitter, name: str, a: tuple[Item, ...], b: tuple[Item, ...]) -> Value:
    result: Value = Const(BOOL, getattr(operator, name)(len(a), len(b)))
    for x, y in reversed(list(zip(a, b, strict=False))):
        result = select(e, compare(e, "eq", x, y), result, compare(e, name, x, y))
    return result


def contains(e: Emitter, container: Item, item: Item) -> Value:
    if isinstance(container, Static) and (
        known := methods.evaluated(e, operator.contains, container, item)
    ):
        return known
    if (result := methods.special(e, container, "__contains__", item)) is not None:
        return truth(e, result)
    if isinstance(container, Range):
        offset = e.term(integer(e, item, "A member of a range")) - container.start
        place = offset // container.step
        return ((offset % container.step).eq(0) & (place >= 0) & (place < container.count)).value
    if not isinstance(container, tuple):
        raise e.error(
            f"`in` takes a tuple or a range, not {noun(container)}.", "Search it with a loop."
        )
    misses = [e.apply("not", compare(e, "eq", x, item)) for x in container]
    return e.apply("not", _every(e, misses))


def identical(e: Emitter, a: Item, b: Item) -> Value:
    """`a is b`."""
    if isinstance(a, Static) and isinstance(b, Static):
        dtype = as_dtype(a.value)
        both_text = isinstance(a.value, str) and isinstance(b.value, str)
        same_dtype = dtype is not None and not both_text and dtype is as_dtype(b.value)
        return Const(BOOL, a == b or same_dtype)
    if isinstance(a, Static) or isinstance(b, Static):
        return FALSE
    kinds = [number_kind(x) if isinstance(x, Number) else None for x in (a, b)]
    if BOOL in kinds:
        return compare(e, "eq", a, b) if kinds == [BOOL, BOOL] else FALSE
    raise e.error("`is` only compares with None, True or False.", "Use == for numbers.")
