"""The interval of one integer operation's result, from those of its operands."""

from __future__ import annotations

from collections.abc import Callable

from refluent.compiler.analysis.flow import producer
from refluent.compiler.dtypes import BOOL
from refluent.compiler.ir import MOST_THREADS, WARP, Op, Value

Interval = tuple[int, int]


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def interval_of(op: Op, interval: Callable[[Value], Interval]) -> Interval | None:
    """As if integers never overflowed. `None` where nothing is known."""
    match op.name, op.operands:
        case "load" | "atomic", _:
            return op.array.dtype.limits
        case "block_count", _:
            return 0, MOST_THREADS
        case "ballot", _:
            return 0, 2**WARP - 1
        case "popcount", _:
            return 0, 64
        case "cast", (a,) if a.type is BOOL:
            return 0, 1
        case "cast", (a,) if a.type.is_integer:
            return interval(a)
        case "select", (_, a, b):
            return _hull(*interval(a), *interval(b))
        case "check", (value, condition, *_):
            low, high = interval(value)
            if (tested := producer(condition, "below")) and tested[0] is value:
                low, high = max(low, 0), min(high, interval(tested[1])[1] - 1)
            elif (tested := producer(condition, "ne")) and tested[0] is value and low == 0:
                low = int(interval(tested[1]) == (0, 0))
            return low, max(low, high)
        case "neg", (a,):
            return -interval(a)[1], -interval(a)[0]
        case "abs", (a,):
            return 0, max(map(abs, interval(a)))
        case name, (a, b) if a.type.is_integer:
            return _binary(name, *interval(a), *interval(b))
    return None


def _hull(*numbers: int) -> Interval:
    return min(numbers), max(numbers)


def _binary(name: str, a_low: int, a_high: int, b_low: int, b_high: int) -> Interval | None:
    corners = [(a, b) for a in (a_low, a_high) for b in (b_low, b_high)]
    match name:
        case "add":
            return a_low + b_low, a_high + b_high
        case "sub":
            return a_low - b_high, a_high - b_low
        case "mul":
            return _hull(*(a * b for a, b in corners))
        case "min":
            return min(a_low, b_low), min(a_high, b_high)
        case "max":
            return max(a_low, b_low), max(a_high, b_high)
        case "wrap":
            return min(a_low, a_low + b_low), max(a_high, b_high - 1, a_low)
        case "floordiv" if b_low > 0:
            return _hull(*(a // b for a, b in corners))
        case "quot" if b_low > 0:
            return _hull(*(abs(a) // b * (1 if a > 0 else -1) for a, b in corners))
        case "mod" | "rem" if b_low > 0 and a_low >= 0:
            return 0, min(a_high, b_high - 1)
        case "mod" | "rem" if b_low > 0:
            return 0 if name == "mod" else 1 - b_high, b_high - 1
        case "shl" | "shr" if b_low >= 0 and b_high < 64:
            return _hull(*(a << b if name == "shl" else a >> b for a, b in corners))
        case "and" if a_low >= 0 or b_low >= 0:
            return 0, min(high for low, high in ((a_low, a_high), (b_low, b_high)) if low >= 0)
        case "or" | "xor" if a_low >= 0 and b_low >= 0:
            return 0, 2 ** max(a_high, b_high).bit_length() - 1
    return None
