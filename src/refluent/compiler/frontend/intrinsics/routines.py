"""The functions that are simplest to write in the kernel language itself."""

from __future__ import annotations

import math
import operator
from typing import Any

from refluent.compiler.frontend.intrinsics import mathematics  # noqa: F401
from refluent.compiler.frontend.intrinsics.registry import Intrinsic, routine

detach, fma = Intrinsic("simt.detach"), Intrinsic("simt.fma")

# Classifying and taking apart floats.


@routine("math.isnan", "numpy.isnan")
def isnan(x: float) -> bool:
    return x != x


@routine("math.isinf", "numpy.isinf")
def isinf(x: float) -> bool:
    return math.fabs(x) == math.inf


@routine("math.isfinite", "numpy.isfinite")
def isfinite(x: float) -> bool:
    return math.fabs(x) < math.inf


@routine("numpy.signbit")
def signbit(x: float) -> bool:
    return math.copysign(1, x) < 0


@routine("math.isclose")
def isclose(a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    gap = abs(a - b)
    return a == b or (math.isfinite(gap) and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


@routine("math.modf", "numpy.modf")
def modf(x: float) -> tuple[float, float]:
    whole = float(math.trunc(x))
    return (math.copysign(0.0, x) if math.isinf(x) else x - whole), whole


@routine("math.frexp", "numpy.frexp")
def frexp(x: float) -> tuple[float, int]:
    if x == 0 or not math.isfinite(x):
        return float(x), 0
    exponent = int(math.floor(math.log2(abs(x))) + 1)
    estimate = abs(math.ldexp(x, -exponent))  # The logarithm may have rounded across an integer.
    exponent += int(estimate >= 1) - int(estimate < 0.5)
    return math.ldexp(x, -exponent), exponent


@routine("math.ulp")
def ulp(x: float) -> float:
    above = math.nextafter(abs(x), math.inf)
    if math.isinf(x):
        return above
    return detach(abs(x) - math.nextafter(abs(x), 0) if math.isinf(above) else above - abs(x))


@routine()
def round_float(x: float, digits: int) -> float:
    scale = 10.0 ** abs(digits)
    if digits < 0:
        return round(x / scale) * scale if math.isfinite(scale) else detach(x * 0)
    scaled = x * scale
    if not math.isfinite(scaled):
        return detach(x)
    if scaled % 1 == 0.5:  # The product may have been rounded onto the tie.
        error = fma(x, scale, -scaled)
        scaled += 0.5 * (int(error > 0) - int(error < 0))
    return round(scaled) / scale


@routine()
def round_integer(x: int, digits: int) -> int:
    unit = 10 ** min(max(-digits, 0), 18)
    quotient, remainder = divmod(x, unit)
    return (quotient + (2 * remainder + quotient % 2 > unit)) * unit


# Other functions of floats.


@routine("math.degrees", "numpy.degrees", "numpy.rad2deg")
def degrees(x: float) -> float:
    return x * (180 / math.pi)


@routine("math.radians", "numpy.radians", "numpy.deg2rad")
def radians(x: float) -> float:
    return x * (math.pi / 180)


@routine("numpy.square")
def square(x: float) -> float:
    return x * x


@routine("numpy.reciprocal")
def reciprocal(x: float) -> float:
    return 1 / x


@routine("numpy.sign")
def sign(x: float) -> float:
    return detach(x) if x != x else int(x > 0) - int(x < 0)


@routine("numpy.maximum")
def maximum(a: float, b: float) -> float:
    return b if b > a or b != b else a


@routine("numpy.minimum")
def minimum(a: float, b: float) -> float:
    return b if b != b else a if a != a else min(a, b)  # `passes.ties` can reorder a `min`.


@routine("numpy.fmax", "simt.libdevice.fmax", "simt.libdevice.fmaxf")
def fmax(a: float, b: float) -> float:
    return max(a, b)


@routine("numpy.fmin", "simt.libdevice.fmin", "simt.libdevice.fminf")
def fmin(a: float, b: float) -> float:
    return min(a, b)


@routine("numpy.clip")
def clip(a: float, a_min: float | None, a_max: float | None) -> float:
    if a_min is not None:
        a = maximum(a, a_min)
    return a if a_max is None else minimum(a, a_max)


@routine("numpy.logaddexp")
def logaddexp(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if low == -math.inf or low == math.inf else high + math.log1p(math.exp(low - high))


@routine("numpy.logical_and")
def logical_and(a: Any, b: Any) -> bool:
    return bool(a) & bool(b)


@routine("numpy.logical_or")
def logical_or(a: Any, b: Any) -> bool:
    return bool(a) | bool(b)


@routine("numpy.logical_xor")
def logical_xor(a: Any, b: Any) -> bool:
    return bool(a) ^ bool(b)


@routine("numpy.logical_not", "operator.not_")
def logical_not(a: Any) -> bool:
    return not a


@routine("cmath.rect")
def rect(r: float, phi: float) -> complex:
    return complex(r * math.cos(phi), r * math.sin(phi))


@routine("cmath.phase", "numpy.angle")
def phase(z: complex) -> float:
    return math.atan2(z.imag, z.real)


@routine("cmath.exp")
def complex_exp(z: complex) -> complex:
    return rect(math.exp(z.real), z.imag)


@routine("cmath.log")
def complex_log(z: complex) -> complex:
    return complex(math.log(abs(z)), phase(z))


@routine("cmath.sqrt")
def complex_sqrt(z: complex) -> complex:
    larger = math.sqrt(0.5 * abs(z) + 0.5 * abs(z.real))
    smaller = 0.5 * z.imag / larger if larger else z.imag
    if z.real >= 0:
        return complex(larger, smaller)
    return complex(abs(smaller), math.copysign(larger, z.imag))


@routine("cmath.sin")
def complex_sin(z: complex) -> complex:
    return complex(math.sin(z.real) * math.cosh(z.imag), math.cos(z.real) * math.sinh(z.imag))


@routine("cmath.cos")
def complex_cos(z: complex) -> complex:
    return complex(math.cos(z.real) * math.cosh(z.imag), -math.sin(z.real) * math.sinh(z.imag))


# Integers.


@routine("math.gcd", "numpy.gcd")
def gcd(*integers: int) -> int:
    a = 0
    for b in integers:
        b |= 0  # Refuses a float.
        while b:
            a, b = b, a % b
    return abs(a)


@routine("math.lcm", "numpy.lcm")
def lcm(*integers: int) -> int:
    a = 1
    for b in integers:
        a = abs(a // math.gcd(a, b) * b) if b else 0
    return a


@routine("math.isqrt")
def isqrt(n: int) -> int:
    if n < 0:
        raise ValueError("isqrt() of a negative number")
    root = 0
    for bit in range(31, -1, -1):
        trial = root | 1 << bit
        if trial <= (n | 0) // trial:
            root = trial
    return root


@routine("math.factorial")
def factorial(n: int) -> int:
    return math.perm(n, n)


@routine("math.perm")
def perm(n: int, k: int | None = None) -> int:
    if k is None:
        k = n
    if n < 0 or k < 0:
        raise ValueError("a negative number has no factorial")
    product = int(k <= n)
    for factor in range(max(n - k, 0) + 1, n + 1):
        if product > (2**63 - 1) // factor:
            raise OverflowError("the result does not fit in 64 bits")
        product *= factor
    return product


@routine("math.comb")
def comb(n: int, k: int) -> int:
    if n < 0 or k < 0:
        raise ValueError("comb() of a negative number")
    ways = int(k <= n)
    for j in range(1, min(k, n - k) + 1):
        common = math.gcd(ways, j)
        factor = (n - j + 1) // (j // common)
        if ways // common > (2**63 - 1) // factor:
            raise OverflowError("the result does not fit in 64 bits")
        ways = ways // common * factor
    return ways


# Reductions, by one thread.


@routine("builtins.sum")
def total(iterable: Any, start: Any = 0) -> Any:
    for x in iterable:
        start = start + x
    return start


@routine("math.fsum")
def fsum(iterable: Any) -> float:
    """Neumaier's compensated sum."""
    running = lost = 0.0
    for x in iterable:
        new = running + x
        lost += (running - new) + x if abs(running) >= abs(x) else (x - new) + running
        running = new
    return running + detach(lost) if math.isfinite(running) else running


@routine("math.prod")
def prod(iterable: Any, *, start: Any = 1) -> Any:
    for x in iterable:
        start = start * x
    return start


@routine("math.sumprod")
def dot(p: Any, q: Any) -> Any:
    running = 0
    for a, b in zip(p, q, strict=True):
        running += a * b
    return running


@routine("math.dist")
def dist(p: Any, q: Any) -> float:
    length = 0.0
    for a, b in zip(p, q, strict=True):
        length = math.hypot(length, a - b)
    return length


@routine()
def extreme(better: Any, iterable: Any) -> Any:
    best, is_first = 0, True
    for x in iterable:
        best, is_first = x if is_first else better(best, x), False
    if is_first:
        raise ValueError("an empty sequence has no least or greatest element")
    return best


@routine("builtins.any")
def any_of(iterable: Any) -> bool:
    found = False
    for x in iterable:
        found |= bool(x)
    return found


@routine("builtins.all")
def all_of(iterable: Any) -> bool:
    holds = True
    for x in iterable:
        holds &= bool(x)
    return holds


@routine()
def fold(combine: Any, a: Any, result: Any) -> Any:
    """Over all axes of an array. The recursion ends while compiling."""
    for x in a:
        result = combine(result, x) if a.ndim == 1 else fold(combine, x, result)
    return result


@routine()
def array_sum(a: Any) -> Any:
    return fold(operator.add, a, 0)


@routine()
def array_mean(a: Any) -> Any:
    return array_sum(a) / a.size


@routine()
def array_min(a: Any) -> Any:
    return fold(minimum, a, a[(0,) * a.ndim])


@routine()
def array_max(a: Any) -> Any:
    return fold(maximum, a, a[(0,) * a.ndim])
