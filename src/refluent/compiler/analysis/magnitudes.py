"""Lower bounds on floats, such as that of a sum of squares with a constant added."""

from __future__ import annotations

import math

from refluent.compiler.analysis.flow import is_square
from refluent.compiler.ir import Const, Value

_LEAST_NORMAL = 2.0**-126
_DEEPEST = 6


def is_never_tiny(value: Value) -> bool:
    """Whether a float32 is sure to be NaN, or positive and not subnormal."""
    return _least(value, _DEEPEST) >= _LEAST_NORMAL


def is_never_negative(value: Value) -> bool:
    return _least(value, _DEEPEST) >= 0


def _least(value: Value, depth: int) -> float:
    """A number that `value` is never below. Rounding cannot take a sum below one of its terms."""
    if isinstance(value, Const):
        return -math.inf if math.isnan(value.value) else value.value
    op = value.op
    if op is None or depth == 0:
        return -math.inf
    if op.name in ("abs", "rising_abs", "exp", "sqrt") or (is_square(op) and op.name == "mul"):
        return 0
    if op.name == "add" or is_square(op):
        terms = [_least(x, depth - 1) for x in op.operands[2 * is_square(op) :]]
        return max(terms) if min(terms) >= 0 else -math.inf
    return -math.inf
