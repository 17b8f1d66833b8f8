"""The kinds of number, how they promote, and conversions between them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias, TypeGuard

from refluent.compiler.dtypes import BOOL, F32, F64, I64, U64, DType
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import (
    Item,
    Member,
    Narrow,
    NarrowKind,
    Number,
    WeakFloat,
    Whole,
    noun,
)
from refluent.compiler.frontend.sizes import ask_for
from refluent.compiler.ir import Const, Value


class Undecided(Enum):
    """The precision of a `WeakFloat`."""

    WEAK = "weak"


WEAK = Undecided.WEAK
Precision: TypeAlias = DType | Undecided


@dataclass(frozen=True, slots=True)
class WholeKind:
    real: Precision


NumberKind: TypeAlias = Precision | WholeKind | NarrowKind

_RANK: dict[Precision, int] = {BOOL: 0, I64: 1, U64: 2, WEAK: 3, F32: 4, F64: 5}

# A rounded float this small has not saturated its integer, so the integer is exact.
_EXACT_BELOW = 2.0**62

# Where these jump, the two precisions of a weak float could land on different sides.
_DISCONTINUOUS = frozenset(
    {"floor", "ceil", "trunc", "rint", "floordiv", "mod", "fmod", "remainder"}
)


def number_kind(x: Number) -> NumberKind:
    if isinstance(x, Whole):
        return WholeKind(_precision(number_kind(x.real)))
    if isinstance(x, Narrow):
        return x.kind
    return WEAK if isinstance(x, WeakFloat) else x.value.type if isinstance(x, Member) else x.type


def element_kind(dtype: DType) -> NumberKind:
    """The kind of what is loaded from an array of `dtype`."""
    return NarrowKind(dtype, dtype.bits) if dtype.is_integer and dtype.bits < 64 else dtype.computed


def element(value: Value, dtype: DType) -> Number:
    """`value`, which came from an array of `dtype`."""
    kind = element_kind(dtype)
    return Narrow(value, kind) if isinstance(kind, NarrowKind) else value


def is_unsigned(x: Item) -> TypeGuard[Narrow]:
    """Whether `x` is, or was computed from, uint8 to uint32 values alone."""
    return isinstance(x, Narrow) and x.kind.dtype.is_unsigned


def plain(e: Emitter, x: Number) -> Value | WeakFloat | Whole:
    """The same number, as an int64 or a uint64 if it is an integer."""
    if isinstance(x, Narrow) and x.kind.bits == 64:
        return e.cast(x.value, U64)
    return x.value if isinstance(x, Narrow | Member) else x


def is_real(kind: NumberKind) -> bool:
    return kind is WEAK or kind is F32 or kind is F64


def _precision(kind: NumberKind) -> Precision:
    if isinstance(kind, NarrowKind):
        return I64
    return kind.real if isinstance(kind, WholeKind) else kind


def promote(a: NumberKind, b: NumberKind) -> NumberKind:
    """The kind that holds both."""
    if a == b or b is BOOL:
        return a
    if a is BOOL:
        return b
    if isinstance(a, NarrowKind) and isinstance(b, NarrowKind):
        dtype = max(a.dtype, b.dtype, key=lambda x: x.bits)
        return NarrowKind(dtype, dtype.bits) if a.dtype.is_unsigned == b.dtype.is_unsigned else I64
    widest = max(_precision(a), _precision(b), key=_RANK.__getitem__)
    if is_real(a) or is_real(b) or not is_real(widest):
        return widest
    return U64 if U64 in (a, b) else WholeKind(widest)


def common_kind(*numbers: Number, at_least: NumberKind = BOOL) -> NumberKind:
    for x in numbers:
        at_least = promote(at_least, number_kind(x))
    return at_least


def float_type(e: Emitter, *numbers: Number) -> DType:
    """The precision of `numbers`, where they cannot stay weak."""
    kind = common_kind(*numbers, at_least=WEAK)
    return kind if isinstance(kind, DType) else e.default_float


def literal(e: Emitter, value: bool | int | float) -> Number:
    if isinstance(value, bool):
        return Const(BOOL, value)
    if isinstance(value, float):
        return weak(e, Const(F64, value))
    if not I64.limits[0] <= value <= U64.limits[1]:
        raise e.error(
            f"An integer constant of {value.bit_length()} bits does not fit in 64.",
            "Write it as a float. Integer arithmetic already wraps at 2**64.",
        )
    return Const(I64 if value <= I64.limits[1] else U64, value)


def constant(x: Item) -> bool | int | float | None:
    """The value of a number, if it is known now."""
    if isinstance(x, Whole):
        return constant(x.integer)
    if isinstance(x, Narrow | Member):
        known = constant(x.value)
        return known % 2**64 if known and is_unsigned(x) else known
    value = x.double if isinstance(x, WeakFloat) else x
    return value.value if isinstance(value, Const) else None


def constant_integer(e: Emitter, x: Item, role: str) -> int:
    value = constant(x)
    if not isinstance(value, int):
        if isinstance(x, Value):
            ask_for(e, x)
        found = "only known at run time" if noun(x) == "an int" else noun(x)
        raise e.error(
            f"{role} must be a constant integer, and here it is {found}.",
            "Use a literal, a global, a size of an argument, or a variable of the function that "
            "defines the kernel.",
        )
    return int(value)


def weak(e: Emitter, double: Value) -> WeakFloat:
    return WeakFloat(e.cast(double, F32), double)


def is_exact(e: Emitter, real: Value | WeakFloat) -> Value:
    """Whether the integer that goes with `real` in a `Whole` holds the same number."""
    value = real.double if isinstance(real, WeakFloat) else real
    return (e.term(value).apply("abs") < _EXACT_BELOW).value


def as_float(e: Emitter, x: Number, type: DType) -> Value:
    x = plain(e, x)
    if isinstance(x, WeakFloat):
        return x.single if type is F32 else x.double
    if isinstance(x, Value):
        return e.cast(x, type)
    real = as_float(e, x.real, type)
    if type is F64 and number_kind(x.real) is F32:
        return e.apply("select", is_exact(e, x.real), e.cast(x.integer, F64), real)
    return real


def as_integer(e: Emitter, x: Number, type: DType = I64) -> Value:
    """Truncates a float."""
    if isinstance(x, Whole):
        return e.cast(x.integer, type)
    if isinstance(x, Narrow | Member):
        return e.cast(x.value, type)
    return e.cast(x.double if isinstance(x, WeakFloat) else x, type)


def as_bool(e: Emitter, x: Number) -> Value:
    x = plain(e, x)
    value = x.integer if isinstance(x, Whole) else x.double if isinstance(x, WeakFloat) else x
    return value if value.type is BOOL else e.apply("ne", value, 0)


def as_value(e: Emitter, x: Number, type: DType) -> Value:
    if type is BOOL:
        return as_bool(e, x)
    return as_float(e, x, type) if type.is_float else as_integer(e, x, type)


def as_element(e: Emitter, x: Number, dtype: DType) -> Value:
    """`x` as the operand of a store into an array of `dtype`."""
    if isinstance(x, WeakFloat) and dtype.is_float and e.default_float is F64:
        x = x.double
    return as_value(e, x, dtype.computed)


def cast(e: Emitter, x: Number, dtype: DType) -> Number:
    """What storing `x` in an array of `dtype` and loading it again would give."""
    value = e.term(as_element(e, x, dtype))
    if dtype in (DType.F16, DType.BF16):
        value = value.apply(f"round_{dtype!r}")
    elif dtype.is_integer and dtype.bits < 64:
        spare = 64 - dtype.bits
        value = value & dtype.limits[1] if dtype.is_unsigned else value << spare >> spare
    return element(value.value, dtype)


def floating(e: Emitter, name: str, *operands: Number) -> Value | WeakFloat:
    """A primitive on floats, in the precision of its operands."""

    def computed_in(type: DType) -> Value:
        return e.apply(name, *[as_float(e, x, type) for x in operands])

    precision = common_kind(*operands, at_least=WEAK)
    if isinstance(precision, DType):
        return computed_in(precision)
    double = computed_in(F64)
    if isinstance(double, Const) or name in _DISCONTINUOUS:
        return weak(e, double)
    single = computed_in(F32)
    if single.op:
        e.twins.append((single.op, double))
    return WeakFloat(single, double)


def as_real(e: Emitter, x: Number) -> Value | WeakFloat:
    """Python's `float(x)`, which widens no data."""
    x = plain(e, x)
    if isinstance(x, Whole):
        return x.real
    if isinstance(x, WeakFloat) or x.type.is_float:
        return x
    return WeakFloat(e.cast(x, F32), e.cast(x, F64))


def rounded(e: Emitter, name: str, x: Number) -> Number:
    """`floor`, `ceil`, `trunc` or `rint`."""
    if not is_real(number_kind(x)):
        return as_integer(e, x) if number_kind(x) is BOOL else x
    real = floating(e, name, x)
    return Whole(as_integer(e, real), real)


def detach(e: Emitter, x: Number) -> Number:
    """Only a float of known precision can have a derivative to stop."""
    return e.apply("detach", x) if isinstance(x, Value) and x.type.is_float else x
