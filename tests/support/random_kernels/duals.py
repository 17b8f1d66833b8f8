"""Floats that carry a tangent, and that notice how near a run comes to going another way."""

import math
from types import SimpleNamespace

import numpy as np


class Conditioning:
    """`margin` is the least change of the inputs that would have turned some choice."""

    margin = math.inf
    steepness = 0.0  # The greatest tangent.

    @classmethod
    def reset(cls):
        cls.margin, cls.steepness = math.inf, 0.0

    @classmethod
    def choice(cls, distance, *involved):
        scale = 1 + sum(abs(x.value) + abs(x.tangent) for x in involved)
        cls.margin = min(cls.margin, abs(distance) / scale)


class Dual:
    __slots__ = ("tangent", "value")

    def __init__(self, value, tangent=0.0):
        self.value, self.tangent = value, tangent
        size = abs(value) if math.isfinite(value) else 0
        Conditioning.steepness = max(Conditioning.steepness, size, abs(tangent))

    def __add__(self, other):
        if isinstance(other, np.ndarray):
            return NotImplemented
        other = dual(other)
        return Dual(self.value + other.value, self.tangent + other.tangent)

    def __mul__(self, other):
        if isinstance(other, np.ndarray):
            return NotImplemented
        other = dual(other)
        tangent = self.tangent * other.value + self.value * other.tangent
        return Dual(self.value * other.value, tangent)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self):
        return Dual(-self.value, -self.tangent)

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __pow__(self, exponent):
        return Dual(self.value**exponent, exponent * self.value ** (exponent - 1) * self.tangent)

    def __truediv__(self, other):
        return self * dual(other) ** -1

    def __rtruediv__(self, other):
        return other * self**-1

    def __mod__(self, other):
        return self - other * math.floor(self / other)

    def __abs__(self):
        return greatest(self, -self)

    def __lt__(self, other):
        other = dual(other)
        Conditioning.choice(self.value - other.value, self, other)
        return self.value < other.value

    def __gt__(self, other):
        return dual(other) < self

    __le__, __ge__ = __lt__, __gt__  # A tie leaves no margin, so such a run is never used.

    def __floor__(self):
        Conditioning.choice(self.value - round(self.value), self)
        return math.floor(self.value)

    def __ceil__(self):
        return -math.floor(-self)

    def __int__(self):
        return math.floor(self) if self.value > 0 else math.ceil(self)

    def __round__(self):
        return math.floor(self + 0.5)


def dual(number):
    return number if isinstance(number, Dual) else Dual(float(number))


def greatest(a, b):
    if not isinstance(a, Dual) and not isinstance(b, Dual):
        return max(a, b)
    a, b = dual(a), dual(b)
    if abs(a.tangent - b.tangent) > 1e-12:
        Conditioning.choice(a.value - b.value, a, b)
    return b if a.value < b.value else a


def least(a, b):
    return -greatest(-a, -b)


def _smooth(function, slope):
    def apply(number):
        x = dual(number)
        return Dual(function(x.value), slope(x.value) * x.tangent)

    return apply


MATH = SimpleNamespace(
    inf=Dual(math.inf),
    exp=_smooth(math.exp, math.exp),
    floor=math.floor,
    ceil=math.ceil,
    sin=_smooth(math.sin, math.cos),
    tanh=_smooth(math.tanh, lambda x: 1 - math.tanh(x) ** 2),
    atan=_smooth(math.atan, lambda x: 1 / (1 + x * x)),
    sqrt=_smooth(math.sqrt, lambda x: 0.5 / math.sqrt(x)),
    log=_smooth(math.log, lambda x: 1 / x),
)


def _det(a):
    return a[0] @ np.cross(a[1], a[2])


def _solve(a, b):
    """By Cramer's rule, for three unknowns."""
    replaced = (np.array([b if j == k else a[:, j] for j in range(3)]) for k in range(3))
    return np.array([_det(x) / _det(a) for x in replaced])


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("cross", "eye", "outer", "sum", "trace")},
    array=lambda entries: np.array([dual(x) for x in entries]),
    linalg=SimpleNamespace(det=_det, solve=_solve, norm=lambda v: MATH.sqrt(v @ v)),
)
