"""More of CUDA's libdevice: bit casts, special functions and loads with cache hints."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refluent.compiler.dtypes import F32, F64, I32, I64
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import bits
from refluent.compiler.frontend.intrinsics.registry import FUNCTIONS, Intrinsic, intrinsic, routine
from refluent.compiler.frontend.items import Item
from refluent.compiler.frontend.numbers import as_float, element
from refluent.compiler.frontend.views import integer, number

detach = Intrinsic("simt.detach")
ROOT_OF_TWO, HALF_ROOT_OF_PI = math.sqrt(2), math.sqrt(math.pi) / 2
LOW = 0xFFFFFFFF


def _named(*names: str) -> list[str]:
    return [f"simt.libdevice.{name}{suffix}" for name in names for suffix in ("", "f")]


@intrinsic("simt.libdevice.float_as_int")
def float_as_int(e: Emitter, x: Item) -> Item:
    return element(e.cast(e.primitive("bitcast", (as_float(e, number(e, x), F32),), I32), I64), I32)


@intrinsic("simt.libdevice.int_as_float")
def int_as_float(e: Emitter, x: Item) -> Item:
    word = e.term(integer(e, x, "The bits of a float")) << 32 >> 32
    return e.primitive("bitcast", (word.cast(I32).value,), F32)


@intrinsic("simt.libdevice.double_as_longlong")
def double_as_longlong(e: Emitter, x: Item) -> Item:
    return e.primitive("bitcast", (as_float(e, number(e, x), F64),), I64)


@intrinsic("simt.libdevice.longlong_as_double")
def longlong_as_double(e: Emitter, x: Item) -> Item:
    return e.primitive("bitcast", (integer(e, x, "The bits of a float"),), F64)


@routine("simt.libdevice.umulhi")
def umulhi(x: int, y: int) -> int:
    return np.uint32(np.uint64(x & LOW) * np.uint64(y & LOW) >> 32)  # type: ignore[return-value]


@routine("simt.libdevice.mulhi")
def mulhi(x: int, y: int) -> int:
    return int(np.int32(x)) * int(np.int32(y)) >> 32


@routine("simt.libdevice.popc")
def popc(x: int) -> int:
    return bits.popc(x & LOW)


@routine("simt.libdevice.clz")
def clz(x: int) -> int:
    return bits.clz(int(x) & LOW) - 32


FUNCTIONS["simt.libdevice.popcll"], FUNCTIONS["simt.libdevice.clzll"] = bits.popc, bits.clz


@routine(*_named("sincos"), "simt.libdevice.fast_sincosf")
def sincos(x: float) -> tuple[float, float]:
    return math.sin(x), math.cos(x)


@routine(*_named("sinpi"))
def sinpi(x: float) -> float:
    nearest = round(x)
    return math.sin(math.pi * (x - nearest)) * (-1 if nearest % 2 else 1)


@routine(*_named("cospi"))
def cospi(x: float) -> float:
    return sinpi(0.5 - abs(x - 2 * round(x / 2)))


@routine("simt.libdevice.saturatef")
def saturate(x: float) -> float:
    return min(max(x, 0.0), 1.0)


@routine(*_named("exp10"), "simt.libdevice.fast_exp10f")
def exp10(x: float) -> float:
    return math.pow(10.0, x)


@routine(*_named("round"))
def round_half_away(x: float) -> float:
    whole = float(math.trunc(x))
    return whole + math.copysign(1, detach(x)) if abs(x - whole) >= 0.5 else whole


@routine(*_named("fdim"))
def fdim(x: float, y: float) -> float:
    return np.maximum(x - y, 0)


@routine(*_named("rcbrt"))
def rcbrt(x: float) -> float:
    return 1 / np.cbrt(x)


@routine("simt.libdevice.fast_fdividef")
def divide(x: float, y: float) -> float:
    return x / y


@routine(*_named("normcdf"))
def normcdf(x: float) -> float:
    return 0.5 * math.erfc(-x / ROOT_OF_TWO)


@routine()
def tail(mass: float) -> float:
    """The x ≥ 0 with `erfc(x) = mass`, by Newton's method on the logarithm, which is concave."""
    x = math.sqrt(-math.log(mass))
    for _ in range(8):
        left = math.erfc(x)
        if left > 0:
            x += (
                (math.log(left) - math.log(mass))
                * HALF_ROOT_OF_PI
                * math.exp(x * x + math.log(left))
            )
    return x


@routine(*_named("erfinv"))
def erfinv(y: float) -> float:
    """Newton's last steps, taken from a constant, carry the derivatives, up to the seventh."""
    x = detach(math.copysign(tail(1 - abs(y)), y) if abs(y) > 1e-3 else y * HALF_ROOT_OF_PI)
    if not abs(y) < 1:
        return x
    for _ in (0, 1, 2):
        sign = math.copysign(1, detach(y))
        excess = math.erf(x) - y if abs(y) < 0.5 else sign * (1 - sign * y - math.erfc(sign * x))
        x -= excess * HALF_ROOT_OF_PI * math.exp(x * x)
    return x


@routine(*_named("erfcinv"))
def erfcinv(y: float) -> float:
    if not 0 < y < 0.5:
        return erfinv(1 - y)
    x = detach(tail(y))
    for _ in (0, 1, 2):
        x += (math.erfc(x) - y) * HALF_ROOT_OF_PI * math.exp(0.5 * x * x) * math.exp(0.5 * x * x)
    return x


@routine(*_named("normcdfinv"))
def normcdfinv(p: float) -> float:
    return -ROOT_OF_TWO * erfcinv(2 * p)


@routine(*(f"simt.ld{hint}" for hint in ("ca", "cg", "cs", "cv", "lu")))
def load_with_hint(array: Any, index: Any) -> Any:
    """`ldcg(array, index)` and the like: `array[index]`. The compiler chooses how to cache it."""
    return array[index]


@routine(*(f"simt.st{hint}" for hint in ("cg", "cs", "wb", "wt")))
def store_with_hint(array: Any, index: Any, value: Any) -> None:
    """`stcg(array, index, value)` and the like: `array[index] = value`."""
    array[index] = value
