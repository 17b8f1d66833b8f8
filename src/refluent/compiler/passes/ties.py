"""Makes all the choices between two numbers break a tie in the same way.

Smooth functions are often written in pieces, to keep them from overflowing:

    max(a, b) + log1p(exp(-abs(a - b)))

Where `a == b`, each piece could take either side's slope. Their total is the function's derivative
only if they all take the same side. No value changes, but for the sign of a zero from `fmin`.
"""

from __future__ import annotations

import math
from collections import defaultdict

from refluent.compiler.analysis.flow import producer
from refluent.compiler.ir import Const, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero

Pair = tuple[Value, Value]  # The first counts as the greater.

_FIRST_IS_GREATER, _SECOND_IS_GREATER = ("lt", "max", "fmax"), ("le", "min", "fmin")


def break_ties_alike(function: Function) -> Function:
    groups: dict[frozenset[Value], dict[Op, Pair]] = defaultdict(dict)
    for op in function.body.walk():
        if pair := _side(op):
            groups[frozenset(pair)][op] = pair
    agrees: dict[Op, bool] = {}
    for sides in groups.values():
        fixed = {side for op, side in sides.items() if not _is_free(op)}
        first = next((side for op, side in sides.items() if op.name != "abs"), None)
        if first and len(fixed) <= 1:
            chosen = fixed.pop() if fixed else first
            agrees |= {x: side == chosen for x, side in sides.items() if _is_free(x)}
    changes = {op: x for op, x in agrees.items() if op.name == "abs" or not x}
    return _Breaking(changes).run(function) if changes else function


def _side(op: Op) -> Pair | None:
    """Which number `op` takes for the greater, if they are equal. For `abs`, with a slope of 1."""
    if not (op.operands and op.operands[0].type.is_float):
        return None
    if op.name == "abs":
        return _plain(op.operands[0], zero(op.result.type))
    if op.name in _FIRST_IS_GREATER:
        return _plain(*op.operands)
    return _plain(*op.operands[::-1]) if op.name in _SECOND_IS_GREATER else None


def _plain(a: Value, b: Value) -> Pair:
    """To compare `x - y` with zero is to compare `x` with `y`."""
    if _is_zero(a) and not _is_zero(b):
        low, high = _plain(b, a)
        return high, low
    if not _is_zero(b):
        return a, b
    if negated := producer(a, "neg"):
        return _plain(b, *negated)
    if difference := producer(a, "sub"):
        return _plain(*difference)
    match producer(a, "add"):
        case (x, Const(value=constant)):
            return _plain(x, Const(a.type, -constant))
    return a, zero(a.type)


def _is_zero(x: Value) -> bool:
    return isinstance(x, Const) and x.value == 0


def _is_free(op: Op) -> bool:
    """Whether it can take the other side."""
    if op.name in ("min", "max"):
        return isinstance(bound := op.operands[0], Const) and not math.isnan(bound.value)
    return op.name in ("abs", "fmin", "fmax")


class _Breaking(Rewriter):
    def __init__(self, agrees: dict[Op, bool]) -> None:
        super().__init__()
        self.agrees = agrees

    def rewrite(self, op: Op) -> Values:
        if op not in self.agrees:
            return super().rewrite(op)
        operands = self.all_new(op.operands)
        if op.name != "abs":
            return (self.apply(f"f{op.name.removeprefix('f')}", *operands[::-1]),)
        (x,) = operands
        return (self.apply("rising_abs", x if self.agrees[op] else self.apply("neg", x)),)
