"""The pure operations. Each is one entry: type rule, reference value, derivative and spelling.

References take and give NumPy scalars. A derivative has one function for each operand, which takes
the result and the operands and gives that partial: a number, a term, or a condition for "1 where
this holds". `None` is zero. A primitive is spelled either in C, or as an expansion into other
primitives that lowering substitutes, so that no back end sees it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from refluent.compiler.dtypes import BOOL, F32, VALUE_TYPES, DType
from refluent.compiler.errors import DerivativeError
from refluent.compiler.ir import Const
from refluent.compiler.terms import Term

Rule = Callable[..., Any]

FLOATS = tuple(t for t in VALUE_TYPES if t.is_float)
INTEGERS = tuple(t for t in VALUE_TYPES if t.is_integer)
NUMBERS = FLOATS + INTEGERS
BITS = (BOOL, *INTEGERS)


@dataclass(frozen=True, slots=True)
class Primitive:
    """All operands have one type, among `accepts`, and so has the result unless `gives` differs.

    The exceptions are `select`, whose first operand is a condition, and the two conversions, whose
    result type is chosen by the caller and passed to the reference. `spelling` is a C operator, or
    the name of a function that every dialect has: the C library's, or its own if it starts `rf_`.
    """

    name: str
    arity: int
    accepts: tuple[DType, ...]
    reference: Rule
    partials: tuple[Rule | None, ...] = ()
    spelling: str | None = None
    expansion: Rule | None = None
    gives: DType | None = None


PRIMITIVES: dict[str, Primitive] = {}
CONVERSIONS = ("cast", "bitcast")


def evaluate(name: str, result: DType, *operands: Any) -> Any:
    """The reference value of a primitive, from and as NumPy scalars."""
    reference = PRIMITIVES[name].reference
    with np.errstate(all="ignore"):
        value = reference(*operands, result) if name in CONVERSIONS else reference(*operands)
        return scalar(result, value)


def scalar(type: DType, value: Any) -> Any:
    """`value` as the NumPy scalar of a value type."""
    return np.dtype(type.value).type(value)


def _define(
    name: str,
    arity: int,
    accepts: tuple[DType, ...],
    reference: Rule,
    spelling: str | Rule,
    *partials: Rule | None,
    gives: DType | None = None,
) -> None:
    text, expansion = (spelling, None) if isinstance(spelling, str) else (None, spelling)
    PRIMITIVES[name] = Primitive(name, arity, accepts, reference, partials, text, expansion, gives)


def _libm(name: str, reference: Rule, *partials: Rule | None) -> None:
    _define(name, max(1, len(partials)), FLOATS, reference, name, *partials)


def _one(*_: Term) -> int:
    return 1


def _quotient(numerator: Term | float, denominator: Term) -> Term:
    """A quotient in a partial, which no replay has to match."""
    top = (
        Const(denominator.type, numerator)
        if isinstance(numerator, int | float)
        else numerator.value
    )
    return denominator.builder.term(top).apply("approx_div", denominator)


def _over(numerator: Term, denominator: Term) -> Term:
    """A quotient that is 0 at 0 / 0."""
    return numerator.apply("scale", _quotient(1, denominator))


def _in_double(function: Rule, on_domain_error: Rule = lambda *_: math.nan) -> Rule:
    """A function of `math` with C's results in place of Python's exceptions."""

    def reference(*operands: Any) -> float:
        try:
            return function(*map(float, operands))
        except OverflowError:
            return math.inf
        except ValueError:
            return on_domain_error(*operands)

    return reference


# Conversions. Float to integer truncates and saturates, and NaN becomes the least integer.


def _cast(x: Any, to: DType) -> Any:
    if to.is_integer and isinstance(x, np.floating):
        low, high = to.limits
        return low if np.isnan(x) else int(min(max(float(x), low), high))
    return x.astype(to.value)


def _round_bfloat16(x: Any) -> Any:
    bits = int(x.view(np.uint32))
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return x if np.isnan(x) else np.uint32(rounded).view(np.float32)


_define("cast", 1, VALUE_TYPES, _cast, "rf_cast", _one)
_define("bitcast", 1, NUMBERS, lambda x, to: x.view(to.value), "rf_bitcast")
_define("round_f16", 1, (F32,), np.float16, "rf_round_f16", _one)
_define("round_bf16", 1, (F32,), _round_bfloat16, "rf_round_bf16", _one)

# Comparisons, choices and bits. Shift counts lie in [0, bits); `shr` keeps a signed value's sign.

for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items():
    _define(_name, 2, VALUE_TYPES, getattr(operator, _name), _symbol, gives=BOOL)

_define(
    "select", 3, VALUE_TYPES, lambda c, a, b: a if c else b, "rf_select",
    None, lambda y, c, a, b: c, lambda y, c, a, b: ~c,
)  # fmt: skip

# Unless one operand is strictly beyond the other, as with a tie or a NaN, `min` and `max` give the
# first. `fmin` and `fmax` ignore a NaN, as C's do, and may give either of 0.0 and -0.0.
_define(
    "min", 2, NUMBERS, min, lambda a, b: (b < a).select(b, a),
    lambda y, a, b: ~(b < a), lambda y, a, b: b < a,
)  # fmt: skip
_define(
    "max", 2, NUMBERS, max, lambda a, b: (a < b).select(b, a),
    lambda y, a, b: ~(a < b), lambda y, a, b: a < b,
)  # fmt: skip
_libm("fmin", np.fmin, lambda y, a, b: y.eq(a), lambda y, a, b: y.ne(a))
_libm("fmax", np.fmax, lambda y, a, b: y.eq(a), lambda y, a, b: y.ne(a))

_define("and", 2, BITS, operator.and_, "&")
_define("or", 2, BITS, operator.or_, "|")
_define("xor", 2, BITS, operator.xor, "^")
_define("not", 1, BITS, operator.invert, lambda a: a ^ -1)
_define("shl", 2, INTEGERS, operator.lshift, "<<")
_define("shr", 2, INTEGERS, operator.rshift, ">>")
_define("popcount", 1, INTEGERS, lambda a: (int(a) % 256**a.itemsize).bit_count(), "rf_popcount")

# Indexing: `wrap` counts a negative index from the end, and `below` tests 0 <= i < n for n >= 0.

_define(
    "wrap", 2, INTEGERS, lambda i, n: i + n if i < 0 else i, lambda i, n: (i < 0).select(i + n, i)
)
_define("below", 2, INTEGERS, lambda i, n: 0 <= i < n, "rf_below", gives=BOOL)

# Arithmetic. Integers wrap. `quot` and `rem` truncate as C's do, `floordiv` and `mod` are Python's,
# and all four give an unspecified integer, without trapping, for a divisor of 0.


def _fma(a: Any, b: Any, c: Any) -> Any:
    plain = float(a) * float(b) + float(c)
    if not math.isfinite(plain):
        return plain
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    if isinstance(a, np.float64) or exact == plain:
        return float(exact) or plain * 0
    # Of the two doubles around it, the odd one rounds to float32 as the exact value would.
    other = math.nextafter(plain, math.inf if exact > plain else -math.inf)
    return plain if np.float64(plain).view(np.int64) & 1 else other


def _overshoots(remainder: Term, divisor: Term) -> Term:
    """Whether truncating a quotient rounded it up, where flooring rounds it down."""
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _mod(a: Term, b: Term) -> Term:
    remainder = a.apply("fmod" if a.type.is_float else "rem", b)
    return _overshoots(remainder, b).select(remainder + b, remainder)


def _floordiv(a: Term, b: Term) -> Term:
    if a.type.is_float:
        remainder = a.apply("fmod", b)
        quotient = b.eq(0).select(a / b, ((a - remainder) / b).apply("rint"))
    else:
        quotient = a.apply("quot", b)
        remainder = a - quotient * b
    return _overshoots(remainder, b).select(quotient - 1, quotient)


_OF_QUOTIENT = (lambda y, a, b: _quotient(1, b), lambda y, a, b: _quotient(-y, b))

_define("add", 2, NUMBERS, operator.add, "+", _one, _one)
_define("sub", 2, NUMBERS, operator.sub, "-", _one, lambda y, a, b: -1)
_define("neg", 1, NUMBERS, operator.neg, "-", lambda y, a: -1)
_define("mul", 2, NUMBERS, operator.mul, "*", lambda y, a, b: b, lambda y, a, b: a)
_define("div", 2, FLOATS, operator.truediv, "/", *_OF_QUOTIENT)
_define("fma", 3, FLOATS, _fma, "fma", lambda y, a, b, c: b, lambda y, a, b, c: a, _one)
_define("quot", 2, INTEGERS, lambda a, b: (a - np.fmod(a, b)) // b, "rf_quot")
_define("rem", 2, INTEGERS, np.fmod, "rf_rem")
_define("floordiv", 2, NUMBERS, operator.floordiv, _floordiv)
_define("mod", 2, NUMBERS, operator.mod, _mod, _one, lambda y, a, b: -(a // b))
_define("abs", 1, NUMBERS, abs, "rf_abs", lambda y, a: sign(a))
# The same with a slope of 1 at zero, for `passes.ties`.
_define(
    "rising_abs",
    1,
    FLOATS,
    abs,
    lambda a: a.apply("abs"),
    lambda y, a: sign(a) + a.eq(0).cast(a.type),
)

# What derivatives are made of. `scale` is a product in which zero beats infinity and NaN. It needs
# the product rule: written as a `select`, it would lose second derivatives where a factor is zero.
# `approx_div` may be off by two units in the last place, which spares a GPU a branch.
# `attach(value, x, slope)` is `value`, with `slope` added to its derivative in `x`.
# `unknown_slope(value, x)` is `value`, and differentiating it in `x` is refused.


def _refuse(y: Term, value: Term, x: Term) -> Term:
    raise DerivativeError(
        "Cannot take a derivative of so high an order: a derivative rule that leads back to its "
        "own function or result is followed only a few times.",
        y.builder.position,
        "Write the rule without calling the function, and it serves for every order.",
    )


_define(
    "scale", 2, FLOATS, lambda a, b: 0 if a == 0 or b == 0 else a * b,
    lambda a, b: (a.eq(0) | b.eq(0)).select(0, a * b),
    lambda y, a, b: b, lambda y, a, b: a,
)  # fmt: skip
_define("approx_div", 2, FLOATS, operator.truediv, "rf_approx_div", *_OF_QUOTIENT)
_define("detach", 1, FLOATS, lambda a: a, lambda a: a)
_define(
    "attach", 3, FLOATS, lambda value, x, slope: value, lambda value, x, slope: value,
    _one, lambda y, value, x, slope: slope, None,
)  # fmt: skip
_define("unknown_slope", 2, FLOATS, lambda value, x: value, lambda value, x: value, _one, _refuse)

# The C library, with PyTorch's choices at kinks.


def sign(x: Term) -> Term:
    return (x > 0).cast(x.type) - (x < 0).cast(x.type)


def _relative_sign(a: Term, b: Term) -> Term:
    return sign(a) * sign(b)


def _bell(x: Term) -> Term:
    return (-x * x).apply("exp") * (2 / math.sqrt(math.pi))


def _digamma(x: Term) -> Term:
    """Reflects to the right half-plane, steps up by 8 and sums the asymptotic series."""
    reflect = x < 0.5
    z = reflect.select(1 - x, x)
    steps = sum((1 / (z + k) for k in range(1, 8)), 1 / z)
    z = z + 8
    w = 1 / (z * z)
    series = w * (1 / 12)
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = w * (series + coefficient)
    right = z.apply("log") - 0.5 / z - series - steps
    return reflect.select(right - math.pi / (math.pi * (x - x.apply("rint"))).apply("tan"), right)


def _pow_by_exponent(y: Term, a: Term, b: Term) -> Term:
    return (a.eq(0) & (b >= 0)).select(0, y * a.apply("log"))


for _name in ("floor", "ceil", "trunc", "rint"):
    _libm(_name, getattr(np, _name))

_libm("sqrt", np.sqrt, lambda y, x: _quotient(1, y).apply("mul", 0.5))
_libm("rsqrt", lambda x: 1 / np.sqrt(x), lambda y, x: y * y * y * -0.5)
_libm("cbrt", np.cbrt, lambda y, x: _quotient(1, 3 * y * y))
_libm("exp", np.exp, lambda y, x: y)
_libm("exp2", np.exp2, lambda y, x: y * math.log(2))
_libm("expm1", np.expm1, lambda y, x: x.apply("exp"))
_libm("log", np.log, lambda y, x: _quotient(1, x))
_libm("log2", np.log2, lambda y, x: _quotient(1, x * math.log(2)))
_libm("log10", np.log10, lambda y, x: _quotient(1, x * math.log(10)))
_libm("log1p", np.log1p, lambda y, x: _quotient(1, 1 + x))
_libm("sin", np.sin, lambda y, x: x.apply("cos"))
_libm("cos", np.cos, lambda y, x: -x.apply("sin"))
_libm("tan", np.tan, lambda y, x: 1 + y * y)
_libm("asin", np.arcsin, lambda y, x: ((1 - x) * (1 + x)).apply("rsqrt"))
_libm("acos", np.arccos, lambda y, x: -((1 - x) * (1 + x)).apply("rsqrt"))
_libm("atan", np.arctan, lambda y, x: _quotient(1, 1 + x * x))
_libm("sinh", np.sinh, lambda y, x: x.apply("cosh"))
_libm("cosh", np.cosh, lambda y, x: x.apply("sinh"))
_libm("tanh", np.tanh, lambda y, x: 1 - y * y)
_libm("asinh", np.arcsinh, lambda y, x: _quotient(1, x.apply("hypot", 1)))
_libm("acosh", np.arccosh, lambda y, x: (x - 1).apply("rsqrt") * (x + 1).apply("rsqrt"))
_libm("atanh", np.arctanh, lambda y, x: _quotient(1, (1 - x) * (1 + x)))
_libm("erf", _in_double(math.erf), lambda y, x: _bell(x))
_libm("erfc", _in_double(math.erfc), lambda y, x: -_bell(x))
_libm("lgamma", _in_double(math.lgamma, lambda x: math.inf), lambda y, x: _digamma(x))
_libm(
    "tgamma", _in_double(math.gamma, lambda x: 1 / x if x == 0 else math.nan),
    lambda y, x: y * _digamma(x),
)  # fmt: skip
_libm(
    "pow", operator.pow, lambda y, a, b: b.apply("scale", a.apply("pow", b - 1)), _pow_by_exponent
)
_libm("hypot", np.hypot, lambda y, a, b: _over(a, y), lambda y, a, b: _over(b, y))
_libm(
    "atan2", np.arctan2,
    lambda y, a, b: _over(b, a * a + b * b), lambda y, a, b: _over(-a, a * a + b * b),
)  # fmt: skip
_libm("copysign", np.copysign, lambda y, a, b: _relative_sign(a, y), None)
_libm("fmod", np.fmod, _one, lambda y, a, b: ((y - a) / b).apply("rint"))
_libm("remainder", _in_double(math.remainder), _one, lambda y, a, b: ((y - a) / b).apply("rint"))
_libm("nextafter", np.nextafter, _one, None)
_define(
    "sigmoid", 1, FLOATS, lambda x: 1 / (1 + np.exp(-x)), "rf_sigmoid", lambda y, x: y * (1 - y)
)


_ONE_INSTRUCTION = frozenset({"fma", "fmin", "fmax", "copysign", "floor", "ceil", "trunc", "rint"})


def cost_of(name: str) -> int:
    """Roughly how many instructions an operation takes: many, if it is the C library's."""
    is_call = name in PRIMITIVES and PRIMITIVES[name].spelling == name
    return 16 if is_call and name not in _ONE_INSTRUCTION else 1
