"""The functions of `math`, NumPy and CUDA that map straight onto primitives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from refluent.compiler.dtypes import F64, DType
from refluent.compiler.frontend import arithmetic, methods, small
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.memory import element_type
from refluent.compiler.frontend.intrinsics.registry import intrinsic
from refluent.compiler.frontend.items import (
    NONE,
    Item,
    Number,
    Static,
    WeakFloat,
)
from refluent.compiler.frontend.joins import select
from refluent.compiler.frontend.numbers import (
    as_float,
    as_real,
    detach,
    float_type,
    floating,
    rounded,
    weak,
)
from refluent.compiler.frontend.sequences import usable
from refluent.compiler.frontend.views import integer, number


def _unary(name: str, write: Callable[..., Item] = floating) -> Callable[..., Item]:
    return lambda e, x: write(e, name, number(e, x))


def _rounding(name: str) -> Callable[..., Item]:
    def write(e: Emitter, x: Item) -> Item:
        result = methods.special(e, x, f"__{name}__")
        return rounded(e, name, number(e, x)) if result is None else result

    return write


def _binary(name: str) -> Callable[..., Item]:
    return lambda e, x, y: floating(e, name, number(e, x), number(e, y))


def _libdevice(name: str) -> list[str]:
    return [f"simt.libdevice.{x}" for x in (name, f"{name}f", f"fast_{name}f")]


for _name in (
    "sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh",
    "cosh", "tanh", "erf", "erfc",
):  # fmt: skip
    intrinsic(f"math.{_name}", f"numpy.{_name}", *_libdevice(_name))(_unary(_name))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    intrinsic(f"math.a{_name}", f"numpy.arc{_name}", *_libdevice(f"a{_name}"))(_unary(f"a{_name}"))
for _name in ("floor", "ceil", "trunc"):
    intrinsic(f"math.{_name}", f"numpy.{_name}", *_libdevice(_name))(_rounding(_name))
for _name in ("copysign", "fmod"):
    intrinsic(f"math.{_name}", f"numpy.{_name}", *_libdevice(_name))(_binary(_name))

intrinsic("numpy.rint", *_libdevice("rint"))(_unary("rint", rounded))
intrinsic("math.fabs", "numpy.fabs", *_libdevice("fabs"))(_unary("abs"))
intrinsic("math.gamma", *_libdevice("tgamma"))(_unary("tgamma"))
intrinsic("math.lgamma", *_libdevice("lgamma"))(_unary("lgamma"))
intrinsic("math.atan2", "numpy.arctan2", *_libdevice("atan2"))(_binary("atan2"))
intrinsic("math.remainder", *_libdevice("remainder"))(_binary("remainder"))
intrinsic("numpy.expit")(_unary("sigmoid"))  # SciPy's, which is a NumPy ufunc.
intrinsic("simt.cbrt")(_unary("cbrt"))
intrinsic("simt.rsqrt", *_libdevice("rsqrt"))(_unary("rsqrt"))


@intrinsic("math.log", "numpy.log", *_libdevice("log"))
def log(e: Emitter, x: Item, base: Item = NONE) -> Item:
    if base == NONE:
        return floating(e, "log", number(e, x))
    return floating(e, "div", floating(e, "log", number(e, x)), floating(e, "log", number(e, base)))


@intrinsic("math.pow", "numpy.float_power", *_libdevice("pow"))
def power(e: Emitter, x: Item, y: Item) -> Item:
    return arithmetic.binary(e, "pow", as_real(e, number(e, x)), number(e, y))


@intrinsic("math.hypot", "numpy.hypot", *_libdevice("hypot"))
def hypot(e: Emitter, first: Item, *others: Item) -> Item:
    result: Number = number(e, first) if others else floating(e, "abs", number(e, first))
    for x in others:
        result = floating(e, "hypot", result, number(e, x))
    return result


@intrinsic("simt.fma", "math.fma", *_libdevice("fma"))
def fma(e: Emitter, a: Item, b: Item, c: Item) -> Item:
    """`fma(a, b, c)`: `a * b + c`, rounded once."""
    return floating(e, "fma", number(e, a), number(e, b), number(e, c))


@intrinsic("math.nextafter", "numpy.nextafter", *_libdevice("nextafter"))
def nextafter(e: Emitter, x: Item, y: Item) -> Item:
    operands = number(e, x), number(e, y)
    return e.apply("nextafter", *[as_float(e, v, float_type(e, *operands)) for v in operands])


@intrinsic("math.ldexp", "numpy.ldexp", *_libdevice("ldexp"))
def ldexp(e: Emitter, x: Item, i: Item) -> Item:
    """Scales in float64, in three steps so that no factor overflows, and then rounds."""
    real = as_real(e, number(e, x))
    exponent = e.term(integer(e, i, "The exponent")).apply("max", -2200).apply("min", 2200)
    last = exponent.apply("max", -1000).apply("min", 1000)
    middle = (exponent - last).apply("max", -1000).apply("min", 1000)
    result = e.term(as_float(e, real, F64))
    for part in (exponent - last - middle, middle, last):
        result = result * e.primitive("bitcast", ((part + 1023 << 52).value,), F64)
    return weak(e, result.value) if isinstance(real, WeakFloat) else result.cast(real.type).value


@intrinsic("simt.selp", "numpy.where")
def selp(e: Emitter, predicate: Item, a: Item, b: Item) -> Item:
    """`selp(predicate, a, b)`: `a` if it is true, or else `b`. Both are evaluated."""
    return usable(e, select(e, arithmetic.truth(e, predicate), a, b), "The choice")


@intrinsic("simt.detach")
def detach_(e: Emitter, value: Item) -> Item:
    """`detach(value)`: the same number, small array or tuple, with no derivative."""
    return small.thawed(e, small.frozen(e, value, partial(detach, e)))


@intrinsic("numpy.finfo", "numpy.iinfo", "torch.finfo", "torch.iinfo")
def limits(e: Emitter, dtype: Item) -> Item:
    element = element_type(e, dtype)
    if element in (DType.BF16, DType.BOOL):
        raise e.error(f"NumPy gives no limits for {element.value}.", "Pass the number in instead.")
    return Static((np.finfo if element.is_float else np.iinfo)(element.value))
